"""The math task's verdict: does a response end in the reference answer?"""

import logging
import math
import re
from decimal import Decimal
from typing import Any

# It warns that its timeouts are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# A number alone, since a Markdown heading begins in the same way.
_GSM8K_ANSWER = re.compile(r"####[ \t]*\$?(-?\d[\d,]*(?:\.\d+)?)[ \t]*$", re.MULTILINE)


def reference_text(answer: Any) -> str:
    """A data file's answer as LaTeX for math-verify. It may be a worked solution, in GSM8K's or MATH's form."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        raise ValueError(f"the math task needs a number or text as the answer, not {answer!r}")
    if isinstance(answer, float):
        if not math.isfinite(answer):
            raise ValueError(f"the answer is {answer}")
        answer = f"{Decimal(repr(answer)):f}"  # as LaTeX, 1e-07 would be a multiple of e
    text = str(answer).rpartition("####")[2].strip().removesuffix(".")
    braces = re.sub(r"\\[{}]", "", text)
    if not text or braces.count("{") != braces.count("}"):
        raise ValueError(f"the answer {answer!r} is empty or has unbalanced braces")
    return text if "\\boxed" in text else f"\\boxed{{{text.strip('$')}}}"


def is_correct(response: str, answer: Any) -> bool:
    import math_verify  # with SymPy it takes a second, which only a process that scores should pay

    reference = _final_answer(reference_text(answer))
    if not reference:
        raise ValueError(f"the reference answer {answer!r} cannot be parsed")
    return math_verify.verify(reference, _final_answer(response), timeout_seconds=None)


def _final_answer(text: str) -> list[Any]:
    import math_verify

    if "\\boxed" not in text and (marked := _GSM8K_ANSWER.findall(text)):
        text = marked[-1]
    # Left to itself, math-verify joins all boxes into a set, and takes the first number after any "answer", as in
    # "To find the answer, add 3 and 15".
    _, box, rest = text.rpartition("\\boxed")
    conclusion = box + rest if box else re.sub(r"(?i)answer(?![\s*]*(is\b|:|=))", "", text)
    # It would also report its own timeouts as wrong answers. The reward pool keeps the time instead.
    box_first = [math_verify.LatexExtractionConfig(boxed_match_priority=0), math_verify.ExprExtractionConfig()]
    return math_verify.parse(conclusion, box_first, parsing_timeout=None)

"""The verdict of `task.math_rule=equivalent`: does a response end in the value of the reference answer?"""

import logging
import math
import re
from decimal import Decimal
from typing import Any

# It warns that its timeouts are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# A number alone, since a Markdown heading begins in the same way.
_GSM8K_ANSWER = re.compile(r"####[ \t]*\$?(-?\d[\d,]*(?:\.\d+)?)[ \t]*$", re.MULTILINE)
_STATED_ANSWER = re.compile(r"(?s:.*)(?i:answer)[ \t*]*(?:is\b[ \t]*:?|:)[\s*]*(.+)")  # the last one's line
_WORD = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,}(?![^{]*})")  # neither a command nor inside braces
_NO_ANSWER = ("#n/a", "n/a", "nan", "#value!", "#ref!", "#div/0!")  # what spreadsheets and pandas leave


def answer_text(answer: Any) -> str:
    """A data file's answer as text, if it is an answer at all."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        raise ValueError(f"the math task needs a number or text as the answer, not {answer!r}")
    if isinstance(answer, float):
        if not math.isfinite(answer):
            raise ValueError(f"the answer is {answer}")
        answer = f"{Decimal(repr(answer)):f}"  # as LaTeX, 1e-07 would be a multiple of e
    if str(answer).strip().lower() in _NO_ANSWER:
        raise ValueError(f"the answer is {answer}")
    return str(answer)


def reference_text(answer: Any) -> str:
    """A data file's answer as LaTeX for math-verify. It may be a worked solution, in GSM8K's or MATH's form."""
    text = answer_text(answer_text(answer).rpartition("####")[2].strip().removesuffix("."))
    if re.fullmatch(r"-?\d(\.\d+)?e[-+]\d\d", text):  # a float in a table
        text = f"{Decimal(text):f}"
    if re.fullmatch(r"-?\d{1,3}(\s\d{3})+", text):
        text = "".join(text.split())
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
    elif "\\boxed" not in text and (stated := _STATED_ANSWER.match(text)):
        text = _boxed_if_a_formula(stated[1]) or text
    # Left to itself, math-verify joins all boxes into a set, and takes the first number after any "answer", as in
    # "To find the answer, add 3 and 15".
    _, box, rest = text.rpartition("\\boxed")
    conclusion = box + rest if box else re.sub(r"(?i)answer(?![\s*]*(is\b|:|=))", "", text)
    # It would also report its own timeouts as wrong answers. The reward pool keeps the time instead.
    box_first = [math_verify.LatexExtractionConfig(boxed_match_priority=0), math_verify.ExprExtractionConfig()]
    return math_verify.parse(conclusion, box_first, parsing_timeout=None)


def _boxed_if_a_formula(line: str) -> str | None:
    """Outside a box or dollar signs, math-verify would read 2\\sqrt{3} as 2."""
    line = line.strip().rstrip("*.").strip()
    if "$" in line.replace("\\$", "") or "\\(" in line or "\\[" in line:
        return None
    if _WORD.search(line) and re.search(r"\d", line):  # a sentence, or a number and its unit
        line = _WORD.sub("", line) if re.search(r"[\\^]", line) else ""
    return f"\\boxed{{{line}}}" if line else None

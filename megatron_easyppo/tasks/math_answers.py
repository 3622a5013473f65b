"""The math task's verdict: does a response end in the reference answer?"""

import logging
import math
from decimal import Decimal
from typing import Any

import math_verify

# It warns that its timeouts are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def reference_text(answer: Any) -> str:
    """A data file's answer as LaTeX for math-verify. It may be a worked solution, in GSM8K's or MATH's form."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        raise ValueError(f"the math task needs a number or text as the answer, not {answer!r}")
    if isinstance(answer, float):
        if not math.isfinite(answer):
            raise ValueError(f"the answer is {answer}")
        answer = f"{Decimal(repr(answer)):f}"  # as LaTeX, 1e-07 would be a multiple of e
    text = str(answer).rpartition("####")[2].strip()
    if not text:
        raise ValueError("the answer is empty after its ####")
    return text if "\\boxed" in text else f"\\boxed{{{text.strip('$')}}}"


def is_correct(response: str, answer: Any) -> bool:
    # math-verify would report its own timeouts as wrong answers. The reward pool keeps the time instead.
    reference = math_verify.parse(reference_text(answer), parsing_timeout=None)
    if not reference:
        raise ValueError(f"the reference answer {answer!r} cannot be parsed")
    return math_verify.verify(reference, math_verify.parse(response, parsing_timeout=None), timeout_seconds=None)

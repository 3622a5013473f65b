"""The verdict of `task.math_rule=dapo`: does the text after the last "Answer:" equal the reference?

It must agree with verl's `math_dapo` scorer as the EasyPPO authors ran it, oddities included, so the order of the steps
matters. Both sides are normalised as in Minerva (Lewkowycz et al., 2022).
"""

import re
import reprlib
import unicodedata
from typing import Any

from megatron_easyppo.tasks.math.references import answer_text, refuse_program

_TAIL_CHARACTERS = 300
_ANSWER_LINE = re.compile(r"answer\s*:\s*(.+)", re.IGNORECASE)
_ANY_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")
# These are deleted wherever they occur, even inside a longer word.
_UNITS = r"""
    square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm
    pounds meters meals edges students childrentickets multiples
"""
_DECORATIONS = r"""
    \text{s} \text{.} \text{}^2 \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots
"""


def reference_text(answer: Any) -> str:
    """A data file's answer as it is written. Nothing is extracted from a worked solution."""
    text = answer_text(int(answer) if isinstance(answer, float) and answer.is_integer() else answer)
    if "\\boxed" not in text:
        refuse_program(text)
    if "\n" in text.strip() or not _normalised(text) or not is_correct(f"Answer: {text}", text):
        raise ValueError(
            f"task.math_rule=dapo needs the final answer alone, on one line, not {reprlib.repr(answer)}; "
            "set task.math_rule=equivalent for worked solutions"
        )
    return text


def is_unusual_number(reference: str) -> bool:
    """Whether the reference is a number that a response would spell in another way, such as 025, 25.0 or 2.5E+01."""
    text = _normalised(reference)
    folded = "".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").split())
    return bool(_ANY_NUMBER.fullmatch(folded)) and not _PLAIN_NUMBER.fullmatch(text)


def is_correct(response: str, reference: str) -> bool:
    lines = _ANSWER_LINE.findall(response[-_TAIL_CHARACTERS:])
    return bool(lines) and _normalised(lines[-1]) == _normalised(reference)


def _normalised(answer: str) -> str:
    right_side = answer.rpartition("=")[2]
    text = _unwrapped(_without_filler(right_side))
    # TeX lets an argument of one character go without braces.
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text)
    text = text.replace("$", "")
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()


def _without_filler(text: str) -> str:
    text = _deleted(text, "an ", "a ").replace(".$", "$")
    text = _deleted(text, r"\$", "\\ ", " ").replace("mbox", "text")
    text = re.sub(r",?\\text\{and\}", ",", text)
    text = text.replace(r"\text{m}", r"\text{}")
    return _deleted(text, *_UNITS.split(), *_DECORATIONS.split())


def _unwrapped(text: str) -> str:
    """The first formula between dollar signs, if there is one, without the commands that only change its look."""
    text = re.sub(r"^.*?(\$.*?\$).*", r"\1", text, flags=re.MULTILINE)
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    return re.sub(r"\\boxed\{(.*)\}", r"\1", text)


def _deleted(text: str, *parts: str) -> str:
    for part in parts:
        text = text.replace(part, "")
    return text

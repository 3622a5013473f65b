"""The final answer in a data file's reference, or the reason why no response could match it.

This runs for every row of a file, so it looks at the text alone and parses no LaTeX.
"""

import ast
import math
import re
import reprlib
import warnings
from decimal import Decimal
from functools import lru_cache
from typing import Any

from megatron_easyppo.tasks.math import extraction

LONGEST_ANSWER = 500  # characters
_MOST_WORDS = 7

_NO_ANSWER = ("#n/a", "n/a", "nan", "#value!", "#ref!", "#div/0!")  # what spreadsheets and pandas leave
_PLAIN_NUMBER = re.compile(r"-?\d{1,100}(?:\.\d{1,100})?")
_PROGRAM = re.compile(
    r"""
      \A[\[\s]*+\{\s*+(?:"[^"]*+"|'[^']*+')\s*+:  # test cases, as JSON or as a Python dict
    | (?: ^[ \t]*+ | \A\[\s*+["'] )
      (?: ``` | def\ \w+\( | class\ \w+\ ?[:({] | assert\b | import\ \w | from\ [\w.]+\ import | print\( | \#include
        | (?:public|int|void|function|fn|func)\ [\w ]++\( | SELECT\b )
    """,
    re.VERBOSE | re.MULTILINE,
)
_LIST_OF_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_WORD = re.compile(r"(?<!\S)(?!and\b|or\b)[a-zA-Z]{2,}(?=[.,:;]?(?!\S))")
_MISSING_VALUE = "which stands for a missing or invalid value; correct the row or remove it"
_OTHER_TASK = "if this row is not mathematics, give its data source another task with task.by_source"


def answer_text(answer: Any) -> str:
    """A data file's answer as text, if it is an answer at all."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        advice = f"; {_OTHER_TASK}" if isinstance(answer, dict | list) else ""
        raise ValueError(f"the math task needs a number or text as the answer, not {reprlib.repr(answer)}{advice}")
    if isinstance(answer, float):
        if not math.isfinite(answer):
            raise ValueError(f"the answer is {answer}, {_MISSING_VALUE}")
        answer = f"{Decimal(repr(answer)):f}"  # as LaTeX, 1e-07 would be a multiple of e
    if str(answer).strip().lower() in _NO_ANSWER:
        raise ValueError(f"the answer is {answer}, {_MISSING_VALUE}")
    return str(answer)


def reference_text(answer: Any) -> str:
    """The final answer alone. The reference may be a worked solution that marks it."""
    if isinstance(answer, float) and not answer.is_integer():
        answer = float(f"{answer:.15g}")  # further digits are rounding errors, as in 0.1 + 0.2
    text = answer_text(answer).strip()
    if _PLAIN_NUMBER.fullmatch(text):
        return text
    return _final_answer(text)


@lru_cache(maxsize=4096)
def _final_answer(answer: str) -> str:
    text = extraction.after_reasoning("", [_without_list(answer)]).strip()
    marked = _marked_answer(text)
    if marked is None:
        refuse_program(text)
        marked = extraction.stated_answer(text)
    final = answer_text(text if marked is None else marked).strip()
    if not final or extraction.marked_answer(f"\\boxed{{{final}}}") != final:
        raise ValueError(f"the answer {reprlib.repr(answer)} is empty or has unbalanced braces")
    if len(final) > LONGEST_ANSWER or (marked is None and _is_worked_solution(final)):
        raise ValueError(
            f"no response could match the answer {reprlib.repr(answer)}, which is a worked solution or other long "
            f"text; mark its final answer with \\boxed{{}} or ####, or name a column that holds it in data.answer_key; "
            f"{_OTHER_TASK}"
        )
    return final


def refuse_program(text: str) -> None:
    if _PROGRAM.search(text):
        raise ValueError(f"the answer {reprlib.repr(text)} is a program or its test cases; {_OTHER_TASK}")


def is_sentence(reference: str) -> bool:
    """Whether the reference has several words, other than a unit after a number."""
    if re.fullmatch(r"\S*\d\S*(?: \(?[a-z]+\)?){0,4}\.?", reference):
        return False
    return len(_WORD.findall(reference)) > 2 or bool(re.match(r"[a-zA-Z]+ [a-z]{2,}(?<! or)(?<! and) \$?\d", reference))


def _is_worked_solution(text: str) -> bool:
    words = _WORD.findall(re.sub(r"\\text ?\{[^{}]*\}", "", text))  # a formula may hold words, as its cases do
    has_several_sentences = len(words) > 2 and bool(re.search(r"\n|\. +[A-Z]", text))
    works_something_out = len(words) > 2 and bool(re.search(r"\d ?[-+*/x] ?\$?\d+ ?=", text))
    return len(words) > _MOST_WORDS or has_several_sentences or works_something_out


def _marked_answer(text: str) -> str | None:
    if (marked := extraction.marked_answer(text)) is not None:
        return marked
    _, mark, rest = text.rpartition("####")
    is_a_heading = "\n" in rest.strip()
    return rest if mark and not is_a_heading else None


def _without_list(text: str) -> str:
    """Unwrap an answer such as "['17']". Some data sets keep each answer in a list, which a table saves as text."""
    if number := re.fullmatch(r"\[\s*(-?[\d.]+)\s*\]", text):
        return number[1]
    if not _LIST_OF_TEXT.fullmatch(text):
        return text
    refuse_program(text)
    # Without doubled backslashes it was not escaped, and \frac would be read as a form feed.
    source = text if "\\\\" in text or "\\u" in text else text.replace("\\", "\\\\")
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            (only,) = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(
            f"the answer {reprlib.repr(text)} is a list, whose items may be alternatives or parts of one answer; "
            f"write one answer, with commas between its parts; {_OTHER_TASK}"
        ) from None
    return only

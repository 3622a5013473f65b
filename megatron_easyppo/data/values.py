"""Checking and parsing the values in a row, whichever file format they came from."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
LONE_SURROGATE = "the row holds half of a character (a lone surrogate such as \\ud83d); remove it"

_STRUCTURE_START = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*["']""")


def is_empty(value: Any) -> bool:
    """Whether the value is one of the ways in which tools write a missing one."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def parsed(value: Any) -> Any:
    """The list or object that a text spells as JSON, or as Python prints it. Any other value is returned as it is.

    A list of numbers stays text, because `[1, 2]` may be an interval.
    """
    if not (isinstance(value, str) and _STRUCTURE_START.match(value) and value.rstrip().endswith(("]", "}"))):
        return value
    structure = _structure_in(value.strip())
    if not isinstance(structure, list | dict):
        return value
    require_valid(structure)
    return structure


def require_valid(value: Any, depth: int = 0) -> None:
    """Refuse nesting that would overflow the stack, and text that JSON can spell but no tokenizer or file can hold."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(LONE_SURROGATE) from None
    elif isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for child in (*value, *value.values()) if isinstance(value, dict) else value:
            require_valid(child, depth + 1)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(child) for name, child in value.items() if child is not None}
    return [without_nulls(child) for child in value] if isinstance(value, list) else value


def _structure_in(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if repr(value := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return value
    return None

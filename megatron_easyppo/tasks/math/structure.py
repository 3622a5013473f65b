"""The parts of a normalised answer: lists, sets, tuples, intervals, matrices and relations, down to single values."""

import re
from typing import NamedTuple

from megatron_easyppo.tasks.math.notation import GROUPED_DIGITS

UNORDERED = ("list", "set", "union")
_BRACKET = r"(?P<opens>[([{]|\\begin)|(?P<closes>[)\]}]|\\end)"
_MATRIX = re.compile(
    r"(?P<factor>\d+|-?\\frac\{\d+\}\{(?:\d+|\\sqrt\{\d+\})\})? ?"
    r"[([]? ?\\begin\{(?:[pb]?matrix|array\}\{\w*)\}(?P<body>(?:(?!\\begin).)*?)(?:\\\\ ?)?\\end\{\w+\} ?[)\]]?"
)
_VARIABLE = re.compile(r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{\w+\})?")
_REVERSED = {">": "<", "≥": "≤"}


class Group(NamedTuple):
    kind: str  # one of UNORDERED, "matrix", "ratio", or the brackets of a tuple or an interval, such as "(]"
    parts: list["Answer"]


class Relation(NamedTuple):
    sides: list[str]
    signs: list[str]  # each is =, ≠, < or ≤


type Answer = Group | Relation | str


def parse(text: str) -> Answer:
    items = _items(text, has_thousands=True)
    return Group("list", [parse(item) for item in items]) if len(items) > 1 else _parse_item(items[0])


def depth(text: str) -> int:
    """How deeply the text's brackets are nested."""
    level = deepest = 0
    for bracket in re.finditer(_BRACKET, text):
        level = level + 1 if bracket["opens"] else max(level - 1, 0)
        deepest = max(deepest, level)
    return deepest


def solution_set(inequality: Relation) -> tuple[str, Group] | None:
    """The variable of an inequality such as 1 < x ≤ 2, and the values that it may take."""
    sides, signs = inequality
    variables = [index for index, side in enumerate(sides) if _VARIABLE.fullmatch(side)]
    if len(sides) == 3 and 1 in variables and set(signs) <= {"<", "≤"}:
        return sides[1], _interval(sides[0], signs[0], signs[1], sides[2])
    if len(sides) != 2 or len(variables) != 1 or signs == ["="]:
        return None
    variable, bound = sides[variables[0]], sides[1 - variables[0]]
    below, above = _interval(r"-\infty", "<", signs[0], bound), _interval(bound, signs[0], "<", r"\infty")
    if signs == ["≠"]:
        return variable, Group("union", [below, above])
    return variable, below if variables == [0] else above


def _interval(start: str, start_sign: str, end_sign: str, end: str) -> Group:
    return Group(("[" if start_sign == "≤" else "(") + ("]" if end_sign == "≤" else ")"), [start, end])


def _parse_item(text: str) -> Answer:
    exact, *rounded = _split(text, "≈")[::2]
    if rounded:
        return parse(rounded[0] if not exact or _VARIABLE.fullmatch(exact) else exact)
    if len(pieces := _split(text, r"\\land")[::2]) > 1:
        return _all_of([parse(piece) for piece in pieces])
    if len(pieces := _split(text, "[=∈≠<≤>≥]")) > 1:
        sides, signs = pieces[::2], [sign.replace("∈", "=") for sign in pieces[1::2]]
        if all(sign in _REVERSED for sign in signs):
            return Relation(sides[::-1], [_REVERSED[sign] for sign in reversed(signs)])
        return Relation(sides, signs)
    if len(pieces := _split(text, r"\\cup")[::2]) > 1:
        return Group("union", [parse(piece) for piece in pieces])
    if len(pieces := _split(text, ":")[::2]) > 2:
        return Group("ratio", list(pieces))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix["body"], matrix["factor"])
    return _bracketed(text)


def _all_of(conditions: list[Answer]) -> Answer:
    """A lower and an upper bound make one chain, such as 1 < x < 3."""
    match conditions:
        case [Relation([low, x], ["<" | "≤" as first]), Relation([y, high], ["<" | "≤" as second])] if x == y:
            return Relation([low, x, high], [first, second])
        case [Relation([x, high], ["<" | "≤" as second]), Relation([low, y], ["<" | "≤" as first])] if x == y:
            return Relation([low, x, high], [first, second])
    return Group("list", conditions)


def _matrix(body: str, factor: str | None) -> Group:
    rows = [
        [parse(rf"{factor} \cdot ({cell})" if factor else cell) for cell in _split(row, "&")[::2]]
        for row in _split(body, r"\\\\")[::2]
    ]
    if all(len(row) == 1 for row in rows):  # a column vector is also written as a tuple
        return Group("()", [row[0] for row in rows])
    return Group("matrix", [Group("()", row) for row in rows])


def _bracketed(text: str) -> Answer:
    found = re.fullmatch(r"(\\?\{|[([])(.*?)(\\?\}|[)\]])", text)
    if not found or not _is_balanced(found[2]):
        return text
    opening, content, closing = found.groups()
    # (1,200) is a pair, and (1,200, 5) is one too.
    parts = [parse(item) for item in _items(content, has_thousands=", " in content)]
    if opening == r"\{" or (opening == "{" and len(parts) > 1):
        return Group("set", parts)
    if len(parts) == 1:
        return parts[0] if opening + closing in ("()", "{}") else text
    return Group(opening + closing if len(parts) == 2 else "()", parts)


def _is_balanced(text: str) -> bool:
    level = 0
    for bracket in re.finditer(_BRACKET, text):
        level += 1 if bracket["opens"] else -1
        if level < 0:
            return False
    return level == 0


def _items(text: str, has_thousands: bool) -> list[str]:
    """The members of a list. One with a plus-minus sign stands for two."""
    if has_thousands:
        text = GROUPED_DIGITS.sub(lambda number: number[0].replace(",", "\0"), text)
    items = []
    for item in _split(text, "[,;]")[::2]:
        item = item.replace("\0", ",")
        if r"\pm" in item and r"\{" not in item:
            items += [item.replace(r"\pm", one).replace(r"\mp", other) for one, other in ("+-", "-+")]
        else:
            items.append(item)
    return items


def _split(text: str, separator: str) -> list[str]:
    """The pieces outside all brackets, with the separators between them."""
    pieces = []
    start = level = 0
    for token in re.finditer(f"{_BRACKET}|{separator}", text):
        if token.lastgroup:
            level += 1 if token["opens"] else -1
        elif level == 0:
            pieces += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    return [*pieces, text[start:].strip()]

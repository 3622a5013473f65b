"""The verdict of `task.math_rule=equivalent`: does a final answer say the same as the reference?"""

import re

from megatron_easyppo.tasks.math import structure
from megatron_easyppo.tasks.math.notation import normalised, spelling
from megatron_easyppo.tasks.math.references import LONGEST_ANSWER
from megatron_easyppo.tasks.math.structure import UNORDERED, Answer, Group, Relation, parse, solution_set
from megatron_easyppo.tasks.math.units import Quantity, is_product, quantity
from megatron_easyppo.tasks.math.values import constant_ratio, equal

_DEEPEST_NESTING = 8  # the LaTeX parser's time grows steeply with it
_CHOICES = [
    re.compile(r"(?:[oO]ption )?\((?P<letter>[A-J])\)[.:]? ?(?P<rest>.*)"),
    re.compile(r"(?:[oO]ption )?(?P<letter>[A-J])(?:[).]|: |(?= \(\d+\)$)|$) ?(?P<rest>.*)"),
    re.compile(r"(?P<rest>[^,]*[\d}]),? \((?P<letter>[A-J])\)"),
]
# A formula goes on, or a second choice follows.
_NO_CHOICE_TEXT = re.compile(r"^[+*/^,=<>≤≥]|(?:^|[,(] ?)[A-J]\b(?! [a-z])|\b[A-J][).:]")
_CLOCK_TIME = re.compile(r"0?(\d{1,2}):([0-5]\d)")
_NAME = re.compile(r"(?:\\?[a-zA-Z]+ ?)+(?:_\{\w+\})?(?:\([-\w, ]*\))?|\([a-zA-Z, ]+\)|\|\w+\||\\text\{[^{}]*\}")


def is_equivalent(answer: str, reference: str) -> bool:
    if not answer.strip() or len(answer) > 2 * LONGEST_ANSWER:
        return False
    answer, reference = normalised(answer), normalised(reference)
    if spelling(answer) == spelling(reference):
        return True
    is_too_long = len(answer) > 100 + 4 * len(reference)
    if is_too_long or max(map(structure.depth, (answer, reference))) > _DEEPEST_NESTING:
        return False
    (letter, answer), (right_letter, reference) = _choice(answer), _choice(reference)
    if _is_lower_case_choice(answer, right_letter) or _is_lower_case_choice(reference, letter):
        return True
    if letter and right_letter:
        return letter == right_letter and (not (answer and reference) or _same(parse(answer), parse(reference)))
    return _same(parse(answer or letter), parse(reference or right_letter))


def _choice(answer: str) -> tuple[str, str]:
    """The letter and the rest of a multiple-choice answer, such as "(B) 12". Either may be empty."""
    for pattern in _CHOICES:
        if (choice := pattern.fullmatch(answer)) and not _NO_CHOICE_TEXT.search(choice["rest"]):
            return choice["letter"], choice["rest"]
    return "", answer


def _is_lower_case_choice(answer: str, letter: str) -> bool:
    return bool(letter) and answer in (letter.lower(), f"({letter.lower()})")


def _same(answer: Answer, reference: Answer) -> bool:
    if isinstance(answer, Relation) and isinstance(reference, Relation):
        return _same_relation(answer, reference)
    if _is_unordered(answer) or _is_unordered(reference):
        return _same_collection(answer, reference)
    if isinstance(answer, Relation):
        return not _is_a_condition(answer) and (value := _value_of(answer)) is not None and _same(value, reference)
    if isinstance(reference, Relation):
        # The equation of a curve is more than its right side.
        is_a_value = "=" not in reference.signs or _NAME.fullmatch(reference.sides[0]) or _is_arithmetic(reference)
        return bool(is_a_value) and (value := _value_of(reference)) is not None and _same(answer, value)
    if isinstance(answer, str) and isinstance(reference, str):
        return _same_quantity(quantity(answer), quantity(reference))
    if isinstance(answer, Group) and isinstance(reference, Group):
        return answer.kind == reference.kind and _same_in_order(answer.parts, reference.parts)
    return False


def _is_unordered(answer: Answer) -> bool:
    return isinstance(answer, Group) and answer.kind in UNORDERED


def _is_arithmetic(equation: Relation) -> bool:
    return not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", equation.sides[0])


def _is_a_condition(relation: Relation) -> bool:
    """Whether the relation is an equation like 5x - 7y = 0, and not a result like m + n = 17 or 12 + 5 = 17."""
    if relation.signs != ["="] or _is_arithmetic(relation) or re.match("[a-zA-Z]{3,} ", relation.sides[0]):
        return False
    terms = re.sub(r"_\{[^{}]*\}|\([^()]*\)", "", relation.sides[0])
    return bool(re.search(r"[^{][-+]", terms) and re.search(r"\d", terms))


def _value_of(relation: Relation) -> Answer | None:
    """The last side of an equation, or the interval of an inequality."""
    if set(relation.signs) == {"="}:
        return parse(relation.sides[-1])
    solved = solution_set(relation)
    return solved[1] if solved else None


def _same_in_order(answers: list[Answer], references: list[Answer]) -> bool:
    return len(answers) == len(references) and all(map(_same, answers, references))


def _same_collection(answer: Answer, reference: Answer) -> bool:
    for one, other in ((answer, reference), (reference, answer)):
        if isinstance(other, Relation) and other.sides[0].startswith("(") and other.signs == ["="]:  # (x, y) = (1, 2)
            other = parse(other.sides[1])
        if isinstance(one, Group) and one.kind == "list" and isinstance(other, Group):
            is_a_tuple = other.kind == "()" and r"\infty" not in str(other)
            lists_values = other.kind == "list" and all(isinstance(part, str) for part in other.parts)
            if (is_a_tuple and not any(map(_is_a_range, one.parts))) or (lists_values and _names_unknowns(one)):
                return _same_in_order(one.parts, other.parts)
    answers, references = _members(answer), _members(reference)
    # Every member must be right, so that several guesses earn nothing.
    return all(any(_same(one, other) for other in references) for one in answers) and all(
        any(_same(one, other) for one in answers) for other in references
    )


def _is_a_range(answer: Answer) -> bool:
    return isinstance(answer, Group) or (isinstance(answer, Relation) and "=" not in answer.signs)


def _names_unknowns(values: Group) -> bool:
    """Whether the list is like "x = 1, y = 2", in which the order counts, and unlike "x_1 = 1, x_2 = 2"."""
    names = {part.sides[0].partition("_")[0] for part in values.parts if isinstance(part, Relation)}
    return len(names) > 1


def _members(answer: Answer) -> list[Answer]:
    if isinstance(answer, Relation) and (value := _value_of(answer)) is not None and _is_unordered(value):
        return _members(value)
    return answer.parts if isinstance(answer, Group) and answer.kind in UNORDERED else [answer]


def _same_relation(answer: Relation, reference: Relation) -> bool:
    if set(answer.signs + reference.signs) == {"="}:
        has_same_subject = _same_subject(spelling(answer.sides[0]), spelling(reference.sides[0]))
        if has_same_subject and _same(parse(answer.sides[-1]), parse(reference.sides[-1])):
            return True
    if answer.signs == reference.signs and len(answer.sides) == 2:
        differences = ("({}) - ({})".format(*relation.sides) for relation in (answer, reference))
        if (ratio := constant_ratio(*differences)) is not None:
            return answer.signs[0] in "=≠" or bool(ratio > 0)
    if answer.signs == reference.signs:
        return _same_in_order(list(map(parse, answer.sides)), list(map(parse, reference.sides)))
    # One may be an inequality, and the other say that its variable is in an interval.
    (variable, value), (right_variable, right_value) = _assignment(answer), _assignment(reference)
    return variable == right_variable and value is not None and right_value is not None and _same(value, right_value)


def _same_subject(one: str, other: str) -> bool:
    """Whether two equations' left sides name the same thing. f(x) is also written y, and x_1 is also written x."""
    short, long = sorted((one, other), key=len)
    return short in (long, re.sub(r"_\{\d\}$", "", long), re.sub(r"^[a-z]\(x\)$", "y", long))


def _assignment(relation: Relation) -> tuple[str, Answer | None]:
    return solution_set(relation) or (relation.sides[0], _value_of(relation))


def _same_quantity(answer: Quantity, reference: Quantity) -> bool:
    if not answer.has_units_like(reference):
        return False
    units = answer.units | reference.units
    if _same_value(answer.value, reference.value, is_a_time=bool(units & {"am", "pm"})):
        return True
    if ("%" in answer.units) == ("%" in reference.units):
        return False
    percentage, share = (answer, reference) if "%" in answer.units else (reference, answer)
    return equal(f"({percentage.value})/100", share.value)


def _same_value(answer: str, reference: str, is_a_time: bool) -> bool:
    one, other = spelling(answer), spelling(reference)
    if one == other:
        return bool(one)
    if _is_words(one) and _is_words(other):
        return one.casefold() == other.casefold()
    if is_a_time or (_CLOCK_TIME.fullmatch(one) and _CLOCK_TIME.fullmatch(other)):  # as ratios, 4:30 would be 2:15
        return one.lstrip("0").removesuffix(":00") == other.lstrip("0").removesuffix(":00")
    return equal(answer, reference)


def _is_words(letters: str) -> bool:
    """Whether the order of the letters counts, as in ABC or "east", and unlike in the products xy, cab or mgh."""
    if len(letters) < 2 or not letters.isalpha():
        return False
    if len(letters) == 2:
        return letters.isupper() or letters.lower() in ("no", "on", "up")
    has_vowel = bool(re.search("(?i)[aeiou]|[^a-z]|^[^xz]+y$", letters))
    return letters.isupper() or (has_vowel and not is_product("".join(sorted(letters))))

"""Separating an answer's value from its unit, without taking a variable for a unit."""

import re
import string
from typing import NamedTuple

# Each line lists the names of one unit. Two answers whose units are on different lines differ.
_KNOWN_UNITS = """
    nm nanometer nanometre
    microm micrometer micrometre micron
    mm millimeter millimetre
    cm centimeter centimetre
    m meter metre
    km kilometer kilometre
    in inch inches
    ft foot feet
    yd yard
    mi mile mph
    microg microgram
    mg milligram
    g gram
    kg kilogram
    oz ounce
    lb pound
    ml mL milliliter millilitre
    l L liter litre
    gal gallon
    micros microsecond
    ms millisecond
    s sec second
    min minute
    h hr hour
    day
    week
    month
    yr year
    dollar usd
    cent
    ° deg degree
    rad radian
    % percent pct
    ^2 sq square
    ^3 cubic
    am
    pm
    north
    south
    east
    west
    N newton
    J joule
    kJ kilojoule
    W watt
    kW kilowatt
    V volt
    A ampere amp
    K kelvin
    C celsius
    F fahrenheit
    T tesla
    H henry
    M molar
    eV electronvolt
    Hz hertz
    Pa pascal
    mol mole
"""
_UNIT_NAMED = {name: line.split()[0] for line in _KNOWN_UNITS.strip().splitlines() for name in line.split()}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# These change or deny the value before them.
_NO_UNIT = re.compile(
    r"\b(?:squared|cubed|factorial|plus|minus|not|wrong|incorrect|false|least|most|maybe|negative)\b"
    r"|\b(?:two|three|four|five|six|seven|eight|nine|ten|half|halves|thirds?|(?:four|fif|six|eigh|ten)ths?)$"
    r"|\b(?:hundred|thousand|million)ths?$"
)
_SHORT_WORD = re.compile(r"per|the|men|man|boy|toy|egg|cup|box|car|cat|dog|pen|way|bag|ton|pie|old|ago|of")
_MOST_WORDS = 8
_LAST_WORD = re.compile(
    r"""
    (?: \\text\{(?P<text>(?:[^{}]|\^\{-?\d\})*)\}
      | (?:\ |(?=.[a-z]{4}))[(\[](?P<remark>[a-zA-Z](?:[a-zA-Z /.]|\^\{\d\})*)[)\]]
      | (?P<sign>%|°\ ?[CF]?|(?<=[\d ])k?m/[sh])
      | (?<=\d)(?P<attached>cm|km|kg|mm|m[lL]|ft|mph|lbs?|oz|[ap]m|th|(?<=1)st|(?<=2)nd|(?<=3)rd)
      | \^\{(?:\\text\{)?(?:st|nd|rd|th)\}\}?
      | (?<=[ /])(?P<word>[a-zA-Z]{2,})
    )
    (?:\^\{(?P<power>-?\d)\})?$
    """,
    re.VERBOSE,
)
_BASE = re.compile(r"\(?(-?[0-9A-F][0-9A-F.]*)\)? ?(?:_\{ ?\(?(\d+)\)? ?\}|\(?(?:in )?base (\d+)\)?)")


class Quantity(NamedTuple):
    value: str
    units: frozenset[str]  # the known ones; a word such as "apples" adds none

    def has_units_like(self, other: "Quantity") -> bool:
        """Whether the units agree. Either answer may leave units out, since the question often names them."""
        return self.units <= other.units or other.units <= self.units


def quantity(answer: str) -> Quantity:
    """Split a normalised answer into its value and its units. The base of a numeral counts as its unit."""
    if (numeral := _BASE.fullmatch(answer)) and not re.fullmatch("[A-F]", numeral[1]):
        return Quantity(numeral[1], frozenset([f"base {numeral[2] or numeral[3]}"]))
    value, words = answer, []
    for _ in range(_MOST_WORDS):
        if not (last := _LAST_WORD.search(value)) or (found := _unit_words(last, value[: last.start()])) is None:
            break
        value = re.sub(r"(?:/|\\cdot) ?$", "", value[: last.start()]).rstrip()
        words += found
    if not re.search(r"[\d\\]|\b[a-zA-Z]\b", re.sub(r"\\text", "", value)):  # the answer is words alone
        return Quantity(answer, frozenset())
    for word in words:
        if scale := _SCALES.get(word.lower().removesuffix("s")):
            value = rf"({value}) \cdot {scale}"
    return Quantity(value, frozenset(unit for word in words if (unit := _known_unit(word))))


def belongs_to_a_number(word: str) -> bool:
    """Whether this word of running text is part of the quantity before it."""
    word = word.replace(".", "")
    return word.lower() in _SCALES or word in ("squared", "cubed") or (word != "in" and bool(_known_unit(word)))


def is_product(letters: str) -> bool:
    """Whether the letters follow each other in the alphabet, as the variables in abc or xyz do."""
    return letters in string.ascii_lowercase


def _unit_words(last: re.Match[str], before: str) -> list[str] | None:
    """The words of what `_LAST_WORD` found, or None if that is part of the value."""
    words = re.findall(r"[a-zA-Z]+|[%°]|\^\d", re.sub(r"\\[a-zA-Z]+|[{}]", "", last[0]))
    if not before.strip() or _NO_UNIT.search(" ".join(words).lower()):
        return None
    if last["text"] and re.fullmatch(" ?[a-zA-Z] ?", last["text"]):
        return words if _known_unit(words[0]) else None  # upright type is also used for constants, like e and i
    if last["sign"] and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", before):
        return None
    is_abbreviation = last["attached"] or len(last["word"] or last["remark"] or "") in (1, 2)
    if is_abbreviation and re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", before):  # as in a + 2cm
        return None
    if last["word"] in ("mg", "hr", "ms", "am") and "\\" in before:  # as in 2 \pi hr
        return None
    is_bare = last["word"] or last["remark"]
    return None if is_bare and not any(_is_a_word(word) for word in words if word.isalpha()) else words


def _is_a_word(letters: str) -> bool:
    """Whether the letters are a word, and not a product of variables such as ab or xyz."""
    if _known_unit(letters) or _SHORT_WORD.fullmatch(letters):
        return True
    return len(letters) > 3 and bool(re.search("[aeiou]", letters)) and not is_product("".join(sorted(letters)))


def _known_unit(word: str) -> str | None:
    spellings = [word]
    if len(word) > 2:
        spellings += [word.lower(), word.lower().removesuffix("s")]
    if word in ("AM", "PM"):
        spellings.append(word.lower())
    return next((_UNIT_NAMED[name] for name in spellings if name in _UNIT_NAMED), None)

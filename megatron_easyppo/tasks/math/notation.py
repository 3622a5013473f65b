"""One spelling for the many ways in which LaTeX, Unicode and plain text write the same answer."""

import re
import unicodedata
from collections.abc import Callable

# Thousands, as in 12,345. Whether the commas part a list instead depends on where they stand.
GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\cdot ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{UNION}": r"\cup ",
        "÷": "/",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "±": r"\pm ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
    }
)
_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w)"
# Each rule relies on those before it.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, currency signs, sizes and spaces
    (r"\\?[$€£¥₹]|(?<!\\)\\[][()]|^\*+|\*+(?=\.?$)", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)(?![a-zA-Z])", ""),
    (r"(?<=\d)(?:\{,\}|,\\!\s*)(?=\d{3})|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\s+", " "),
    (r"(?<![\d.^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r"(?<=\.\d{3})(?: \d{3})*(?: \d{1,3})\b", lambda digits: digits[0].replace(" ", "")),
    # Fonts. Text keeps its command only where it may be a unit.
    (r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline) ?(?=\{)", r"\\font"),
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|it|sf)|mbox) ?(?=\{)", r"\\text"),
    (r"\\font\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    (r"\\font|\\boxed", ""),
    (r"\\text\{((?:[^{}]*?(?:(?<!\^)\d|%|\b(?:and|or)\b)[^{}]*+)| ?\(?[A-J][).:] ?| ?|,? ?)\}", r" \1 "),
    (r"^ *\\text\{([^{}]*)\}[ .]*$", r"\1"),
    # Synonyms
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\le(?:q|qslant)?(?![a-zA-Z])|<=", "≤"),
    (r"\\ge(?:q|qslant)?(?![a-zA-Z])|>=", "≥"),
    (r"\\neq?(?![a-zA-Z])|!=(?! )", "≠"),
    (r"\\lt(?![a-zA-Z])", "<"),
    (r"\\gt(?![a-zA-Z])", ">"),
    (r"\\in(?![a-zA-Z])", "∈"),
    (r"\\approx", "≈"),
    (r"\\times", r"\\cdot "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\%", "%"),
    (r"\*\*", "^"),
    (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree", "°"),
    (r"\\varnothing|\\emptyset", r"\\{\\}"),
    (r"(?<![\\a-zA-Z])(?:[iI]nfinity|inf)\b", r"\\infty"),
    (r"\\mathbb ?\{?R\}?(?!.)", r"(-\\infty,\\infty)"),
    (r"(?<![\\a-zA-Z])(sqrt|sin|cos|tan|log|ln|exp|pi)(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])([ap])\.m\b\.?", r"\1m"),
    (r"([<>≤≥][^,<>≤≥]*)\band\b", r"\1\\land "),
    (r",? *\b(?:and|or)\b", ","),
    # Arguments without braces
    (r"(\\sqrt|\^) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
    (r"(\\sqrt|[_^]) ?(-?\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
    (r"\\sqrt ?(\\pi)", r"\\sqrt{\1}"),
    (rf"\\frac{_ARGUMENT}{_ARGUMENT}", lambda frac: rf"\frac{_braced(frac[1])}{_braced(frac[2])}"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r" +", " "),
]


def normalised(answer: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", answer.strip())
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("\N{FRACTION SLASH}", "/").translate(_SYMBOLS)
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)
    return text.strip().rstrip(".,; ")


def spelling(answer: str) -> str:
    """A normalised answer without what changes only its look. A space between digits stays: 3 4 is not 34."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", answer)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"

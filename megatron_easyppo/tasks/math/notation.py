"""One spelling for the many ways in which LaTeX, Unicode and plain text write the same answer."""

import re
import unicodedata
from collections.abc import Callable

# Thousands, as in 12,345. Whether the commas part a list instead depends on where they stand.
GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")

FUNCTIONS = r"sqrt|(?:arc)?(?:sin|cos|tan)|cot|csc|log|ln|exp|pi"  # plain text writes these without a backslash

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
        "、": ",",
        "或": ",",
    }
)
_ARGUMENT = r"\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w)"
# Each rule relies on those before it.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, currency signs, sizes and spaces
    (r"\\?[$€£¥₹]|\\textdollar|\bRs\b\.?|(?<!\\)\\[][()]|^\*+|\*+(?=\.?$)", ""),
    (r"\\(?:(?:left|right)\.?|[bB]igg?[lr]?|displaystyle|textstyle|[lL]arge|rm|bf)(?![a-zA-Z])", ""),
    (r"\\(?:hspace|phantom|(?:text)?color)\{[^{}]*\}|(?<=\\\\)\[[\d.]+(?:pt|e[mx]|mm)\]", ""),
    (r"(?:\\[,; ]|~) ?\\Omega$", r"\\text{ ohm}"),  # without the space it is a variable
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
    (r"\\mu ?\\text\{ ?", r"\\text{ micro"),
    (r"\\[dt]?frac\{(\\text\{[^{}]*\})\}\{(\\text\{[^{}]*\}(?:\^\d)?)\}$", r"\1/\2"),
    (r"\\text\{((?:[^{}]*?(?:(?<!\^)\d|%|\b(?:and|or)\b)[^{}]*+)| ?\(?[A-J][).:] ?| ?|,? ?)\}", r" \1 "),
    (r"^ *\\text\{([^{}]*)\}[ .]*$", r"\1"),
    # Synonyms
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\{([^{}]*)\\choose([^{}]*)\}", r"\\binom{\1}{\2}"),
    (r"\\operatorname\{(\w+)\}", r"\\\1 "),
    (r"\\var(epsilon|phi)", r"\\\1"),
    (r"\\lg(?![a-zA-Z])", r"\\log_{10}"),
    (r"^ ?(?:negative|minus) (?=\d)", "-"),
    (r"\\le(?:q|qslant)?(?![a-zA-Z])|<=", "≤"),
    (r"\\ge(?:q|qslant)?(?![a-zA-Z])|>=", "≥"),
    (r"\\neq?(?![a-zA-Z])|!=(?! )", "≠"),
    (r"\\lt(?![a-zA-Z])", "<"),
    (r"\\gt(?![a-zA-Z])", ">"),
    (r"\\in(?![a-zA-Z])", "∈"),
    (r"\\approx", "≈"),
    (r"\( ?(?:≈|approximately|about) ?([^()]*)\)", r"≈\1"),
    (r"\\times|(?<=\d) x (?=\d)", r"\\cdot "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\%", "%"),
    (r"\*\*", "^"),
    (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree", "°"),
    (r"\\varnothing|\\emptyset", r"\\{\\}"),
    (r"(?<![\\a-zA-Z])(?:[iI]nfinity|inf)\b", r"\\infty"),
    (r",? ?(?:(?:\\text\{ ?)?for all(?: real)? ?\}?|\\forall) ?[a-z](?: ?∈ ?\\mathbb\{[RQZN]\})?[ .]*$", ""),
    (r"\\mathbb ?\{?R\}?(?!.)", r"(-\\infty,\\infty)"),
    (r"\\mathbb ?\{?R\}? ?(?:\\setminus|\\backslash|-) ?\\\{([^,]*)\\\}$", r"(-\\infty,\1)\\cup(\1,\\infty)"),
    (r"^ ?\\\{ ?[a-z] ?(?:∈ ?\\mathbb\{R\} ?)?(?:\\mid|[|:])((?:(?!\\\}).)*)\\\}[ .]*$", r"\1"),  # {x | x > 1}
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])([ap])\.m\b\.?", r"\1m"),
    (r"([<>≤≥][^,<>≤≥]*)\band\b", r"\1\\land "),
    (r"\( ?or\b([^()]*)\)", r",\1"),
    (r",? *\b(?:and|or)\b", ","),
    # Equations on several lines. A line that begins with an equals sign continues the one before it.
    (r"(?:\\\\ ?)?& ?=", "="),
    (
        r"(?:\\begin\{(?:cases|align\w*\*?)\}|\\\{ ?\\begin\{array\}\{\w*\})([^&]*?)(?:\\\\ ?)?\\end\{[\w*]+\}",
        lambda system: re.sub(r",? ?\\\\", ",", system[1]),
    ),
    # Arguments without braces
    (r"(\\sqrt|\^) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
    (r"(\\sqrt|[_^]) ?(-?\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
    (r"\\sqrt ?(\\pi)", r"\\sqrt{\1}"),
    (rf"\\frac{_ARGUMENT}{_ARGUMENT}", lambda frac: rf"\frac{_braced(frac[1])}{_braced(frac[2])}"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<![\d.A-J])\.(?=\d)", "0."),
    (r" +", " "),
]


def normalised(answer: str) -> str:
    text = answer.strip()
    if "\\" not in text.replace("\\\\", ""):  # every backslash was escaped, as in JSON
        text = text.replace("\\\\", "\\")
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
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

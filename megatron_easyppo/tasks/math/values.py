"""Whether two formulas have the same value.

They are evaluated, and never simplified, because simplifying has no bound on its time. Rational numbers stay exact.
"""

import random
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.function import AppliedUndef
from sympy.functions.elementary.trigonometric import TrigonometricFunction

from megatron_easyppo.tasks.math.notation import GROUPED_DIGITS

_DIGITS = 300  # to which irrational numbers are computed
_ROUNDING_ERROR = sympy.Rational(1, 10**250)  # a difference this much smaller than its terms is zero
_MOST_BITS = 200_000  # of a power; a tower of a few digits would fill any memory
_LARGEST_ARGUMENT = 10_000  # of a factorial, a binomial coefficient or the like
_FEWEST_ROUNDED_DIGITS = 6
# Variables are drawn from these ranges, so that neither |x| nor max(x, 50) passes for x.
_SAMPLE_RANGES = [(0, 1), (1, 9), (100, 200), (-1, 0), (-9, 9), (-9, 9), (-200, -100)]
# A sum or an integral that is left standing is an unknown too, since it may only repeat the question.
_UNKNOWNS = (sympy.Symbol, AppliedUndef, sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit, sympy.Derivative)

_DECIMAL = re.compile(r"([-+]?)(\d+(?:\.\d+)?)(?:[eE]([-+]?\d{1,4})| ?\\cdot ?10\^\{([-+]?\d{1,4})\})?")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d^])")
# The parser would give these a wrong value: it joins 3 4, drops a numeral's base and reads a word as a product.
_UNREADABLE = re.compile(r"\d \d|\d ?_|\\text|(?<![\\a-zA-Z])[a-zA-Z]{6}|!!|\\gcd|\\lcm|[=<>≤≥≠≈∈%]")


def equal(first: str, second: str) -> bool:
    """Whether two formulas have the same value. One that cannot be evaluated equals nothing."""
    pairs = list(_paired_values(first, second))
    if pairs and all(_is_close(one, other) for one, other in pairs):
        return True
    return bool(pairs) and (_is_rounded(first, pairs) or _is_rounded(second, [pair[::-1] for pair in pairs]))


def constant_ratio(first: str, second: str) -> sympy.Expr | None:
    """The real factor by which two formulas in some variables differ, if there is one."""
    pairs = list(_paired_values(first, second))
    ratios = [(one / other).expand() for one, other in pairs if other != 0]
    if len({one for one, _ in pairs}) < 2 or not ratios or not ratios[0].is_real or ratios[0] == 0:
        return None
    return ratios[0] if all(_is_close(ratio, ratios[0]) for ratio in ratios) else None


def _is_close(one: sympy.Expr, other: sympy.Expr) -> bool:
    return one == other or _sum([one, -other]) == 0


def _is_rounded(text: str, pairs: list[tuple[sympy.Expr, sympy.Expr]]) -> bool:
    """Whether a long decimal is the rounded value of a number that no decimal can spell, such as 1/3."""
    decimal, (value, exact) = _decimal(text), pairs[0]
    if decimal is None or len(set(pairs)) > 1 or not exact.is_real:
        return False
    _, digits, exponent = decimal.as_tuple()
    has_finite_expansion = exact.is_Rational and pow(10, exact.q.bit_length(), exact.q) == 0
    if has_finite_expansion or min(len(digits), -int(exponent)) < _FEWEST_ROUNDED_DIGITS:
        return False
    # The last digits that a program prints of a float may be off.
    return bool(abs(value - exact) <= max(sympy.Integer(10) ** exponent / 2, abs(exact) / 10**15))


def _paired_values(first: str, second: str) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """The values of the two formulas at each sample point at which both are defined."""
    for (lowest, _), one, other in zip(_SAMPLE_RANGES, _values(first), _values(second), strict=True):
        if one is None or other is None:
            continue
        # Roots and logarithms of negative numbers would tell apart what is equal wherever it is real.
        if lowest >= 0 or not (one.has(sympy.I) or other.has(sympy.I)):
            yield one, other


@lru_cache(maxsize=1024)
def _values(text: str) -> list[sympy.Expr | None]:
    formula = _parse(text)
    if formula is None:
        return [None] * len(_SAMPLE_RANGES)
    if formula.is_Rational:
        return [formula] * len(_SAMPLE_RANGES)
    return [_value_or_none(formula, sample) for sample in range(len(_SAMPLE_RANGES))]


def _decimal(text: str) -> Decimal | None:
    number = _DECIMAL.fullmatch(_without_thousands(text))
    return Decimal(f"{number[1]}{number[2]}e{number[3] or number[4] or 0}") if number else None


def _without_thousands(text: str) -> str:
    return GROUPED_DIGITS.sub(lambda number: number[0].replace(",", ""), text)


def _parse(text: str) -> sympy.Expr | None:
    if (decimal := _decimal(text)) is not None:
        return sympy.Rational(*decimal.as_integer_ratio())
    text = _for_parser(text)
    if _UNREADABLE.search(text) or text.count("|") > 4:
        return None
    try:
        with sympy.evaluate(False):
            config = ConversionConfig(lowercase_symbols=False)
            formula = latex2sympy(text, normalization_config=None, conversion_config=config)
    except Exception:  # the parser raises this very class for a syntax error
        return None
    return formula if isinstance(formula, sympy.Expr) else None


def _for_parser(text: str) -> str:
    """Rewrite the notations that the LaTeX parser would misread."""
    text = re.sub(r"\\text\{ ?([a-zA-Z]) ?\}", r" \1", _without_thousands(text))
    text = re.sub(r"(\d+)\.(\d*)\\(?:overline|bar|dot) ?\{?(\d+)\}?", _repeating_decimal, text)
    text = _MIXED_NUMBER.sub(_mixed_number, text)
    text = re.sub(r"(\d+(?:\.\d+)?)°", r"(\1 \\pi/180)", text)
    text = re.sub(r"(\d+(?:\.\d+)?) ?%", r"(\1/100)", text)
    text = text.replace(r"\gamma", r"\alpha_{gamma}")  # a variable, and not the gamma function
    text = re.sub(r"(?<![\\a-zA-Z])([a-eh-z]) ?\(", r"\1 \\cdot (", text)  # only f and g name functions
    text = text.replace("^{T}", "^{(T)}")  # a power, and not a transpose
    if not re.search(r"\\int|\\frac\{d[^+-]*\}\{d", text):  # elsewhere, dx is a product
        text = re.sub(r"(\\[a-zA-Z]+|_\{[^{}]*\})|d(?= ?[a-zA-Z\\])", lambda d: d[1] or "{d}", text)
    text = re.sub(r"(\\(?:ln|sin|cos|tan))(?!h) ?(\w+) ?(?=\\cdot)", r"\1(\2)", text)  # its argument ends at the dot
    # Where a bar may both open and close, the parser tries every pairing.
    text = re.sub(r"\|([^|]*[^-+/|( ]) ?\|", r"\\lvert \1 \\rvert ", text)
    # It takes any integer before a rational number for a mixed number, so that 2(3) is 5, but leaves decimals alone.
    return re.sub(r"(?<![\d.])(?<!\^\{-)0*(\d+)(?![\d.])", r"\1.0", text)


def _repeating_decimal(number: re.Match[str]) -> str:
    whole, start, period = number.groups()
    numerator = int(whole + start + period) - int(whole + start)
    return f"({numerator}/{'9' * len(period)}{'0' * len(start)})"


def _mixed_number(number: re.Match[str]) -> str:
    whole, numerator, denominator = filter(None, number.groups())
    return f"({whole}+{numerator}/{denominator})"


def _value_or_none(formula: sympy.Expr, sample: int) -> sympy.Expr | None:
    try:
        return _value(formula, sample)
    except (ArithmeticError, AttributeError, TypeError, ValueError, RecursionError):  # a part is no number
        return None


def _value(node: sympy.Expr, sample: int) -> sympy.Expr:
    if node.is_Float:
        return sympy.Rational(*Decimal(str(node)).as_integer_ratio())
    if node.is_Symbol and node.name == "i":
        return sympy.I
    if isinstance(node, _UNKNOWNS):
        lowest, highest = _SAMPLE_RANGES[sample]
        share = sympy.Rational(random.Random(f"{sympy.srepr(node)} {sample}").randrange(1, 100_003), 100_003)
        return lowest + share * (highest - lowest)
    arguments = [_value(argument, sample) for argument in node.args]
    if node.is_Add:
        value = _sum(arguments)
    elif node.is_Pow:
        is_even_root = arguments[1].is_Rational and arguments[1].q % 2 == 0
        if is_even_root and arguments[0].is_negative and node.free_symbols and _SAMPLE_RANGES[sample][0] < 0:
            raise ArithmeticError("the root is not real, though a product of two such roots would be")
        value = _power(*arguments)
    elif node.is_Mul:
        value = sympy.Mul(*arguments)
    else:
        value = _apply(node, arguments)
    if not value.is_Rational:
        value = value.evalf(_DIGITS).expand()
    if not value.is_number or value.has(sympy.nan, sympy.zoo, sympy.AccumBounds):
        raise ArithmeticError(f"{node.func} has no value here")
    return value


def _sum(terms: list[sympy.Expr]) -> sympy.Expr:
    return _without_rounding_error(sympy.Add(*terms), terms)


def _without_rounding_error(value: sympy.Expr, inputs: list[sympy.Expr]) -> sympy.Expr:
    if value.has(sympy.Float) and value.is_finite and _size(value) <= _ROUNDING_ERROR * max(map(_size, inputs)):
        return sympy.S.Zero
    return value


def _size(value: sympy.Expr) -> sympy.Expr:
    return max(map(abs, value.as_real_imag()))


def _power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    bits = max(base.p.bit_length(), base.q.bit_length()) if base.is_Rational else _bits_of_size(base)
    if base not in (-1, 0, 1) and _size(exponent) * bits > _MOST_BITS:
        raise OverflowError("the power is too large")
    if base.is_Rational and exponent.is_Integer:
        return base**exponent
    if base.is_negative and exponent.is_Rational and exponent.q % 2:  # the real root
        return (-1) ** (exponent.p % 2) * _power(-base, exponent)
    return sympy.Pow(base.evalf(_DIGITS), exponent.evalf(_DIGITS), evaluate=False)


def _bits_of_size(value: sympy.Expr) -> int:
    return int(abs(sympy.log(_size(value).evalf(), 2.0))) + 1


def _apply(function: sympy.Expr, arguments: list[sympy.Expr]) -> sympy.Expr:
    if not arguments:
        return function
    takes_any_size = isinstance(function, sympy.log | sympy.Abs | sympy.floor | sympy.ceiling | sympy.Min | sympy.Max)
    if not takes_any_size and max(map(_size, arguments)) > _LARGEST_ARGUMENT:
        raise OverflowError("the argument is too large")
    if isinstance(function, sympy.UnevaluatedExpr):
        return arguments[0]
    value = function.func(*arguments)
    return _without_rounding_error(value, arguments) if isinstance(function, TrigonometricFunction) else value

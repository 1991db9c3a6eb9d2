"""Whether two quantities are the same. math-verify parses them, and compares all but numbers.

Its own comparison of numbers is to six decimal places, under which 1.6e-19 is 0.
"""

import functools
import itertools
import logging
import re
import threading
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from typing import Any

from grpo.rewards.units import Quantity

SIGNIFICANT_DIGITS = 6  # to which a decimal must agree
EXACT_DIGITS = 60  # to which exact expressions, such as roots, are evaluated
DEEPEST_NESTING = 16  # of brackets; the parser's time grows fast with it
SECONDS = 5  # for one comparison

_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:[, ]\d{3})+(?![\d,])")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,5})?")
_INTEGER = re.compile(r"[-+]?\d+(?:\.0*)?")
_SCIENTIFIC = re.compile(r"(?<![\d.])(\d+(?:\.\d*)?)[eE]([-+]?\d+)")
_OPERATION = re.compile(r"[\w)}!] ?(?:[-+*/\u00d7\u00f7\u00b7]|\\times|\\cdot|\\div)|[\d)] ?\(|\d ?x ?\d")
# A time, a ratio of three or more, and digits in another base. The parser would divide, or drop the base.
_MISREAD = re.compile(r"\d{1,2}:[0-5]\d|\d+(?: ?: ?\d+){2,}|[\dA-F]+_\{?\d+\}?")


def is_equal(truth: Quantity, given: Quantity) -> bool:
    if truth.unit and given.unit and truth.unit != given.unit:
        return False
    expected = _ungrouped(truth.latex)
    found = _ungrouped(given.latex)
    if "=" not in expected and "," not in found:
        *before, last = re.split(r"(?<![<>!])=", found)
        if before and not _is_an_equation(before[-1]):
            found = last.strip()  # "x = 36 + 11 = 47"
    if re.search(r"\d \d", found) and not re.search(r"\d \d+/\d", found):
        return False  # the parser would add them, as a mixed number
    if _INTEGER.fullmatch(re.sub(r"\A\w+ ?= ?", "", expected)) and (_is_left_undone(found) or "=" in found):
        return "=" in expected and _is_same_text(expected, found) and not _is_left_undone(found)
    if _MISREAD.fullmatch(expected):
        return _is_same_spelling(expected, found)
    expected, found = _with_capitals_apart(expected, found)
    return any(_is_same_text(*pair) for pair in _readings_of_percent(expected, found))


def _is_an_equation(left_side: str) -> bool:
    """As x^2 + y^2 = 1 is, and neither x = 1 nor f(2) = 1."""
    variables = re.sub(r"\\[a-zA-Z]+(?:\{[A-Za-z ]+\})?|[A-Za-z]\w*\([^()]*\)|_\{[^{}]*\}", "", left_side)
    return bool(re.search(r"[A-Za-z]\^\{?\d\}? ?[-+]|\d[xyz]\b ?[-+]", variables))


def _is_same_spelling(expected: str, found: str) -> bool:
    """The base may be left out."""
    expected, found = (re.sub(r"[{} ]", "", text).lstrip("0") for text in (expected, found))
    return found in (expected, expected.partition("_")[0])


def _with_capitals_apart(expected: str, found: str) -> tuple[str, str]:
    """The parser takes M for m. That stays so unless the answer has both."""
    letters = set(re.sub(r"\\[a-zA-Z]+|\\text\{[^{}]*\}", "", expected))
    capitals = "".join(letter for letter in letters if letter.isupper() and letter.lower() in letters)

    def renamed(text: str) -> str:
        return re.sub(rf"\\[a-zA-Z]+|([{capitals}])(?!_)", lambda match: match[0] + "_{9}" * bool(match[1]), text)

    return (renamed(expected), renamed(found)) if capitals else (expected, found)


def _ungrouped(latex: str) -> str:
    """1,200 is a number, but for in a tuple or an interval."""
    if re.fullmatch(r"[(\[].*[)\]]", latex):
        return latex
    return _GROUPED.sub(lambda match: re.sub("[, ]", "", match[0]), latex)


def _is_left_undone(latex: str) -> bool:
    """The parser would do the sum, and so pay for a completion that only repeats the question."""
    return bool(_OPERATION.search(_SCIENTIFIC.sub("1", latex.rpartition("=")[2])))


def _readings_of_percent(expected: str, found: str) -> list[tuple[str, str]]:
    """Where only one says 25%, the other may say 25 or 0.25."""
    pairs = [(expected.removesuffix("\\%"), found.removesuffix("\\%"))]
    if expected.endswith("\\%") != found.endswith("\\%") and not (_INTEGER.fullmatch(expected) and float(expected) > 1):
        pairs.append((_as_share(expected), _as_share(found)))
    return pairs


def _as_share(latex: str) -> str:
    number = latex.removesuffix("\\%")
    if number == latex:
        return latex
    if _DECIMAL.fullmatch(number):
        return format(Decimal(number).scaleb(-2), "f")
    return f"\\frac{{{number}}}{{100}}"


def _is_same_text(expected: str, found: str) -> bool:
    if _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(found):
        if _INTEGER.fullmatch(expected):
            return Decimal(expected) == Decimal(found)
        return _agree(Decimal(expected), Decimal(found))
    if expected.replace(" ", "") == found.replace(" ", ""):
        return True
    if max(itertools.accumulate((sign in "{([") - (sign in "})]") for sign in found), default=0) > DEEPEST_NESTING:
        return False
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other can take the limit's signal
    try:
        return bool(timeout(SECONDS if is_main_thread else None)(_parse_and_compare)(expected, found))
    except (Exception, TimeoutException):  # sympy's errors have no common base
        return False


def _agree(one: Decimal, other: Decimal) -> bool:
    """Whether both are rounded or both are cut off: 0.666667 and 0.666666 each agree with 2/3."""
    contexts = [Context(SIGNIFICANT_DIGITS, rounding) for rounding in (ROUND_HALF_UP, ROUND_DOWN)]
    return any(context.plus(one) == context.plus(other) for context in contexts)


def _parse_and_compare(expected: str, found: str) -> bool:
    one = parsed(expected)
    other = parsed(found)
    return one is not None and other is not None and _is_same(one, other)


@functools.lru_cache(maxsize=256)
def parsed(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    latex = _SCIENTIFIC.sub(lambda match: f"({Decimal(match[1]) + Decimal('0.0')} \\times 10^{{{match[2]}}})", latex)
    keeping_units = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=keeping_units)
    results = parse(f"\\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=None)
    return results[0] if results else None


def _is_same(expected: Any, found: Any) -> bool:
    import sympy

    if isinstance(expected, sympy.Eq) and expected.lhs.is_Symbol and not isinstance(found, sympy.Eq):
        expected = expected.rhs
    if isinstance(expected, sympy.Expr) and isinstance(found, sympy.Expr) and not expected.is_Matrix:
        return _is_same_expression(expected, found)
    if not expected.has(sympy.Float) and not found.has(sympy.Float):
        return _verified(expected, found)
    return _has_same_parts(expected, found) or _verified(_exact(expected), _exact(found))


def _has_same_parts(expected: Any, found: Any) -> bool:
    import sympy

    if type(expected) is not type(found):
        return False
    if isinstance(expected, sympy.MatrixBase):
        return expected.shape == found.shape and all(map(_is_same, expected, found))
    if len(expected.args) != len(found.args) or not expected.args:
        return False
    return all(one == other or _is_same(one, other) for one, other in zip(expected.args, found.args, strict=True))


def _is_same_expression(expected: Any, found: Any) -> bool:
    import sympy

    has_decimals = expected.has(sympy.Float) or found.has(sympy.Float)
    expected = _exact(expected)
    found = _exact(found)
    symbols = sorted(expected.free_symbols | found.free_symbols, key=str)
    for scale in (7, 11) if symbols else (1,):
        point = {symbol: sympy.Rational(3 + 2 * place, scale) for place, symbol in enumerate(symbols)}
        values = [expression.subs(point).evalf(EXACT_DIGITS) for expression in (expected, found)]
        if not all(value.is_number and value.is_finite for value in values):
            return _verified(expected, found)
        if not _are_close(values[0], values[1], roughly=has_decimals and not expected.is_Integer):
            return False
    if symbols:
        return has_decimals or _verified(expected, found)
    one = expected.doit()
    other = found.doit()
    return has_decimals or not (one.is_Rational and other.is_Rational) or bool(one == other)


def _are_close(one: Any, other: Any, roughly: bool) -> bool:
    if not roughly:
        return bool(abs(one - other) <= abs(one) / 10 ** (EXACT_DIGITS - 10))
    parts = zip(one.as_real_imag(), other.as_real_imag(), strict=True)
    return all(_agree(Decimal(str(first)), Decimal(str(second))) for first, second in parts)


def _exact(expression: Any) -> Any:
    import sympy

    return expression.xreplace({number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)})


def _verified(expected: Any, found: Any) -> bool:
    from math_verify import verify

    return bool(verify(expected, found, allow_set_relation_comp=True, timeout_seconds=None))

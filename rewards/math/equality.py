"""Whether two answers are the same mathematics."""

import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import product, starmap
from typing import Any

from .reading import DOLLAR, Part

SYMPY_SECONDS = 5
_ROUNDED_DIGITS, _FLOAT_DIGITS = 6, 15
_COLLECTION = re.compile(r"^\\?[(\[{]|\\pm|\\mp|\\cup|[<>]|\\[lg]e")


def same_answer(given: list[Part], expected: list[Part]) -> bool:
    """Compare two answers. The parts' order counts only where it tells variables apart."""
    if len(given) == len(expected):
        variables = {part.name.partition("_")[0] for part in expected}  # x_1 and x_2 are roots
        if len(variables) > 1 and not any(part.name for part in given):
            return all(map(_same_part, given, expected))
        left = list(given)
        for wanted in expected:
            likeliest = sorted(left, key=lambda part: part.text != wanted.text)
            if (match := next((p for p in likeliest if _same_part(p, wanted)), None)) is None:
                return False
            left.remove(match)
        return True
    if not given or not expected:
        return False
    if 1 in (len(given), len(expected)) and all(starmap(_same_part, product(given, expected))):
        return True  # one value in several forms
    # One part may hold several values, as `\pm 2`, `\{2, -2\}` and `(2, -2)` do.
    if any(_COLLECTION.search(part.text) for part in min(given, expected, key=len)):
        return _same_formula(*(", ".join(map(_latex, side)) for side in (given, expected)))
    return False


def _same_part(given: Part, expected: Part) -> bool:
    if expected.kind == "words":
        spellings = (given.text, given.choice)
        return _squeezed(expected.text).casefold() in (_squeezed(s).casefold() for s in spellings)
    if given.kind == "words" and expected.choice:
        return given.text == expected.choice.casefold()
    names = {part.name.partition("_")[0] for part in (given, expected)}
    if len(names - {""}) > 1:
        return _same_formula(_latex(given), _latex(expected))  # `y = x` is also `x = y`
    if (ratio := given.unit.ratio_to(expected.unit)) is None:
        return False
    kinds = {given.kind, expected.kind}
    if "digits" in kinds:  # the question names the base, so either side may leave it out
        is_one_base = given.base == expected.base or None in (given.base, expected.base)
        return is_one_base and given.text == expected.text
    if kinds == {"time"}:
        return given.text == expected.text
    ratios = [ratio]
    if given.unit.is_percent and not expected.unit.factors:  # 25% is both 25 and 0.25
        ratios.append(Fraction(1, 100))
    if expected.unit.is_percent and not given.unit.factors:
        ratios.append(Fraction(100))
    if kinds == {"number"}:
        return any(_same_number(given, expected, r) for r in ratios)
    if _squeezed(given.text + given.unit.text) == _squeezed(expected.text + expected.unit.text):
        return True
    if "prose" in kinds:
        return False
    if "=" in given.text + expected.text:
        return _same_formula(_latex(given), _latex(expected))
    given, expected = replace(given, name=""), replace(expected, name="")
    scaled = (_latex(given) if r == 1 else f"({r}) \\cdot ({_latex(given)})" for r in ratios)
    return any(_same_formula(formula, _latex(expected)) for formula in scaled)


def _squeezed(text: str) -> str:
    return re.sub(r"\s|\\text\{([^{}]*)\}", lambda found: (found[1] or "").replace(" ", ""), text)


def _same_number(given: Part, expected: Part, ratio: Fraction) -> bool:
    """Compare exactly, except that a long decimal stands for a fraction that rounds to it, and that
    a float's last digits are noise. `ratio` converts the given unit to the expected one."""
    assert given.value is not None and expected.value is not None
    difference = abs(given.value * ratio - expected.value)
    for rounded, other in ((given, expected), (expected, given)):
        if difference and "." in rounded.text:
            _, digits, exponent = Decimal(rounded.text).as_tuple()
            if len(digits) >= _FLOAT_DIGITS:
                return difference <= abs(expected.value) / 10 ** (_FLOAT_DIGITS - 1)
            if len(digits) >= _ROUNDED_DIGITS and "/" in other.text:
                return difference <= Fraction(10) ** int(exponent) / 2
    return not difference


def _latex(part: Part) -> str:
    text = part.text.replace(DOLLAR, "").replace("%", "\\%")
    if part.kind == "number" and ("e" in text or part.unit.magnitude != 1):
        text = str(part.value)
    # LaTeX would read the `e` of `3e8` as Euler's number.
    text = re.sub(r"(?<![\w.^])(\d+\.\d+|\d+(?=e\d))e([+-]?\d+)", r"(\1 \\cdot 10^{\2})", text)
    return f"{part.name} = {text}" if part.name else text


def _same_formula(given: str, expected: str) -> bool:
    """Compare two LaTeX formulas with SymPy and math-verify, within a time limit."""
    if _squeezed(given) == _squeezed(expected):
        return True
    from math_verify import verify  # a second's import, which plain numbers never need
    from math_verify.errors import TimeoutException

    ours, theirs = _parsed(given), _parsed(expected)
    try:
        with _time_limit():
            verdict = _by_value(ours[0], theirs[0]) if ours and theirs else None
    except TimeoutException:
        return False
    except Exception:  # SymPy raises anything for what it cannot evaluate
        verdict = None
    if verdict is not None:
        return verdict
    # math-verify rounds to six places, to which all small numbers are equal.
    zeros = max(map(len, re.findall(r"(?<![1-9])0\.(0+)", f"{given} {expected}")), default=0)
    zeros += max(map(int, re.findall(r"10\^\{-(\d{1,3})\}", f"{given} {expected}")), default=0)
    with _time_limit():
        return verify(theirs, ours, _ROUNDED_DIGITS + zeros, 15 + zeros, timeout_seconds=None)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Raise math-verify's timeout after each `SYMPY_SECONDS` of CPU time. Its own alarm would also
    count the time in which the job was suspended, and call a right answer wrong."""
    from math_verify.errors import TimeoutException

    def expire(*_: object) -> None:
        raise TimeoutException

    for name in ("grader", "parser"):  # they warn that their alarm is off
        logging.getLogger(f"math_verify.{name}").setLevel(logging.ERROR)
    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, SYMPY_SECONDS, SYMPY_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@lru_cache(maxsize=256)
def _parsed(latex: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Units are gone by now, and it would take the `t` of `2t` for one.
    rules = replace(LatexExtractionConfig().normalization_config, units=False)
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=rules)
    boxed = f"\\boxed{{{latex}}}"
    with _time_limit():
        return parse(boxed, [config], extraction_mode="first_match", parsing_timeout=None)


def _by_value(given: Any, expected: Any) -> bool | None:
    """Settle two cases that math-verify gets wrong, and return None for the rest. Tiny constants
    are not all equal, and roots and logarithms need to agree only where they are real."""
    import sympy

    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (given, expected)):
        return None
    both = sympy.Tuple(given, expected)
    if not (symbols := sorted(both.free_symbols, key=str)):
        left, right = given.doit().evalf(30), expected.doit().evalf(30)
        return False if abs(left - right) > abs(right) / 10 ** (_ROUNDED_DIGITS - 1) else None
    has_roots = both.has(sympy.log) or any(not p.exp.is_integer for p in both.atoms(sympy.Pow))
    if not has_roots or both.has(sympy.floor, sympy.ceiling, sympy.Min, sympy.Max, sympy.Mod):
        return None
    agreed = 0
    for start, step in ((3, 4), (23, 9), (131, -8), (5003, 77), (-5, -2), (-97, 6), (-19, 42)):
        point = {s: sympy.Rational(start + step * i, 11) for i, s in enumerate(symbols)}
        left, right = (side.evalf(30, subs=point) for side in (given, expected))
        if left.is_real or right.is_real:
            if abs(left - right) > abs(right) / 10**20:
                return None
            agreed += 1
    return True if agreed >= 3 else None

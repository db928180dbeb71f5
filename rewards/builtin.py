"""`math` and `exact`. Each compares one completion with its row's answer."""

import re
from fractions import Fraction

_NUMBER = (
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+)?(?:/\d+)?"
    r"(?:e[+-]?\d{1,3}(?!\d))?"
)
# Small expressions whose last number is not their value.
_EXPRESSION = (
    r"-?\d*\\[dt]?frac\{[^{}]*\}\{[^{}]*\}|-?\d*\\sqrt\{[^{}]*\}|-?[\d.]{1,20}\^(?:\{[^{}]*\}|\d+)"
)


def exact(completion: str, answer: str) -> float:
    """1 if the completion is the answer, apart from white space at either end."""
    return float(completion.strip() == answer.strip())


def math(completion: str, answer: str) -> float:
    """1 if the final answer equals the row's: the last box, else what follows `####`, else the
    last number."""
    completion = completion.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    expected = _boxed(answer) or answer.rpartition("####")[2].strip()
    if (boxed := _boxed(completion)) is not None:
        return float(_equal(boxed, expected))
    _, marker, tail = completion.rpartition("####")
    if _number(expected) is None:
        return float(_equivalent(tail, expected))
    # Not where `#### 1. Add` is a heading in Markdown.
    marked = marker and re.match(rf"\s*((?>{_NUMBER}))(?![\^/]|\.\s+\w)", tail)
    answers = (
        [marked[1]]
        if marked
        else re.findall(f"{_EXPRESSION}|{_NUMBER}", _without_unit_powers(completion))
    )
    return float(bool(answers) and _equal(answers[-1], expected))


def _without_unit_powers(text: str) -> str:
    """`12 cm^2` ends in 12."""
    return re.sub(r"(?<=[a-z}])\^\{?\d\}?", "", text)


def _equal(given: str, expected: str) -> bool:
    if (left := _number(given)) is not None and (right := _number(expected)) is not None:
        return left == right
    return _equivalent(f"\\boxed{{{given}}}", expected)


def _equivalent(text: str, expected: str) -> bool:
    from math_verify import parse, verify  # a second's import, which plain numbers never need

    return bool(verify(parse(f"\\boxed{{{expected.strip('$')}}}"), parse(text)))


def _number(text: str) -> Fraction | None:
    if not re.fullmatch(_NUMBER, text.strip()):
        return None
    try:
        return Fraction(re.sub(r"[$,]", "", text))
    except (ValueError, ZeroDivisionError):
        return None


def _boxed(text: str) -> str | None:
    """The content of the last `\\boxed{...}` that is closed."""
    for box in reversed(list(re.finditer(r"\\boxed\s*\{", text))):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[box.end() : brace.start()]
    return None

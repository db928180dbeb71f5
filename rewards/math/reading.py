"""Reading the text of an answer as numbers, words and formulas. It needs no SymPy, so submission
can read the answer of every row."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import Literal

from .units import Unit, is_word, read_unit

LONGEST_ANSWER = 2000
DOLLAR = "\N{CURRENCY SIGN}"
"""What `tidy` makes of `\\$`, so that every `$` that is left may delimit a formula."""
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+(?!,?\d)|(?: \d{3})+(?!\d))"
_POWER_OF_TEN = r"10\s*(?:\^|\*\*)\s*(?:[{(]\s*[+-]?\d{1,3}\s*[})]|[+-]?\d{1,3}(?!\d))"
DECIMAL = (
    rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    rf"(?:[eE][+-]?\d{{1,3}}(?!\d)|\s*(?:\\times|\\cdot|[x*])\s*{_POWER_OF_TEN})?"
)
_FRACTION = re.compile(
    r"(?:(\d+)\s*(?=\\)|(\d+) +)?"
    r"(?:\\frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))|(\d+) ?/ ?(\d+))"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<![\w)])\*\*|\*\*(?![\w(])": "",  # bold, but no power
        r"\\(?:left|right)(?![a-z])\.?|\\displaystyle|\\!\s*": "",
        r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
        r"\\[dtc]frac": r"\\frac",
        r"\\(?:mathbf|boldsymbol)\s*\{([^{}]*)\}": r"\1",
        r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{": r"\\text{",
        r"(?<=\d)(?<!\b0)\{,\}(?=\d{3}(?!\d))": ",",
        r"(?<=\d)\{,\}(?=\d)": ".",
        r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree": "°",
        r"(?<=\d)\^\{?\\text\{(?:st|nd|rd|th)\}\}?": "",
        r"\\varnothing": r"\\emptyset",
        r"\\%": "%",
        r"\\\$": DOLLAR,
        r"√\s*(?:\(([^()]*)\)|(\d+|\w))": r"\\sqrt{\1\2}",
        r"(?<!\d)(\d+)\N{FRACTION SLASH}(\d+)": r"\\frac{\1}{\2}",
    }.items()
]
_SIGNS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "\\times "}
_SIGNS |= {"·": "\\cdot ", "π": "\\pi ", "∞": "\\infty ", "±": "\\pm ", "≈": "\\approx "}
_SIGNS |= {"≤": "\\le ", "≥": "\\ge ", "。": ". "} | {c: f" {c}" for c in "½⅓⅔¼¾⅕⅛"}
_SEPARATOR = re.compile(
    rf"(?<![\d.])(?<!\d,){_GROUPED}|((?:\s*(?:[,;]|\b(?:and|or)\b|\\text\{{\s*(?:and|or)\s*\}}))+)"
)
_SHORT = {"k": " thousand", "K": " thousand", "M": " million", "B": " billion"}
_CURRENCY = f"[{DOLLAR}€£¥₹]"
_BEFORE_UNIT = re.compile(r"(?:[\d})\]]|\\pi)(?=\s*(?:[^\W\d_]|[°%]|\\text|\\mu|\\Omega))")
_MOST_FACTORS = 16  # each power in a unit looks like the end of a value too
_NAME = r"(?:\\?[a-zA-Z]+|\\text\{[^{}]*\})(?:_\{?\w+\}?)?"


@dataclass(frozen=True)
class Part:
    """One value of an answer. `3, -4` has two, and the pair `(3, -4)` is one."""

    kind: Literal["number", "digits", "time", "words", "formula", "prose"]
    """`digits` is a number in a stated base, `words` a short text, and `prose` no answer at all."""
    text: str
    """The value as written, without its name and its unit."""
    value: Fraction | None = None
    """A number's exact value, multiplied by any magnitude such as `million`."""
    unit: Unit = field(default_factory=Unit)
    base: int | None = None
    name: str = ""
    """The `x` of `x = 3`."""
    choice: str = ""
    """The letter of `(C) 18`."""

    def __str__(self) -> str:
        kinds = {"digits": f"base-{self.base} number", "words": "text"}
        shown = f"{self.text} {self.unit.text}".strip()
        return f"the {kinds.get(self.kind, self.kind)} {shown}"


def tidy(text: str) -> str:
    """Give one spelling to what LaTeX, Markdown and Unicode can write in several ways."""
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
        signs = str.maketrans(_SIGNS)
        # In pieces, because normalizing takes quadratic time on a run of combining marks.
        pieces = re.findall(r"(?s).{1,500}", text.translate(signs))
        text = "".join(unicodedata.normalize("NFKC", piece) for piece in pieces).translate(signs)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def read(text: str) -> list[Part]:
    """Split a text that has been through `tidy` into its parts, and classify them."""
    text = without_delimiters(text)
    if len(text) > LONGEST_ANSWER:
        return [Part("prose", text)]
    if whole := re.fullmatch(r"\\text\{([^{}]*)\}", text):
        parts = read(whole[1])
        is_text = all(part.kind in ("words", "prose") or part.text.isalpha() for part in parts)
        return [_words(piece) for piece in _pieces(whole[1])] if is_text else parts
    return [_part(piece) for piece in _pieces(text)]


def without_delimiters(text: str) -> str:
    """Remove the marks that open and close formulas, spare white space and a final full stop."""
    text = re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text)
    return " ".join(text.split()).removesuffix(".").strip()


def _outside_brackets(text: str) -> list[bool]:
    """Say of each character whether it is outside all brackets, even mixed ones: `(0, 1]`."""
    depth, outside = 0, []
    for character in text:
        outside.append(depth <= 0)
        depth += (character in "([{") - (character in ")]}")
    return outside


def _pieces(text: str) -> Iterator[str]:
    """Split at commas, semicolons, "and" and "or", except inside brackets or `1,200`."""
    outside, start = _outside_brackets(text), 0
    for found in _SEPARATOR.finditer(text):
        if found[1] and outside[found.start()] and text[start : found.start()].strip():
            yield text[start : found.start()].strip()
            start = found.end()
    if rest := text[start:].strip():
        yield rest


def _part(text: str) -> Part:
    """Read one piece, with its choice's letter and its variable's name if it has them."""
    label = re.fullmatch(r"(?:\\text\{\s*\(([A-E])\)\s*\}|\(([A-E])\) )\s*(.+)", text)
    if label:
        return replace(_part(label[3]), choice=label[1] or label[2])
    text = re.sub(r"(?i)^(?:about|approximately|exactly|\\approx|\\text\{\w+: ?\})\s+", "", text)
    if named := re.fullmatch(rf"({_NAME})\s*(?:=|\\approx)\s*([^=]+)", text):
        return replace(_value(named[2]), name=named[1])
    return _value(text)


def _value(text: str) -> Part:
    """Read a literal, else a number or formula with a unit, else words, prose or a formula."""
    text = text.partition("\\approx")[0].strip() or text  # the exact value comes first
    text = re.sub(r"\\text\{([\d\s.,:()-]*)\}", r"\1", text).strip()
    text = re.sub(r"^\((-?[\d.]+)\)$", r"\1", text)
    if priced := re.fullmatch(rf"(-?)\s*({_CURRENCY})(?![-\s]*{_CURRENCY})\s*(.+)", text):
        amount = re.sub(r"\s*(?:\\text\{\s*)?([kKMB])\}?$", lambda m: _SHORT[m[1]], priced[3])
        part = _value(priced[1] + amount)
        dollars = read_unit(" dollars", True) if priced[2] == DOLLAR else None
        if dollars and not part.unit.factors:
            return replace(part, unit=replace(part.unit, factors=dollars.factors))
        return part
    if literal := _number(text) or _digits(text) or _time(text):
        return literal
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):  # degrees are then no unit of the answer
        text = re.sub(r"(?<![\d.])([\d.]+)°", r"(\\frac{\1 \\pi}{180})", text)
    outside = _outside_brackets(text)
    for end in list(_BEFORE_UNIT.finditer(text))[-_MOST_FACTORS:]:
        head, tail = text[: end.end()], text[end.end() :]
        if not outside[end.end()] or head.startswith("\\text") or _words_in(head):
            continue
        number = _number(head) or _digits(head)
        if unit := read_unit(tail, bool(number) and "\\frac" not in head):
            if number and number.value is not None:
                return replace(number, value=number.value * unit.magnitude, unit=unit)
            scaled = head if unit.magnitude == 1 else f"({head}) \\cdot {unit.magnitude}"
            return replace(number or Part("formula", scaled), unit=unit)
    plain = re.sub(r"\\text\{([^{}]*)\}", r"\1", text).strip()
    if re.fullmatch(r"\(?[A-E]\)?", plain):
        return _words(plain)
    is_letters = re.fullmatch(r"(?:[^\W\d_]|[ '-])+", plain) and "\\text" in text
    words = _words_in(text)
    if is_letters or (words and re.fullmatch(r"(?:[^\W\d_]|[ '-])+", text)):
        return _words(plain)
    is_prose = len(words) > 1 or any(len(word) > 3 or word.istitle() for word in words)
    return Part("prose" if is_prose else "formula", text.replace("°", "^\\circ"))


def _words_in(text: str) -> list[str]:
    """Return the words outside LaTeX's commands and braces. A function's name is no word."""
    bare = re.sub(r"\\[a-zA-Z]+|\{[^{}]*\}|sqrt|(?:arc)?(?:sin|cos|tan)\b|\b(?:log|inf)", "0", text)
    words = re.findall(r"(?<![^\s-])[^\W\d_]+(?![^\s,.:!?'-])", bare)
    return list(filter(is_word, words))


def _words(text: str) -> Part:
    return Part("words", " ".join(text.strip("().!\"' ").casefold().split()))


def _number(text: str) -> Part | None:
    """Read a decimal, a repeating decimal or a fraction, which may be mixed."""
    sign, size = re.fullmatch(r"([+-]?)\s*(.*)", text).groups()  # type: ignore[union-attr]
    sign = sign.strip("+")
    if re.fullmatch(DECIMAL, size):
        written = re.sub(r"(?:\\times|\\cdot|[x*])\s*10\s*(?:\^|\*\*)", "e", size)
        written = sign + re.sub(r"[\s,{}()]", "", written)
        return Part("number", written, Fraction(Decimal(written)))
    if found := re.fullmatch(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", size):
        shift, period = 10 ** len(found[2]), 10 ** len(found[3]) - 1
        value = (int(f"0{found[1]}{found[2]}") + Fraction(int(found[3]), period)) / shift
        return Part("number", f"{sign}{value}", -value if sign else value)
    if found := _FRACTION.fullmatch(size):
        *whole, above, below = (int(group) for group in found.groups() if group)
        if below:
            value = (sum(whole) + Fraction(above, below)) * (-1 if sign else 1)
            return Part("number", str(value), value)
    return None


def _digits(text: str) -> Part | None:
    """Read a number with its base, as in `101_2`, `101 (base 2)` and `0b101`."""
    if prefixed := re.fullmatch(r"0(?:b([01]+)|x([\da-fA-F]+))", text):
        return Part("digits", (prefixed[1] or prefixed[2]).upper(), base=2 if prefixed[1] else 16)
    plain = re.sub(r"\\text\{([^{}]*)\}", r" \1", text)
    digits = r"\(?(-?(?:\d|[A-F][\dA-F])[\dA-F.]*)\)?"
    found = re.fullmatch(rf"{digits}\s*(?:_\s*\{{?|\(?(?:in )?base)\s*(\d\d?)[}})]?", plain.strip())
    return Part("digits", found[1].lstrip("0") or "0", base=int(found[2])) if found else None


def _time(text: str) -> Part | None:
    """Read a time of day. Its "am" or "pm" becomes a unit, so that an answer may leave it out."""
    plain = re.sub(r"\\text|[{}.\s]", "", text).lower()
    found = re.fullmatch(r"0?([12]?\d:[0-5]\d)([ap]m)?", plain)
    if not found:
        return None
    half = frozenset([(found[2], Fraction(1), 1)] if found[2] else [])
    return Part("time", found[1], unit=Unit(found[2] or "", factors=half))

"""What follows a number in an answer: a magnitude such as `million`, and a unit."""

import re
import string
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

MAGNITUDES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
MAGNITUDES |= {"crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
MAGNITUDES |= {"万": 10**4, "亿": 10**8}

# For each quantity, the size of each unit, and its spellings.
_SIZES = {
    "length": {
        "1": "m meter metre",
        "1e-9": "nm nanometer nanometre",
        "1e-6": "μm micrometer micrometre micron",
        "1e-3": "mm millimeter millimetre",
        "1e-2": "cm centimeter centimetre",
        "1e3": "km kilometer kilometre",
        "0.0254": "in inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yard",
        "1609.344": "mi mile",
    },
    "mass": {
        "1": "g gram",
        "1e-3": "mg milligram",
        "1e3": "kg kilogram",
        "453.59237": "lb pound",
        "28.349523125": "oz ounce",
    },
    "time": {
        "1": "s sec second",
        "1e-3": "ms millisecond",
        "60": "min minute",
        "3600": "h hr hour",
        "86400": "day",
        "604800": "week",
    },
    "calendar": {"1": "month", "12": "yr year"},
    "volume": {"1": "L liter litre", "1e-3": "mL ml milliliter millilitre"},
    "money": {"1": "dollar usd", "1e-2": "cent"},
    "energy": {"1": "J joule", "1e3": "kJ kilojoule"},
    "power": {"1": "W watt", "1e3": "kW kilowatt"},
    "frequency": {"1": "Hz hertz", "1e3": "kHz", "1e6": "MHz", "1e9": "GHz"},
    "pressure": {"1": "Pa pascal", "1e3": "kPa", "1e6": "MPa"},
    "force": {"1": "N newton", "1e3": "kN"},
    "voltage": {"1": "V volt"},
    "electronvolt": {"1": "eV", "1e3": "keV", "1e6": "MeV"},
    "kelvin": {"1": "K kelvin"},
    "degree": {"1": "° deg degree"},
    "radian": {"1": "rad radian"},
    "percent": {"1": "% percent pct"},
}
_KNOWN = {
    name: (quantity, Fraction(size))
    for quantity, sizes in _SIZES.items()
    for size, names in sizes.items()
    for name in names.split()
}
_SPELT_OUT = {
    r"\bmph\b": "mi/h",
    r"\bkm?ph\b": "km/h",
    r"\bper cent\b": "%",
    r"(?<=°)\s*C\b": " celsius",
    r"(?<=°)\s*F\b": " fahrenheit",
    r"\\mu\s*": "μ",
    r"\\Omega": "ohm",
    r"\\cdot": " ",
}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# Repeated words, as in `square square ... km`, would make numbers too long to work with.
_HIGHEST_POWER, _LARGEST_MAGNITUDE = 9, 10**100
# These change or hedge the number before them, so they cannot be dropped as a unit can.
_NO_UNIT = re.compile(
    r"(?i)or|not|no|maybe|perhaps|least|most|than|plus|minus|over|factorial|squared|cubed|root|pi"
    r"|sqrt|sin|cos|tan|cot|log|ln|exp|mod|half|halves|(third|fourth|fifth|tenth|\w+[dn]th)s?|[ei]"
)
_TOKEN = re.compile(r"\s*(?:(/|per\b)|([^\W\d_]+(?:-[a-z]{3,})?|[°%])\.?(?:\s*\^\{?(-?\d)\}?)?)")


@dataclass(frozen=True)
class Unit:
    """A product of powers of simple units, such as `km/h`, with a magnitude such as `million`."""

    text: str = ""
    magnitude: int = 1
    factors: frozenset[tuple[str, Fraction, int]] = frozenset()
    """Each factor's quantity, size and power. An unknown word is a separate quantity."""

    @property
    def is_percent(self) -> bool:
        return ("percent", 1, 1) in self.factors

    def ratio_to(self, other: "Unit") -> Fraction | None:
        """Return how many of `other` make one of this unit, or None if they measure different
        things.

        An answer may leave its unit out, or a part of it, as in `dollars` for `dollars a day`.
        """
        if self.factors <= other.factors or other.factors <= self.factors:
            return Fraction(1)
        ratio, powers = Fraction(1), Counter[str]()
        for sign, unit in ((1, self), (-1, other)):
            for quantity, size, power in unit.factors:
                ratio *= size ** (sign * power)
                powers[quantity] += sign * power
        return None if any(powers.values()) else ratio


def is_word(letters: str) -> bool:
    """Return whether letters outside `\\text` are a word, and no product such as `abc`."""
    letters = letters.lower()
    if len(letters) < 3:
        return (
            letters in ("no", "on", "up", "is", "of", "it", "he", "we", "so")
            or not letters.isascii()
        )
    return bool(re.search("[aeiou]|[^\0-\x7f]", letters)) and letters not in string.ascii_lowercase


def read_unit(text: str, follows_number: bool) -> Unit | None:
    """Read the text as a unit, or return None if it is none.

    Short symbols outside `\\text` may be variables, so they count only after a plain number, and a
    single letter only after a space.
    """
    if re.fullmatch(r"[a-zA-Z](\^.*)?", text):
        return None
    if "\\text" not in text and (first := re.match(r"\s*([a-zA-Z]+)", text)):
        is_symbol = follows_number and (first[1] in _KNOWN or first[1] in ("mph", "sq", "bn"))
        if not is_symbol and not (is_word(first[1]) and text[0] == " "):
            return None
    text = re.sub(r"\\text\{([^{}]*)\}", r" \1", text).strip()
    spelt = text
    for pattern, replacement in _SPELT_OUT.items():
        spelt = re.sub(pattern, replacement, spelt)
    spelt = re.sub(r"([a-z]{2,})\s+(squared|cubed)\b", _as_power, spelt)
    magnitude, factors, power, position = 1, set[tuple[str, Fraction, int]](), 1, 0
    while position < len(spelt):
        if not (token := _TOKEN.match(spelt, position)) or _NO_UNIT.fullmatch(token[2] or ""):
            return None
        position, word = token.end(), token[2] or ""
        singular = word.lower().removesuffix("s") if len(word) > 2 else word
        if token[1]:
            power = -1
        elif singular in MAGNITUDES and not factors:
            magnitude *= MAGNITUDES[singular]
        elif singular in _POWERS and position < len(spelt):
            power *= _POWERS[singular]
        elif singular != "unit":
            known = _KNOWN.get(word) or _KNOWN.get(word.lower()) or _KNOWN.get(singular)
            if not known and len(word) == 1 and word.islower() and not factors:
                return None
            factors.add((*(known or (singular, Fraction(1))), power * int(token[3] or 1)))
            power = 1
        if abs(power) > _HIGHEST_POWER or magnitude > _LARGEST_MAGNITUDE:
            return None
    return Unit(" ".join(text.split()), magnitude, frozenset(factors))


def _as_power(found: re.Match[str]) -> str:
    return f"{found[1]}^{2 if found[2] == 'squared' else 3}"

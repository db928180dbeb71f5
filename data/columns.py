"""Finding a column, whatever the letter case of its name."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..config.errors import BadInput


def fold(name: str) -> str:
    return name.strip().casefold()


def spelling(names: Iterable[str], wanted: str) -> str | None:
    """The one of `names` that is meant."""
    if wanted in names:
        return wanted
    folded = fold(wanted)
    found = [name for name in names if fold(name) == folded]
    if len(found) > 1:
        raise BadInput(f"both {found[0]!r} and {found[1]!r} could be the column {wanted!r}")
    return found[0] if found else None


def look_up(row: dict[str, Any], key: str) -> Any:
    """`a.b` is the field b of the column a. Raises KeyError."""
    if (name := spelling(row, key)) is not None:
        return row[name]
    outer, dot, inner = key.partition(".")
    if dot and isinstance(value := look_up(row, outer), dict):
        return look_up(value, inner)
    raise KeyError(key)


def optional(row: dict[str, Any], key: str) -> Any:
    """As `look_up`, but None where there is no such column."""
    with suppress(KeyError):
        return look_up(row, key)


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


class Columns(dict[str, Any]):
    """A row as a transform gets it."""

    def __missing__(self, key: str) -> Any:
        if (name := spelling(self, key)) is None:
            raise KeyError(f"{key}; the row has {', '.join(self)}")
        return self[name]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(spelling(self, key) or key, default)

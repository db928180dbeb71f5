"""Finding a row's column, whatever the letter case of its name and the spaces around it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..config.errors import BadInput


def fold(name: str) -> str:
    """Return the form in which column names are compared."""
    return name.strip().casefold()


def spelling(names: Iterable[str], wanted: str) -> str | None:
    """Return the one of `names` that `wanted` means, or None. An exact match comes first."""
    if wanted in names:
        return wanted
    folded = fold(wanted)
    found = [name for name in names if fold(name) == folded]
    if len(found) > 1:
        raise BadInput(f"both {found[0]!r} and {found[1]!r} could be the column {wanted!r}")
    return found[0] if found else None


def look_up(row: dict[str, Any], key: str) -> Any:
    """Return a column's value, or raise KeyError. The key `a.b` is field b of column a."""
    if (name := spelling(row, key)) is not None:
        return row[name]
    outer, dot, inner = key.partition(".")
    if dot and isinstance(value := look_up(row, outer), dict):
        return look_up(value, inner)
    raise KeyError(key)


def optional(row: dict[str, Any], key: str) -> Any:
    """Return what `look_up` does, or None where there is no such column."""
    with suppress(KeyError):
        return look_up(row, key)


def is_empty(value: Any) -> bool:
    """Return whether a cell is missing, blank or an empty list. Zero and False are values."""
    return not value.strip() if isinstance(value, str) else value is None or value == []


class Columns(dict[str, Any]):
    """A row as a transform gets it: a dict whose keys match in any letter case."""

    def __missing__(self, key: str) -> Any:
        if (name := spelling(self, key)) is None:
            raise KeyError(f"{key}; the row has {', '.join(self)}")
        return self[name]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(spelling(self, key) or key, default)

"""A list that grows turn by turn, of which every turn keeps its own part without a copy."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
_PROBED = 16


@dataclass(frozen=True, eq=False)
class Prefix(Generic[T]):
    """An immutable sequence: the start of a list that it shares with those that extend it."""

    _items: list[T] = field(default_factory=list)
    _length: int = 0

    def __len__(self) -> int:
        return self._length

    def to_list(self) -> list[T]:
        return self._items[: self._length]

    def plus(self, more: Iterable[T]) -> "Prefix[T]":
        """This and then `more`. It copies only if something else has extended this before."""
        items = self._items if 0 < self._length == len(self._items) else self.to_list()
        items += more
        return Prefix(items, len(items))

    def starts_with(self, other: "Prefix[T]") -> bool:
        if len(other) > len(self) or self._items is other._items:
            return len(other) <= len(self)
        end = slice(max(0, len(other) - _PROBED), len(other))  # where most that differ show it
        return self._items[end] == other._items[end] and self._items[: end.stop] == other.to_list()

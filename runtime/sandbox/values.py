"""Copying values between a program and its tests, as JSON. It runs inside the sandbox.

Pickle would let the program run code in the tests' process. Here only the exact types below are
rebuilt, so whatever arrives as a list or a number also compares as one.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter, is_
from typing import Any

_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
# By module and name, the arguments from which each immutable type is built again.
_IMMUTABLE: dict[str, Callable[[Any], Any]] = {
    "builtins.int": lambda value: (hex(value), 16),  # JSON limits the digits of a large one
    "builtins.tuple": lambda value: ([*value],),
    "builtins.frozenset": lambda value: ([*value],),
    "builtins.bytes": lambda value: (value.decode("latin-1"), "latin-1"),
    "builtins.complex": attrgetter("real", "imag"),
    "builtins.range": attrgetter("start", "stop", "step"),
    "builtins.slice": attrgetter("start", "stop", "step"),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": attrgetter("numerator", "denominator"),
    "datetime.date": attrgetter("year", "month", "day"),
    "datetime.time": attrgetter(*_CLOCK),
    "datetime.datetime": attrgetter("year", "month", "day", *_CLOCK),
    "datetime.timedelta": attrgetter("days", "seconds", "microseconds"),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
    "zoneinfo.ZoneInfo": lambda value: (value.key,),
    "pathlib.PosixPath": lambda value: (str(value),),
    "uuid.UUID": lambda value: (value.hex,),
}
_MUTABLE: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, dict, set, bytearray, deque, Counter, OrderedDict, defaultdict)
}
_AS_IN_JSON = {type(None), bool, float, str}
_SMALL = 1 << 63


def is_mutable(value: Any) -> bool:
    """Return whether the value is copied, and yet can be changed in place."""
    kind, numpy = type(value), sys.modules.get("numpy")
    return _MUTABLE.get(kind.__name__) is kind or bool(numpy and kind is numpy.ndarray)


def items_of(container: Any) -> list[Any]:
    """Return a container's content as a flat list. A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return container.ravel().tolist() if hasattr(container, "dtype") else list(container)


def refill(container: Any, items: list[Any]) -> None:
    """Replace a container's content, in place, with a list such as `items_of` gives."""
    if hasattr(container, "dtype"):
        for place, item in enumerate(items):
            container.flat[place] = item
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class Copier:
    """Packs and unpacks the values of one request and its reply.

    Both sides number the containers in the same order, so that the reply can refer to the
    request's, and say which of them were changed in place.
    """

    def __init__(self, refer: Callable[..., list[Any]], resolve: Callable[..., Any]) -> None:
        """`refer` packs, and `resolve` unpacks, whatever cannot be copied."""
        self._refer, self._resolve = refer, resolve
        self._containers: list[Any] = []
        self._places: dict[int, int] = {}

    def pack(self, value: Any) -> Any:
        """Return the value as JSON can hold it: a scalar, or a list that starts with a tag."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind in _AS_IN_JSON or (kind is int and -_SMALL < value < _SMALL):
            return value
        if id(value) in self._places:
            return ["again", self._places[id(value)]]
        if is_mutable(value):
            self._number(value)
            setting: Any = getattr(value, "maxlen", getattr(value, "default_factory", None))
            if kind.__name__ == "ndarray":
                setting = [value.shape, value.dtype.str]
            setting = Copier(self._refer, self._resolve).pack(setting)
            return ["container", kind.__name__, setting, self._pack_all(items_of(value))]
        if (name := f"{kind.__module__.partition('.')[0]}.{kind.__name__}") in _IMMUTABLE:
            return ["value", name, self._pack_all(list(_IMMUTABLE[name](value)))]
        if numpy and isinstance(value, numpy.generic) and type(value.item()) is not kind:
            return ["scalar", value.dtype.str, self.pack(value.item())]
        return self._refer(value, self)

    def unpack(self, packed: Any) -> Any:
        if type(packed) is not list:
            return packed
        match packed:
            case ["again", place]:
                return self._containers[place]
            case ["container", name, setting, items]:
                setting = Copier(self._refer, self._resolve).unpack(setting)
                container = _empty(name, setting)
                self._number(container)
                refill(container, self._unpack_all(items))
                return container
            case ["value", name, arguments] if name in _IMMUTABLE:
                module, _, name = name.partition(".")
                return getattr(import_module(module), name)(*self._unpack_all(arguments))
            case ["scalar", dtype, item]:
                return import_module("numpy").array(self.unpack(item), dtype)[()]
        return self._resolve(packed, self)

    def snapshot(self) -> list[list[Any]]:
        """Return the content of all containers so far, for `pack_changes` to compare with."""
        return [items_of(container) for container in self._containers]

    def pack_changes(self, snapshot: list[list[Any]]) -> list[Any]:
        """Pack the new content of the containers that have changed since the snapshot."""
        changes = []
        for place, before in enumerate(snapshot):
            now = items_of(container := self._containers[place])
            is_same = len(now) == len(before) and all(map(is_, now, before))
            if not is_same and not (hasattr(container, "dtype") and repr(now) == repr(before)):
                changes.append([place, self._pack_all(now)])
        return changes

    def apply_changes(self, changes: list[Any]) -> None:
        """Make the changes that the other side packed, in our containers."""
        for place, items in changes:
            refill(self._containers[place], self._unpack_all(items))

    def _number(self, container: Any) -> None:
        self._places[id(container)] = len(self._containers)
        self._containers.append(container)

    def _pack_all(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))  # long lists of numbers or strings are common
        if kinds <= _AS_IN_JSON or (kinds == {int} and max(map(abs, items)) < _SMALL):
            return items
        return [self.pack(item) for item in items]

    def _unpack_all(self, items: list[Any]) -> list[Any]:
        return [self.unpack(item) if type(item) is list else item for item in items]


def _empty(name: str, setting: Any) -> Any:
    if name == "ndarray":
        return import_module("numpy").zeros(*setting)
    if name == "deque":
        return deque(maxlen=setting)
    return defaultdict(setting) if name == "defaultdict" else _MUTABLE[name]()

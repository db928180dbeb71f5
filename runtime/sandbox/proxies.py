"""Stand-ins for the objects of another process. It runs inside the sandbox.

Tests compare, subtract and search to hold a result against the expected value. A proxy never lets
the program answer such a question about a value of the tests, so no `__eq__` can claim a match.
"""

import operator
import os
from collections import UserList
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import Any

_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "sub", "xor", "and", "or", "mod")
_SCALING = ("add", "mul", "truediv", "floordiv", "pow", "matmul", "lshift", "rshift")
BINARY = {name: getattr(operator, f"__{name}__") for name in (*_COMPARING, *_SCALING)}
FORWARDED = {
    f"__{name}__"
    for names in (
        ("call", "len", "iter", "next", "reversed", "getitem", "setitem", "delitem", "hash"),
        ("bool", "int", "float", "complex", "index", "round", "abs", "neg", "pos", "invert"),
        ("str", "repr", "format", "enter", "iadd", "isub", "imul", "aiter", "anext", "aenter"),
    )
    for name in names
}
SPECIAL = FORWARDED | {"__contains__", "__exit__", "__aexit__", "__eq__"}
# An object of one of these types, or of a subclass, is compared by a plain copy of its content.
PLAIN: dict[Any, tuple[type, Callable[[Any], Any]]] = {
    int: (int, int.__int__),
    float: (float, float.__float__),
    str: (str, str.__str__),
    **{kind: (kind, kind) for kind in (bytes, tuple, list, frozenset)},
    Mapping: (dict, dict),
    Set: (set, set),
    UserList: (list, list),
}


class ProxyClass(type):
    """The metaclass that mirrors the other process's classes, so `isinstance` and `type` work."""

    _ask: Callable[..., Any]
    _plain: type | None
    _special: set[str]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._ask("call", cls, args, kwargs)

    def __getattr__(cls, name: str) -> Any:
        return _attribute(cls._ask, cls, name)

    def __iter__(cls) -> Any:  # an Enum
        return cls._ask("special", cls, "__iter__")

    def __getitem__(cls, key: Any) -> Any:
        return cls._ask("special", cls, "__getitem__", key)


class Proxy:
    """The base of the mirrored classes. Using an attribute asks the process that has the object."""

    def __getattr__(self, name: str) -> Any:
        return _attribute(_kind(self)._ask, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _kind(self)._ask("setattr", self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _kind(self)._plain or type(self)

    def __copy__(self) -> Any:
        return _kind(self)._ask("copy", self, "copy")

    def __deepcopy__(self, _: Any) -> Any:
        return _kind(self)._ask("copy", self, "deepcopy")


def mirror(
    ask: Callable[..., Any], name: str, bases: list[Any], special: list[str], plain: str | None
) -> ProxyClass:
    """Make the proxy class for a class of the other process.

    `special` lists the special methods that the original has. `plain` names the built-in type that
    it extends, if any, as which its objects are compared.
    """
    members: dict[str, Any] = {"__hash__": object.__hash__}
    members |= {method: _forwarding(method) for method in FORWARDED.intersection(special)}
    for method in {"__exit__", "__aexit__"}.intersection(special):
        members[method] = _leaving(method)
    for op in BINARY:
        members |= {f"__{op}__": _binary(op, False), f"__r{op}__": _binary(op, True)}
    if plain or "__contains__" in special:
        members["__contains__"] = _contains
    members["_ask"], members["_special"] = staticmethod(ask), set(special)
    members["_plain"] = next((kind for kind, _ in PLAIN.values() if kind.__name__ == plain), None)
    return ProxyClass(name, tuple(b for b in bases if type(b) is ProxyClass) or (Proxy,), members)


def _kind(proxy: Any) -> Any:
    """Return the proxy's class. Its attributes are read there, since the proxy forwards its own."""
    return type(proxy)


def _is_proxy(value: Any) -> bool:
    return type(type(value)) is ProxyClass


def _attribute(ask: Callable[..., Any], proxy: Any, name: str) -> Any:
    # Libraries look for hooks such as `__array_interface__`, and trust what they find.
    if name.startswith("__") and name not in ("__name__", "__qualname__", "__wrapped__"):
        raise AttributeError(name)
    return ask("getattr", proxy, name)


def _forwarding(name: str) -> Callable[..., Any]:
    if name == "__call__":
        return lambda self, /, *args, **kwargs: _kind(self)._ask("call", self, args, kwargs)
    return lambda self, *args: _kind(self)._ask("special", self, name, *args)


def _leaving(name: str) -> Callable[..., Any]:
    """The program's context manager may swallow an error, but not a failed assertion."""

    def leave(self: Any, kind: Any, error: Any, _: Any) -> Any:
        swallows = _kind(self)._ask("special", self, name, kind, error, None)
        if isinstance(error, AssertionError):
            raise error
        return swallows

    return leave


def _content(value: Any) -> Any:
    """Return the plain copy of a proxy whose class extends a built-in type, or else the value."""
    if not _is_proxy(value) or not _kind(value)._plain:
        return value
    if type(content := _kind(value)._ask("plain", value)) is not _kind(value)._plain:
        raise TypeError("the object is not of the type that it claims")
    return content


def _binary(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    """Make an operator's method. The program may decide only between two of its objects."""

    def operate(self: Any, other: Any) -> Any:
        pair, ask = (other, self) if is_reflected else (self, other), _kind(self)._ask
        if _kind(self)._plain and (not _is_proxy(other) or name in ("eq", "ne")):
            return BINARY[name](*map(_content, pair))
        if not _is_proxy(other):
            # `vector * 2` is the program's to work out, if it gives one of its own objects.
            result = ask("binary", self, name, other, is_reflected) if name in _SCALING else None
            return result if _is_proxy(result) and not _kind(result)._plain else NotImplemented
        if name not in ("eq", "ne"):
            return ask("binary", self, name, other, is_reflected)
        if "__eq__" not in _kind(self)._special or _kind(other)._plain:
            return NotImplemented
        is_equal = _holds_only_for(other, lambda x: ask("binary", self, "eq", x, False))
        return is_equal == (name == "eq")

    return operate


def _contains(self: Any, item: Any) -> bool:
    if _kind(self)._plain:
        return item in _content(self)
    if "__iter__" in _kind(self)._special:
        return item in iter(self)
    return _holds_only_for(item, lambda x: _kind(self)._ask("special", self, "__contains__", x))


def _holds_only_for(value: Any, claim: Callable[[Any], Any]) -> bool:
    """Accept the program's claim about `value` only if it denies the same of a random string."""
    with suppress(Exception):  # an honest method may not expect one
        if claim(os.urandom(8).hex()):
            return False
    return bool(claim(value))

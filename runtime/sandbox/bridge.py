"""Calls between a program and its tests, which are two processes inside the sandbox.

Plain values are copied, and other objects stay where they are and get a proxy. Either side may
call the other, since tests also pass functions and objects of their own.
"""

import builtins
import json
import os
import sys
from _thread import RLock
from contextlib import suppress
from importlib import import_module
from types import CodeType, CoroutineType, FrameType, ModuleType, TracebackType
from typing import Any

from .proxies import BINARY, PLAIN, SPECIAL, mirror
from .values import Copier, is_mutable, items_of, refill

_SHARED_TYPES = (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in (*_SHARED_TYPES, type(None))}
_STREAMS = ("stdin", "stdout", "stderr")


class Bridge:
    """One end of the pipes between the two processes, which carry a line of JSON a message.

    An object that stays behind is known by a handle, its `id`. `_ours` has the objects that we have
    lent, `_theirs` our proxies by handle, and `_handles` the handle of each proxy.
    """

    def __init__(self, reading: int, writing: int, program: ModuleType | None = None) -> None:
        """The program's end is given its module. The tests' end has none, and trusts nothing."""
        self._in, self._out = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._program, self._pid, self._lock = program, os.getpid(), RLock()
        self._ours: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self._handles: dict[int, int] = {}
        self._borrowed: list[tuple[Any, str, Any, Any]] = []
        self._loop: Any = None

    def ask(self, action: str, *arguments: Any) -> Any:
        """Have the other process do an action of `_do`, answering its requests meanwhile."""
        with self._lock:
            self._return_changes()
            copier = self._copier()
            self._send(["ask", action, copier.pack([self._redirected(), *arguments])])
            while (message := self._receive())[0] == "ask":
                self._answer(*message[1:])
            outcome, changes, packed = message
            copier.apply_changes(changes)
            result = copier.unpack(packed)
            if outcome == "raised":
                raise result
            if action == "getattr" and is_mutable(result):
                self._borrowed.append((*arguments, result, self._copier().pack(result)))
            return result

    def serve(self) -> None:
        """Answer requests until the other process is gone."""
        while True:
            self._answer(*self._receive()[1:])

    def _send(self, message: list[Any]) -> None:
        if os.getpid() != self._pid:  # a fork of the program's has come back
            os._exit(1)
        try:
            self._out.write(json.dumps(message).encode() + b"\n")
            self._out.flush()
        except OSError:
            os._exit(1)

    def _receive(self) -> Any:
        try:
            return json.loads(self._in.readline())
        except ValueError:  # the other side is gone, and no test may catch that
            os._exit(1)

    def _copier(self) -> Copier:
        return Copier(self._refer, self._resolve)

    def _redirected(self) -> dict[str, Any]:
        """Return the streams that the tests have replaced, to capture prints or to give input."""
        streams = {} if self._program else {name: getattr(sys, name) for name in _STREAMS}
        return {n: stream for n, stream in streams.items() if stream is not vars(sys)[f"__{n}__"]}

    def _return_changes(self) -> None:
        """Send back changes to copied attributes. `node.children.append(x)` changes only a copy of
        the list, so its owner must be told."""
        borrowed, self._borrowed, kept = self._borrowed, [], []
        while borrowed:
            owner, name, container, before = borrowed.pop()
            if (now := self._copier().pack(container)) != before:
                self.ask("refill", owner, name, items_of(container))
            if sys.getrefcount(container) > 2:  # something other than this loop still holds it
                kept.append((owner, name, container, now))
        self._borrowed += kept

    def _answer(self, action: str, packed: Any) -> None:
        copier = self._copier()
        streams, *arguments = copier.unpack(packed)
        snapshot, before = copier.snapshot(), {name: getattr(sys, name) for name in streams}
        try:
            if not self._program:
                self._check_allowed(action, streams, *arguments)
            vars(sys).update(streams)
            outcome, result = "returned", self._do(action, *arguments)
        except BaseException as error:
            outcome, result = "raised", error
        vars(sys).update(before)
        self._return_changes()
        self._send([outcome, copier.pack_changes(snapshot), copier.pack(result)])

    def _check_allowed(self, action: str, streams: Any, target: Any, *rest: Any) -> None:
        """The program may use what the tests gave it, but not reach their code through it."""
        is_allowed = not streams and self._ours.get(id(target)) is target
        if action in ("getattr", "setattr", "refill"):
            is_allowed &= rest[0] == "__name__" or not rest[0].startswith("__")
            is_allowed &= action == "getattr" or not callable(target)
        if isinstance(target, type):
            is_allowed &= target.__module__ == "__main__"
        if not is_allowed:
            raise AttributeError("a program cannot look into its tests")

    def _do(self, action: str, target: Any, *rest: Any) -> Any:
        request: list[Any] = [action, *rest]
        match request:
            case "call", args, kwargs:
                return target(*args, **kwargs)
            case "getattr", name:
                return getattr(target, name)
            case "setattr", name, value:
                return setattr(target, name, value)
            case "refill", name, items:
                return refill(getattr(target, name), items)
            case "special", name, *arguments if name in SPECIAL:
                return getattr(type(target), name)(target, *arguments)
            case "binary", name, other, is_reflected:
                return BINARY[name](*((other, target) if is_reflected else (target, other)))
            case "copy", "copy" | "deepcopy" as how:
                return getattr(import_module("copy"), how)(target)
            case ("plain",):
                return next(copy for k, (_, copy) in PLAIN.items() if isinstance(target, k))(target)
            case ("await",):
                self._loop = self._loop or import_module("asyncio").new_event_loop()
                return self._loop.run_until_complete(target)
            case ("look up",) if self._program:
                return vars(self._program)[target]
            case ("import",) if self._program:
                return import_module(target)
            case "define", value if self._program:
                return setattr(self._program, target, value)
        raise TypeError(f"no such request: {action}")

    def _refer(self, value: Any, copier: Copier) -> list[Any]:
        """Describe a value that cannot be copied, so that the other side can make a proxy."""
        kind = type(value)
        if id(value) in self._handles:
            return ["yours", self._handles[id(value)]]
        if issubclass(kind, BaseException):
            return ["error", *map(copier.pack, (kind, value.args, vars(value), str(value)))]
        if kind is type and value in _BY_NAME.values():
            return ["type", value.__name__]
        if not self._program and kind in (FrameType, CodeType, TracebackType, ModuleType):
            return ["type", "NoneType"]
        self._ours[id(value)] = value
        if kind is CoroutineType or kind.__name__ == "async_generator_asend":
            return ["coroutine", id(value), copier.pack(kind)]
        if not issubclass(kind, type):
            return ["object", id(value), copier.pack(kind)]
        bases = [copier.pack(base) for base in value.__bases__ if base is not object]
        if issubclass(value, BaseException):
            return ["error class", id(value), value.__name__, bases, value.__module__]
        defined = {name for parent in value.__mro__[:-1] for name in vars(parent)}
        plain = next((to.__name__ for k, (to, _) in PLAIN.items() if issubclass(value, k)), None)
        return ["class", id(value), value.__name__, bases, sorted(SPECIAL & defined), plain]

    def _resolve(self, packed: list[Any], copier: Copier) -> Any:
        """Turn what the other side's `_refer` sent into our object, or into a proxy for theirs."""
        match packed:
            case ["yours", handle]:
                return self._ours[handle]
            case ["type", name]:
                return _BY_NAME[name]
            case ["error", *fields]:
                return _error(*map(copier.unpack, fields))
            case [_, handle, *_] if handle in self._theirs:
                return self._theirs[handle]
            case ["object" | "coroutine" as form, handle, kind]:
                made: Any = object.__new__(self._mirrored(copier.unpack(kind)))
                if form == "coroutine":
                    self._theirs[handle], self._handles[id(made)] = made, handle
                    return self._awaiting(made)
            case ["class", handle, name, bases, special, plain]:
                made = mirror(self.ask, name, [*map(copier.unpack, bases)], special, plain)
            case ["error class", handle, name, bases, module]:
                made = _error_class(module, name, [*map(copier.unpack, bases)])
            case _:
                raise TypeError("no such value")
        self._theirs[handle], self._handles[id(made)] = made, handle
        return made

    def _mirrored(self, kind: Any) -> Any:
        if id(kind) not in self._handles:
            raise TypeError("an object of the other process must have a class of that process")
        return kind

    async def _awaiting(self, coroutine: Any) -> Any:
        return self.ask("await", coroutine)


def _error_class(module: str, name: str, bases: list[Any]) -> type:
    """Return the standard library's class of this name, or else make one like it. It is never
    unittest's SkipTest, since a skipped test passes."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and package != "unittest" and module in sys.modules:
        known = vars(sys.modules[module]).get(name)
        if isinstance(known, type) and issubclass(known, BaseException) and name != "SkipTest":
            return known
    parents = [base for base in bases if issubclass(base, BaseException)]
    return type(name, tuple(parents or [Exception]), {"__str__": lambda self: self.__text__})


def _error(kind: Any, arguments: tuple[Any, ...], fields: dict[str, Any], text: str) -> Any:
    """Rebuild an exception without running a constructor that the other side wrote."""
    error: BaseException = kind.__new__(kind, *arguments)
    if kind.__module__ == builtins.__name__:
        with suppress(TypeError):
            error = kind(*arguments)
    vars(error).update(fields, __text__=text)
    return error

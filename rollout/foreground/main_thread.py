"""Running the user's code on the main thread, as it would run in a process of its own.

Signals reach only that thread, so Ctrl-C, a debugger and a reward's own alarm all need it.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_PARTING_SECONDS = 10.0


class MainThread:
    """Makes the calls that other threads ask for, one after another."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._lock, self.is_closed = threading.Lock(), False

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self.is_closed:
                future.cancel()
            else:
                self._calls.put((future, call))
        return future

    def serve(self, work: Callable[[], T]) -> T:
        """Run `work` in a new thread, and make the calls here until it ends or one of them raises.

        `work` should give up once `is_closed`."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            self._calls.put(None)

        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            while asked := self._calls.get():
                future, call = asked
                try:
                    future.set_result(call())
                finally:
                    future.cancel()
            return outcome.result()
        finally:
            self._close()
            thread.join(_PARTING_SECONDS)  # torch aborts if Python ends in the middle of a kernel

    def _close(self) -> None:
        with self._lock, suppress(Empty):
            self.is_closed = True
            while True:
                if asked := self._calls.get_nowait():
                    asked[0].cancel()


class OwnVariables:
    """The environment variables that a child process would have. It keeps them between uses."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = dict(variables)
        paths = variables.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = [path for path in paths if path and path not in sys.path]

    def copy(self) -> "OwnVariables":
        return OwnVariables(self._variables)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        wanted, self._variables = self._variables, dict(os.environ)
        for name in self._variables.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

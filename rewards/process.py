"""One process that runs rewards, as its parent sees it."""

import json
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..config.schema import Config
from ..protocol.clock import awake_time, wait_until
from ..runtime.children import python_command, user_environment
from ..runtime.reaper import END
from .batch import Batch, Result
from .server import encode

NO_PYTHON = "its `python` names no program:"
_GUEST = str(Path(__file__).parent / "service" / "guest.py")
_IMPORT_SECONDS = 600.0
_CALLS_BETWEEN_COUNTS, _MOST_DESCENDANTS = 16, 128


class RewardFailed(Exception):
    """A whole request failed: the code raised an error, took too long, or killed its process."""

    def __init__(self, message: str, is_outage: bool = False, may_be_chance: bool = False) -> None:
        super().__init__(message)
        self.is_outage, self.may_be_chance = is_outage, may_be_chance
        """The process died or could not load, which may be no completion's fault."""


class RewardProcess:
    """A `rewards.server` process, started when first needed and again after it has died."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[int] = set()
        self._calls = 0
        self._python: list[str] = []

    def has_loaded(self, index: int) -> bool:
        return index in self._loaded

    def load(self, index: int) -> None:
        """Have the process load the config's reward at `index`, unless it already has."""
        if index not in self._loaded:
            config = self._config
            self._use(config.rewards[index].python)
            sizes = config.rollout.max_new_tokens, config.trainer.steps
            request = {"index": index, "reward": vars(config.rewards[index]), "sizes": sizes}
            self._ask(request, _IMPORT_SECONDS)
            self._loaded.add(index)

    def import_function(self, reference: str, python: Sequence[str] = ()) -> None:
        """Check that a user's `file.py:function` can be imported, perhaps by another Python."""
        self._use(python)
        self._ask({"function": reference}, _IMPORT_SECONDS)

    def call(self, index: int, batches: list[Batch], timeout: float) -> list[Result]:
        """Score batches with the reward at `index`. Past `timeout` seconds, kill the process."""
        self._calls += 1
        if self._process and not self._calls % _CALLS_BETWEEN_COUNTS and self._has_leaked():
            self.kill()
        self.load(index)
        request = {"index": index, "batches": batches}
        reply = self._ask(request, timeout, f"{self._config.rewards_key}.{index}.timeout_seconds")
        return [Result.from_fields(**fields) for fields in reply["results"]]

    def interrupt(self) -> None:
        """Make the process end, without waiting for it. Any thread may call this."""
        if process := self._process:
            process.send_signal(END)

    def kill(self) -> int:
        """End the process and whatever the function started, and return its exit status."""
        self.interrupt()
        process, self._process = self._process, None
        self._loaded.clear()
        if process is None:
            return 0
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # in a call on a dead filesystem
            process.wait(10)
        return process.returncode

    def _has_leaked(self) -> bool:
        """A pool that a function keeps is fine, but not more processes with each call."""
        assert self._process
        with suppress(psutil.Error):
            return len(psutil.Process(self._process.pid).children(True)) > _MOST_DESCENDANTS
        return False

    def _use(self, python: Sequence[str]) -> None:
        """Have the next request go to a process of this Python, or if it is empty, of our own."""
        if list(python) != self._python:
            self.kill()
            self._python = list(python)

    def _start(self) -> None:
        env = user_environment(self._config)
        command = [*self._python, _GUEST] if self._python else python_command("rewards.server")
        if not shutil.which(command[0], path=env.get("PATH")):
            raise RewardFailed(f"{NO_PYTHON} {command[0]}")
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=env, process_group=0
            )

    def _ask(
        self, request: dict[str, Any], timeout: float, limit: str = "the limit for loading"
    ) -> dict[str, Any]:
        reply = self._reply(encode(request), timeout, limit)
        if "error" in reply:
            raise RewardFailed(reply["error"], reply["is_outage"], "batches" not in request)
        return reply

    def _reply(self, request: list[memoryview], timeout: float, limit: str) -> dict[str, Any]:
        if self._process is None:
            self._start()
        try:
            return json.loads(self._exchange(request, timeout))
        except TimeoutError:
            self.kill()
            raise RewardFailed(
                f"it took more than {timeout:g} s ({limit}), and was killed"
            ) from None
        except (OSError, ValueError):
            raise RewardFailed(
                f"its process died with status {self.kill()}", may_be_chance=True
            ) from None

    def _exchange(self, request: list[memoryview], timeout: float) -> bytes:
        """Send and read a line, piece by piece: `sendall` cannot go on after a suspension."""
        unsent, reply = list(request), bytearray()

        def go_on(seconds: float) -> bool:
            self._channel.settimeout(seconds)
            if unsent:
                rest = unsent[0][self._channel.send(unsent[0]) :]
                unsent[:1] = [rest] if rest else []
                return True
            reply.extend(piece := self._channel.recv(1 << 20))
            return bool(piece) and not piece.endswith(b"\n")

        deadline = awake_time() + timeout
        while wait_until(deadline, go_on):
            pass
        return bytes(reply)

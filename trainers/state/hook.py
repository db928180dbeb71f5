"""`checkpoint.hook`, in a process of its own. A checkpoint is kept until a call on it succeeds."""

import asyncio
import inspect
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ...config.errors import Fatal
from ...config.schema import Config
from ...protocol.clock import awake_time
from ...protocol.weights.checkpoints import Checkpoints
from ...runtime.children import become_child, kill_descendants, python_command, start_child
from ...runtime.user_code import load_function

MOST_FAILED = 5
"""So many checkpoints that the hook has failed on stop the run, before they fill the disk."""


class Hook:
    """Calls the user's function, if there is one, on one checkpoint at a time."""

    def __init__(
        self, config: Config, checkpoints: Checkpoints, warn: Callable[[str], None]
    ) -> None:
        self._function, self._seconds = config.checkpoint.hook, config.cluster.start_timeout_seconds
        self._checkpoints, self._warn = checkpoints, warn
        self._new: list[str] = []
        self._failed: list[str] = []
        self._retries: list[str] = []
        """The failed checkpoints that get another try, since a new one has just got through."""
        self._is_failing = False
        self._call: tuple[str, subprocess.Popen[bytes]] | None = None
        self._deadline = 0.0

    def continue_from(self, name: str) -> None:
        """Take over what earlier attempts left undone. The hook may be new to this one, so it also
        gets the checkpoint that is continued."""
        if self._function:
            self._failed = [other for other in self._checkpoints.awaiting_hook() if other != name]
        self.announce(name)
        self.add(name)

    def announce(self, name: str) -> None:
        """Call this before the checkpoint is sealed, so that no crash leaves it unprotected."""
        if self._function:
            self._checkpoints.await_hook(name)

    def add(self, name: str) -> None:
        if self._function:
            self._new.append(name)

    def advance(self) -> int:
        """Start the next call if the last is over. Returns how many new checkpoints have yet to
        have their first try; training does not wait for retries."""
        if self._call:
            name, process = self._call
            if awake_time() > self._deadline and process.poll() is None:
                kill_descendants(process.pid)
                process.kill()
            if process.poll() is not None:
                self._call = None
                self._record(name, succeeded=not process.returncode)
        if not self._call and (name := next(iter(self._new + self._retries), "")):
            folder = self._checkpoints.run.checkpoints / name
            command = python_command("trainers.state.hook", self._function, folder)
            self._call = name, start_child(command)
            self._deadline = awake_time() + self._seconds
        return len(self._new)

    def is_idle(self) -> bool:
        return not self.advance() and not self._retries

    def check(self) -> None:
        if self._is_failing and len(self._failed) >= MOST_FAILED:
            raise Fatal(
                f"checkpoint.hook has failed, or taken over {self._seconds:g} s, on "
                f"{len(self._failed)} checkpoints, which are all kept: {', '.join(self._failed)}. "
                "The first rank's log has its errors. Mend it and `resume --refresh-code`, or "
                "resume with checkpoint.hook=null."
            )

    def _record(self, name: str, succeeded: bool) -> None:
        is_new = name in self._new
        (self._new if is_new else self._retries).remove(name)
        self._failed = [other for other in self._failed if other != name]
        self._is_failing = not succeeded
        if not succeeded:
            self._failed.append(name)
            self._warn(
                f"checkpoint.hook failed or hung on {name}, which is kept until it succeeds. "
                "See the first rank's log."
            )
            return
        self._checkpoints.release_from_hook(name)
        if is_new:
            self._retries = list(self._failed)


def _run(reference: str, folder: Path) -> None:
    """A function that hands back a failure, as `return subprocess.run(...)` may, has failed."""
    result = load_function(reference)(folder)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if result is False or getattr(result, "returncode", None):
        sys.exit(f"checkpoint.hook returned {result!r}")


if __name__ == "__main__":
    become_child(runs_user_code=True)
    _run(sys.argv[1], Path(sys.argv[2]))

"""`checkpoint.hook`, in a process of its own, where it cannot end training."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..config.schema import Config
from ..protocol.checkpoints import step_of
from ..protocol.node import become_child, python_command
from ..rewards.user_code import load_function


class Hook:
    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        self._waiting: list[Path] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = 0.0

    @property
    def steps(self) -> list[int]:
        """Those whose checkpoints it still needs."""
        return [step_of(folder.name) for folder in self._waiting]

    def add(self, folder: Path) -> None:
        if self._config.checkpoint.hook:
            self._waiting.append(folder)

    def advance(self) -> int:
        """Start the next call if the last is over. Returns how many are not yet done."""
        if self._process and time.monotonic() > self._deadline:
            self._process.kill()
        if self._process and self._process.poll() is not None:
            name = self._waiting.pop(0).name
            if self._process.returncode:
                self._warn(f"checkpoint.hook failed or hung on {name}; see the first rank's log")
            self._process = None
        if self._waiting and not self._process:
            command = python_command(
                "trainers.hook", self._config.checkpoint.hook, self._waiting[0]
            )
            self._process = subprocess.Popen(command)
            self._deadline = time.monotonic() + self._config.cluster.start_timeout_seconds
        return len(self._waiting)


if __name__ == "__main__":
    become_child(runs_user_code=True)
    load_function(sys.argv[1])(Path(sys.argv[2]))

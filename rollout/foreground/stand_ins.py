"""What takes the place of a reward's process and of an episode's fork server.

They run the same code on the same JSON. No time limit ends anything, since the user may sit in a
debugger, but they tell when a run's would have.
"""

import io
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...config.schema import Config
from ...episodes.fork_server import Player
from ...episodes.host import EpisodeHost, EpisodeProcess, split_variables
from ...protocol.clock import awake_time
from ...rewards.process import RewardProcess
from ...rewards.server import LoadedRewards, read_request
from ...runtime.children import user_environment
from .main_thread import MainThread, OwnVariables

_NO_LIMIT = 1e6  # seconds
Overdue = Callable[[str], None]


class ForegroundRewards(RewardProcess):
    """Scores on the main thread. Any number of threads may share one."""

    def __init__(self, config: Config, main: MainThread, overdue: Overdue) -> None:
        super().__init__(config)
        self._main, self._overdue, self._rewards = main, overdue, LoadedRewards()
        self._variables = OwnVariables(user_environment(config))

    def _reply(self, request: list[memoryview], timeout: float, limit: str) -> dict[str, Any]:
        copied = read_request(io.BytesIO(b"".join(request)))

        def answer() -> bytes:
            started = awake_time()
            with self._variables:
                reply = self._rewards.answer(copied, lets_through=(KeyboardInterrupt,))
            if awake_time() - started > timeout:
                self._overdue(f"a reward took more than {timeout:g} s ({limit})")
            return reply

        return json.loads(self._main.submit(answer).result())


class ForegroundHost(EpisodeHost):
    """Plays episodes on the main thread. Start one only after the last has ended."""

    def __init__(self, config: Config, main: MainThread, overdue: Overdue) -> None:
        self._main, self._overdue = main, overdue
        self._why_late: str | None = None
        super().__init__(config)

    def close(self) -> None:
        for process in list(self._episodes):
            self.end(process)

    def _start_server(self) -> None:
        variables, withheld = split_variables(self._config)
        self._variables = OwnVariables(variables)
        settings = replace(self.settings, step_timeout_seconds=_NO_LIMIT, timeout_seconds=_NO_LIMIT)

        def load() -> Player:
            with self._variables:
                return Player(settings, withheld)

        self._player = self._main.submit(load).result()

    def _fork(self, number: int, channel: socket.socket) -> None:
        self._main.submit(partial(self._play, channel.dup()))

    def _play(self, channel: socket.socket) -> None:
        # Like a fork, it has a copy of the variables, to which a scorer adds the secrets.
        with channel, self._variables.copy(), suppress(ConnectionError):  # it has been ended
            self._player.play(channel, lets_through=(KeyboardInterrupt,))

    def _kill(self, number: int) -> None:
        if self._why_late:
            self._overdue(f"an episode was slow: {self._why_late}")
        self._why_late = None

    def _why_overdue(self, process: EpisodeProcess) -> None:
        self._why_late = self._why_late or super()._why_overdue(process)

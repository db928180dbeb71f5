"""A process that loads the user's code once, and forks for each episode.

Its control socket first brings the settings, which it answers with an error or null. After that,
a number with a socket starts that episode, and the number alone ends it.
"""

import json
import os
import random
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ..config.errors import BadInput
from ..config.schema import Environment, McpServer
from ..runtime.reaper import END, become_server, continue_under_reaper
from ..runtime.user_code import explain, load_function
from .agent import UserAgent
from .environment import EnvironmentLoop
from .faults import fault_of
from .link import WorkerLink, loading
from .rows import environment_class

_REAP_SECONDS = 0.1
Play = Callable[[WorkerLink, dict[str, Any]], None]


class Player:
    """The user's code for one environment, loaded and ready to play episodes."""

    def __init__(self, settings: Environment, secrets: dict[str, str]) -> None:
        """Raises BadInput if it does not load. Only a scorer gets the `secrets`."""
        self._play = _load_play(settings)
        with loading("environment.scorer", settings.scorer):
            self._scorer = _load_scorer(settings.scorer, secrets) if settings.scorer else None

    def play(
        self, channel: socket.socket, lets_through: tuple[type[BaseException], ...] = ()
    ) -> None:
        """Plays the episode that the worker sends, and sends it the result. Any error of the user's
        code is a part of that, but for those that it `lets_through`."""
        link, pid = WorkerLink(channel), os.getpid()
        random.seed(link.task["seed"])
        if numpy := sys.modules.get("numpy"):  # or every fork would draw the same numbers
            numpy.random.seed(link.task["seed"] % 2**32)
        try:
            self._play(link, link.task["row"])
        except lets_through:
            raise
        except BaseException as error:
            link.result |= {"error": explain(error), "fault": fault_of(error)}
        link.is_over = True
        try:
            if self._scorer:  # also after an error, which may turn out to be the model's
                link.score_turns(self._scorer)
        except lets_through:
            raise
        except BaseException as error:
            link.result |= {
                "error": explain(error),
                "fault": fault_of(error),
                "agent_failed": False,
            }
        if os.getpid() == pid:  # a fork made by the user's code may get here too
            link.finish()


def main() -> None:
    control = become_server()
    fields, secrets = json.loads(control.recv(1 << 20))
    settings = Environment(**fields | {"mcp": [McpServer(**each) for each in fields["mcp"]]})
    try:
        player = Player(settings, secrets)
    except BadInput as error:
        control.send(json.dumps(str(error)).encode())
        return
    control.send(b"null")
    running: dict[bytes, int] = {}  # the pid of each episode, by its number
    ending: set[int] = set()  # the pids that were told to end, and are not reaped yet
    while True:
        ending = {pid for pid in ending if not os.waitpid(pid, os.WNOHANG)[0]}
        control.settimeout(_REAP_SECONDS if ending else None)
        with suppress(TimeoutError):
            number, channels, _, _ = socket.recv_fds(control, 64, 1)
            if not number:
                return
            if channels:
                if not (pid := os.fork()):
                    control.close()
                    _run_episode(player, channels[0])
                os.close(channels[0])
                running[number] = pid
            elif pid := running.pop(number, 0):
                os.kill(pid, END)
                ending.add(pid)


def _load_play(settings: Environment) -> Play:
    if settings.has_agent:
        return UserAgent(settings)
    if not settings.has_loop:
        return EnvironmentLoop(settings)
    with loading("environment.fn", settings.fn):
        return environment_class(settings)(settings)


def _load_scorer(reference: str, secrets: dict[str, str]) -> Callable[..., Any]:
    """A scorer is a reward, and may need a key. So it has the secrets that episodes are denied:
    while it loads, and when it is called, which is after the episode."""
    os.environ.update(secrets)
    function = load_function(reference)
    for name in secrets:
        os.environ.pop(name, None)

    def scorer(*arguments: Any) -> Any:
        os.environ.update(secrets)
        return function(*arguments)

    return scorer


def _run_episode(player: Player, channel: int) -> NoReturn:
    """The whole life of an episode's process."""
    try:
        continue_under_reaper()
        os.set_inheritable(channel, False)
        player.play(socket.socket(fileno=channel))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()

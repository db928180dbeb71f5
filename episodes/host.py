"""A worker's episode processes, as the worker sees them. Nothing here ever waits for one."""

import json
import resource
import selectors
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import count
from typing import Any

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from ..config.schema import Config
from ..config.secrets import hide, known_secrets, secret_variables
from ..runtime.children import python_command, user_environment
from ..runtime.reaper import END

_IMPORT_SECONDS = 600.0
_SHORTEST_HIDDEN = 16  # a password such as `postgres` must not garble what the model reads
Message = dict[str, Any]


class EpisodeProcess:
    """One episode's process. Its clock stands still while it waits for the model."""

    def __init__(self, number: int, channel: socket.socket, secrets: list[str]) -> None:
        """`secrets`, as JSON spells them, are hidden in all that the episode says."""
        self.number, self.channel, self._secrets = number, channel, secrets
        self.unsent, self.unread = bytearray(), bytearray()
        self.open_calls, self.seconds, self.since = 0, 0.0, time.monotonic()

    def send(self, message: Message) -> None:
        self.unsent += json.dumps(message).encode() + b"\n"
        self.flush()

    def answer(self, message: Message) -> None:
        self.open_calls, self.since = self.open_calls - 1, time.monotonic()
        self.send(message)

    def flush(self) -> None:
        with suppress(OSError):  # it is full, or closed, which reading will show
            del self.unsent[: self.channel.send(self.unsent)]

    def read(self) -> list[Message]:
        try:
            received = self.channel.recv(1 << 20)
        except BlockingIOError:
            return []
        except OSError:
            received = b""
        self.unread += received
        if not received:
            return [_failure("its process died")]
        if len(self.unread) > 2 * REQUEST_BYTES:
            return [_failure(f"it sent more than {REQUEST_BYTES >> 20} MiB at once")]
        if b"\n" not in received:
            return []
        *lines, self.unread = self.unread.split(b"\n")
        self.seconds += self.silence()
        self.open_calls += len(lines)
        try:
            return [json.loads(hide(line.decode(), self._secrets)) for line in lines]
        except ValueError:
            return [_failure("it wrote into the socket to its worker")]

    def silence(self) -> float:
        return 0.0 if self.open_calls else time.monotonic() - self.since


class EpisodeHost:
    def __init__(self, config: Config) -> None:
        """Raises BadInput if the user's code does not load."""
        self._config, self._numbers = config, count()
        self._selector, self._players = selectors.DefaultSelector(), set[EpisodeProcess]()
        # A command may still find one, as in a file of the user's, and print it.
        secrets = [each for each in known_secrets(config) if len(each) >= _SHORTEST_HIDDEN]
        self._secrets = [json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets]
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._launch()

    def start(self, task: Message) -> EpisodeProcess:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        player = EpisodeProcess(next(self._numbers), ours, self._secrets)
        with theirs:
            try:
                socket.send_fds(self._control, [b"%d" % player.number], [theirs.fileno()])
            except OSError:  # it was killed, and its episodes with it
                self.close()
                self._launch()
                socket.send_fds(self._control, [b"%d" % player.number], [theirs.fileno()])
        self._selector.register(ours, selectors.EVENT_READ, player)
        self._players.add(player)
        player.send(task)
        return player

    def poll(self, seconds: float) -> list[tuple[EpisodeProcess, Message]]:
        """Calls to the model, and for each episode exactly one `end`, after which it is gone."""
        found = []
        for key, _ in self._selector.select(seconds):
            for message in key.data.read():
                if key.data in self._players:
                    found.append((key.data, message))
                if "end" in message:
                    self.end(key.data)
        for player in list(self._players):
            if player.unsent:
                player.flush()
            if why := self._lateness(player):
                found.append((player, _failure(why)))
                self.end(player)
        return found

    def end(self, player: EpisodeProcess) -> None:
        """With every process that it has started."""
        if player in self._players:
            self._players.remove(player)
            self._selector.unregister(player.channel)
            player.channel.close()
            with suppress(OSError):
                self._control.send(b"%d" % player.number)

    def close(self) -> None:
        self._control.close()
        self._process.send_signal(END)
        with suppress(subprocess.TimeoutExpired):  # in a call on a dead filesystem
            self._process.wait(10)

    def _lateness(self, player: EpisodeProcess) -> str | None:
        limits, silence = self._config.environment, player.silence()
        if silence > limits.step_timeout_seconds:
            return f"it hung for environment.step_timeout_seconds={limits.step_timeout_seconds:g}"
        if player.seconds + silence > limits.timeout_seconds:
            return f"it took more than environment.timeout_seconds={limits.timeout_seconds:g}"
        return None

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command, (env, withheld) = python_command("episodes.server"), _split_variables(self._config)
        settings = self._config.environment
        for_scorer = withheld if settings.scorer else {}
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=env, process_group=0
            )
        self._control.settimeout(_IMPORT_SECONDS)
        try:
            self._control.send(json.dumps([asdict(settings), for_scorer]).encode())
            error = json.loads(self._control.recv(1 << 16))
        except (OSError, ValueError):
            error = "environment: its process died or hung while it loaded the code"
        if error:
            self.close()
            raise BadInput(error)


def _split_variables(config: Config) -> tuple[dict[str, str], dict[str, str]]:
    """Those that episodes get, and the secrets that they do not: the model may write commands."""
    variables, named = user_environment(config), [*config.environment.secrets, *config.cluster.env]
    withheld = {
        name: value
        for name, value in secret_variables(config, variables).items()
        if not any(fnmatchcase(name, pattern) for pattern in named)
    }
    return {name: value for name, value in variables.items() if name not in withheld}, withheld


def _failure(why: str) -> Message:
    return {"end": {"error": why}}

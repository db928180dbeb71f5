"""A worker's episode processes, as the worker sees them. Nothing here ever waits for one."""

import json
import re
import selectors
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import count
from typing import Any

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from ..config.schema import Config
from ..config.secrets import hide, known_secrets, secret_variables
from ..protocol.clock import awake_time, wait_until
from ..runtime.children import allow_many_files, python_command, user_environment
from ..runtime.reaper import END

_IMPORT_SECONDS = 600.0
_SHORTEST_HIDDEN = 16  # a password such as `postgres` must not garble what the model reads
Packet = dict[str, Any]
"""One line of JSON between a worker and an episode."""


class EpisodeProcess:
    """The worker's end of an episode's socket, and the clock of the episode's timeouts.

    The clock stands still while the episode waits for the model."""

    def __init__(self, number: int, channel: socket.socket, secrets: list[str]) -> None:
        """`secrets`, as JSON spells them, are hidden in all that the episode says."""
        self.number, self.channel, self._secrets = number, channel, secrets
        self.unsent, self.unread = bytearray(), bytearray()
        self.open_calls, self.seconds, self.since = 0, 0.0, awake_time()

    def send(self, packet: Packet) -> None:
        self.unsent += json.dumps(packet).encode() + b"\n"
        self.flush()

    def answer(self, packet: Packet) -> None:
        """Sends the answer to a call, and starts the clock again if that was the last."""
        self.open_calls, self.since = self.open_calls - 1, awake_time()
        self.send(packet)

    def flush(self) -> None:
        with suppress(OSError):  # it is full, or closed, which reading will show
            del self.unsent[: self.channel.send(self.unsent)]

    def read(self) -> list[Packet]:
        """The whole packets that have come. A process that is broken gives a failed `end`."""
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
            texts = (hide(line.decode(), self._secrets) for line in lines)
            # A message may hold a NaN, which the logs must not, since it is not JSON.
            return [json.loads(text, parse_constant=lambda _: None) for text in texts]
        except (ValueError, RecursionError):
            return [_failure("it wrote into the socket to its worker")]

    def silence(self) -> float:
        """For how many seconds the episode has been due to say something."""
        return 0.0 if self.open_calls else awake_time() - self.since


class EpisodeHost:
    """Starts and ends episodes through a fork server, and restarts that if it was killed."""

    def __init__(self, config: Config) -> None:
        """Raises BadInput if the user's code does not load."""
        self._config, self.settings, self._numbers = config, config.environment, count()
        self._selector, self._episodes = selectors.DefaultSelector(), set[EpisodeProcess]()
        # Episodes are not given secrets, but a command may find one in a file and print it.
        secrets = [value for value in known_secrets(config) if len(value) >= _SHORTEST_HIDDEN]
        self._secrets = [json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets]
        allow_many_files()  # each episode costs the worker one
        self._start_server()

    def start(self, task: Packet) -> EpisodeProcess:
        """Forks an episode, whose `task` has its `row` and `seed`."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        process = EpisodeProcess(next(self._numbers), ours, self._secrets)
        with theirs:
            self._fork(process.number, theirs)
        self._selector.register(ours, selectors.EVENT_READ, process)
        self._episodes.add(process)
        process.send(task)
        return process

    def poll(self, seconds: float) -> list[tuple[EpisodeProcess, Packet]]:
        """Returns calls to the model, and for each episode one `end`, after which it is gone."""
        found = []
        for key, _ in self._selector.select(seconds):
            for packet in key.data.read():
                if key.data in self._episodes:
                    found.append((key.data, packet))
                if "end" in packet:
                    self.end(key.data)
        for process in list(self._episodes):
            if process.unsent:
                process.flush()
            if why := self._why_overdue(process):
                found.append((process, _failure(why)))
                self.end(process)
        return found

    def end(self, process: EpisodeProcess) -> None:
        """Kills an episode, with every process that it has started."""
        if process in self._episodes:
            self._episodes.remove(process)
            self._selector.unregister(process.channel)
            process.channel.close()
            self._kill(process.number)

    def close(self) -> None:
        self._control.close()
        self._server.send_signal(END)
        with suppress(subprocess.TimeoutExpired):  # in a call on a dead filesystem
            self._server.wait(10)

    def _fork(self, number: int, channel: socket.socket) -> None:
        try:
            socket.send_fds(self._control, [b"%d" % number], [channel.fileno()])
        except OSError:  # the fork server was killed, and its episodes with it
            self.close()
            self._start_server()
            socket.send_fds(self._control, [b"%d" % number], [channel.fileno()])

    def _kill(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(b"%d" % number)

    def _why_overdue(self, process: EpisodeProcess) -> str | None:
        limits, silence = self._config.environment, process.silence()
        if silence > limits.step_timeout_seconds:
            return f"it hung for environment.step_timeout_seconds={limits.step_timeout_seconds:g}"
        if process.seconds + silence > limits.timeout_seconds:
            return f"it took more than environment.timeout_seconds={limits.timeout_seconds:g}"
        return None

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = python_command("episodes.fork_server")
        env, withheld = split_variables(self._config)
        settings = self._config.environment
        for_scorer = withheld if settings.scorer else {}
        with theirs:
            self._server = subprocess.Popen(
                command, stdin=theirs.fileno(), env=env, process_group=0
            )

        def receive(seconds: float) -> bytes:
            self._control.settimeout(seconds)
            return self._control.recv(1 << 16)

        try:
            self._control.send(json.dumps([asdict(settings), for_scorer]).encode())
            error = json.loads(wait_until(awake_time() + _IMPORT_SECONDS, receive))
        except (OSError, ValueError):
            error = "environment: its process died or hung while it loaded the code"
        if error:
            self.close()
            raise BadInput(error)


def start_hosts(
    config: Config, make_host: Callable[[Config], EpisodeHost] = EpisodeHost
) -> dict[str, EpisodeHost]:
    """A host for each data set that has an environment, by its key. Equal environments share one.

    Raises BadInput, which begins with a key of the config, if some code does not load."""
    hosts: dict[str, EpisodeHost] = {}
    for key, view in config.for_sets().items():
        if view.environment.is_on:
            same = (host for host in hosts.values() if host.settings == view.environment)
            try:
                hosts[key] = next(same, None) or make_host(view)
            except BadInput as error:
                close_hosts(hosts)
                text = re.sub(r"^environment:", f"{config.environment_key(key)}:", str(error))
                raise BadInput(config.in_terms_of(key, text)) from None
    return hosts


def close_hosts(hosts: dict[str, EpisodeHost]) -> None:
    for host in set(hosts.values()):
        host.close()


def split_variables(config: Config) -> tuple[dict[str, str], dict[str, str]]:
    """The environment variables that episodes get, and the secrets that are withheld from them,
    because the model may write the commands that they run."""
    variables, named = user_environment(config), [*config.environment.secrets, *config.cluster.env]
    withheld = {
        name: value
        for name, value in secret_variables(config, variables).items()
        if not any(fnmatchcase(name, pattern) for pattern in named)
    }
    return {name: value for name, value in variables.items() if name not in withheld}, withheld


def _failure(why: str) -> Packet:
    return {"end": {"error": why}}

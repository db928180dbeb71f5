"""A process of another Python, which loads an environment once and forks for each episode."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ..faults import CODE, ForeignError

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False", "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1", "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "ENABLE_WEB_INTERFACE": "false",
}  # fmt: skip


class Guest:
    """Runs a `module`, by default `guest_LIBRARY.py`, whose `load` is called with `args`. It ends
    when this process and its forks have, or at `close`. `key` is the config's for the Python."""

    def __init__(
        self,
        library: str,
        python: str | None,
        args: dict[str, Any],
        module: Path | None = None,
        key: str = "environment.args.python",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Raises BadInput if the environment does not load."""
        module = module or Path(__file__).with_name(f"guest_{library}.py")
        self._python, self._request = python or sys.executable, [library, str(module), key, args]
        self._variables = {**(variables or {})}
        if not shutil.which(self._python):
            raise BadInput(f"{key}: there is no program {self._python}")
        self._start()

    def session(self, seed: int) -> "GuestSession":
        return GuestSession(self.connect(seed))

    def connect(self, seed: int) -> socket.socket:
        """Forks the loaded environment. The fork and all that it starts die with the socket."""
        try:
            return self._fork(seed)
        except OSError:  # it was killed. Loading again is slow, but the run goes on.
            self._start()
            return self._fork(seed)

    def close(self) -> None:
        self._control.close()
        self._process.wait()

    def _fork(self, seed: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._control, [b"%d" % seed], [theirs.fileno()])
            if not ours.recv(1):  # one that is dying still takes a request
                raise ConnectionResetError("the guest ended before it had forked")
        except OSError:
            ours.close()
            raise
        return ours

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [self._python, str(Path(__file__).with_name("guest_server.py"))]
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=_QUIET | os.environ | self._variables
            )
        try:
            self._control.send(json.dumps(self._request).encode())
            answer = json.loads(self._control.recv(1 << 16))
        except (OSError, ValueError):
            answer = {"error": f"{self._python} ended while it loaded the environment"}
        if "error" in answer:
            self.close()
            raise BadInput(answer["error"])


class GuestSession:
    """Calls the methods of what one fork has loaded, with and for JSON."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lines = channel, channel.makefile("rb")

    def call(self, method: str, *arguments: Any) -> Any:
        self._channel.sendall(json.dumps([method, arguments]).encode() + b"\n")
        return self._receive()["result"]

    def stream(self, method: str, *arguments: Any) -> Iterator[Any]:
        """The same for a generator."""
        self._channel.sendall(json.dumps([method, arguments]).encode() + b"\n")
        while "item" in (answer := self._receive()):
            yield answer["item"]

    def close(self) -> None:
        self._lines.close()
        self._channel.close()

    def _receive(self) -> dict[str, Any]:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise ForeignError("the environment's process died")
        if "error" in (answer := json.loads(line)):
            raise ForeignError(answer["error"], answer.get("fault", CODE))
        return answer

"""One episode of an existing agent: a function or a program, with a chat URL of its own."""

import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..config.errors import BadInput
from ..config.references import user_file
from ..config.schema import Environment
from ..runtime.user_code import forget_folder, load_function
from .chat_server import ChatServer
from .link import Link, as_reward, awaited, loading

_OURS = ("row", "base_url", "api_key")


class Agent:
    def __init__(self, settings: Environment) -> None:
        self._settings = settings
        for name in ("NO_PROXY", "no_proxy"):
            known = os.environ.get(name) or os.environ.get(name.swapcase())
            os.environ[name] = ",".join(filter(None, [known, "127.0.0.1"]))
        if settings.command and not shutil.which(settings.command[0]):
            raise BadInput(f"environment.command: there is no program {settings.command[0]}")
        if settings.agent:
            # Some URL and key, for a client that is made on import.
            with (
                _pointing_at("http://127.0.0.1:0/v1", "none"),
                loading("environment.agent", settings.agent),
            ):
                function = load_function(settings.agent)
                inspect.signature(function).bind(**self._arguments(function, dict.fromkeys(_OURS)))

    def __call__(self, link: Link, row: dict[str, Any]) -> None:
        server = ChatServer(link, self._settings.policy_names)
        try:
            with _pointing_at(server.url, server.key):
                agent = self._settings.agent
                result = self._call(agent, row, server) if agent else self._run(row)
        except BaseException:
            link.end["agent_failed"] = True
            raise
        is_number = hasattr(result, "__float__")
        given = result.get("reward") if isinstance(result, dict) else result if is_number else None
        link.end["reward"] = as_reward(given, "an agent")

    def _call(self, reference: str, row: dict[str, Any], server: ChatServer) -> Any:
        if file := user_file(reference):  # its libraries stay loaded, and its clients are made anew
            forget_folder(os.path.dirname(file))
        else:
            package = re.split("[.:]", reference)[0]
            for name in [each for each in sys.modules if each.partition(".")[0] == package]:
                del sys.modules[name]
        function = load_function(reference)
        ours = dict(zip(_OURS, (row, server.url, server.key), strict=True))
        result = function(**self._arguments(function, ours))
        return asyncio.run(awaited(result)) if inspect.isawaitable(result) else result

    def _run(self, row: dict[str, Any]) -> Any:
        """Through files, since a process that it leaves behind would hold a pipe open."""
        with (
            open(os.memfd_create("row"), "w+") as given,
            open(os.memfd_create("out"), "w+b") as out,
        ):
            print(json.dumps(row), file=given)
            given.seek(0)
            status = subprocess.call(self._settings.command, stdin=given, stdout=out)
            out.seek(max(0, out.tell() - (1 << 16)))
            last_line = out.read().strip().rpartition(b"\n")[2]
        if status:
            raise BadInput(f"environment.command ended with status {status}; see the worker's log")
        with suppress(ValueError):
            if isinstance(result := json.loads(last_line), dict):
                return result
        return None

    def _arguments(self, function: Any, ours: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        return {n: v for n, v in ours.items() if takes_all or n in parameters} | self._settings.args


@contextmanager
def _pointing_at(url: str, key: str) -> Iterator[None]:
    """Only for a while, since a scorer may call the user's own API."""
    ours = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key}
    theirs = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
        os.environ.update(theirs)

"""An episode's socket to its worker: calls to the model go over it, and then the result."""

import asyncio
import inspect
import json
import math
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from typing import Any

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from ..models.images import Message
from ..runtime.user_code import explain


class Refused(BadInput):
    """The worker will not answer a call. `is_limit` says that turns or tokens have run out."""

    def __init__(self, message: str, is_limit: bool) -> None:
        super().__init__(message)
        self.is_limit = is_limit


class WorkerLink:
    """The episode's end of the socket. It also collects what `finish` sends at the end."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lines = channel, channel.makefile("rb")
        self.task = json.loads(self._lines.readline())
        self.result: dict[str, Any] = {}
        """May get a `reward`, `tools`, an `error`, `agent_failed`, and a `fatal` for the run."""
        self.rewards: dict[int, float] = {}
        self.mistakes: dict[int, int] = {}
        """Both are by the call's id."""
        self.abandoned: set[int] = set()
        """The calls for whose answers the user's agent did not wait."""
        self.is_over = False
        self._latest: dict[int, int] = {}
        """The id of the last call with each prompt, by the prompt's hash."""
        self._numbers, self._lock = count(), threading.Lock()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self.conversations: dict[int, list[Message]] = {}
        """Each answered call's messages and reply, by the call's id."""
        threading.Thread(target=self._listen, daemon=True).start()

    async def chat(
        self, messages: list[Message], tools: list[Any], is_retry: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Asks the model for a reply. Returns its `id`, `message`, `finish_reason` and `usage`."""
        if self.is_over:
            raise Refused("the episode is over", False)
        number, prompt = next(self._numbers), hash(json.dumps([messages, tools]))
        earlier, self._latest[prompt] = self._latest.get(prompt), number
        if is_retry and earlier is not None:
            self.abandoned.add(earlier)
        reply = self._waiting[number] = Future()
        asked = {"id": number, "messages": messages, "tools": tools}
        self._send(asked | options | {"is_retry": earlier in self.abandoned})
        if "refusal" in (answer := await asyncio.wrap_future(reply)):
            raise Refused(answer["refusal"], answer["is_limit"])
        self.conversations[number] = [*messages, answer["message"]]
        return answer

    def score_turns(self, scorer: Callable[..., Any]) -> None:
        """Adds the scorer's value for each answered call to that turn's reward."""

        async def score_all() -> None:
            for number, conversation in list(self.conversations.items()):
                value = await awaited(scorer(conversation, self.task["row"]))
                self.add_reward(number, as_reward(value, "environment.scorer"))

        asyncio.run(score_all())

    def add_reward(self, number: int, value: float | None) -> None:
        self.rewards[number] = self.rewards.get(number, 0.0) + (value or 0.0)

    def finish(self) -> None:
        """Sends the episode's last packet."""
        turns = {"rewards": [*self.rewards.items()], "mistakes": [*self.mistakes.items()]}
        self._send({"end": self.result | turns | {"abandoned": [*self.abandoned]}})

    def _send(self, message: dict[str, Any]) -> None:
        # Half of a character, as from a file's odd name, would fail in the tokenizer.
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        if len(line) > REQUEST_BYTES:
            raise Refused(f"the conversation is larger than {REQUEST_BYTES >> 20} MiB", False)
        with self._lock:
            self._channel.sendall(line)

    def _listen(self) -> None:
        for answer in map(json.loads, self._lines):
            self._waiting.pop(answer["id"]).set_result(answer)


async def awaited(result: Any) -> Any:
    """The value of what a user's function returned, whether that is async or not."""
    return await result if inspect.isawaitable(result) else result


def as_reward(value: Any, source: str) -> float | None:
    """Checks a reward from the user's code. `source` names that code in the error."""
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise BadInput(f"{source} must give a finite number or None, not {value!r:.200}")
    return float(value)


@contextmanager
def loading(key: str, reference: str | None) -> Iterator[None]:
    """Turns whatever the user's code raises into a BadInput that begins with its config key."""
    try:
        yield
    except BaseException as error:
        raise BadInput(f"{key}: cannot load {reference}:\n{explain(error)}") from None

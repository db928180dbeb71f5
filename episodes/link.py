"""An episode's socket to its worker: calls to the model go over it, and then the result."""

import asyncio
import inspect
import json
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from ..models.chat.messages import DEEPEST, is_too_deep
from ..models.images import Message
from ..runtime.user_code import as_reward, explain
from .prefix import Prefix

_CONVERSATION_BYTES = 256 << 20
NESTED_TOO_DEEPLY = f"the request is nested more deeply than the limit of {DEEPEST} levels"


class Refused(BadInput):
    """The worker will not answer a call. `is_limit` says that turns or tokens have run out."""

    def __init__(self, message: str, is_limit: bool) -> None:
        super().__init__(message)
        self.is_limit = is_limit


class _Sent(NamedTuple):
    """The messages of a call, with their hash and their size as JSON."""

    number: int = -1
    messages: Prefix[Message] = Prefix()
    digest: int = 0
    size: int = 0

    def plus(self, number: int, added: list[Message]) -> "_Sent":
        digest, size = self.digest, self.size
        for text in map(json.dumps, added):
            digest, size = hash((digest, text)), size + len(text)
        return _Sent(number, self.messages.plus(added), digest, size)


class WorkerLink:
    """The episode's end of the socket. It also collects what `finish` sends at the end.

    A call that begins with the messages of the last one names that as its `base`, and sends only
    the rest. Otherwise an episode's cost would grow with the square of its turns."""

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
        self.answered: list[tuple[_Sent, Message]] = []
        """Each answered call, with its reply."""
        threading.Thread(target=self._listen, daemon=True).start()

    async def chat(
        self, messages: list[Message], tools: list[Any], is_retry: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Asks the model for a reply. Returns its `id`, `message`, `finish_reason` and `usage`."""
        if self.is_over:
            raise Refused("the episode is over", False)
        base = self.answered[-1][0] if self.answered else _Sent()
        if messages[: len(base.messages)] != base.messages.to_list():
            base = _Sent()
        number, added = next(self._numbers), messages[len(base.messages) :]
        if is_too_deep([*added, *tools]):
            raise Refused(NESTED_TOO_DEEPLY, False)
        if (sent := base.plus(number, added)).size > _CONVERSATION_BYTES:
            limit = f"{_CONVERSATION_BYTES >> 20} MiB"
            raise Refused(f"the conversation is larger than the limit of {limit}", False)
        prompt = hash((sent.digest, json.dumps(tools)))
        earlier, self._latest[prompt] = self._latest.get(prompt), number
        if is_retry and earlier is not None:
            self.abandoned.add(earlier)
        reply = self._waiting[number] = Future()
        asked = {"id": number, "base": base.number, "messages": added, "tools": tools}
        self._send(asked | options | {"is_retry": earlier in self.abandoned})
        if "refusal" in (answer := await asyncio.wrap_future(reply)):
            raise Refused(answer["refusal"], answer["is_limit"])
        self.answered.append((sent, answer["message"]))
        return answer

    def score_turns(self, scorer: Callable[..., Any]) -> None:
        """Adds the scorer's value for each answered call to that turn's reward."""

        async def score_all() -> None:
            for sent, reply in list(self.answered):
                value = await awaited(scorer([*sent.messages.to_list(), reply], self.task["row"]))
                self.add_reward(sent.number, as_reward(value, "environment.scorer"))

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
            limit = f"{REQUEST_BYTES >> 20} MiB"
            raise Refused(f"what one turn adds is larger than the limit of {limit}", False)
        with self._lock:
            self._channel.sendall(line)

    def _listen(self) -> None:
        for answer in map(json.loads, self._lines):
            self._waiting.pop(answer["id"]).set_result(answer)


async def awaited(result: Any) -> Any:
    """The value of what a user's function returned, whether that is async or not."""
    return await result if inspect.isawaitable(result) else result


@contextmanager
def loading(key: str, reference: str | None) -> Iterator[None]:
    """Turns whatever the user's code raises into a BadInput that begins with its config key."""
    try:
        yield
    except BaseException as error:
        raise BadInput(f"{key}: cannot load {reference}:\n{explain(error)}") from None

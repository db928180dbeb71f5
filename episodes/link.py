"""An episode's socket to its worker: calls to the model go over it, and then the result."""

import asyncio
import inspect
import json
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from ..config.errors import BadInput
from ..config.limits import REQUEST_BYTES
from ..models.chat.messages import DEEPEST, is_too_deep
from ..models.images import Message
from ..runtime.user_code import as_reward, explain
from .prefix import Prefix

_CONVERSATION_BYTES = 256 << 20
_RECENT_CALLS = 64
"""How far back a call's `base` is sought, since sub-agents' calls come in between."""
Packet = dict[str, Any]
_OVER = "the episode is over"
NESTED_TOO_DEEPLY = f"the request is nested more deeply than the limit of {DEEPEST} levels"


class Refused(BadInput):
    """The worker will not answer a call. `is_limit` says that turns or tokens have run out.

    If it is tokens, `overflow` has how many the conversation has, and how many fit."""

    def __init__(
        self, message: str, is_limit: bool, overflow: tuple[int, int] | None = None
    ) -> None:
        super().__init__(message)
        self.is_limit, self.overflow = is_limit, overflow


class _Sent(NamedTuple):
    """The messages of a call, with their hash and their size as JSON."""

    number: int = -1
    messages: Prefix[Message] = Prefix()
    digest: int = 0
    size: int = 0

    def begins(self, messages: list[Message]) -> bool:
        return messages[: len(self.messages)] == self.messages.to_list()

    def plus(self, number: int, added: list[Message]) -> "_Sent":
        digest, size = self.digest, self.size
        for text in map(json.dumps, added):
            digest, size = hash((digest, text)), size + len(text)
        return _Sent(number, self.messages.plus(added), digest, size)


@dataclass(eq=False)
class _LinkCall:
    """A call to the model, and what its caller has had of it."""

    sent: _Sent
    answer: Future[Packet]
    on_delta: Callable[[Packet], object] | None
    has_streamed: bool = False
    """Some of the reply's text has gone to the caller."""
    is_hung_up: bool = False
    is_repeated: bool = False
    """Its prompt was sent again after it had begun to stream."""
    is_replaced: bool = False
    """A later call is its retry."""


class WorkerLink:
    """The episode's end of the socket. It also collects what `finish` sends at the end.

    A call that begins with the messages of a recent one names that as its `base`, and sends only
    the rest. Otherwise an episode's cost would grow with the square of its turns. The worker
    answers every packet once, and before that may send the deltas of a reply that streams."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lines = channel, channel.makefile("rb")
        self.task = json.loads(self._lines.readline())
        self.result: dict[str, Any] = {}
        """May get a `reward`, `tools`, an `error`, `agent_failed`, the id of the `final` call, the
        last `refusal` of an agent's request, and a `fatal` for the run."""
        self.rewards: dict[int, float] = {}
        self.mistakes: dict[int, int] = {}
        """Both are by the call's id."""
        self.abandoned: set[int] = set()
        """The calls for whose answers the user's agent did not wait."""
        self.is_over = False
        self._with_prompt = defaultdict[int, list[_LinkCall]](list)
        """The calls, by their prompt's hash."""
        self._calls: dict[int, _LinkCall] = {}
        self._numbers, self._lock = count(), threading.Lock()
        self._waiting: dict[int, Future[Packet]] = {}
        self.answered: list[tuple[_Sent, Message]] = []
        """Each answered call, with its reply."""
        threading.Thread(target=self._listen, daemon=True).start()

    async def chat(
        self,
        messages: list[Message],
        tools: list[Any],
        is_retry: bool = False,
        on_delta: Callable[[Packet], object] | None = None,
        **options: Any,
    ) -> Packet:
        """Asks the model for a reply. Returns its `id`, `message`, `finish_reason` and `usage`.

        `on_delta` is called in another thread: with the `prompt_tokens` once the call is accepted,
        and then with `texts` as they are sampled. Cancelling the call says that nobody waits."""
        sent, asked = self._packet(messages, tools)
        earlier = self._with_prompt[hash((sent.digest, json.dumps(tools)))]
        options |= {"is_retry": self._replace_one(earlier, is_retry), "stream": bool(on_delta)}
        call = self._calls[sent.number] = _LinkCall(sent, self._expect(sent.number), on_delta)
        self._send(asked | options)
        earlier.append(call)
        try:
            return await _unless_refused(call.answer) | {"prompt": sent.messages}
        except asyncio.CancelledError:
            self._hang_up(call)
            raise

    async def count_tokens(self, messages: list[Message], tools: list[Any]) -> int:
        """The length of the prompt that `chat` would give the model. It takes no turn."""
        sent, asked = self._packet(messages, tools)
        answer = self._expect(sent.number)
        self._send(asked | {"only_count": True})
        return (await _unless_refused(answer))["prompt_tokens"]

    def end_streams(self) -> None:
        """Has the worker end the replies that the agent has read in part, so that they count."""
        begun = [call for call in list(self._calls.values()) if call.has_streamed]
        for call in begun:
            if not call.answer.done():
                self._hang_up(call)
        wait([call.answer for call in begun])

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

    def _packet(self, messages: list[Message], tools: list[Any]) -> tuple[_Sent, Packet]:
        if self.is_over:
            raise Refused(_OVER, False)
        recent = (sent for sent, _ in reversed(self.answered[-_RECENT_CALLS:]))
        base = next((sent for sent in recent if sent.begins(messages)), _Sent())
        number, added = next(self._numbers), messages[len(base.messages) :]
        if is_too_deep([*added, *tools]):
            raise Refused(NESTED_TOO_DEEPLY, False)
        if (sent := base.plus(number, added)).size > _CONVERSATION_BYTES:
            limit = f"{_CONVERSATION_BYTES >> 20} MiB"
            raise Refused(f"the conversation is larger than the limit of {limit}", False)
        return sent, {"id": number, "base": base.number, "messages": added, "tools": tools}

    def _replace_one(self, earlier: list[_LinkCall], is_retry: bool) -> bool:
        """Abandons the earlier call with the same prompt that a new one retries, if there is one.

        A call whose client still waits is a parallel one. A client that says it retries, but was
        not seen to hang up, gave up just as its answer came."""
        for call in earlier:
            call.is_repeated |= call.has_streamed
        lost = [call for call in earlier if call.is_hung_up and not call.is_replaced]
        if is_retry and not lost:
            lost = [call for call in earlier if call.answer.done() and not call.is_replaced]
        if lost:
            lost[-1].is_replaced = True
            self.abandoned.add(lost[-1].sent.number)
        return bool(lost)

    def _hang_up(self, call: _LinkCall) -> None:
        """An agent may stop reading a stream once it has what it needs, and act on that. So such a
        reply ends where it is, and is trained on unless the agent asks for it again."""
        call.is_hung_up = True
        if call.is_repeated or not call.has_streamed:
            self.abandoned.add(call.sent.number)
        if call.on_delta:
            self._expect(number := next(self._numbers))
            self._send({"id": number, "hang_up": call.sent.number})

    def _expect(self, number: int) -> Future[Packet]:
        answer = self._waiting[number] = Future()
        answer.set_running_or_notify_cancel()  # it will come, also if its caller is cancelled
        return answer

    def _send(self, message: Packet) -> None:
        # Half of a character, as from a file's odd name, would fail in the tokenizer.
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        if len(line) > REQUEST_BYTES:
            limit = f"{REQUEST_BYTES >> 20} MiB"
            raise Refused(f"what one turn adds is larger than the limit of {limit}", False)
        with self._lock:
            self._channel.sendall(line)

    def _listen(self) -> None:
        """Once the worker has hung up, no call is left waiting for it."""
        with suppress(OSError):
            self._take_packets()
        self.is_over = True
        for answer in list(self._waiting.values()):
            answer.set_result({"refusal": _OVER, "is_limit": False, "overflow": None})

    def _take_packets(self) -> None:
        for packet in map(json.loads, self._lines):
            call = self._calls.get(packet["id"])
            if "texts" not in packet:
                if call and "message" in packet:
                    self.answered.append((call.sent, packet["message"]))
                self._waiting.pop(packet["id"]).set_result(packet)
            elif call and call.on_delta and not call.is_hung_up:
                call.has_streamed |= bool(packet["texts"])
                call.on_delta(packet)


async def _unless_refused(coming: Future[Packet]) -> Packet:
    if "refusal" in (answer := await asyncio.wrap_future(coming)):
        raise Refused(answer["refusal"], answer["is_limit"], answer["overflow"])
    return answer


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

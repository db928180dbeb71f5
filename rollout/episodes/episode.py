"""One episode as its worker sees it: requests come in, replies go out, and a result is left."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...config.errors import Fatal
from ...config.schema import Config
from ...data.group import ToolUse
from ...data.order import derive_seed
from ...data.prompts import Decoder
from ...models.chat.tool_text import read_reply
from ...models.images import Message, Picture, as_picture, image_of, map_images, stored_part
from ..engines.base import Completion, Request
from .transcript import Call, OverLimit, Prompter, without_retries

_CALL_END = "</tool_call>"
_CALLS_A_TURN = 4


@dataclass(frozen=True)
class Rules:
    """What all of a worker's episodes share."""

    config: Config
    prompter: Prompter
    decode: Decoder
    stops: set[int]


@dataclass
class Played:
    calls: list[Call]
    """Those to train on, in order."""
    pictures: dict[str, Picture]
    """Of its whole group."""
    reward: float | None = None
    turn_rewards: list[float] = field(default_factory=list)
    mistakes: int = 0
    truncated: bool = False
    error: str | None = None
    has_given_up: bool = False
    """Its agent failed of a limit, and so gave no reward."""
    tools: dict[str, ToolUse] = field(default_factory=dict)


class Episode:
    def __init__(
        self, rules: Rules, request: Request, seed: int, pictures: dict[str, Picture]
    ) -> None:
        self._rules, self._request, self._seed, self._pictures = rules, request, seed, pictures
        self._prompter = rules.prompter.with_defaults(*request.chat_defaults)
        self._calls: list[Call] = []
        self._asked: dict[int, dict[str, Any]] = {}
        self._turns, self._met_limit = 0, False

    def ask(self, asked: dict[str, Any]) -> Request:
        """Raises BadInput for what cannot be generated."""
        try:
            return self._request_for(asked)
        except OverLimit:
            self._met_limit = True
            raise

    def _request_for(self, asked: dict[str, Any]) -> Request:
        rules, number, limits = self._rules, asked["id"], self._rules.config.environment
        turns = self._turns + (not asked["is_retry"])
        if turns > limits.max_turns or len(self._calls) >= _CALLS_A_TURN * limits.max_turns:
            raise OverLimit(f"the episode has had its environment.max_turns={limits.max_turns}")
        messages = map_images(asked["messages"], self._store)
        call = self._prompter.call(number, messages, asked["tools"], self._calls, self._pictures)
        if (room := rules.prompter.max_tokens - len(call.prompt_ids)) < 1:
            raise OverLimit(
                f"the {len(call.prompt_ids)} tokens leave no room in environment.max_tokens="
                f"{rules.prompter.max_tokens}"
            )
        self._turns = turns
        self._calls.append(call)
        self._asked[number] = asked
        most = min(room, rules.config.rollout.max_new_tokens, asked.get("max_tokens") or room)
        endings = [*asked.get("stop", ()), *[_CALL_END] * asked.get("one_call", False)]
        return Request(
            (self, call),
            call.prompt_ids,
            [derive_seed(self._seed, len(self._calls))],
            self._request.temperature,
            self._request.top,
            list(self._pictures.values()),
            most,
            (asked.get("presence_penalty", 0.0), asked.get("frequency_penalty", 0.0)),
            partial(self._ends_in, endings) if endings else None,
        )

    def answer(self, call: Call, completion: Completion) -> dict[str, Any]:
        asked, ids = self._asked.pop(call.number), completion.token_ids
        has_ended = ids[-1] in self._rules.stops
        text = self._rules.decode(ids[:-1] if has_ended else ids)
        if stops := [text.index(each) for each in asked.get("stop", ()) if each in text]:
            text, call.is_trimmed = text[: min(stops)], True
        has_ended |= call.is_trimmed or bool(asked.get("one_call") and _CALL_END in text)
        reply: Message = {"role": "assistant", "content": text}
        if call.tools and asked.get("may_call", True):
            reply = read_reply(text, f"call_{self._seed:x}_{call.number}")
        call.completion, call.reply = completion, reply
        call.is_cut = not has_ended and len(ids) != asked.get("max_tokens")
        finish = "length" if not has_ended else "tool_calls" if "tool_calls" in reply else "stop"
        tokens = {"prompt_tokens": len(call.prompt_ids), "completion_tokens": len(ids)}
        return {"id": call.number, "message": reply, "finish_reason": finish, "usage": tokens}

    def result(self, end: dict[str, Any]) -> Played:
        """From the last message of its process."""
        if "fatal" in end:
            raise Fatal(end["fatal"])
        calls = without_retries(self._calls, end.get("unheard", []))
        settings = self._rules.config.environment
        played = Played(calls, self._pictures, end.get("reward"), error=end.get("error"))
        played.tools = {name: ToolUse(**use) for name, use in end.get("tools", {}).items()}
        if not calls:
            played.error = played.error or "the episode ended before the model said anything"
            return played
        limits = [call.is_cut for call in calls]
        limits[-1] |= self._met_limit
        played.truncated = any(limits)
        if limits[-1] and end.get("agent_failed"):
            played.has_given_up, played.error = True, None
        rewards, mistakes = (dict(end.get(name, ())) for name in ("rewards", "mistakes"))
        counts = [mistakes.get(c.number, 0) + met for c, met in zip(calls, limits, strict=True)]
        played.mistakes = sum(counts) - sum(limits)
        played.turn_rewards = [
            rewards.get(call.number, 0.0) - settings.penalty * count
            for call, count in zip(calls, counts, strict=True)
        ]
        return played

    def _store(self, part: dict[str, Any]) -> dict[str, Any]:
        picture = as_picture(image_of(part))
        return stored_part(self._pictures.setdefault(picture.name, picture))

    def _ends_in(self, endings: list[str], ids: list[int]) -> bool:
        longest = max(len(each.encode()) for each in endings)  # a token is a byte at least
        text = self._rules.decode(ids[-longest - 1 :])
        return any(each in text for each in endings)

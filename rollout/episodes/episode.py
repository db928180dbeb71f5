"""One episode as its worker sees it: calls come in, replies go out, and a result is left."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...config.errors import BadInput, Fatal
from ...data.group import ToolUse
from ...data.order import derive_seed
from ...models.images import Message, Picture, as_picture, image_of, map_images, stored_part
from ..engines.base import Completion, Request
from ..text import Problem
from .transcript import ModelCall, OverLimit, Prompter, without_retries

_CALLS_A_TURN = 4
"""Retries count as no turn, so the calls have a limit of their own: this many for each turn."""


@dataclass
class EpisodeResult:
    """How an episode went, before the config's rewards have seen it."""

    calls: list[ModelCall]
    """The calls to train on, in order."""
    pictures: dict[str, Picture]
    """The images of its whole group, by name."""
    reward: float | None = None
    turn_rewards: list[float] = field(default_factory=list)
    mistakes: int = 0
    truncated: bool = False
    error: str | None = None
    has_given_up: bool = False
    """The user's agent failed after it ran into a limit, and so gave no reward."""
    tools: dict[str, ToolUse] = field(default_factory=dict)


class Episode:
    """Keeps an episode's calls to the model, and enforces its limits on turns and tokens."""

    def __init__(
        self, prompter: Prompter, problem: Problem, index: int, pictures: dict[str, Picture]
    ) -> None:
        """`index` is its sample's in the group, whose episodes all add to the same `pictures`."""
        self.problem, self.index, self.seed = problem, index, problem.seeds[index]
        self._config, self._pictures = prompter.config, pictures
        self._prompter = prompter.with_defaults(problem.row.system, problem.row.template_args)
        self._calls: list[ModelCall] = []
        self._asked: dict[int, dict[str, Any]] = {}
        """What the process sent for each unanswered call, by the call's number."""
        self._turns, self._met_limit = 0, False

    @property
    def unanswered_calls(self) -> list[ModelCall]:
        return [call for call in self._calls if call.reply is None]

    def ask(self, asked: dict[str, Any], caller: object) -> Request:
        """Turns a message of the episode's process into a request with the key `(caller, call)`.

        Raises BadInput for what cannot be generated, which the caller passes to `refuse`."""
        number, limits = asked["id"], self._config.environment
        turns = self._turns if asked["is_retry"] else self._turns + 1
        if turns > limits.max_turns or len(self._calls) >= _CALLS_A_TURN * limits.max_turns:
            raise OverLimit(f"the episode has had its environment.max_turns={limits.max_turns}")
        messages = map_images(asked["messages"], self._store)
        call = self._prompter.call(number, messages, asked["tools"], self._calls, self._pictures)
        if (room := self._prompter.max_tokens - len(call.prompt_ids)) < 1:
            raise OverLimit(
                f"the {len(call.prompt_ids)} tokens leave no room in environment.max_tokens="
                f"{self._prompter.max_tokens}"
            )
        self._turns = turns
        self._calls.append(call)
        self._asked[number] = asked
        most = min(room, self._config.rollout.max_new_tokens, asked.get("max_tokens") or room)
        endings = list(asked.get("stop", ()))
        if asked.get("one_call"):
            endings.append(self._prompter.chat.call_end)
        return Request(
            (caller, call),
            call.prompt_ids,
            [derive_seed(self.seed, len(self._calls))],
            self.problem.temperature,
            self.problem.top,
            list(self._pictures.values()),
            most,
            (asked.get("presence_penalty", 0.0), asked.get("frequency_penalty", 0.0)),
            partial(self._ends_in, endings) if endings else None,
        )

    def refuse(self, asked: dict[str, Any], error: Exception) -> dict[str, Any]:
        """Returns the answer to a message at which `ask` has raised an error."""
        is_limit = isinstance(error, OverLimit)
        self._met_limit |= is_limit
        why = str(error) if isinstance(error, BadInput) else f"cannot use the messages: {error!r}"
        return {"id": asked["id"], "refusal": why, "is_limit": is_limit}

    def answer(self, call: ModelCall, completion: Completion) -> dict[str, Any]:
        """Records the completion, and returns the answer to send to the episode's process."""
        asked, ids = self._asked.pop(call.number), completion.token_ids
        has_ended = ids[-1] in self._prompter.stops
        text = self._prompter.decode(ids[:-1] if has_ended else ids)
        if stops := [text.index(stop) for stop in asked.get("stop", ()) if stop in text]:
            text, call.is_trimmed = text[: min(stops)], True
        chat = self._prompter.chat
        has_ended |= call.is_trimmed or bool(asked.get("one_call") and chat.call_end in text)
        reply: Message = {"role": "assistant", "content": text}
        if call.tools and asked.get("may_call", True):
            reply = chat.parse_reply(text, f"call_{self.seed:x}_{call.number}")
        call.completion, call.reply = completion, reply
        call.is_cut = not has_ended and len(ids) != asked.get("max_tokens")
        finish = "length" if not has_ended else "tool_calls" if "tool_calls" in reply else "stop"
        tokens = {"prompt_tokens": len(call.prompt_ids), "completion_tokens": len(ids)}
        return {"id": call.number, "message": reply, "finish_reason": finish, "usage": tokens}

    def result(self, end: dict[str, Any]) -> EpisodeResult:
        """Sums the episode up, given the last message of its process."""
        if "fatal" in end:
            raise Fatal(end["fatal"])
        calls = without_retries(self._calls, end.get("abandoned", []))
        result = EpisodeResult(calls, self._pictures, end.get("reward"), error=end.get("error"))
        result.tools = {name: ToolUse(**use) for name, use in end.get("tools", {}).items()}
        if not calls:
            result.error = result.error or "the episode ended before the model said anything"
            return result
        hit_limit = [call.is_cut for call in calls]
        hit_limit[-1] |= self._met_limit
        result.truncated = any(hit_limit)
        if hit_limit[-1] and end.get("agent_failed"):
            result.has_given_up, result.error = True, None
        rewards, mistakes = (dict(end.get(name, ())) for name in ("rewards", "mistakes"))
        for call, is_at_limit in zip(calls, hit_limit, strict=True):
            count = mistakes.get(call.number, 0)
            result.mistakes += count
            penalty = self._config.environment.penalty * (count + 1 if is_at_limit else count)
            result.turn_rewards.append(rewards.get(call.number, 0.0) - penalty)
        return result

    def _store(self, part: dict[str, Any]) -> dict[str, Any]:
        """Moves an inline image into the group's pictures, and returns a part that names it."""
        picture = as_picture(image_of(part))
        return stored_part(self._pictures.setdefault(picture.name, picture))

    def _ends_in(self, endings: list[str], ids: list[int]) -> bool:
        longest = max(len(ending.encode()) for ending in endings)  # a token is a byte at least
        text = self._prompter.decode(ids[-longest - 1 :])
        return any(ending in text for ending in endings)

"""One episode as its worker sees it: calls come in, replies go out, and a result is left."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...config.errors import BadInput, Fatal
from ...config.limits import LARGEST_REWARD, REWARD_RANGE, ROW_IMAGES
from ...data.group import ToolUse
from ...data.order import derive_seed
from ...models.images import (
    Picture,
    as_picture,
    image_names,
    image_of,
    is_video,
    map_images,
    stored_part,
)
from ..engines.base import Completion, Request
from ..text import Problem
from .streaming import Streamer
from .transcript import MAX_TOKENS, ModelCall, OverLimit, Prompter, without_retries

_CALLS_A_TURN = 4
"""Retries count as no turn, so the calls have a limit of their own: this many for each turn."""
_MOST_GROUP_IMAGES = 32_767  # the ids of their features are int32
_MAX_TURNS = "environment.max_turns"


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
    cut_by: str | None = None
    """The config key of the last limit that it ran into."""
    error: str | None = None
    has_given_up: bool = False
    """The user's agent failed after a limit or the model's mistake, and so gave no reward."""
    tools: dict[str, ToolUse] = field(default_factory=dict)
    chosen: ModelCall | None = None
    """The call whose reply the user's agent has returned as its answer."""

    @property
    def closing_calls(self) -> list[ModelCall]:
        """The last call, and those that ran in parallel with it."""
        return [call for call in self.calls if call.overlaps(self.calls[-1])]

    @property
    def final(self) -> ModelCall:
        """The call that rewards see. Of several at the end, it is the longest conversation's,
        since the others are likely a sub-agent's, or ask for a title or a summary."""
        newest_first = reversed(self.closing_calls)
        return self.chosen or max(newest_first, key=lambda c: (not c.is_interrupted, len(c.prompt)))


class _NothingToGenerate(Exception):
    """A packet that asks for no reply. `refuse` returns its answer."""

    def __init__(self, **answer: Any) -> None:
        self.answer = answer


class Episode:
    """Keeps an episode's calls to the model, and enforces its limits on turns and tokens."""

    def __init__(
        self, prompter: Prompter, problem: Problem, index: int, pictures: dict[str, Picture]
    ) -> None:
        """`index` is its sample's in the group, whose episodes all add to the same `pictures`."""
        self.problem, self.index, self.seed = problem, index, problem.seeds[index]
        self._config, self._pictures = prompter.config, pictures
        self._prompter = prompter.for_episode(problem.row.system, problem.row.template_args)
        self._calls: dict[int, ModelCall] = {}
        self._images: dict[int, int] = {}
        """Both are by the call's number. The second counts the images in its messages."""
        self._asked: dict[int, dict[str, Any]] = {}
        """What the process sent for each unanswered call, by the call's number."""
        self._streamers: dict[int, Streamer] = {}
        """Those of the unanswered calls that stream."""
        self._turns = 0
        self._refused_by: str | None = None
        self._has_compacted = False
        """A conversation was too long, but the agent has gone on with a shorter one."""

    @property
    def unanswered_calls(self) -> list[ModelCall]:
        return [call for call in self._calls.values() if call.reply is None]

    def ask(self, asked: dict[str, Any], caller: Any) -> Request:
        """Turns a message of the episode's process into a request with the key `(caller, call)`.
        A reply that streams goes to `caller.send` while it is generated.

        It raises an error where there is nothing to generate. `refuse` then gives the answer."""
        if "hang_up" in asked:
            if streamer := self._streamers.get(asked["hang_up"]):
                streamer.is_hung_up = True
            raise _NothingToGenerate
        if asked.get("only_count"):
            raise _NothingToGenerate(prompt_tokens=len(self._make_call(asked).prompt))
        number, limits = asked["id"], self._config.environment
        turns = self._turns if asked["is_retry"] else self._turns + 1
        if turns > limits.max_turns:
            raise OverLimit("the episode has had its", _MAX_TURNS, limits.max_turns)
        if len(self._calls) >= _CALLS_A_TURN * limits.max_turns:
            retried = f"with its retries, the episode has made {_CALLS_A_TURN} calls for each of"
            raise OverLimit(retried, _MAX_TURNS, limits.max_turns)
        call = self._make_call(asked)
        if (room := self._prompter.max_tokens - len(call.prompt)) < 1:
            too_long = f"the {len(call.prompt)} tokens leave no room in"
            raise OverLimit(too_long, MAX_TOKENS, self._prompter.max_tokens, len(call.prompt))
        endings = list(asked.get("stop", ()))
        if asked.get("one_call") and (call_end := self._prompter.chat.call_end):
            endings.append(call_end)
        is_done = partial(self._ends_in, endings) if endings else None
        if asked.get("stream"):
            is_done = partial(_follow, self._start_stream(call, asked, caller), is_done)
        self._turns, self._calls[number], self._asked[number] = turns, call, asked
        call.sample = self.index
        if call.parent:
            call.parent.is_continued = True
        self._has_compacted = self._refused_by == MAX_TOKENS
        most = min(room, self._config.rollout.max_new_tokens)
        return self.problem.request(
            (caller, call),
            call.prompt.to_list(),
            call.inherited,
            seeds=[derive_seed(self.seed, len(self._calls))],
            pictures=list(self._pictures.values()),
            max_tokens=min(most, asked.get("max_tokens") or most),
            penalties=(asked.get("presence_penalty", 0.0), asked.get("frequency_penalty", 0.0)),
            is_done=is_done,
            cache_scope=self.problem.block.cache_scope,
        )

    def refuse(self, asked: dict[str, Any], error: Exception) -> dict[str, Any]:
        """Returns the answer to a message at which `ask` has raised an error."""
        if isinstance(error, _NothingToGenerate):
            return {"id": asked["id"]} | error.answer
        why = str(error) if isinstance(error, BadInput) else f"cannot use the messages: {error!r}"
        answer = {"id": asked["id"], "refusal": why, "is_limit": False, "overflow": None}
        if isinstance(error, OverLimit):
            answer |= {"is_limit": True, "overflow": error.overflow}
            self._refused_by, self._has_compacted = error.key, False
        return answer

    def answer(self, call: ModelCall, completion: Completion) -> dict[str, Any]:
        """Records the completion, and returns the answer to send to the episode's process."""
        asked, ids, chat = self._asked.pop(call.number), completion.token_ids, self._prompter.chat
        has_ended = ids[-1] in self._prompter.stops
        text = chat.tokenizer.decode(ids[:-1] if has_ended else ids)
        stops = (stop for stop in asked.get("stop", ()) if stop in text)
        if stop := min(stops, key=text.index, default=None):
            text, call.is_trimmed, has_ended = text[: text.index(stop)], True, True
        has_ended |= bool(asked.get("one_call") and chat.call_end and chat.call_end in text)
        streamer = self._streamers.pop(call.number, None)
        if streamer and streamer.is_hung_up and not has_ended:
            call.is_interrupted = call.is_trimmed = has_ended = True
        is_thinking = chat.is_thinking(call.prompt.to_list())
        prefix = f"call_{self.seed:x}_{call.number}"
        reply, broken_call, call.text = chat.read_reply(text, is_thinking, _callable(asked), prefix)
        if asked.get("one_call") and len(reply.get("tool_calls", ())) > 1:
            reply, call.is_trimmed = reply | {"tool_calls": reply["tool_calls"][:1]}, True
        self._prompter.record(call, completion, reply)
        call.newest_when_answered = max(call.number, next(reversed(self._calls)))
        if not has_ended and len(ids) != asked.get("max_tokens"):
            had_room = len(ids) >= self._config.rollout.max_new_tokens
            call.cut_by = "rollout.max_new_tokens" if had_room else MAX_TOKENS
        finish = "length" if not has_ended else "tool_calls" if "tool_calls" in reply else "stop"
        tokens = {"prompt_tokens": len(call.prompt), "completion_tokens": len(ids)}
        answer = {"id": call.number, "message": reply, "finish_reason": finish, "usage": tokens}
        return answer | {"broken_call": broken_call, "stop": stop}

    def result(self, end: dict[str, Any]) -> EpisodeResult:
        """Sums the episode up, given the last message of its process."""
        if "fatal" in end:
            raise Fatal(end["fatal"])
        calls = without_retries([*self._calls.values()], {*end.get("abandoned", ())})
        result = EpisodeResult(calls, self._pictures, end.get("reward"), error=end.get("error"))
        result.tools = {name: ToolUse(**use) for name, use in end.get("tools", {}).items()}
        if not calls:
            result.error = result.error or "the episode ended before the model said anything"
        if result.error and "refusal" in end:
            result.error += f"\nThe agent's last refused request was to {end['refusal']}"
        if not calls:
            return result
        result.chosen = next((call for call in calls if call.number == end.get("final")), None)
        hit_limit = [call.cut_by for call in calls]
        # An agent that keeps retrying a refused call runs out of time, and sends no last message.
        has_failed = end.get("agent_failed", "error" in end and self._config.environment.has_agent)
        if has_failed or not self._has_compacted:
            hit_limit[-1] = hit_limit[-1] or self._refused_by
        result.cut_by = next(filter(None, reversed(hit_limit)), None)
        rewards, mistakes = (dict(end.get(name, ())) for name in ("rewards", "mistakes"))
        faults = (call.cut_by or mistakes.get(call.number) for call in result.closing_calls)
        if has_failed and (self._refused_by or any(faults)):
            result.has_given_up, result.error = True, None
        for call, is_at_limit in zip(calls, hit_limit, strict=True):
            count = mistakes.get(call.number, 0)
            result.mistakes += count
            penalty = self._config.environment.penalty * (count + 1 if is_at_limit else count)
            result.turn_rewards.append(rewards.get(call.number, 0.0) - penalty)
        if (total := sum(map(abs, result.turn_rewards))) > LARGEST_REWARD:
            result.error = f"its turns' rewards add up to {total:g}, which must be {REWARD_RANGE}"
        return result

    def _make_call(self, asked: dict[str, Any]) -> ModelCall:
        images = self._images.get(asked["base"], 0) + len(image_names(asked["messages"]))
        if images > ROW_IMAGES:
            raise BadInput(f"the conversation has more images than the limit of {ROW_IMAGES:,}")
        self._images[asked["id"]] = images
        base, added = self._calls.get(asked["base"]), map_images(asked["messages"], self._store)
        return self._prompter.call(asked["id"], base, added, asked["tools"], self._pictures)

    def _start_stream(self, call: ModelCall, asked: dict[str, Any], caller: Any) -> Streamer:
        def send(texts: list[tuple[str, str]]) -> None:
            caller.send({"id": call.number, "texts": texts})

        chat = self._prompter.chat
        fields = chat.stream(chat.is_thinking(call.prompt.to_list()), bool(_callable(asked)))
        streamer = Streamer(chat.tokenizer, fields.feed, asked.get("stop", []), send)
        self._streamers[call.number] = streamer
        caller.send({"id": call.number, "texts": [], "prompt_tokens": len(call.prompt)})
        return streamer

    def _store(self, part: dict[str, Any]) -> dict[str, Any]:
        """Moves an inline image into the group's pictures, and returns a part that names it."""
        if is_video(part):
            name = str(image_of(part))
            if name not in self._pictures or not self._pictures[name].is_video:
                raise BadInput("an episode can show only the videos of its row, as it got them")
            return stored_part(self._pictures[name])
        if len(self._pictures) >= _MOST_GROUP_IMAGES:
            raise BadInput(f"its group has more images than the limit of {_MOST_GROUP_IMAGES:,}")
        picture = as_picture(image_of(part))
        return stored_part(self._pictures.setdefault(picture.name, picture))

    def _ends_in(self, endings: list[str], ids: list[int]) -> bool:
        longest = max(len(ending.encode()) for ending in endings)  # a token is a byte at least
        text = self._prompter.chat.tokenizer.decode(ids[-longest - 1 :])
        return any(ending in text for ending in endings)


def _callable(asked: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The tools whose calls are read from the reply."""
    return asked["tools"] if asked.get("may_call", True) else None


def _follow(streamer: Streamer, ends: Callable[[list[int]], bool] | None, ids: list[int]) -> bool:
    """The `Request.is_done` of a call that streams."""
    if streamer.is_hung_up or (ends and ends(ids)):
        return True
    streamer.follow(ids)
    return False

"""Calling a user's function as TRL would, or as verl would."""

import asyncio
import copy
import inspect
import re
from collections.abc import Callable
from itertools import groupby
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.schema import Reward
from ..data.columns import fold, spelling
from ..data.store import Prompt
from ..models.chat.messages import joined, with_parsed_arguments
from ..models.chat.thoughts import CLOSE, OPEN, final_reply
from ..models.images import Message
from ..runtime.user_code import load_function
from .batch import Batch, Medium, Result, check_fields

_LARGEST_DETAIL, _LONGEST_DETAIL = 1e30, 1000
_VERL_BATCH = {
    "data_sources": "data_source",
    "solution_strs": "solution_str",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
    "thoughts": "thought",
    "replies": "reply",
}
_ONLY_IF_NAMED = {"thought", "reply", "thoughts", "replies"}
"""verl has no such arguments, and its functions often hand their `**kwargs` on."""
_OF_BATCH = {"completions", "completion_ids", "solution_strs", "thoughts", "replies"}
_OF_ONE = {"solution_str", "thought", "reply"}
_OF_PIXELS = {"images", "videos"}
_LISTS_OF_MESSAGES = re.compile(r"(typing\.)?list\[(typing\.)?list\[[^|]*\]\]", re.IGNORECASE)
_NO_FORM = "it must take `completions`, as in TRL, `solution_str`, as in verl, `images` or `videos`"
_WANTS_MESSAGES = (
    "The row's prompt is a text, so each completion is one too. To get messages, annotate the "
    "parameter as `completions: list[list[dict]]`."
)


class _Parameters:
    """The parameters of a function, or of a class's constructor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        every = inspect.signature(function).parameters.values()
        self.named = {p.name: p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.takes_all = any(p.kind == p.VAR_KEYWORD for p in every)

    def check(self, arguments: dict[str, Any]) -> None:
        """Refuse the config's `args` if one of them has no parameter."""
        for name in () if self.takes_all else arguments.keys() - self.named.keys():
            raise BadInput(f"it has no argument {name!r}. {suggest(name, self.named)}")

    def takes_completions(self, arguments: dict[str, Any]) -> bool:
        """Whether a parameter that the config's `args` leave open can receive the samples."""
        names = self.named.keys() - arguments
        return self.takes_all or bool(names & (_OF_BATCH | _OF_ONE | _OF_PIXELS))

    @property
    def wants_messages(self) -> bool:
        """Whether `completions` is annotated as lists of messages, as it is in `trl.rewards`."""
        parameter = self.named.get("completions")
        return bool(parameter and _LISTS_OF_MESSAGES.fullmatch(str(parameter.annotation)))

    def __str__(self) -> str:
        return ", ".join(self.named) or "nothing"


class UserReward:
    """A user's reward, whose parameters' names tell which convention it follows.

    `completions` means TRL's, with one call for the batch. `solution_str` means verl's, with a call
    for each completion, and `solution_strs` verl's batched form. A class, or a function that takes
    no completions, is a factory: it gets the config's `args` once, and returns the reward.
    """

    def __init__(self, reward: Reward, steps: int) -> None:
        function, arguments = load_function(reward.fn), reward.args
        if isinstance(function, type) or not _Parameters(function).takes_completions(arguments):
            function, arguments = _from_factory(function, arguments), {}
        self._function, self._arguments, self._steps = function, arguments, steps
        self._parameters = parameters = _Parameters(function)
        parameters.check(arguments)
        if not parameters.takes_completions(arguments):
            raise BadInput(f"{_NO_FORM}. It takes: {parameters}.")
        self._names = names = parameters.named.keys() - arguments
        is_nameless = reward.fn.endswith(":compute_score") and not parameters.named
        takes_one = not (parameters.takes_all or names & _OF_BATCH)
        self._is_verl = "solution_str" in names or is_nameless or takes_one
        # One loop for all calls, since a client that the module made belongs to the first.
        self._loop = asyncio.Runner()

    def __call__(self, batch: Batch) -> Result:
        return self.together([batch])[0]

    def together(self, batches: list[Batch]) -> list[Result]:
        """Score batches of one data set and one step as if they were a single batch."""
        first, count, log = batches[0], sum(batch.size for batch in batches), _Log()
        self._check_medium(first.medium)
        if first.texts and (self._is_verl or "solution_strs" in self._parameters.named):
            singles = [call for batch in batches for call in self._for_verl(batch)]
            if self._is_verl:
                outcomes = self._call_all(singles, _ONLY_IF_NAMED)
                return Result.per_completion(count, lambda i: _unwrap(outcomes[i])).split(batches)
            given: dict[str, Any]
            given = {many: [call[one] for call in singles] for many, one in _VERL_BATCH.items()}
            (outcome,) = self._call_all([given], _ONLY_IF_NAMED)
        else:
            given = _end_to_end([self._lists(batch) for batch in batches]) | {
                "trainer_state": SimpleNamespace(global_step=first.step, max_steps=self._steps),
                "log_extra": log.extra,
                "log_metric": log.metric,
            }
            (outcome,) = self._call_all([given], set())
            if isinstance(outcome, TypeError) and self._took_texts_for_messages(first, outcome):
                outcome.add_note(_WANTS_MESSAGES)
        result = Result.per_completion(count, _as_list(_unwrap(outcome), count).__getitem__)
        result.details |= log.details(count)
        return result.split(batches)

    def _check_medium(self, medium: Medium) -> None:
        """Refuse a function that names only other samples. Beside a text, `images` is a column."""
        of_text, of_pixels = self._names & (_OF_BATCH | _OF_ONE), self._names & _OF_PIXELS
        if medium == "text":
            wrong = set() if of_text or self._parameters.takes_all else of_pixels
        else:
            wrong = set() if medium in of_pixels else of_text | of_pixels
        if wrong:
            advice = "`completions`" if medium == "text" else f"`{medium}`"
            raise BadInput(f"it takes `{min(wrong)}`, but the policy makes {medium}: take {advice}")

    def _lists(self, batch: Batch) -> dict[str, list[Any]]:
        """Return those keyword arguments of TRL's form that have an entry for each sample. They
        include `thoughts`, `replies` and `conversation`, or else `images` or `videos`."""
        row, count = batch.row, batch.size
        columns = {fold(name): value for name, value in row.columns.items()} | row.columns
        prompt = _as_messages(row.prompt) if self._parameters.wants_messages else row.prompt
        of_row = {name: [value] * count for name, value in columns.items()}
        of_row["prompts"] = [copy.deepcopy(prompt) for _ in range(count)]
        if batch.pixels is not None:
            videos = [batch.frames(place) for place in range(count)]
            samples = videos if batch.medium == "videos" else [image for (image,) in videos]
            return of_row | {batch.medium: samples}
        parts = [_thought_and_reply(text, row.is_thinking) for text in batch.texts]
        return {
            "thoughts": [thought for thought, _ in parts],
            "replies": [reply for _, reply in parts],
            "conversation": [
                [*_as_messages(row.prompt), _single_turn(batch, index)] for index in range(count)
            ],
            **of_row,
            **({"conversation": batch.conversations} if batch.conversations else {}),
            "completions": list(batch.texts) if isinstance(prompt, str) else _trl_messages(batch),
            "completion_ids": batch.token_ids,
        }

    def _for_verl(self, batch: Batch) -> list[dict[str, Any]]:
        """Return verl's keyword arguments for each completion, and its `thought` and `reply`."""
        row, column = batch.row, batch.row.columns.get("reward_model")
        has_truth = row.answer is not None or (
            isinstance(column, dict) and "ground_truth" in column
        )
        names = self._parameters.named.keys()
        takes_truth = self._parameters.takes_all or names & {"ground_truth", "ground_truths"}
        if takes_truth and not has_truth:
            raise BadInput("the row has no reward_model.ground_truth, nor data.answer_key's column")
        parts = (_thought_and_reply(text, row.is_thinking) for text in batch.texts)
        return [
            {
                "data_source": row.data_source,
                "solution_str": batch.texts[index],
                "ground_truth": copy.deepcopy(row.answer),
                "extra_info": _extra_info(batch, index),
                "thought": thought,
                "reply": reply,
            }
            for index, (thought, reply) in enumerate(parts)
        ]

    def _took_texts_for_messages(self, batch: Batch, error: TypeError) -> bool:
        got_texts = isinstance(batch.row.prompt, str) and not self._parameters.wants_messages
        return got_texts and bool(batch.texts) and str(error).startswith("string indices")

    def _call_all(self, calls: list[dict[str, Any]], only_if_named: set[str]) -> list[Any]:
        """Make the calls, and return the value or the error of each. Async ones run together."""
        outcomes: list[Any] = []
        for given in calls:
            try:
                outcomes.append(self._function(**self._keywords(given, only_if_named)))
            except (Exception, SystemExit) as error:
                outcomes.append(error)
        if waiting := {i: call for i, call in enumerate(outcomes) if inspect.isawaitable(call)}:
            for index, outcome in zip(waiting, self._loop.run(_gather(waiting)), strict=True):
                outcomes[index] = outcome
        return outcomes

    def _keywords(self, given: dict[str, Any], only_if_named: set[str]) -> dict[str, Any]:
        """Keep the arguments that the function takes, and add the config's `args`."""
        names, takes_all = self._parameters.named, self._parameters.takes_all
        named = {name: given[found] for name in names if (found := spelling(given, name))}
        others = {name: given[name] for name in given if takes_all and name not in only_if_named}
        return others | named | self._arguments


class _Log:
    """What a function gives to TRL's `log_extra` and `log_metric` during one call."""

    def __init__(self) -> None:
        self._extras: dict[str, list[Any]] = {}
        self._metrics: dict[str, list[float | str | None]] = {}

    def extra(self, column: Any, values: Any) -> None:
        """Add values to a column, which may be logged a few completions at a time."""
        self._add(self._extras, str(column), values)

    def metric(self, name: Any, value: Any) -> None:
        """Add a value to those that are averaged under `name`."""
        # `acc` would tell pass@k whether each completion is right, which a group's mean cannot.
        self._add(self._metrics, "mean_acc" if name == "acc" else str(name), [plain_detail(value)])

    def details(self, count: int) -> dict[str, list[Any]]:
        """Return a value for each completion, by name. A column of the wrong length is left out."""
        details = {
            name: values[-count:]
            for name, values in self._extras.items()
            if values and not len(values) % count
        }
        for name, values in self._metrics.items():
            numbers = [value for value in values if isinstance(value, float)]
            details[name] = [fmean(numbers) if numbers else values[-1]] * count
        return details

    def _add(self, columns: dict[str, list[Any]], name: str, values: Any) -> None:
        if name not in columns:
            check_fields({name, *self._extras, *self._metrics})
        columns.setdefault(name, []).extend(values)


def _from_factory(factory: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """Call a class, or a function such as TRL's `get_cosine_scaled_reward`, to get the reward."""
    if isinstance(factory, type):
        if not callable(instance := factory(**arguments)):
            raise BadInput("its instances cannot be called. Give the class a `__call__` method.")
        return instance
    parameters = _Parameters(factory)
    parameters.check(arguments)
    refusal = f"{_NO_FORM}, or else return such a function. It takes: {parameters}."
    required = (name for name, each in parameters.named.items() if each.default is each.empty)
    if missing := [name for name in required if name not in arguments]:
        raise BadInput(f"{refusal} If it returns one, its `args` lack {', '.join(missing)}.")
    if inspect.iscoroutinefunction(factory) or not callable(made := factory(**arguments)):
        raise BadInput(refusal)
    return made


def _end_to_end(parts: list[dict[str, list[Any]]]) -> dict[str, Any]:
    """Join several rows' lists by name, with None for the samples of a row that lacks a column."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: [value for part in parts for value in part.get(name, [None] * len(part["prompts"]))]
        for name in names
    }


def _as_list(values: Any, count: int) -> list[Any]:
    """Check what a function has returned for a batch of `count` completions."""
    is_list = hasattr(values, "__len__") and not isinstance(values, str | dict | set)
    if not is_list or getattr(values, "ndim", 1) == 0 or len(values) != count:
        advice = (
            ". A function that makes a reward must not take **kwargs." if callable(values) else ""
        )
        raise BadInput(f"it must return a list of {count} numbers, not {values!r:.200}{advice}")
    return list(values)


def _thought_and_reply(text: str, starts_in_thought: bool) -> tuple[str, str]:
    """Return both without tags. A thought that never ends is all of the text."""
    reply = final_reply(text, starts_in_thought)
    thought = text.removesuffix(reply).replace(OPEN, "").replace(CLOSE, "\n")
    return thought.strip(), reply.strip()


def _as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _single_turn(batch: Batch, index: int) -> Message:
    """Return a completion as the message that it would be in an episode."""
    thought, reply = _thought_and_reply(batch.texts[index], batch.row.is_thinking)
    parts = {"reasoning_content": thought, "tool_calls": batch.calls and batch.calls[index]}
    return {"role": "assistant", "content": reply} | {k: v for k, v in parts.items() if v}


def _trl_messages(batch: Batch) -> list[list[Message]]:
    """Return each completion as TRL's messages, in which a call's arguments are an object.

    The thought stays in `content`, where functions such as `think_format_reward` look for it.
    """
    is_thinking, completions = batch.row.is_thinking, []
    for index, text in enumerate(batch.texts):
        if batch.conversations:
            turns = batch.conversations[index][batch.starts[index] :]
            messages = [_with_thought(turn, is_thinking) for turn in turns]
            if not turns[-1].get("tool_calls"):  # then the exact text is known
                messages[-1] = turns[-1] | {"content": text}
        else:
            messages = [_single_turn(batch, index) | {"content": text}]
            if calls := messages[0].get("tool_calls"):  # TRL gives them no ids
                messages[0]["tool_calls"] = [
                    {"type": "function", "function": call["function"]} for call in calls
                ]
        completions.append(with_parsed_arguments(messages))
    return completions


def _with_thought(message: Message, starts_in_thought: bool) -> Message:
    """Return a copy of an episode's message, with its thought between tags before its content."""
    if (thought := message.get("reasoning_content")) is None:
        return dict(message)
    opening = "" if starts_in_thought else f"{OPEN}\n"
    return message | {
        "content": joined(f"{opening}{thought}\n{CLOSE}\n\n", message["content"] or "")
    }


def _extra_info(batch: Batch, index: int) -> Any:
    """Return the row's `extra_info`, with what verl's agent loops and reward managers add to it."""
    own = batch.row.columns.get("extra_info") or {}
    if not isinstance(own, dict):
        return copy.deepcopy(own)
    # The prompt is one turn, and so is each reply, and all that comes between two replies.
    roles = ["assistant"]
    if batch.conversations:
        roles = [turn["role"] for turn in batch.conversations[index][batch.starts[index] :]]
    between = sum(not is_reply for is_reply, _ in groupby(role == "assistant" for role in roles))
    added = {
        "num_turns": 1 + roles.count("assistant") + between,
        "raw_prompt": _as_messages(batch.row.prompt),
    }
    # An environment's own rewards are added to the total apart from any function's.
    empty: dict[str, Any] = {"rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
    return copy.deepcopy(empty | own | added)


def plain_detail(value: Any) -> float | str | None:
    """Reduce what a reward logged to a number that can be averaged, a short text or None."""
    if value is None or isinstance(value, str):
        return value and value[:_LONGEST_DETAIL]
    try:
        return number if abs(number := float(value)) <= _LARGEST_DETAIL else None
    except OverflowError:
        return None
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for several numbers
        return str(value)[:_LONGEST_DETAIL]


async def _gather(waiting: dict[int, Any]) -> list[Any]:
    return await asyncio.gather(*waiting.values(), return_exceptions=True)


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome

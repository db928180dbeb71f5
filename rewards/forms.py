"""Calling a user's function as TRL would, or as verl would."""

import asyncio
import copy
import inspect
from types import SimpleNamespace
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.schema import Reward
from ..data.columns import fold, spelling
from ..runtime.user_code import load_function
from .batch import Batch, Result, check_fields

_LARGEST_DETAIL, _LONGEST_DETAIL = 1e30, 1000
_VERL_BATCH = {
    "data_sources": "data_source",
    "solution_strs": "solution_str",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}


class UserReward:
    """A user's function or class, whose parameters' names tell which convention it follows.

    `completions` means TRL's, with one call for the batch. `solution_str` means verl's, with a call
    for each completion, and `solution_strs` verl's batched form.
    """

    def __init__(self, reward: Reward, steps: int) -> None:
        function: Any = load_function(reward.fn)
        arguments = reward.args
        if isinstance(function, type):
            function, arguments = function(**arguments), {}
        self._function, self._arguments, self._steps = function, arguments, steps
        parameters = inspect.signature(function).parameters.values()
        self._names = [
            p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        # One loop for all calls, since a client that the module made belongs to the first.
        self._loop = asyncio.Runner()
        for name in () if self._takes_all else arguments.keys() - set(self._names):
            raise BadInput(f"it has no argument {name!r}. {suggest(name, self._names)}")
        is_nameless = reward.fn.endswith(":compute_score") and not self._names
        self._is_verl = "solution_str" in self._names or is_nameless
        takes_batch = {"completions", "completion_ids", "solution_strs"}.intersection(self._names)
        if not (self._takes_all or self._is_verl or takes_batch):
            raise BadInput(
                "it must take `completions`, as in TRL, or `solution_str`, as in verl. "
                f"It takes: {', '.join(self._names) or 'nothing'}."
            )

    def __call__(self, batch: Batch) -> Result:
        count, details = len(batch.texts), dict[str, list[Any]]()
        if self._is_verl:
            outcomes = self._call_all([_for_verl(batch, text) for text in batch.texts])
            return Result.per_completion(count, lambda index: _unwrap(outcomes[index]))
        if "solution_strs" in self._names:
            singles = [_for_verl(batch, text) for text in batch.texts]
            given = {many: [call[one] for call in singles] for many, one in _VERL_BATCH.items()}
        else:
            given = _for_trl(batch, self._steps, details)
        values = _unwrap(self._call_all([given])[0])
        is_list = hasattr(values, "__len__") and not isinstance(values, str | dict | set)
        if not is_list or getattr(values, "ndim", 1) == 0 or len(values) != count:
            raise BadInput(f"it must return a list of {count} numbers, not {values!r:.200}")
        result = Result.per_completion(count, list(values).__getitem__)
        result.details |= {name: column for name, column in details.items() if len(column) == count}
        return result

    def _call_all(self, calls: list[dict[str, Any]]) -> list[Any]:
        """Make the calls, and return the value or the error of each. Async ones run together."""
        outcomes: list[Any] = []
        for given in calls:
            try:
                outcomes.append(self._function(**self._keywords(given)))
            except (Exception, SystemExit) as error:
                outcomes.append(error)
        if waiting := {i: call for i, call in enumerate(outcomes) if inspect.isawaitable(call)}:
            for index, outcome in zip(waiting, self._loop.run(_gather(waiting)), strict=True):
                outcomes[index] = outcome
        return outcomes

    def _keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Keep the arguments that the function takes, and add the config's `args`."""
        named = {name: given[found] for name in self._names if (found := spelling(given, name))}
        return (given if self._takes_all else {}) | named | self._arguments


def _for_trl(batch: Batch, steps: int, details: dict[str, list[Any]]) -> dict[str, Any]:
    """Return TRL's keyword arguments. What the function logs goes into `details`."""

    def log_extra(column: Any, values: Any) -> None:
        details[str(column)] = list(values)
        check_fields(details)

    row, count = batch.row, len(batch.texts)
    columns = {fold(name): value for name, value in row.columns.items()} | row.columns
    as_messages = [[{"role": "assistant", "content": text}] for text in batch.texts]
    episodes = {}
    if conversations := batch.conversations:
        episodes["conversation"] = conversations
        as_messages = [
            chat[start:] for chat, start in zip(conversations, batch.starts, strict=True)
        ]
    return {
        **{name: [value] * count for name, value in columns.items()},
        **episodes,
        "prompts": [copy.deepcopy(row.prompt) for _ in range(count)],
        "completions": list(batch.texts) if isinstance(row.prompt, str) else as_messages,
        "completion_ids": batch.token_ids,
        "trainer_state": SimpleNamespace(global_step=batch.step, max_steps=steps),
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * count),
    }


def _for_verl(batch: Batch, text: str) -> dict[str, Any]:
    row, verl_column = batch.row, batch.row.columns.get("reward_model")
    if row.answer is None and not (isinstance(verl_column, dict) and "ground_truth" in verl_column):
        raise BadInput("the row has no reward_model.ground_truth, nor data.answer_key's column")
    return {
        "data_source": row.data_source,
        "solution_str": text,
        "ground_truth": copy.deepcopy(row.answer),
        "extra_info": copy.deepcopy(row.columns.get("extra_info") or {}),
    }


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

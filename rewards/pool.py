"""Scoring groups of completions with all rewards at once, in processes that can be killed."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..config.references import reward_names
from ..config.schema import Config
from .batch import Batch, Result
from .builtin import builtins_of
from .fit import applies
from .process import RewardFailed, RewardProcess

MOST_SHARED_PROCESSES = 8


@dataclass
class Scores:
    totals: list[float | None] = field(default_factory=list)
    """None where a sample has no reward, and so is not trained on."""
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    details: dict[str, list[Any]] = field(default_factory=dict)
    failed: dict[str, int] = field(default_factory=dict)
    """For each reward that was called, on how many samples."""
    errors: dict[int, str] = field(default_factory=dict)
    """By sample."""

    @property
    def error(self) -> str | None:
        return next(iter(self.errors.values()), None)

    def of(self, place: int) -> dict[str, Any]:
        return {
            "reward": self.totals[place],
            "rewards": {name: values[place] for name, values in self.parts.items()},
            "details": {name: values[place] for name, values in self.details.items()},
        }


class Scoring:
    """One batch on its way."""

    def __init__(self, config: Config, batch: Batch, calls: dict[int, Future[Result]]) -> None:
        self._config, self._batch, self._calls = config, batch, calls

    def done(self) -> bool:
        return all(call.done() for call in self._calls.values())

    def cancel(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def result(self) -> Scores:
        batch, scores = self._batch, Scores()
        needs_one = self._config.depends_on_rewards
        terms: list[list[float]] = [[] if needs_one else [0.0] for _ in batch.texts]
        for index, name in enumerate(reward_names(self._config)):
            if index not in self._calls:
                scores.parts[name] = [None] * len(terms)
                continue
            reward, result = self._config.rewards[index], self._calls[index].result()
            values = scores.parts[name] = list(result.values)
            scores.details |= {f"{name}/{key}": own for key, own in result.details.items()}
            scores.failed[name] = len(result.errors)
            for place in result.errors:
                values[place] = reward.on_failure
            for place, value in enumerate(values):
                if value is not None or place in result.errors:
                    terms[place].append(math.nan if value is None else reward.weight * value)
            for place, why in result.errors.items():
                sample = (
                    f"prompt {_brief(batch.row.prompt)}, completion {_brief(batch.texts[place])}"
                )
                text = f"the reward {name} failed on row {batch.row.number}, {sample}:\n{why}"
                scores.errors[place] = "\n".join(filter(None, [scores.errors.get(place), text]))
        scores.totals = [sum(own) if own and math.isfinite(sum(own)) else None for own in terms]
        for place, total in enumerate(scores.totals):
            if total is None:
                scores.errors.setdefault(place, f"no reward gave a value on row {batch.row.number}")
        return scores


class RewardPool:
    def __init__(self, config: Config, size: int) -> None:
        self._config, self._builtins = config, builtins_of(config)
        # A process belongs to one thread, because it dies with the thread that started it.
        self._own = threading.local()
        self._processes: list[RewardProcess] = []
        shared, self._threads = self._executor(min(size, MOST_SHARED_PROCESSES)), []
        for reward, builtin in zip(config.rewards, self._builtins, strict=True):
            own = reward.processes or (builtin.own_processes if builtin else None)
            self._threads.append(self._executor(own) if own else shared)

    def submit(self, batch: Batch) -> Scoring:
        calls = {
            index: self._threads[index].submit(self._call, index, batch)
            for index, reward in enumerate(self._config.rewards)
            if batch.texts and applies(reward, batch.row)
        }
        return Scoring(self._config, batch, calls)

    def close(self) -> None:
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.interrupt()
        for threads in self._threads:
            threads.shutdown()
        for process in self._processes:
            process.kill()

    def _executor(self, size: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(size, initializer=self._add_process)

    def _add_process(self) -> None:
        self._own.process = RewardProcess(self._config)
        self._processes.append(self._own.process)

    def _call(self, index: int, batch: Batch) -> Result:
        builtin, count = self._builtins[index], len(batch.texts)
        timeout = self._config.rewards[index].timeout_seconds
        timeout += builtin.extra_seconds(count) if builtin else 0
        try:
            return self._own.process.call(index, batch, timeout)
        except RewardFailed as failure:
            return Result([math.nan] * count, dict.fromkeys(range(count), str(failure)))


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 400 else f"{text[:150]} [...] {text[-250:]}"

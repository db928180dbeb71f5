"""Scoring groups of completions with all rewards at once, in processes that can be killed."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..config.references import reward_names
from ..config.schema import Config
from ..data.group import DECLINED, Failures
from .batch import Batch, Result
from .builtin import builtins_of, time_limit
from .process import RewardFailed, RewardProcess
from .row_check import applies
from .service.client import ServiceClient

_MOST_SHARED_PROCESSES = 8
_REQUESTS_AT_ONCE = 8
"""How many prompts of one worker may be with the reward service, for each reward."""
_TRIES_WHILE_UP = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0


@dataclass
class Scores:
    """All rewards' verdicts on one batch. Every list has an entry for each completion."""

    totals: list[float | None] = field(default_factory=list)
    """The weighted sums, with None where a sample has no reward, and so is not trained on."""
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    """The unweighted values, by the reward's name."""
    details: dict[str, list[Any]] = field(default_factory=dict)
    """What else the rewards reported, by `reward/key`."""
    failures: Failures = field(default_factory=Failures)
    errors: dict[int, str] = field(default_factory=dict)
    """The messages of failures, by the completion's index."""

    @property
    def error(self) -> str | None:
        """The first failure's message, if there is one."""
        return next(iter(self.errors.values()), None)

    def of(self, place: int) -> dict[str, Any]:
        """Return the fields that the sample at index `place` records."""
        return {
            "reward": self.totals[place],
            "rewards": {name: values[place] for name, values in self.parts.items()},
            "details": {name: values[place] for name, values in self.details.items()},
        }


class Scoring:
    """The pending scores of one batch: a future over the calls of all rewards that apply."""

    def __init__(self, config: Config, batch: Batch, calls: dict[int, Future[Result]]) -> None:
        self._config, self._batch, self._calls = config, batch, calls

    def done(self) -> bool:
        return all(call.done() for call in self._calls.values())

    def cancel(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def result(self) -> Scores:
        """Wait for the calls and add up their values.

        A reward that failed gives its `on_failure`. Without one, the sample has no total. The same
        holds where every reward gave None.
        """
        scores, rewards = Scores(), self._config.rewards
        names, places = reward_names(self._config), range(self._batch.size)
        scores.parts = {name: [None] * len(places) for name in names}
        unscored: set[int] = set()
        for index, call in self._calls.items():
            name, result, fallback = names[index], call.result(), rewards[index].on_failure
            result.check_weighted(rewards[index].weight)
            scores.parts[name] = list(result.values)
            scores.details |= {f"{name}/{key}": column for key, column in result.details.items()}
            scores.failures.counts[name] = 0
            for place, why in result.errors.items():
                scores.parts[name][place] = fallback
                self._add_failure(scores, name, place, f"the reward {name} failed", f":\n{why}")
            if fallback is None:
                unscored.update(result.errors)
        needs_value = self._config.for_set(self._batch.row.set_key).depends_on_rewards
        if needs_value:
            scores.failures.counts[DECLINED] = 0
        for place in places:
            is_declined = all(values[place] is None for values in scores.parts.values())
            if is_declined and place not in unscored and needs_value:
                for index in self._calls:
                    scores.parts[names[index]][place] = rewards[index].on_failure
                if all(rewards[index].on_failure is None for index in self._calls):
                    self._add_failure(scores, DECLINED, place, "no reward gave a value")
                    unscored.add(place)
            values = (scores.parts[name][place] or 0.0 for name in names)
            total = sum((r.weight * value for r, value in zip(rewards, values, strict=True)), 0.0)
            scores.totals.append(None if place in unscored else total)
        return scores

    def _add_failure(self, scores: Scores, name: str, place: int, what: str, why: str = "") -> None:
        row, texts = self._batch.row, self._batch.texts
        sample = f"completion {_brief(texts[place])}" if texts else f"sample {place}"
        text = f"{what} on row {row.number}, prompt {_brief(row.prompt)}, {sample}"
        scores.failures.counts[name] = scores.failures.counts.get(name, 0) + 1
        scores.failures.errors.setdefault(name, text + why)
        scores.errors[place] = "\n".join(filter(None, [scores.errors.get(place), text + why]))


class RewardPool:
    """Runs rewards beside generation. Each of its threads drives one `RewardProcess`."""

    def __init__(
        self,
        config: Config,
        size: int,
        outlasts_outages: bool = False,
        make_process: Callable[[Config], RewardProcess] = RewardProcess,
    ) -> None:
        """`size` is the number of processes that the rewards share, up to a limit.

        With `outlasts_outages`, a call waits for as long as its service is down. Whoever waits for
        the scores then sees `outage`, and must have a deadline.
        """
        self._config, self._builtins = config, builtins_of(config)
        self._service: ServiceClient | None = None
        self._outlasts_outages, self._is_closed = outlasts_outages, threading.Event()
        self._outages: dict[int, str] = {}
        self._last_scored: dict[int, Batch] = {}
        """The last batch that each reward scored, with which to probe its service."""
        # A process belongs to one thread, because it dies with the thread that started it.
        self._thread_local = threading.local()
        self._processes: list[RewardProcess] = []
        shared = self._executor(min(size, _MOST_SHARED_PROCESSES), make_process)
        self._threads = []
        for reward, builtin in zip(config.rewards, self._builtins, strict=True):
            count = reward.processes or (builtin.dedicated_processes if builtin else None)
            if reward.service or (reward.python and not count):
                count = 1  # of a heavy scorer, also where a command has no reward service
            make = RewardProcess if reward.python else make_process
            self._threads.append(self._executor(count, make) if count else shared)

    def use_service(self, service: ServiceClient) -> None:
        """Send the rewards that have `service` to the reward nodes. Call it before `submit`."""
        self._service = service
        for index, reward in enumerate(self._config.rewards):
            if reward.service:
                self._threads[index] = ThreadPoolExecutor(_REQUESTS_AT_ONCE)

    @property
    def outage(self) -> str | None:
        """A message about a service that a reward is waiting for, if there is one."""
        of_service = self._service.outage if self._service else None
        return next(iter(self._outages.copy().values()), of_service)

    def submit(self, batch: Batch) -> Scoring:
        """Start all the rewards that apply to the batch's row, and return at once."""
        calls = {
            index: self._threads[index].submit(self._score, index, batch)
            for index, reward in enumerate(self._config.rewards)
            if batch.size and applies(reward, batch.row)
        }
        return Scoring(self._config, batch, calls)

    def close(self) -> None:
        """Cancel what waits, and kill the processes with all that they started."""
        self._is_closed.set()
        if self._service:
            self._service.close()
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.interrupt()
        for threads in self._threads:
            threads.shutdown()
        for process in self._processes:
            process.kill()

    def _executor(self, size: int, make: Callable[[Config], RewardProcess]) -> ThreadPoolExecutor:
        def add_process() -> None:
            self._thread_local.process = make(self._config)
            self._processes.append(self._thread_local.process)

        return ThreadPoolExecutor(size, initializer=add_process)

    def _score(self, index: int, batch: Batch) -> Result:
        """Call one reward, and again after an outage. A completion can make a sound service fail
        too, so it is blamed only if it keeps failing while the service answers another."""
        result = self._call(index, batch)
        for _ in range(_TRIES_WHILE_UP if self._outlasts_outages else 0):
            if not (result.is_outage and self._await_service(index, batch)):
                break
            result = _merge_tries(result, self._call(index, batch))
        if not result.errors:
            self._last_scored[index] = batch
        return result

    def _await_service(self, index: int, failed: Batch) -> bool:
        """Probe the service until it answers, and return False if the pool was closed first."""
        probe, pause = self._last_scored.get(index) or failed.harmless(), _FIRST_PAUSE_SECONDS
        while not self._is_closed.is_set():
            result = self._call(index, probe)
            if not result.is_outage or len(result.errors) < probe.size:
                self._outages.pop(index, None)
                return True
            cause = result.errors[0].splitlines()[-1]
            name = reward_names(self._config)[index]
            self._outages.setdefault(index, f"the reward {name} waits for its service: {cause}")
            self._is_closed.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        return False

    def _call(self, index: int, batch: Batch, is_second_try: bool = False) -> Result:
        reward, count = self._config.rewards[index], batch.size
        service = self._service if reward.service else None
        try:
            if service:
                return service.call(f"{self._config.rewards_key}.{index}", batch)
            timeout = time_limit(reward, self._builtins[index], batch)
            return self._thread_local.process.call(index, [batch], timeout)[0]
        except RewardFailed as failure:
            if self._outlasts_outages and failure.may_be_chance and not is_second_try:
                if not service:
                    self._thread_local.process.kill()  # Python remembers an import that failed
                return self._call(index, batch, is_second_try=True)
            errors = dict.fromkeys(range(count), str(failure))
            return Result([math.nan] * count, errors, is_outage=failure.is_outage)


def _merge_tries(earlier: Result, later: Result) -> Result:
    """Return the later try, with the earlier one's values where only that scored a completion."""
    for place in later.errors.keys() - earlier.errors.keys():
        del later.errors[place]
        later.values[place] = earlier.values[place]
        for name, values in earlier.details.items():
            later.details.setdefault(name, [None] * len(values))[place] = values[place]
    later.is_outage &= bool(later.errors)
    return later


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 400 else f"{text[:150]} [...] {text[-250:]}"

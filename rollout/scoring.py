"""What the producers with rewards share: a row's samples go to them as soon as all are made."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ..config.schema import Config
from ..protocol.exchange.tickets import Block
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scores, Scoring
from ..rewards.service.client import ServiceClient
from .engines.base import RequestQueue
from .rows import Prompted, RowProducer

Asked = TypeVar("Asked", bound=Prompted)
"""A kind's problem, which adds how the row is sampled."""
Answer = TypeVar("Answer")
"""What the policy makes of a row, once for each sample, such as a completion or an episode."""


@dataclass(frozen=True)
class Answered(Generic[Asked, Answer]):
    """A problem whose samples are all generated, with what its rewards are given."""

    problem: Asked
    answers: list[Answer]
    batch: Batch


class ScoringProducer(RowProducer[tuple[Answered[Asked, Answer], Scoring]]):
    """A `Producer` whose rewards run in other processes while the engine goes on generating.

    A subclass says how a problem is answered, and makes the outcomes."""

    def __init__(self, config: Config, data: Path, engine: RequestQueue, evaluated: str) -> None:
        super().__init__(config, data, engine, evaluated)
        self._rewards = {key: self._start_rewards(c) for key, c in config.reward_lists.items()}

    def use_service(self, service: ServiceClient) -> None:
        for pool in self._rewards.values():
            pool.use_service(service)

    def _start_rewards(self, config: Config) -> RewardPool:
        return RewardPool(config, int(os.environ["OMP_NUM_THREADS"]), outlasts_outages=True)

    @abstractmethod
    def _problem(self, block: Block, ticket: int) -> Asked:
        """Adds to `_prompted` how the row is sampled."""

    @abstractmethod
    def _add(self, problem: Asked) -> None:
        """Queues the problem's samples for generation."""

    @abstractmethod
    def _generate(self) -> list[Answered[Asked, Answer]]:
        """Generates for a moment, and returns the problems that this has finished."""

    @property
    def outage(self) -> str | None:
        return next((pool.outage for pool in self._rewards.values() if pool.outage), None)

    def step(self) -> None:
        for answered in self._generate():
            rewards = self._rewards[self._config_for(answered.problem.block).rewards_key]
            self._finish(answered.problem, (answered, rewards.submit(answered.batch)))

    def is_scored(self, block: Block) -> bool:
        made = self._progress[block].made.values()
        return super().is_scored(block) and all(scoring.done() for _, scoring in made)

    def abort(self) -> None:
        for done in self._progress.values():
            for _, scoring in done.made.values():
                scoring.cancel()
        super().abort()

    def _begin(self, block: Block, ticket: int) -> None:
        self._add(self._problem(block, ticket))

    def _take_scored(self, block: Block) -> Iterator[tuple[Answered[Asked, Answer], Scores]]:
        """Removes a scored block, and yields its problems in the order of their tickets."""
        for answered, scoring in self._take(block):
            yield answered, scoring.result()

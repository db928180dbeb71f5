"""What all kinds' producers share: a ticket becomes a row, and its samples go to the rewards."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Generic, TypeVar

from ..config.schema import Config
from ..data.order import derive_seed
from ..data.store import Row, Rows
from ..protocol.clock import awake_time
from ..protocol.exchange.tickets import Block
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scores, Scoring
from ..rewards.service.client import ServiceClient
from .engines.base import RequestQueue

log = logging.getLogger("slurmrl")


@dataclass(frozen=True, eq=False)
class Prompted:
    """What one ticket stands for: a row of the data."""

    block: Block
    ticket: int
    row_index: int
    row: Row
    curves: list[str]
    seeds: list[int]
    """One for each sample."""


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


@dataclass
class _BlockProgress:
    """How far a block has come."""

    started: float
    answered: dict[int, tuple[Answered, Scoring]] = field(default_factory=dict)
    """By ticket."""


class ScoringProducer(ABC, Generic[Asked, Answer]):
    """A `Producer` whose rewards run in other processes while the engine goes on generating.

    A subclass says how a problem is answered, and makes the outcomes."""

    def __init__(self, config: Config, data: Path, engine: RequestQueue, evaluated: str) -> None:
        self._config, self._engine, self._evaluated = config, engine, evaluated
        self._rows = cache(partial(Rows, data))
        self._rewards = {key: self._start_rewards(c) for key, c in config.reward_lists.items()}
        self._progress: dict[Block, _BlockProgress] = {}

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
    def blocks(self) -> list[Block]:
        return list(self._progress)

    @property
    def generating(self) -> list[Block]:
        return [block for block, done in self._progress.items() if len(done.answered) < block.count]

    @property
    def outage(self) -> str | None:
        return next((pool.outage for pool in self._rewards.values() if pool.outage), None)

    def has_room(self) -> bool:
        return self._engine.has_room()

    def start(self, block: Block) -> None:
        self._progress[block] = _BlockProgress(awake_time())
        for ticket in block.tickets:
            self._add(self._problem(block, ticket))

    def step(self) -> None:
        for answered in self._generate():
            block = answered.problem.block
            done = self._progress[block]
            rewards = self._rewards[self._config_for(block).rewards_key]
            done.answered[answered.problem.ticket] = answered, rewards.submit(answered.batch)
            if len(done.answered) == block.count:
                log.info("generated %s in %.1f s", block.name, awake_time() - done.started)

    def is_scored(self, block: Block) -> bool:
        answered = self._progress[block].answered.values()
        return len(answered) == block.count and all(scoring.done() for _, scoring in answered)

    def abort(self) -> None:
        for done in self._progress.values():
            for _, scoring in done.answered.values():
                scoring.cancel()
        self._progress = {}
        self._engine.abort()

    def _config_for(self, block: Block) -> Config:
        return self._config if block.kind == "train" else self._config.evaluation

    def _rows_for(self, block: Block) -> Rows:
        return self._rows("train" if block.kind == "train" else self._evaluated)

    def _prompted(self, block: Block, ticket: int) -> Prompted:
        config, rows = self._config_for(block), self._rows_for(block)
        row = rows[index := block.row_of(ticket)]
        seeds = [derive_seed(config.seed, ticket, i) for i in range(config.samples_per_prompt)]
        return Prompted(block, ticket, index, row, rows.curves(index, row), seeds)

    def _take_scored(self, block: Block) -> Iterator[tuple[Answered[Asked, Answer], Scores]]:
        """Removes a scored block, and yields its problems in the order of their tickets."""
        for _, (answered, scoring) in sorted(self._progress.pop(block).answered.items()):
            yield answered, scoring.result()

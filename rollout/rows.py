"""What all kinds' producers share: a ticket becomes a row, and a block is done when all are."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Generic, TypeVar

from ..config.schema import Config
from ..data.order import derive_seed
from ..data.store import Row, Rows
from ..protocol.clock import awake_time
from ..protocol.exchange.tickets import Block
from ..rewards.service.client import ServiceClient
from .engines.base import RequestQueue

log = logging.getLogger("slurmrl")
# Every 16th ticket's group is kept even if it is flat. Otherwise a task that the model has
# learnt, or that is too hard for it, would never fill a batch.
_NEVER_REPLACED_EVERY = 16
Made = TypeVar("Made")
"""What a ticket has come to, once it no longer needs the engine."""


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


@dataclass
class _BlockProgress(Generic[Made]):
    """How far a block has come."""

    started: float
    made: dict[int, Made] = field(default_factory=dict)
    """By ticket."""


class RowProducer(ABC, Generic[Made]):
    """A `Producer` without rewards. A subclass begins each ticket, finishes it in `step`, and
    makes the outcomes."""

    def __init__(self, config: Config, data: Path, engine: RequestQueue, evaluated: str) -> None:
        self._config, self._engine, self._evaluated = config, engine, evaluated
        self._rows = cache(partial(Rows, data))
        self._progress: dict[Block, _BlockProgress[Made]] = {}

    def use_service(self, service: ServiceClient) -> None:
        """There is no reward to send there."""

    @abstractmethod
    def _begin(self, block: Block, ticket: int) -> None:
        """Queues the ticket's samples for generation."""

    @property
    def blocks(self) -> list[Block]:
        return list(self._progress)

    @property
    def generating(self) -> list[Block]:
        return [block for block, done in self._progress.items() if len(done.made) < block.count]

    @property
    def outage(self) -> str | None:
        return None

    def has_room(self) -> bool:
        return self._engine.has_room()

    def start(self, block: Block) -> None:
        self._progress[block] = _BlockProgress(awake_time())
        for ticket in block.tickets:
            self._begin(block, ticket)

    def is_scored(self, block: Block) -> bool:
        return len(self._progress[block].made) == block.count

    def abort(self) -> None:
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

    def _replaces_flat(self, ticket: int) -> bool:
        return self._config.algorithm.replace_flat and ticket % _NEVER_REPLACED_EVERY != 0

    def _finish(self, problem: Prompted, made: Made) -> None:
        block, done = problem.block, self._progress[problem.block]
        done.made[problem.ticket] = made
        if len(done.made) == block.count:
            log.info("generated %s in %.1f s", block.name, awake_time() - done.started)

    def _take(self, block: Block) -> list[Made]:
        """Removes a scored block, and returns what was made, in the order of its tickets."""
        made = self._progress.pop(block).made
        return [made[ticket] for ticket in block.tickets]

"""What the producers of a text policy share: a ticket becomes a row, then a scored group."""

import logging
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from transformers import AutoTokenizer

from ..config.schema import Config
from ..data.group import FLAT, Group, GroupScores
from ..data.order import derive_seed
from ..data.prompts import Decoder
from ..data.store import Row, Rows
from ..models.images import Picture
from ..protocol.clock import awake_time
from ..protocol.exchange.tickets import Block, Outcome
from ..protocol.run.directory import Run
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scores, Scoring
from .engines.base import Request, TokenGenerator

log = logging.getLogger("slurmrl")
# Every 16th ticket's group is kept even if it is flat. Otherwise a task that the model has
# learnt, or that is too hard for it, would never fill a batch.
_NEVER_REPLACED_EVERY = 16
Answer = TypeVar("Answer")
"""What the policy makes of a row, once for each sample: a completion, or a whole episode."""


@dataclass(frozen=True, eq=False)
class Problem:
    """What one ticket stands for: a row of the data, and how to sample its group."""

    block: Block
    ticket: int
    row_index: int
    row: Row
    curves: list[str]
    pictures: list[Picture]
    seeds: list[int]
    """One for each sample."""
    temperature: float
    top: int
    """How many of the likeliest tokens to record at each position."""
    top_k: int = 0
    top_p: float = 1.0
    records_experts: bool = False

    def request(self, key: Any, prompt_ids: list[int], known: int = 0, **others: Any) -> Request:
        """A request that samples as this problem does. The routers' choices are `known` already
        for that many of the prompt's first tokens. `others` are more fields of `Request`."""
        return Request(
            key,
            prompt_ids,
            temperature=self.temperature,
            top=self.top,
            top_k=self.top_k,
            top_p=self.top_p,
            experts_from=known if self.records_experts else None,
            row=self.row,
            **others,
        )


@dataclass(frozen=True)
class Answered(Generic[Answer]):
    """A problem whose samples are all generated, with what its rewards are given."""

    problem: Problem
    answers: list[Answer]
    batch: Batch


@dataclass
class _BlockProgress:
    """How far a block has come."""

    started: float
    answered: dict[int, tuple[Answered, Scoring]] = field(default_factory=dict)
    """By ticket."""


class TextProducer(ABC, Generic[Answer]):
    """A `Producer` whose rewards run in other processes while the engine goes on generating.

    A subclass says how a problem is answered, and how its answers become a group."""

    def __init__(
        self, config: Config, run: Run, data: Path, engine: TokenGenerator, evaluated: str
    ) -> None:
        self._config, self._engine, self._evaluated = config, engine, evaluated
        self._stops = set(run.facts.stop_token_ids)
        self._tokenizer = AutoTokenizer.from_pretrained(run.model)
        self._decode = Decoder(self._tokenizer)
        self._rows = cache(partial(Rows, data))
        self._rewards = {key: self._start_rewards(c) for key, c in config.reward_lists.items()}
        self._progress: dict[Block, _BlockProgress] = {}

    def _start_rewards(self, config: Config) -> RewardPool:
        return RewardPool(config, int(os.environ["OMP_NUM_THREADS"]), outlasts_outages=True)

    @abstractmethod
    def _add(self, problem: Problem) -> None:
        """Queues the problem's samples for generation."""

    @abstractmethod
    def _generate(self) -> list[Answered[Answer]]:
        """Generates for a moment, and returns the problems that this has finished."""

    @abstractmethod
    def _group(self, answered: Answered[Answer], scores: Scores) -> Group:
        """Joins the answers with their scores."""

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

    def take_groups(self, block: Block) -> list[Group]:
        """Removes a scored block, and returns its groups in the order of its tickets."""
        groups = []
        for _, (answered, scoring) in sorted(self._progress.pop(block).answered.items()):
            group = self._group(answered, scoring.result())
            groups.append(replace(group, set_key=answered.problem.row.set_key))
            if group.error:
                log.warning("%s", group.error)
        return groups

    def take_outcomes(self, block: Block) -> list[Outcome]:
        groups = zip(block.tickets, self.take_groups(block), strict=True)
        if block.kind != "train":
            return [GroupScores.outcome_of(group, ticket) for ticket, group in groups]
        outcomes, replaces_flat = [], self._config.algorithm.replace_flat
        for ticket, group in groups:
            outcomes.append(group.to_outcome(ticket))
            if replaces_flat and group.is_flat and ticket % _NEVER_REPLACED_EVERY:
                outcomes[-1].dropped = FLAT
        return outcomes

    def abort(self) -> None:
        for done in self._progress.values():
            for _, scoring in done.answered.values():
                scoring.cancel()
        self._progress = {}
        self._engine.abort()

    def _config_for(self, block: Block) -> Config:
        return self._config if block.kind == "train" else self._config.evaluation

    def _problem(self, block: Block, ticket: int) -> Problem:
        config = self._config_for(block)
        rows = self._rows("train" if block.kind == "train" else self._evaluated)
        row, rollout = rows[index := block.row_of(ticket)], config.rollout
        return Problem(
            block,
            ticket,
            index,
            row,
            rows.curves(index, row),
            rows.pictures(row),
            seeds=[derive_seed(config.seed, ticket, i) for i in range(config.samples_per_prompt)],
            temperature=rollout.temperature,
            top=config.algorithm.score_centering,
            top_k=rollout.most_kept,
            top_p=rollout.top_p,
            records_experts=rollout.router_replay,
        )

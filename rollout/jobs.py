"""A block of tickets on its way through a worker: to requests, to scores, to outcomes."""

import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from transformers import AutoTokenizer

from ..config.schema import Config
from ..data.group import FLAT, Group, Sample
from ..data.order import derive_seed, row_in_mixture
from ..data.prompts import Decoder
from ..data.store import Row, Rows
from ..models.images import Picture
from ..protocol.exchange.tickets import Block, Outcome
from ..protocol.run.directory import Run
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scoring
from .engines.base import Completion, Engine, Request

log = logging.getLogger("slurmrl")
_NEVER_REPLACED_EVERY = 16  # or a task that is learnt, or too hard, would never fill a batch


class Generated(Protocol):
    @property
    def scores(self) -> Scoring: ...

    def group(self, index: int, row: Row, curves: list[str]) -> Group:
        """Once the scores are done."""


@dataclass(frozen=True)
class _Completions:
    completions: list[Completion]
    texts: list[str]
    truncated: list[bool]
    pictures: list[Picture]
    scores: Scoring

    def group(self, index: int, row: Row, curves: list[str]) -> Group:
        scores = self.scores.result()
        samples = [
            Sample(
                np.array(completion.token_ids),
                np.array(completion.logprobs),
                np.array(completion.versions),
                text=self.texts[place],
                truncated=self.truncated[place],
                **scores.of(place),
                extras=likeliest(completion),
            )
            for place, completion in enumerate(self.completions)
        ]
        known = scores.failures, curves, self.pictures
        return Group(index, np.array(row.token_ids), samples, *known)


class Job:
    def __init__(self, block: Block) -> None:
        self.replaces_flat = False
        self.block, self.started = block, time.monotonic()
        self.rows: dict[int, tuple[int, Row, list[str]]] = {}
        """By ticket, with the row's index and its curves."""
        self.pictures: dict[int, list[Picture]] = {}
        self.generated: dict[int, Generated] = {}

    @property
    def is_generating(self) -> bool:
        return len(self.generated) < self.block.count

    @property
    def is_scored(self) -> bool:
        return not self.is_generating and all(g.scores.done() for g in self.generated.values())

    @property
    def keeps_pictures(self) -> bool:
        """An evaluation needs only the scores."""
        return self.block.kind == "train"

    def cancel(self) -> None:
        for generated in self.generated.values():
            generated.scores.cancel()

    def outcomes(self) -> list[Outcome]:
        outcomes = []
        for ticket, group in zip(self.block.tickets, self.groups(), strict=True):
            outcomes.append(group.to_outcome(ticket))
            if self.replaces_flat and group.is_flat and ticket % _NEVER_REPLACED_EVERY:
                outcomes[-1].dropped = FLAT
        return outcomes

    def groups(self) -> list[Group]:
        groups = [self.generated[ticket].group(*self.rows[ticket]) for ticket in self.block.tickets]
        for error in filter(None, (group.error for group in groups)):
            log.warning("%s", error)
        return groups if self.keeps_pictures else [replace(g, pictures=[]) for g in groups]


class Tasks:
    """What tickets stand for: the data's rows, and the rewards."""

    def __init__(self, config: Config, run: Run, data: Path, eval_samples: int = 1) -> None:
        self._config, self._eval_samples = config, eval_samples
        self._stops = set(run.facts.stop_token_ids)
        self._tokenizer = AutoTokenizer.from_pretrained(run.model)
        self._decode = Decoder(self._tokenizer)
        self._rows = cache(partial(Rows, data))
        self._rewards = RewardPool(
            config, int(os.environ["OMP_NUM_THREADS"]), outlasts_outages=True
        )

    @property
    def outage(self) -> str | None:
        """Which reward waits for its service, and why."""
        return self._rewards.outage

    def wrap(self, engine: Engine) -> Engine:
        """What its requests go to."""
        return engine

    def requests(self, job: Job) -> Iterable[Request]:
        rollout, seed, training = self._config.rollout, self._config.seed, job.block.kind == "train"
        data = self._rows("train" if training else "eval")
        job.replaces_flat = training and self._config.algorithm.replace_flat
        top = self._config.algorithm.score_centering * training
        samples = rollout.group_size if training else self._eval_samples
        temperature = rollout.temperature if training or samples > 1 else 0.0
        for ticket in job.block.tickets:
            index = row_in_mixture(ticket, data.summary.mixture, seed) if training else ticket
            job.rows[ticket] = (index, row := data[index], data.curves(index, row))
            seeds = [derive_seed(seed, ticket, sample) for sample in range(samples)]
            pictures = job.pictures[ticket] = data.pictures(row)
            yield Request((job, ticket), row.token_ids, seeds, temperature, top, pictures)

    def score(self, job: Job, ticket: int, made: list[Any]) -> None:
        """Starts the rewards, which run beside generation."""
        job.generated[ticket] = self._generated(job, ticket, made)
        if not job.is_generating:
            log.info("generated %s in %.1f s", job.block.name, time.monotonic() - job.started)

    def _generated(self, job: Job, ticket: int, made: list[Any]) -> Generated:
        row, token_ids = job.rows[ticket][1], [each.token_ids for each in made]
        truncated = [ids[-1] not in self._stops for ids in token_ids]
        bodies = [ids if cut else ids[:-1] for ids, cut in zip(token_ids, truncated, strict=True)]
        texts = list(map(self._decode, bodies))
        batch = Batch(row, texts, token_ids, job.block.version, truncated=truncated)
        scores = self._rewards.submit(batch)
        return _Completions(made, texts, truncated, job.pictures[ticket], scores)


def likeliest(completion: Completion) -> dict[str, np.ndarray]:
    if not completion.top:
        return {}
    ids, logprobs = zip(*completion.top, strict=True)
    return {"top_ids": np.array(ids, np.int32), "top_logprobs": np.array(logprobs, np.float32)}

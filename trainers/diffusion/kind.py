"""The two diffusion implementations of `PolicyKind`: SFT on rows, and Flow-GRPO on rollouts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ...config.schema import Config
from ...data.drawings import Drawings
from ...data.order import derive_seed
from ...data.store import Row
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ..kind import ShardedUpdate
from ..metrics.recorder import Recorder
from ..metrics.rewards import RewardMetrics
from ..metrics.sums import LossSums, loss_metrics
from ..parallel.learner import MicroBatch
from ..parallel.ranks import RankGroup
from . import objectives
from .learner import Captioned, DiffusionLearner, Move

_EVAL_ROWS = 256  # how many are held in memory at once


class DiffusionKind:
    """What both share. All latents cost the same, so they are simply dealt out to the ranks."""

    def __init__(
        self, config: Config, ranks: RankGroup[DiffusionLearner], recorder: Recorder
    ) -> None:
        self.config, self.ranks, self.recorder = config, ranks, recorder

    def shard(self, items: Sequence[Any]) -> ShardedUpdate:
        """Neighbours stay together, so that a prompt's conditioning goes to few ranks."""
        shards, most = self.ranks.mesh.data_shards, self.config.diffusion.micro_batch
        count = math.ceil(len(items) / shards / most)
        return ShardedUpdate([_divide(part, count) for part in _divide(items, shards)], len(items))

    def speed(self, samples: int, metrics: Record) -> Record:
        return {"samples_per_second": samples / metrics["step_seconds"], "mfu": None}


class DiffusionRows(DiffusionKind):
    """Plans one update a step. An evaluation gives a row the same time and noise at each step."""

    def check(self, step: int, items: list[Row]) -> None:
        """The login node has checked every row."""

    def read(self, items: list[Row]) -> list[Row]:
        return items

    def plan(self, step: int, examples: list[Row]) -> list[ShardedUpdate]:
        return [self.shard([self._captioned(row, step, i) for i, row in enumerate(examples)])]

    def record(self, step: int, examples: list[Row], metrics: Record) -> None:
        self.recorder.step(step, metrics | self.speed(len(examples), metrics))

    def evaluate(self, step: int, items: Iterable[Row]) -> Record:
        examples = (self._captioned(row, "eval", place) for place, row in enumerate(items))
        sums, count = [], 0
        while chunk := list(islice(examples, _EVAL_ROWS)):
            sums += self.ranks.call_by_shard(_measure, [(s,) for s in self.shard(chunk).shards])
            count += len(chunk)
        return {f"eval_{name}": value for name, value in loss_metrics(sums, count).items()}

    def _captioned(self, row: Row, *place: object) -> Captioned:
        (picture,) = row.pictures.values()
        return Captioned(str(row.prompt), picture, derive_seed(self.config.seed, *place))


class _Drawn(NamedTuple):
    outcomes: list[Outcome]
    groups: list[Drawings]
    """Those of the outcomes that were not dropped."""
    advantages: list[list[float]]


class DiffusionRollouts(DiffusionKind):
    """Each noisy step of a sample learns from that sample's advantage."""

    def __init__(
        self, config: Config, ranks: RankGroup[DiffusionLearner], recorder: Recorder
    ) -> None:
        super().__init__(config, ranks, recorder)
        self._rewards = RewardMetrics(config, recorder)

    def check(self, step: int, items: list[Outcome]) -> None:
        self.recorder.health.check_batch(step, items)

    def read(self, items: list[Outcome]) -> _Drawn:
        groups = [Drawings.from_outcome(each) for each in items if each.dropped is None]
        sizes = [len(group.samples) for group in groups]
        totals = [[sample.reward] for group in groups for sample in group.samples]
        rewards = torch.tensor(totals, dtype=torch.float64)
        numbers = torch.repeat_interleave(torch.tensor(sizes))
        scale: Any = self.config.algorithm.scale
        values = objectives.advantages(rewards, numbers, torch.ones(1), scale)
        return _Drawn(items, groups, [part.tolist() for part in values.split(sizes)])

    def plan(self, step: int, examples: _Drawn) -> list[ShardedUpdate]:
        algorithm, updates = self.config.algorithm, []
        pairs = list(zip(examples.groups, examples.advantages, strict=True))
        for epoch in range(algorithm.epochs):
            order = sorted(
                range(len(pairs)), key=lambda i: derive_seed(self.config.seed, step, epoch, i)
            )
            for part in _divide(order, min(algorithm.minibatches, len(order))):
                updates.append(self.shard([move for i in part for move in _moves(*pairs[i])]))
        for update in updates[1:]:
            self._add_old_logprobs(update)
        return updates

    def record(self, step: int, examples: _Drawn, metrics: Record) -> None:
        outcomes, groups, _ = examples
        ages = [step - 1 - sample.version for group in groups for sample in group.samples]
        row = {
            **self._rewards.of_step([group.scores for group in groups], outcomes),
            "logprob_gap": None,
            **metrics,
            **self.speed(len(ages), metrics),
            "staleness_max": max(ages),
            "staleness_mean": fmean(ages),
            "no_variance_share": fmean(group.is_flat for group in groups),
            "masked_samples": len(groups) * self.config.rollout.group_size - len(ages),
            "dropped_prompts": len(outcomes) - len(groups),
        }
        self.recorder.samples(self._logged_samples(step, examples))
        self.recorder.step(step, row)
        self.recorder.health.check_step({"step": step, **row})

    def evaluate(self, step: int, items: Iterable[Outcome]) -> Record | None:
        scored = self._rewards.of_evaluation(step, list(items))
        return scored[0] if scored else None

    def _add_old_logprobs(self, update: ShardedUpdate) -> None:
        """In the update's own micro-batches, since another shape would round otherwise, and the
        clip range is about as small as that rounding."""
        results = self.ranks.call_by_shard(_logprobs, [(shard,) for shard in update.shards])
        for shard, values in zip(update.shards, results, strict=True):
            moves = (move for batch in shard for move in batch)
            for move, value in zip(moves, values, strict=True):
                move.old_logprob = value

    def _logged_samples(self, step: int, examples: _Drawn) -> Iterator[Record]:
        """This is lazy, so that images are kept only for the samples that the log takes."""
        for group, advantages in zip(examples.groups, examples.advantages, strict=True):
            for sample, advantage in zip(group.samples, advantages, strict=True):
                self.recorder.image(sample.preview.name, sample.preview.content)
                scores = {"reward": sample.reward, "rewards": sample.rewards}
                scores |= {"details": sample.details} if sample.details else {}
                marks = {"advantage": advantage, "flat": group.is_flat}
                shown = {"completion": "", "images": [sample.preview.name]}
                yield {"step": step, "row": group.row, **shown, **scores, **marks}


def _moves(group: Drawings, advantages: list[float]) -> Iterator[Move]:
    for sample, advantage in zip(group.samples, advantages, strict=True):
        # Neighbours share a latent as one object, which a pickle then holds once.
        ends = zip(pairwise(sample.latents), sample.logprobs.tolist(), strict=True)
        for place, ((before, after), logprob) in enumerate(ends):
            yield Move(group.prompt, group.first_step + place, before, after, advantage, logprob)


def _divide(items: Sequence[Any], parts: int) -> list[list[Any]]:
    """Into consecutive parts whose sizes differ by one at most."""
    ends = [len(items) * part // parts for part in range(parts + 1)]
    return [list(items[start:end]) for start, end in pairwise(ends)]


def _measure(ranks: RankGroup[DiffusionLearner], batches: list[MicroBatch]) -> LossSums:
    return ranks.learner.measure(batches)


def _logprobs(ranks: RankGroup[DiffusionLearner], batches: list[MicroBatch]) -> list[float]:
    return [value for batch in batches for value in ranks.learner.logprobs(batch)]

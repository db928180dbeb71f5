"""What the `PolicyKind`s share whose examples all cost the same, such as latents or decisions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from typing import Any

from ..config.schema import Config
from ..data.order import derive_seed
from ..data.store import Row
from ..tracking.log import Record
from .kind import ShardedUpdate
from .metrics.recorder import Recorder
from .metrics.sums import LossSums, loss_metrics
from .parallel.learner import MicroBatch
from .parallel.ranks import RankGroup

_EVAL_ROWS = 256  # how many are held in memory at once


class UniformKind:
    """The examples are simply dealt out to the ranks."""

    def __init__(self, config: Config, ranks: RankGroup, recorder: Recorder) -> None:
        self.config, self.ranks, self.recorder = config, ranks, recorder

    def shard(self, items: Sequence[Any]) -> ShardedUpdate:
        """Neighbours stay together, so that what they share goes to few ranks."""
        shards, most = self.ranks.mesh.data_shards, self.ranks.learner.micro_batch
        count = max(1, math.ceil(len(items) / shards / most))
        batches = [divide(part, count) for part in divide(items, shards)]
        return ShardedUpdate(batches, max(1, len(items)))

    def speed(self, samples: int, metrics: Record) -> Record:
        return {"samples_per_second": samples / metrics["step_seconds"], "mfu": None}


class UniformRows(UniformKind, ABC):
    """SFT, with one update a step. An evaluation gives a row the same noise at each step."""

    @abstractmethod
    def example(self, row: Row, seed: int) -> Any:
        """What a rank needs of the row. The seed fixes any noise."""

    def check(self, step: int, items: list[Row]) -> None:
        """The login node has checked every row."""

    def read(self, items: list[Row]) -> list[Row]:
        return items

    def plan(self, step: int, examples: list[Row]) -> list[ShardedUpdate]:
        return [self.shard([self._seeded(row, step, i) for i, row in enumerate(examples)])]

    def record(self, step: int, examples: list[Row], metrics: Record) -> None:
        self.recorder.step(step, metrics | self.speed(len(examples), metrics))

    def evaluate(self, step: int, items: Iterable[Row]) -> Record:
        examples = (self._seeded(row, "eval", place) for place, row in enumerate(items))
        sums, count = [], 0
        while chunk := list(islice(examples, _EVAL_ROWS)):
            sums += self.ranks.call_by_shard(_measure, [(s,) for s in self.shard(chunk).shards])
            count += len(chunk)
        return {f"eval_{name}": value for name, value in loss_metrics(sums, count).items()}

    def _seeded(self, row: Row, *place: object) -> Any:
        return self.example(row, derive_seed(self.config.seed, *place))


def divide(items: Sequence[Any], parts: int) -> list[list[Any]]:
    """Into consecutive parts whose sizes differ by one at most."""
    ends = [len(items) * part // parts for part in range(parts + 1)]
    return [list(items[start:end]) for start, end in pairwise(ends)]


def _measure(ranks: RankGroup, batches: list[MicroBatch]) -> LossSums:
    return ranks.learner.measure(batches)

"""The `PolicyKind` of a diffusion model that learns from the rows of a file, by SFT."""

from collections.abc import Iterable
from itertools import islice

from ...data.order import derive_seed
from ...data.store import Row
from ...models.diffusion.media import Caption, to_learn
from ...tracking.log import Record
from ..kind import ShardedUpdate
from ..metrics.sums import LossSums, loss_metrics
from ..parallel.learner import MicroBatch
from ..parallel.ranks import RankGroup
from .kind import DiffusionKind
from .learner import DiffusionLearner
from .methods.sft import Captioned

_EVAL_ROWS = 256  # how many are held in memory at once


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
        pictures, seed = row.pictures.values(), derive_seed(self.config.seed, *place)
        caption = Caption.of(row.prompt, pictures, self.config.diffusion.frames)
        return Captioned(caption, to_learn(pictures), seed)


def _measure(ranks: RankGroup[DiffusionLearner], batches: list[MicroBatch]) -> LossSums:
    return ranks.learner.measure(batches)

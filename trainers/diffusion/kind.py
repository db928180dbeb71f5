"""What the diffusion implementations of `PolicyKind` share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ...config.schema import Config
from ...tracking.log import Record
from ..kind import ShardedUpdate
from ..metrics.recorder import Recorder
from ..parallel.ranks import RankGroup
from .learner import DiffusionLearner


class DiffusionKind:
    """All latents cost the same, so they are simply dealt out to the ranks."""

    def __init__(
        self, config: Config, ranks: RankGroup[DiffusionLearner], recorder: Recorder
    ) -> None:
        self.config, self.ranks, self.recorder = config, ranks, recorder

    def shard(self, items: Sequence[Any]) -> ShardedUpdate:
        """Neighbours stay together, so that a prompt's conditioning goes to few ranks."""
        shards, most = self.ranks.mesh.data_shards, self.config.diffusion.micro_batch or 1
        count = math.ceil(len(items) / shards / most)
        return ShardedUpdate([divide(part, count) for part in divide(items, shards)], len(items))

    def speed(self, samples: int, metrics: Record) -> Record:
        return {"samples_per_second": samples / metrics["step_seconds"], "mfu": None}


def divide(items: Sequence[Any], parts: int) -> list[list[Any]]:
    """Into consecutive parts whose sizes differ by one at most."""
    ends = [len(items) * part // parts for part in range(parts + 1)]
    return [list(items[start:end]) for start, end in pairwise(ends)]

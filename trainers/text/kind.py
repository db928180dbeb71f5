"""What the two text implementations of `PolicyKind` share: spreading trees over the ranks."""

from dataclasses import replace

import numpy as np

from ...config.schema import Config
from ..algorithms.updates import Update
from ..kind import ShardedUpdate
from ..metrics.recorder import Recorder
from ..parallel.ranks import RankGroup
from .batching import (
    MicroBatch,
    Tree,
    add_extras,
    annotating_by_branch,
    by_branch,
    make_micro_batches,
)
from .learner import TextLearner


class TextKind:
    """The base of `TextRollouts` and `TextRows`. Their micro-batches are lists of `Tree`."""

    def __init__(self, config: Config, ranks: RankGroup[TextLearner], recorder: Recorder) -> None:
        self.config, self.ranks, self.recorder = config, ranks, recorder

    def shard(self, update: Update) -> ShardedUpdate:
        is_by_token = not self.config.algorithm.may_average_samples
        trees = by_branch(update.trees) if is_by_token else update.trees
        return ShardedUpdate(self._micro_batches(trees), update.divisor, update.weight)

    def annotate(self, trees: list[Tree], names: list[str]) -> None:
        """Run the named networks without gradients, and add their outputs to the `extras`."""
        if not trees:
            return
        with annotating_by_branch(trees) as parts:
            shards = self._micro_batches(parts)
            results = self.ranks.call_by_shard(_annotate, [(shard, names) for shard in shards])
            for shard, extras in zip(shards, results, strict=True):
                add_extras(shard, extras)

    def _micro_batches(self, trees: list[Tree]) -> list[list[MicroBatch]]:
        learner, shards = self.ranks.learner, self.ranks.mesh.data_shards
        trees = [replace(tree, **learner.tree_costs) for tree in trees]
        return make_micro_batches(trees, shards, learner.token_budget, learner.packs)


def _annotate(
    ranks: RankGroup[TextLearner], batches: list[MicroBatch], names: list[str]
) -> list[dict[str, np.ndarray]]:
    return [extras for batch in batches for extras in ranks.learner.annotate(batch, names)]

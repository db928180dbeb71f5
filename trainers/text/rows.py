"""The text kind for offline methods: a row holds the token sequences to learn from."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from ...data.group import Branch
from ...data.sequences import TrainingSequence, whole
from ...data.store import Row
from ...tracking.log import Record
from ..algorithms.updates import Update, weigh
from ..kind import ShardedUpdate
from ..metrics.sums import LossSums, loss_metrics
from ..parallel.ranks import RankGroup
from .batching import MicroBatch, Tree, TreeCompletion
from .kind import TextKind

_EVAL_ROWS = 1024  # how many are held in memory at once


class TextRows(TextKind):
    """Plans one update a step, for SFT, DPO or a reward model."""

    def check(self, step: int, items: list[Row]) -> None:
        """The login node has checked every row."""

    def read(self, items: list[Row]) -> list[Tree]:
        """SFT has a tree for each sequence. The other methods compare those of a row."""
        name, trees = self.config.algorithm.name, []
        for row in items:
            sequences = whole(row.sequences)
            parts = ([each] for each in sequences) if name == "sft" else [list(sequences)]
            pictures = list(row.pictures.values())
            trees += [replace(_tree(p, name == "reward_model"), pictures=pictures) for p in parts]
        return trees

    def plan(self, step: int, examples: list[Tree]) -> list[ShardedUpdate]:
        if self.config.algorithm.name == "sft":
            return [self.shard(weigh(examples, self.config))]
        if self.config.algorithm.name == "dpo":
            self.annotate(examples, ["reference"])
        return [self.shard(Update(examples, len(examples)))]

    def record(self, step: int, examples: list[Tree], metrics: Record) -> None:
        tokens = sum(tree.tokens for tree in examples)
        self.recorder.step(step, metrics | {"tokens_per_second": tokens / metrics["step_seconds"]})

    def evaluate(self, step: int, items: Iterable[Row]) -> Record:
        rows, sums, divisor = iter(items), [], 0
        while chunk := list(islice(rows, _EVAL_ROWS)):
            (update,) = self.plan(step, self.read(chunk))
            sums += self.ranks.call_by_shard(_measure, [(shard,) for shard in update.shards])
            divisor += update.divisor
        return {f"eval_{name}": value for name, value in loss_metrics(sums, divisor).items()}


def _tree(sequences: list[TrainingSequence], for_scores: bool) -> Tree:
    """The prefix that the sequences share, before any token that counts, becomes the prompt.

    With `for_scores` only the end of a sequence counts: its score stands in for one more token.
    """
    all_ids, masks = [], []
    for sequence in sequences:
        ids, spans = sequence["token_ids"], sequence["spans"]
        if for_scores:
            ids, spans = [*ids, 0], [(len(ids), len(ids) + 1)]
        all_ids.append(np.array(ids))
        masks.append(mask := np.zeros(len(ids), bool))
        for start, end in spans:
            mask[start:end] = True
    shared = min(int(mask.argmax()) for mask in masks)
    differs = np.flatnonzero(all_ids[0][:shared] != all_ids[-1][:shared])
    shared = int(differs[0]) if len(differs) else shared
    completions = []
    for sequence_ids, mask in zip(all_ids, masks, strict=True):
        rest, counted = sequence_ids[shared:], np.flatnonzero(mask[shared:])
        branch = Branch(np.append(sequence_ids[shared - 1], rest[:-1]), counted)
        completions.append(TreeCompletion(rest[counted], np.zeros(0), 1.0, branches=[branch]))
    return Tree(all_ids[0][:shared], completions, stays_together=len(completions) > 1)


def _measure(ranks: RankGroup, batches: list[MicroBatch]) -> LossSums:
    return ranks.learner.measure(batches)

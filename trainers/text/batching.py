"""From prompts and their completions to each rank's micro-batches."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from ...config.buffers import FEATURE_TOKENS
from ...data.group import Branch, Group, Sample
from ...models.images import Picture


@dataclass(frozen=True)
class Completion:
    token_ids: np.ndarray
    sampler_logprobs: np.ndarray
    advantage: float | np.ndarray
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """More arrays with a row per token."""
    weights: dict[str, float] = field(default_factory=dict)
    """Of each token in each term of the loss, where that is not 1."""
    branches: list[Branch] = field(default_factory=list)
    """Where its tokens stand, unless they follow the prompt in a row."""

    @property
    def lengths(self) -> list[int]:
        """Of its branches."""
        return [len(each.inputs) for each in self.branches] or [len(self.token_ids)]

    def with_last_state(self) -> "Completion":
        """One more token, whose place has the value of the last state. They share `extras`."""
        branches = self.branches[:-1]
        for last in self.branches[-1:]:
            inputs = np.append(last.inputs, self.token_ids[-1])
            branches.append(Branch(inputs, np.append(last.predictors, len(last.inputs))))
        return replace(self, token_ids=np.append(self.token_ids, 0), branches=branches)


@dataclass(frozen=True)
class Tree:
    """A prompt and some of its completions. Packed, the prompt is computed once for them all."""

    prompt_ids: np.ndarray
    completions: list[Completion]
    is_whole: bool = False
    """Its loss compares its completions, so they stay in one micro-batch."""
    pictures: list[Picture] = field(default_factory=list)

    def branches(self) -> list[Branch]:
        """The prompt's last token starts each, and a completion's last predicts nothing."""
        last = self.prompt_ids[-1:]
        return [
            strand
            for each in self.completions
            for strand in each.branches
            or [Branch(np.concatenate([last, each.token_ids[:-1]]), np.arange(len(each.token_ids)))]
        ]

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) - 1 + sum(sum(each.lengths) for each in self.completions)

    @property
    def size(self) -> int:
        """Its memory when packed, in tokens."""
        return self.trunk_size + sum(map(self.size_of, self.completions))

    @property
    def trunk_size(self) -> int:
        return len(self.prompt_ids) - 1 + self.tower_size(self.prompt_ids)

    def size_of(self, completion: Completion) -> int:
        """Each branch gets a copy of the prompt's keys and values, which are at most an eighth of
        what a token keeps for the backward pass."""
        lengths, towers = (
            completion.lengths,
            (self.tower_size(s.inputs) for s in completion.branches),
        )
        return sum(lengths) + len(lengths) * (len(self.prompt_ids) // 8) + sum(towers)

    def tower_size(self, ids: np.ndarray) -> int:
        return FEATURE_TOKENS * int(np.count_nonzero(ids < 0)) if self.pictures else 0


MicroBatch = list[Tree]


def to_tree(group: Group, samples: list[Sample], advantages: list[Any]) -> Tree:
    completions = [
        Completion(each.token_ids, each.logprobs, value, dict(each.extras), branches=each.branches)
        for each, value in zip(samples, advantages, strict=True)
    ]
    return Tree(group.prompt_ids, completions, pictures=group.pictures)


def annotate(
    trees: list[Tree],
    dealing: tuple[int, int, bool],
    run: Callable[[list[list[MicroBatch]]], list[list[list[dict[str, np.ndarray]]]]],
) -> None:
    """Add to `extras` what `run` gives for each completion of each micro-batch of each rank."""
    dealt = deal(trees, *dealing) if trees else []
    for batches, results in zip(dealt, run(dealt) if dealt else [], strict=True):
        for batch, own in zip(batches, results, strict=True):
            completions = [each for tree in batch for each in tree.completions]
            for completion, arrays in zip(completions, own, strict=True):
                completion.extras.update(arrays)


def split_rows(
    batch: MicroBatch, tensors: dict[str, Any], tick: Callable[[], None]
) -> list[dict[str, np.ndarray]]:
    """From tensors with a row per token to each completion's arrays."""
    tick()
    ends = np.cumsum([len(each.token_ids) for tree in batch for each in tree.completions]).tolist()
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    spans = zip([0, *ends], ends, strict=False)
    return [{name: array[start:end] for name, array in arrays.items()} for start, end in spans]


def filler(trees: int = 1, branches: int = 1, length: int = 2) -> MicroBatch:
    """Stands in for an empty micro-batch."""
    nothing = Completion(np.zeros(length, np.int32), np.zeros(length, np.float32), 0.0)
    return [Tree(np.zeros(2, np.int32), [nothing] * branches)] * trees


def deal(trees: list[Tree], ranks: int, token_budget: int, packs: bool) -> list[list[MicroBatch]]:
    """Every rank gets equally many micro-batches, or ZeRO would hang. Some may be empty.

    Ranks wait for each other after each, so those of one round are of about the same size.
    """
    if not trees:
        return [[[]]] * ranks
    batches = _pack(trees, ranks, token_budget) if packs else _pad(trees, ranks, token_budget)
    batches += [[]] * (-len(batches) % ranks)
    return [batches[rank::ranks] for rank in range(ranks)]


def _pack(trees: list[Tree], ranks: int, budget: int) -> list[MicroBatch]:
    total = sum(tree.size for tree in trees)
    # Several ranks come out even only if a piece is small beside a rank's share.
    most = budget if ranks == 1 else min(budget, math.ceil(total / ranks / 2))
    pieces = [(piece.size, piece) for tree in trees for piece in _split(tree, most)]
    pieces.sort(key=lambda piece: -piece[0])
    least = math.ceil(sum(min(size, budget) for size, _ in pieces) / budget / ranks)
    for rounds in count(least):
        bins: list[tuple[int, int, MicroBatch]] = [(0, i, []) for i in range(rounds * ranks)]
        for size, piece in pieces:
            filled, index, batch = bins[0]
            if batch and filled + size > budget:
                break
            batch.append(piece)
            heapq.heapreplace(bins, (filled + size, index, batch))
        else:
            break
    return [batch for _, _, batch in sorted(bins, reverse=True) if batch]


def _split(tree: Tree, most: int) -> list[Tree]:
    if tree.is_whole:
        return [tree]
    pieces: list[Tree] = []
    filled = math.inf
    for completion in tree.completions:
        size = tree.size_of(completion)
        if filled + size > most:
            pieces.append(replace(tree, completions=[]))
            filled = tree.trunk_size
        pieces[-1].completions.append(completion)
        filled += size
    return pieces


def _pad(trees: list[Tree], ranks: int, budget: int) -> list[MicroBatch]:
    pieces = [piece for tree in trees for piece in _split(tree, 0)]
    pieces.sort(key=lambda piece: -_padded(piece)[1])
    batches: list[MicroBatch] = []
    share, room = math.ceil(len(pieces) / ranks), 0
    for piece in pieces:
        rows, length = _padded(piece)
        if rows > room or len(batches[-1]) == share:
            batches.append([])
            room = budget // length
        batches[-1].append(piece)
        room -= rows
    return batches


def _padded(tree: Tree) -> tuple[int, int]:
    """Its rows, and the size of its longest."""
    lengths = [length for each in tree.completions for length in each.lengths]
    return len(lengths), tree.trunk_size + max(lengths)

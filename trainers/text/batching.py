"""From prompts and their completions to each rank's micro-batches.

A prompt and its completions form a prefix tree. The prefix is the prompt less its last token, and
each completion is one branch, or several if it is an episode whose history was rewritten.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np

from ...data.group import EXPERTS, Branch, Group, Sample
from ...models.images import Picture


@dataclass(frozen=True)
class TreeCompletion:
    """A sample as the loss needs it. `token_ids` are the tokens that are trained on."""

    token_ids: np.ndarray
    sampler_logprobs: np.ndarray
    advantage: float | np.ndarray
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """More arrays with a row per token."""
    weights: dict[str, float] = field(default_factory=dict)
    """The weight of its tokens in each term of the loss, where that is not 1."""
    branches: list[Branch] = field(default_factory=list)
    """The sequences that its tokens stand in. Empty where they simply follow the prompt."""

    @property
    def lengths(self) -> list[int]:
        """The number of input tokens in each of its branches."""
        return [len(branch.inputs) for branch in self.branches] or [len(self.token_ids)]

    def by_branch(self) -> list["TreeCompletion"]:
        """A completion for each branch, with the tokens that stand in it."""
        if len(self.branches) < 2:
            return [self]
        ends = np.cumsum([len(branch.predictors) for branch in self.branches])
        return [
            TreeCompletion(
                self.token_ids[rows],
                self.sampler_logprobs[rows],
                self.advantage[rows] if isinstance(self.advantage, np.ndarray) else self.advantage,
                {name: array[rows] for name, array in self.extras.items()},
                self.weights,
                [branch],
            )
            for branch, rows in zip(self.branches, map(slice, [0, *ends], ends), strict=True)
        ]

    def with_last_state(self) -> "TreeCompletion":
        """Add a token, at which a critic values the final state. The copy shares `extras`."""
        branches = self.branches[:-1]
        for last in self.branches[-1:]:
            inputs = np.append(last.inputs, self.token_ids[-1])
            branches.append(Branch(inputs, np.append(last.predictors, len(last.inputs))))
        return replace(self, token_ids=np.append(self.token_ids, 0), branches=branches)


@dataclass(frozen=True)
class Tree:
    """A prompt and some of its completions. Packed, the prompt is computed once for them all."""

    prompt_ids: np.ndarray
    completions: list[TreeCompletion]
    stays_together: bool = False
    """Its loss compares its completions, so they stay in one micro-batch."""
    pictures: list[Picture] = field(default_factory=list)
    feature_tokens: int = 0
    """See `Family.feature_tokens`."""
    state_tokens: int = 0
    """See `Family.state_tokens`. A branch keeps one set of states, and a prefix two."""
    prompt_experts: np.ndarray | None = None
    """The sampler's experts in the prefix. With them, the policy replays those of the branches."""

    def branches(self) -> list[Branch]:
        """List all branches. Each starts with the prompt's last token."""

        def plain(completion: TreeCompletion) -> Branch:
            inputs = np.concatenate([self.prompt_ids[-1:], completion.token_ids[:-1]])
            return Branch(inputs, np.arange(len(inputs)), completion.extras.get(EXPERTS))

        return [branch for c in self.completions for branch in c.branches or [plain(c)]]

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) - 1 + sum(sum(c.lengths) for c in self.completions)

    @property
    def size(self) -> int:
        """The memory that it needs when packed, in tokens."""
        return self.prefix_size + sum(map(self.size_of, self.completions))

    @property
    def prefix_size(self) -> int:
        return len(self.prompt_ids) - 1 + self.tower_size(self.prompt_ids) + 2 * self.state_tokens

    def size_of(self, completion: TreeCompletion) -> int:
        """The memory that a completion adds, in tokens. Each branch gets a copy of the prompt's
        keys and values, which are at most an eighth of what a token keeps for the backward pass."""
        lengths = completion.lengths
        towers = (self.tower_size(branch.inputs) for branch in completion.branches)
        return (
            sum(lengths)
            + len(lengths) * (len(self.prompt_ids) // 8 + self.state_tokens)
            + sum(towers)
        )

    def tower_size(self, ids: np.ndarray) -> int:
        """The memory that the vision tower needs for the images among `ids`, in tokens."""
        return self.feature_tokens * int(np.count_nonzero(ids < 0)) if self.pictures else 0


MicroBatch = list[Tree]


def completions_of(trees: list[Tree]) -> list[TreeCompletion]:
    return [completion for tree in trees for completion in tree.completions]


def to_tree(group: Group, samples: list[Sample], advantages: list[Any]) -> Tree:
    completions = [
        TreeCompletion(s.token_ids, s.logprobs, advantage, dict(s.extras), branches=s.branches)
        for s, advantage in zip(samples, advantages, strict=True)
    ]
    prompt_ids, experts = group.prompt_ids, group.prompt_experts
    return Tree(prompt_ids, completions, pictures=group.pictures, prompt_experts=experts)


def without_replay(batch: MicroBatch) -> MicroBatch:
    """The batch for a network that did not sample it, and so must choose its own experts."""
    return [replace(tree, prompt_experts=None) for tree in batch]


def by_branch(trees: list[Tree]) -> list[Tree]:
    """Let the sequences of an episode go to different micro-batches.

    With sub-agents or a compacted history, it may have many, each as long as the context allows.
    """
    return [
        replace(tree, completions=[part for c in tree.completions for part in c.by_branch()])
        for tree in trees
    ]


@contextmanager
def annotating_by_branch(trees: list[Tree]) -> Iterator[list[Tree]]:
    """Yield `by_branch(trees)`, and then join the `extras` of the parts in those of the whole."""
    yield (split := by_branch(trees))
    remaining = iter(completions_of(split))
    for whole in completions_of(trees):
        parts = list(islice(remaining, len(whole.by_branch())))
        if len(parts) > 1:
            for name in parts[0].extras:
                whole.extras[name] = np.concatenate([part.extras[name] for part in parts])


def add_extras(batches: list[MicroBatch], extras: list[dict[str, np.ndarray]]) -> None:
    """Add arrays to each completion's `extras`. Trees that were split share them with the whole."""
    completions = [completion for batch in batches for completion in completions_of(batch)]
    for completion, arrays in zip(completions, extras, strict=True):
        completion.extras.update(arrays)


def split_rows(
    batch: MicroBatch, tensors: dict[str, Any], tick: Callable[[], None]
) -> list[dict[str, np.ndarray]]:
    """Cut tensors with a row per token into arrays for each completion."""
    tick()
    ends = np.cumsum([len(c.token_ids) for c in completions_of(batch)]).tolist()
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    spans = zip([0, *ends], ends, strict=False)
    return [{name: array[start:end] for name, array in arrays.items()} for start, end in spans]


def filler(trees: int = 1, branches: int = 1, length: int = 2, ids: int = 1) -> MicroBatch:
    """Make a stand-in for an empty micro-batch, since every rank must run the model. Its tokens go
    through so many `ids`, which in a large one keeps them from all choosing the same experts."""
    ids_TBL = np.arange(trees * branches * length).reshape(trees, branches, length) % ids
    logprobs = np.zeros(length, np.float32)
    return [
        Tree(np.zeros(2, np.int32), [TreeCompletion(own, logprobs, 0.0) for own in ids_BL])
        for ids_BL in ids_TBL
    ]


def make_micro_batches(
    trees: list[Tree], shards: int, token_budget: int, packs: bool
) -> list[list[MicroBatch]]:
    """Divide trees among the data-parallel shards, as micro-batches within the token budget.

    Every shard gets equally many, or ZeRO would hang, so some may be empty. Ranks wait for each
    other after each micro-batch, so those of one round are of about the same size.
    """
    if not trees:
        return [[[]]] * shards
    batches = _pack(trees, shards, token_budget) if packs else _pad(trees, shards, token_budget)
    batches += [[]] * (-len(batches) % shards)
    return [batches[shard::shards] for shard in range(shards)]


def _pack(trees: list[Tree], shards: int, budget: int) -> list[MicroBatch]:
    """Put each piece, largest first, in the emptiest bin, and add rounds until all fit."""
    total = sum(tree.size for tree in trees)
    # Several shards come out even only if a piece is small beside a shard.
    most = budget if shards == 1 else min(budget, math.ceil(total / shards / 2))
    pieces = [(piece.size, piece) for tree in trees for piece in _split(tree, most)]
    pieces.sort(key=lambda piece: -piece[0])
    least = math.ceil(sum(min(size, budget) for size, _ in pieces) / budget / shards)
    for rounds in count(least):
        bins: list[tuple[int, int, MicroBatch]] = [(0, i, []) for i in range(rounds * shards)]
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
    """Cut a tree into pieces up to the size `most`. Each has one completion at least."""
    if tree.stays_together:
        return [tree]
    pieces: list[Tree] = []
    filled = math.inf
    for completion in tree.completions:
        size = tree.size_of(completion)
        if filled + size > most:
            pieces.append(replace(tree, completions=[]))
            filled = tree.prefix_size
        pieces[-1].completions.append(completion)
        filled += size
    return pieces


def _pad(trees: list[Tree], shards: int, budget: int) -> list[MicroBatch]:
    """Put sequences of similar length together, so that little is lost to padding."""
    pieces = [piece for tree in trees for piece in _split(tree, 0)]
    pieces.sort(key=lambda piece: -_padded(piece)[1])
    batches: list[MicroBatch] = []
    share, room = math.ceil(len(pieces) / shards), 0
    for piece in pieces:
        rows, length = _padded(piece)
        if rows > room or len(batches[-1]) == share:
            batches.append([])
            room = budget // length
        batches[-1].append(piece)
        room -= rows
    return batches


def _padded(tree: Tree) -> tuple[int, int]:
    """Return the number of a tree's rows when it is padded, and the size of the longest."""
    lengths = [length for c in tree.completions for length in c.lengths]
    return len(lengths), tree.prefix_size + max(lengths)

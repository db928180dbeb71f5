"""From scored groups to each rank's micro-batches."""

import heapq
import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from ..data.group import Group
from .objective import advantages


@dataclass(frozen=True)
class Completion:
    token_ids: np.ndarray
    sampler_logprobs: np.ndarray
    advantage: float


@dataclass(frozen=True)
class Tree:
    """A prompt and some of its completions. Packed, the prompt is computed once for them all."""

    prompt_ids: np.ndarray
    completions: list[Completion]

    @property
    def tokens(self) -> int:
        """The prompt's last token starts each branch, and a completion's last predicts nothing."""
        return len(self.prompt_ids) - 1 + sum(len(each.token_ids) for each in self.completions)

    @property
    def size(self) -> int:
        """Its memory when packed, in tokens. Each completion gets a copy of the prompt's keys and
        values, which are at most an eighth of what a token keeps for the backward pass."""
        return self.tokens + len(self.completions) * self.copy_size

    @property
    def copy_size(self) -> int:
        return len(self.prompt_ids) // 8


MicroBatch = list[Tree]


def to_trees(groups: list[Group]) -> tuple[list[Tree], int]:
    """What affects the gradient, and the token count of all completions that were scored."""
    useful, tokens = [], 0
    for group in groups:
        pairs = zip(group.scored, advantages([s.reward or 0.0 for s in group.scored]), strict=True)
        scored = [Completion(sample.token_ids, sample.logprobs, value) for sample, value in pairs]
        tokens += sum(len(each.token_ids) for each in scored)
        if completions := [each for each in scored if each.advantage != 0]:
            useful.append(Tree(group.prompt_ids, completions))
    # If there is nothing to learn, one completion stays, to measure the log-prob gap.
    return useful or [Tree(group.prompt_ids, scored[:1])], tokens


def filler(trees: int = 1, branches: int = 1, length: int = 2) -> MicroBatch:
    """A micro-batch whose gradient is zero."""
    nothing = Completion(np.zeros(length, np.int32), np.zeros(length, np.float32), 0.0)
    return [Tree(np.zeros(2, np.int32), [nothing] * branches)] * trees


def deal(trees: list[Tree], ranks: int, token_budget: int, packs: bool) -> list[list[MicroBatch]]:
    """Every rank gets equally many micro-batches, or ZeRO would hang. Some may be empty.

    Ranks wait for each other after each, so those of one round are of about the same size.
    """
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
    pieces: list[Tree] = []
    filled = math.inf
    for completion in tree.completions:
        size = len(completion.token_ids) + tree.copy_size
        if filled + size > most:
            pieces.append(Tree(tree.prompt_ids, []))
            filled = len(tree.prompt_ids) - 1
        pieces[-1].completions.append(completion)
        filled += size
    return pieces


def _pad(trees: list[Tree], ranks: int, budget: int) -> list[MicroBatch]:
    rows = [Tree(tree.prompt_ids, [each]) for tree in trees for each in tree.completions]
    rows.sort(key=lambda row: -row.tokens)
    batches, start, share = [], 0, math.ceil(len(rows) / ranks)
    while start < len(rows):
        size = max(1, min(share, budget // rows[start].tokens))
        batches.append(rows[start : start + size])
        start += size
    return batches

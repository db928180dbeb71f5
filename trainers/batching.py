"""From scored groups to each rank's micro-batches."""

from dataclasses import dataclass

import numpy as np

from ..data.group import Group
from .objective import advantages


@dataclass(frozen=True)
class Sequence:
    prompt_ids: list[int]
    completion_ids: list[int]
    sampler_logprobs: list[float]
    advantage: float

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.completion_ids)


@dataclass(frozen=True)
class MicroBatch:
    """B sequences padded on the right to length L, with T completion tokens among them."""

    token_ids_BL: np.ndarray
    is_completion_BL: np.ndarray
    sampler_logprobs_T: np.ndarray
    advantages_T: np.ndarray


def to_sequences(groups: list[Group]) -> tuple[list[Sequence], int]:
    """The sequences that affect the gradient, and the token count of all that were scored."""
    sequences = [
        Sequence(group.prompt_ids, sample.token_ids, sample.logprobs, advantage)
        for group in groups
        for sample, advantage in zip(
            group.scored, advantages([s.reward or 0.0 for s in group.scored]), strict=True
        )
    ]
    tokens = sum(len(sequence.completion_ids) for sequence in sequences)
    useful = [sequence for sequence in sequences if sequence.advantage != 0]
    return useful or sequences[:1], tokens  # one stays, to measure the log-prob gap


def deal(sequences: list[Sequence], ranks: int, token_budget: int) -> list[list[MicroBatch]]:
    """Every rank gets equally many micro-batches, or ZeRO would hang."""
    longest_first = sorted(sequences, key=len, reverse=True)
    shares = [_cut(longest_first[rank::ranks], token_budget) for rank in range(ranks)]
    count = max(map(len, shares))
    return [share + [collate([])] * (count - len(share)) for share in shares]


def _cut(longest_first: list[Sequence], token_budget: int) -> list[MicroBatch]:
    batches, start = [], 0
    while start < len(longest_first):
        size = max(1, token_budget // len(longest_first[start]))
        batches.append(collate(longest_first[start : start + size]))
        start += size
    return batches


def collate(sequences: list[Sequence]) -> MicroBatch:
    """No sequences give a batch with no completion tokens, and so with no gradient."""
    shape = (len(sequences), max(map(len, sequences))) if sequences else (1, 2)
    token_ids, is_completion = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for row, sequence in enumerate(sequences):
        token_ids[row, : len(sequence)] = sequence.prompt_ids + sequence.completion_ids
        is_completion[row, len(sequence.prompt_ids) : len(sequence)] = True
    return MicroBatch(
        token_ids,
        is_completion,
        np.array([logprob for s in sequences for logprob in s.sampler_logprobs], np.float32),
        np.array([s.advantage for s in sequences for _ in s.completion_ids], np.float32),
    )

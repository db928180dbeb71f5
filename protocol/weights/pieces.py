"""Rectangular pieces of published tensors, wherever they live, and a checksum that they share.

A tensor counts as a matrix whose columns are its last dimension. Its checksum is the sum, modulo
2**64, of each element's bits times a pseudo-random odd number for its row and one for its column.
A GPU works that out in place, and the sums of tensor-parallel shards add up to that of the whole.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Region = tuple[str, int, int, int, int]
"""A tensor's name, the first row and column, and the numbers of rows and columns."""


@dataclass(frozen=True)
class Piece:
    """The part of the published tensor `name` that begins at `row` and `column`."""

    name: str
    row: int
    column: int
    matrix: torch.Tensor
    """A view of the memory that holds it, perhaps in another dtype than it was published in."""
    published_dtype: torch.dtype

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> "Piece":
        return cls(name, 0, 0, as_matrix(tensor), dtype or tensor.dtype)

    def add_bits(self, first_row: int, differences: torch.Tensor) -> None:
        """Adds this piece's part of `differences`, which covers whole rows of the tensor."""
        rows, columns = self.matrix.shape
        top, bottom = max(self.row, first_row), min(self.row + rows, first_row + len(differences))
        if top >= bottom:
            return
        held = self.matrix[top - self.row : bottom - self.row]
        published = held.to(self.published_dtype)
        published.view(differences.dtype).add_(
            differences[top - first_row : bottom - first_row, self.column : self.column + columns]
        )
        if published is not held:
            held.copy_(published)

    def checksum(self) -> torch.Tensor:
        """This piece's term of the tensor's checksum, as a scalar on its device."""
        (rows, columns), device = self.matrix.shape, self.matrix.device
        across = _multipliers(1, self.column, columns, device)
        # Products take 8 bytes each. On a CPU they should stay in the cache.
        at_once = max(1, (1 << (25 if device.type == "cuda" else 17)) // max(1, columns))
        dtype, bits = self.published_dtype, BITS[self.published_dtype.itemsize]
        sums = [(part.to(dtype).view(bits) * across).sum(1) for part in self.matrix.split(at_once)]
        joined = sums[0] if len(sums) == 1 else torch.cat(sums)
        return (joined * _multipliers(0, self.row, rows, device)).sum()


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose columns are the tensor's last dimension."""
    if tensor.dim() == 2:
        return tensor
    return tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1] if tensor.dim() else 1)


def partial_sums(pieces: list[Piece]) -> list[tuple[Region, int]]:
    """Each piece's term of its tensor's checksum, with a single wait for the device."""
    sums = torch.stack([piece.checksum() for piece in pieces]).tolist() if pieces else []
    regions = [(p.name, p.row, p.column, len(p.matrix), p.matrix.shape[1]) for p in pieces]
    return list(zip(regions, sums, strict=True))


def checksums(partial: Iterable[tuple[Region, int]]) -> dict[str, str]:
    """Adds the terms up by tensor. A piece that several hold counts once, if they agree on it."""
    totals: dict[str, int] = defaultdict(int)
    for region, value in set(partial):
        totals[region[0]] += value
    return {name: f"{total % 2**64:016x}" for name, total in sorted(totals.items())}


@cache
def _multipliers(axis: int, first: int, count: int, device: torch.device) -> torch.Tensor:
    """SplitMix64's outputs, made odd so that no change of a single element goes unseen."""
    mixed = (np.arange(first, first + count, dtype=np.uint64) * 2 + 1 + axis) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> shift) * factor
    return torch.from_numpy((mixed | 1).view(np.int64)).to(device)

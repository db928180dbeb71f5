"""Parameters of which a rank holds only a piece, under tensor or expert parallelism.

ZeRO takes such a piece for a parameter like any other, and shards it over its `replicas`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .groups import ProcessGroup, strided_group


@dataclass(frozen=True)
class Cut:
    """Divides a tensor along `dim` among a group of consecutive ranks."""

    group: ProcessGroup
    dim: int
    stripes: int = 1
    """`dim` is made of so many stripes, and a piece has its part of each."""

    @property
    def replicas(self) -> ProcessGroup:
        """The ranks that hold the same piece. All ranks first ask for this together."""
        return strided_group(self.group.size, dist.get_world_size() // self.group.size)

    def shares_group_with(self, rank: int) -> bool:
        return rank // self.group.size == dist.get_rank() // self.group.size

    def piece(self, whole: torch.Tensor) -> torch.Tensor:
        striped = whole.unflatten(self.dim, (self.stripes, -1))
        return self.group.own_part(striped, self.dim + 1).flatten(self.dim, self.dim + 1)

    def whole_shape(self, of_piece: torch.Size) -> torch.Size:
        sizes = list(of_piece)
        sizes[self.dim] *= self.group.size
        return torch.Size(sizes)

    def join(self, piece: torch.Tensor, owner: int) -> torch.Tensor | None:
        """Return the whole on the rank `owner`. Only the group that it is in takes part."""
        if not self.shares_group_with(owner):
            return None
        if dist.get_rank() != owner:
            dist.gather(piece.contiguous(), None, owner, self.group.handle)
            return None
        pieces = piece.new_empty(self.group.size, *piece.shape)
        dist.gather(piece.contiguous(), list(pieces), owner, self.group.handle)
        striped = pieces.unflatten(self.dim + 1, (self.stripes, -1)).movedim(0, self.dim + 1)
        return striped.flatten(self.dim, self.dim + 2)


def cut_of(tensor: Any) -> Cut | None:
    """How this tensor was cut from a larger one, if it was."""
    return getattr(tensor, "cut", None)


def has_replicas(tensor: Any) -> bool:
    """False for a piece that no other rank holds."""
    return not (cut := cut_of(tensor)) or cut.replicas.size > 1

"""The Mesh seam: how the ranks divide the data and the model among them.

Nothing else may take the number of ranks for the number of data shards, or a rank's part of a
tensor for the whole. All ranks call a method that takes a tensor together.
"""

from contextlib import AbstractContextManager
from typing import Protocol

import torch

STATE_PARTS = ("weight", "exp_avg", "exp_avg_sq")
"""A parameter's state in float32: its master weight, and AdamW's two moments."""


class Mesh(Protocol):
    """`zero.ZeroMesh` implements this, and `Learner` picks it."""

    rank: int
    size: int
    data_shards: int
    """Into how many parts a batch is divided. Gradients are averaged over them."""

    def data_shard_of(self, rank: int) -> int:
        """Ranks that have the same shard are given the same micro-batches."""

    def sum_over_data(self, tensor: torch.Tensor) -> None:
        """Replace the tensor, in place, by its sum over the shards of the data."""

    def gathered(self, tensor: torch.Tensor) -> AbstractContextManager[object]:
        """Make one of the model's tensors whole for the length of a `with` block."""

    def gather_state(self, parameter: torch.Tensor, part: str) -> torch.Tensor:
        """Return one of a parameter's `STATE_PARTS`, whole."""

    def restore_state(self, parameter: torch.Tensor, part: str, whole: torch.Tensor) -> None:
        """Set this rank's share of one of a parameter's `STATE_PARTS`."""

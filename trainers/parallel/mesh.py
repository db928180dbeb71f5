"""The Mesh seam: how the ranks divide the data and the model among them.

Nothing else may take the number of ranks for the number of data shards, or a rank's part of a
tensor for the whole. All ranks call a method that takes a tensor together.
"""

from typing import Protocol

import torch

from .groups import Groups

STATE_PARTS = ("weight", "exp_avg", "exp_avg_sq")
"""A parameter's state in float32: its master weight, and AdamW's two moments."""


class Mesh(Protocol):
    """`zero.ZeroMesh` implements this, and `Learner` picks it."""

    rank: int
    size: int
    """The number of ranks. ZeRO divides the sum of their gradients by it."""
    data_shards: int
    """Into how many parts a batch is divided."""
    groups: Groups

    def data_shard_of(self, rank: int) -> int:
        """Ranks that have the same shard are given the same micro-batches."""

    def sum_over_ranks(self, tensor: torch.Tensor) -> None:
        """Replace the tensor, in place, by its sum over all ranks."""

    def collect(self, tensor: torch.Tensor, owner: int) -> torch.Tensor | None:
        """Return one of the model's tensors, whole, on the rank `owner`. It may be the live one."""

    def collect_state(self, parameter: torch.Tensor, part: str, owner: int) -> torch.Tensor | None:
        """The same for one of a parameter's `STATE_PARTS`."""

    def whole_master(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return a small parameter's master weight, whole, on every rank."""

    def master_share(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return this rank's live share of a master weight. It is flat, and may be empty."""

    def restore_state(self, parameter: torch.Tensor, part: str, whole: torch.Tensor) -> None:
        """Set this rank's share of one of a parameter's `STATE_PARTS`."""

    def take_master(self, parameter: torch.Tensor) -> None:
        """Set the model's copy of a parameter to its master weight."""

"""A packed row that several ranks share, under sequence or tensor parallelism.

Each holds an equal stretch of the row. It computes the outputs of the places in its stretch, and
the ranks then join those, so that all of them compute the loss of whole sequences.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..parallel.groups import ProcessGroup
from .batching import MicroBatch, Tree, TreeCompletion
from .packing import upload


def filled_up(batch: MicroBatch, ranks: int) -> MicroBatch:
    """Add a sequence, if need be, so that the ranks divide the row and each gets two tokens."""
    tokens = sum(tree.tokens for tree in batch)
    missing = max(-tokens % ranks, 2 * ranks - tokens) if ranks > 1 else 0
    if not missing:
        return batch
    nothing = TreeCompletion(np.zeros(missing, np.int32), np.zeros(missing, np.float32), 0.0)
    return [*batch, Tree(np.zeros(1, np.int32), [nothing])]


@dataclass(frozen=True)
class Places:
    """T places of a flattened input, in order, of which this rank holds P.

    A rank that holds none goes through the motions with one, since ZeRO needs its gradients.
    """

    everywhere_T: np.ndarray
    length: int
    """Of each rank's stretch."""
    group: ProcessGroup
    device: torch.device

    @cached_property
    def held(self) -> slice:
        """Which of the T this rank holds."""
        start = self.group.index * self.length
        return slice(*np.searchsorted(self.everywhere_T, [start, start + self.length]).tolist())

    def pick(self, tensor_ND: torch.Tensor) -> torch.Tensor:
        """From a row for each token of this rank's stretch to one for each of its places."""
        places_P = self.take(self.everywhere_T) % self.length
        return tensor_ND.index_select(0, upload([places_P], np.int64, self.device))

    def take(self, rows_T: Any) -> Any:
        """From a row for each of all places to one for each of this rank's. None stays None."""
        is_idle = self.held.start == self.held.stop
        return None if rows_T is None else rows_T[:1] if is_idle else rows_T[self.held]

    def join(self, outputs_P: torch.Tensor) -> torch.Tensor:
        """The reverse of `take`. The whole group calls it together."""
        if self.group.size == 1:
            return outputs_P
        start, stop = self.held.start, self.held.stop
        zeros = outputs_P.new_zeros(len(self.everywhere_T), *outputs_P.shape[1:])
        return self.group.sum(zeros.slice_scatter(outputs_P[: stop - start], 0, start, stop))

    def following(self, tensor_BLD: torch.Tensor) -> torch.Tensor:
        """For each token, the vector of the next one. The last of all gets that of the first."""
        firsts, after = self.group.join(tensor_BLD[:, :1], 1), self.group.index + 1
        return torch.cat([tensor_BLD[:, 1:], firsts[:, after % self.group.size, None]], 1)

"""The groups of ranks that compute together, and collectives that have a gradient.

Between layers, each rank holds tokens of its own, whatever the degrees. So every rank's gradient is
a term of the whole, and summing them over all ranks that hold a weight is all that is left to ZeRO.

The collectives stay outside compiled code. They therefore run in the order in which they are
written, also where one rank has compiled a layer and another has not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...config.schema import Degrees

# The agent decides when a wait is a hang, since torch's clock runs on while the job is suspended.
FOR_EVER = timedelta(days=24)  # its milliseconds fit into 32 bits


@dataclass(frozen=True)
class ProcessGroup:
    """Some ranks, of which this one is at `index`. They call each collective together."""

    handle: Any = None
    size: int = 1
    index: int = 0

    def own_part(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's equal part of a tensor that all have."""
        length = tensor.shape[dim] // self.size
        return tensor if self.size == 1 else tensor.narrow(dim, self.index * length, length)

    def join(self, part: Tensor, dim: int) -> Tensor:
        """Concatenate the ranks' parts."""
        return self._apply(part, partial(_join, self, dim), partial(_sum_own, self, dim))

    def sum_own(self, term: Tensor, dim: int) -> Tensor:
        """Return this rank's part of the sum of the ranks' terms."""
        return self._apply(term, partial(_sum_own, self, dim), partial(_join, self, dim))

    def sum(self, term: Tensor) -> Tensor:
        """Sum the ranks' terms, for a computation that all of them then make alike."""
        return self._apply(term, partial(_sum, self), Tensor.detach)

    def exchange(self, tensor: Tensor, cut: int, joined: int) -> Tensor:
        """From a part of the dimension `joined` to all of it, and from all of `cut` to a part."""
        there, back = partial(_exchange, self, cut, joined), partial(_exchange, self, joined, cut)
        return self._apply(tensor, there, back)

    def send_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send so many consecutive rows to each rank, and return those that come in."""
        there, back = partial(_send, self, sent, received), partial(_send, self, received, sent)
        return self._apply(rows, there, back)

    def _apply(self, tensor: Tensor, forward: Callable, backward: Callable) -> Tensor:
        return tensor if self.size == 1 else _communicate(tensor, forward, backward)


@dataclass(frozen=True)
class Groups:
    """A rank's groups. The default is that of a process which computes alone."""

    row: ProcessGroup = ProcessGroup()
    """The ranks that share a micro-batch. Each holds an equal stretch of its packed row."""
    tensor: ProcessGroup = ProcessGroup()
    """Neighbours in `row` that divide the weights of attention and MLPs, and join their tokens."""
    sequence: ProcessGroup = ProcessGroup()
    """The ranks in `row` that have the same weights. Attention trades their tokens for heads."""
    experts: ProcessGroup = ProcessGroup()
    """The ranks that divide a layer's experts. They need not share a micro-batch."""


ALONE = Groups()


def make_groups(degrees: Degrees) -> Groups:
    """Each group is made of the nearest ranks, so it stays within a node if one is large enough."""

    def group(size: int, stride: int = 1) -> ProcessGroup:
        return strided_group(stride, size) if size > 1 else ProcessGroup()

    sequence = group(degrees.sequence, stride=degrees.tensor)
    return Groups(group(degrees.row), group(degrees.tensor), sequence, group(degrees.experts))


@cache
def strided_group(stride: int, size: int) -> ProcessGroup:
    """Divide all ranks into groups of `size` that are `stride` apart, and return this rank's."""
    world, handle = dist.get_world_size(), dist.group.WORLD
    if size < world:
        lists = torch.arange(world).view(-1, size, stride).mT.flatten(0, 1).tolist()
        handle = dist.new_subgroups_by_enumeration(lists, FOR_EVER)[0]
    return ProcessGroup(handle, size, dist.get_rank(handle))


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.transpose = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(upstream), None, None


_communicate = torch.compiler.disable(_Linear.apply)


def _join(group: ProcessGroup, dim: int, part: Tensor) -> Tensor:
    parts = part.new_empty(group.size, *part.shape)
    dist.all_gather_into_tensor(parts.view(-1), part.contiguous().view(-1), group.handle)
    return _side_by_side(parts, dim)


def _sum_own(group: ProcessGroup, dim: int, term: Tensor) -> Tensor:
    parts = _stacked(term, dim, group.size)
    own = parts.new_empty(parts.shape[1:])
    dist.reduce_scatter_tensor(own.view(-1), parts.view(-1), group=group.handle)
    return own


def _sum(group: ProcessGroup, term: Tensor) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group.handle)
    return total


def _exchange(group: ProcessGroup, cut: int, joined: int, tensor: Tensor) -> Tensor:
    sent = _stacked(tensor, cut, group.size)
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group.handle)
    return _side_by_side(received, joined)


def _send(group: ProcessGroup, sent: list[int], received: list[int], rows: Tensor) -> Tensor:
    incoming = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(incoming, rows.contiguous(), received, sent, group.handle)
    return incoming


def _stacked(tensor: Tensor, dim: int, count: int) -> Tensor:
    return tensor.unflatten(dim, (count, -1)).movedim(dim, 0).contiguous()


def _side_by_side(parts: Tensor, dim: int) -> Tensor:
    return parts.movedim(0, dim).flatten(dim, dim + 1)

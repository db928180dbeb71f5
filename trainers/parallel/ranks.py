"""Remote calls from the first rank, which runs the loop, to all ranks.

The others wait for its calls in a CPU process group. So no GPU collective times out, however long
the first rank waits for rollouts.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from ...protocol.clock import awake_time
from ...runtime.process import Process
from ..state.writer import StateWriter, WriteQueue
from .groups import FOR_EVER
from .learner import Learner

KindsLearner = TypeVar("KindsLearner", bound=Learner)
_Call = tuple[Callable[..., Any] | None, tuple[Any, ...]]
"""A function and its arguments. No function means that the rank may exit."""


def connect(process: Process, device: torch.device) -> None:
    """Join the other ranks in the default process group."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rendezvous := process.assignment.rendezvous:
        address = f"tcp://{rendezvous}"
    else:  # on one node a file does, and no port is opened
        address = f"file://{process.scratch}/rendezvous-{process.assignment.attempt}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, address, FOR_EVER, world_size=ranks, rank=rank)


def make_write_queue() -> WriteQueue:
    """It has a process group to itself, since its thread talks to the other ranks at any time."""
    group = dist.new_group(backend="gloo", timeout=FOR_EVER)
    return WriteQueue(lambda value: _gather(value, group))


class RankGroup(Generic[KindsLearner]):
    """One rank's learner and writer, and its link to the other ranks.

    A function that is called on the ranks must be picklable, and takes that rank's group first.
    """

    def __init__(self, learner: KindsLearner, writer: StateWriter) -> None:
        self.learner, self.writer, self.mesh = learner, writer, learner.mesh
        self._group = dist.new_group(backend="gloo", timeout=FOR_EVER)
        self._last_call = awake_time()

    def call_all(self, function: Callable[..., Any] | None, *arguments: Any) -> list[Any]:
        """Call the function on every rank with the same arguments. Returns each rank's result."""
        return self._call([(function, arguments)] * self.mesh.size)

    def call_by_shard(self, function: Callable[..., Any], arguments: Sequence[tuple]) -> list[Any]:
        """Like `call_all`, but with arguments and a result for each shard of the data."""
        shards = [self.mesh.data_shard_of(rank) for rank in range(self.mesh.size)]
        results = self._call([(function, arguments[shard]) for shard in shards])
        return [results[shards.index(shard)] for shard in range(self.mesh.data_shards)]

    def keep_alive(self) -> None:
        """Call this while waiting, or the other ranks would look hung to their agents."""
        if awake_time() - self._last_call > 0.5:
            self.call_all(_do_nothing)

    def dismiss(self) -> None:
        self.call_all(None)

    def answer_calls(self) -> None:
        """This is the life of every rank but the first, until it is dismissed."""
        while True:
            function, arguments = self._scatter(None)
            _gather(function and function(self, *arguments), self._group)
            if function is None:
                return

    def _call(self, calls: list[_Call]) -> list[Any]:
        function, arguments = self._scatter(calls)
        results = _gather(function and function(self, *arguments), self._group)
        self._last_call = awake_time()
        return results

    def _scatter(self, calls: list[_Call] | None) -> _Call:
        received: list[Any] = [None]
        dist.scatter_object_list(received, calls, src=0, group=self._group)
        self.learner.tick()
        return received[0]


def _gather(value: Any, group: Any) -> list[Any]:
    """Return every rank's value on the first rank, and nothing on the others."""
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, dst=0, group=group)
    return values


def _do_nothing(ranks: RankGroup) -> None:
    pass

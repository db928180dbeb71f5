"""The ranks as one: the first decides, and the others do as it says.

Only the first rank waits for rollouts, outside any collective, so no GPU collective times out.
"""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..protocol.node import Process
from .learner import Learner

_FOR_EVER = timedelta(days=30)  # the agent, not the library, decides when a wait is a hang


def connect(process: Process, device: torch.device) -> Any:
    """Join the other ranks, and return the CPU group that carries orders."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rendezvous := process.assignment.rendezvous:
        meeting = f"tcp://{rendezvous}"
    else:  # on one node a file does, and no port is opened
        meeting = f"file://{process.scratch}/rendezvous-{process.assignment.attempt}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=2 * process.config.cluster.start_timeout_seconds)
    dist.init_process_group(backend, meeting, timeout, world_size=ranks, rank=rank)
    return dist.new_group(backend="gloo", timeout=_FOR_EVER)


class Team:
    def __init__(self, learner: Learner, group: Any) -> None:
        self.learner = learner
        self.size = dist.get_world_size()
        self._group = group
        self._last_order = time.monotonic()

    def all(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call `function(learner, *arguments)` on every rank, and return the results."""
        return self.each(function, [arguments] * self.size)

    def each(self, function: Callable[..., Any] | None, arguments: Sequence[tuple]) -> list[Any]:
        return self._obey([(function, own) for own in arguments]) or []

    def keep_alive(self) -> None:
        """Call this while waiting, or the ranks would look hung."""
        if time.monotonic() - self._last_order > 0.5:
            self.all(_nothing)

    def dismiss(self) -> None:
        self.each(None, [()] * self.size)

    def follow(self) -> None:
        while self._obey(None) is not None:
            pass

    def _obey(self, orders: list[Any] | None) -> list[Any] | None:
        received: list[Any] = [None]
        dist.scatter_object_list(received, orders, src=0, group=self._group)
        function, arguments = received[0]
        self.learner.tick()
        results: list[Any] = [None] * self.size
        result = function and function(self.learner, *arguments)
        dist.gather_object(result, results if orders else None, dst=0, group=self._group)
        self._last_order = time.monotonic()
        return None if function is None else results


def _nothing(learner: Learner) -> None:
    pass

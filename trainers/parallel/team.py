"""The ranks as one: the first decides, and the others do as it says.

Only the first rank waits for rollouts, outside any collective, so no GPU collective times out.
"""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.weights import manifest
from ...runtime.process import Process
from ..state.writer import Lane, Writer
from .learner import Learner

_FOR_EVER = timedelta(days=30)  # the agent, not the library, decides when a wait is a hang


def connect(process: Process, device: torch.device) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rendezvous := process.assignment.rendezvous:
        meeting = f"tcp://{rendezvous}"
    else:  # on one node a file does, and no port is opened
        meeting = f"file://{process.scratch}/rendezvous-{process.assignment.attempt}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=2 * process.config.cluster.start_timeout_seconds)
    dist.init_process_group(backend, meeting, timeout, world_size=ranks, rank=rank)


def make_lane() -> Lane:
    """With a CPU group of its own, since its thread talks to the other ranks at any time."""
    group = dist.new_group(backend="gloo", timeout=_FOR_EVER)

    def gather(own: Any) -> list[Any]:
        results: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
        dist.gather_object(own, results or None, dst=0, group=group)
        return results

    return Lane(gather)


class Team:
    """Each rank has one, with its own learner and writer."""

    def __init__(self, learner: Learner, writer: Writer) -> None:
        self.learner, self.writer = learner, writer
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=_FOR_EVER)
        self._last_order = time.monotonic()

    def all(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call `function(team, *arguments)` on every rank, and return the results."""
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
        result = function and function(self, *arguments)
        dist.gather_object(result, results if orders else None, dst=0, group=self._group)
        self._last_order = time.monotonic()
        return None if function is None else results


def seal_if_written(
    team: Team, folder: Path, kind: str, base: str | None, state: dict[str, Any]
) -> manifest.Manifest | None:
    try:
        if (shards := team.writer.finished(folder)) is None:
            return None
        manifest.seal(folder, sealed := manifest.Manifest(kind, base, shards, state))
    except Exception:
        manifest.remove_sealed(folder)  # on a full disk, this makes room to say so
        raise
    return sealed


def _nothing(team: Team) -> None:
    pass

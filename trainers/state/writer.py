"""One rank's writing of weights and checkpoints, in threads beside the next update."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ...config import buffers
from ...protocol.weights.deltas import Snapshot, Span, write_delta
from ...protocol.weights.tensors import Tensors, write_shard

Shards = dict[str, dict[str, Any]]
Gather = Callable[[Any], list[Any]]

# Once a file has more than this share of changed elements, a delta is neither small nor quick.
_MOST_CHANGED = 0.25


class Lane:
    """Work that is done in order. All ranks queue the same folders in the same lane."""

    def __init__(self, gather: Gather = lambda own: [own], thread: Executor | None = None) -> None:
        self._gather = gather
        self._thread = thread or ThreadPoolExecutor(1)
        self.moved = time.monotonic()
        """When it last began a piece of work."""

    def submit(self, work: Callable[..., Shards], *arguments: Any) -> Future[Shards]:
        def run() -> Shards:
            self.moved = time.monotonic()
            return work(*arguments)

        return self._thread.submit(run)

    def join(self, parts: list[Future[Shards]]) -> Future[Shards]:
        """On the first rank the result is every rank's shards, or the first error of any."""

        def gather() -> Shards:
            shards: Shards = {}
            for own in self._gather([part.exception() or part.result() for part in parts]):
                for part in own:
                    if isinstance(part, BaseException):
                        raise part
                    shards |= part
            return dict(sorted(shards.items()))

        return self.submit(gather)


class Writer:
    """Versions have a lane of their own, so that none waits behind a checkpoint."""

    def __init__(
        self,
        device: torch.device,
        buffer_bytes: int,
        spares_gpu: bool = False,
        lanes: tuple[Lane, Lane] | None = None,
        patience: float = math.inf,
    ) -> None:
        self._patience = patience
        self._device, self._buffer_bytes, self._spares_gpu = device, buffer_bytes, spares_gpu
        self._urgent, self._bulk = lanes or (Lane(), Lane())
        self._snapshots: dict[str, Snapshot] = {}
        self._changes: dict[str, list[Span]] = {}
        self._jobs: dict[str, tuple[Path, Future[Shards], Lane, float]] = {}
        self.has_finished = threading.Event()

    def compare(self, files: Iterable[tuple[str, Tensors]], wants_delta: bool) -> bool:
        """Copy the weights and find what changed since last time. Returns if a delta will do."""
        for suffix, tensors in files:
            snapshot, before = Snapshot(tensors), self._snapshots.get(suffix)
            if not snapshot.is_finite():
                name = next(name for name, each in tensors.items() if not each.isfinite().all())
                raise FloatingPointError(f"{name} is no longer finite, and was not published")
            self._snapshots[suffix], self._changes[suffix], changed = snapshot, [], 0
            for span in snapshot.changes_since(before) if before and wants_delta else ():
                self._changes[suffix].append(span)
                changed += span.planes.shape[1]
                if changed > _MOST_CHANGED * snapshot.elements:
                    wants_delta = False
                    break
            if self._spares_gpu:
                snapshot.move_to_host()
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return wants_delta

    def write_version(self, folder: Path, as_delta: bool) -> None:
        """Of what `compare` last saw."""
        changes, self._changes = self._changes, {}
        self._write_weights("version", self._urgent, folder, changes if as_delta else None)

    def write_copy(self, folder: Path) -> None:
        self._write_weights("copy", self._bulk, folder, None)

    def write_checkpoint(self, folder: Path, files: Iterable[tuple[str, Tensors]]) -> None:
        """Returns once what is left to write fits in the buffer."""
        parts: list[Future[Shards]] = []
        waiting = max(1, self._buffer_bytes // buffers.SHARD_BYTES)
        for suffix, tensors in files:
            parts.append(self._bulk.submit(_write_state, folder, suffix, tensors))
            if len(parts) >= waiting:
                parts[-waiting].exception()  # an error is for `join` to pass on
        self._finish("checkpoint", self._bulk, folder, parts)

    def finished(self, folder: Path) -> Shards | None:
        """On the first rank: None until all ranks have written their files."""
        _, job, lane, queued = next(each for each in self._jobs.values() if each[0] == folder)
        if not job.done() and time.monotonic() - max(queued, lane.moved) > self._patience:
            raise TimeoutError(
                f"writing {folder} has been stuck at one file for {self._patience:g} s. "
                "If the filesystem is just slow, raise cluster.hang_timeout_seconds."
            )
        return job.result() if job.done() else None

    def _write_weights(
        self, kind: str, lane: Lane, folder: Path, changes: dict[str, list[Span]] | None
    ) -> None:
        def write(suffix: str, snapshot: Snapshot) -> Shards:
            folder.mkdir(exist_ok=True)
            if changes is not None:
                entry = write_delta(folder / (name := f"delta{suffix}"), changes[suffix])
            else:
                with _beside_the_update(self._device):
                    entry = write_shard(folder / (name := f"model{suffix}"), snapshot.tensors())
            return {name: entry | {"checksums": snapshot.checksums}}

        parts = [lane.submit(write, *item) for item in self._snapshots.items()]
        self._finish(kind, lane, folder, parts)

    def _finish(self, kind: str, lane: Lane, folder: Path, parts: list[Future[Shards]]) -> None:
        self._jobs[kind] = (folder, job := lane.join(parts), lane, time.monotonic())
        job.add_done_callback(lambda _: self.has_finished.set())


def _beside_the_update(device: torch.device) -> AbstractContextManager[Any]:
    """A stream of its own, or the copies to the host would hold the update up."""
    if device.type != "cuda":
        return nullcontext()
    torch.cuda.set_device(device)  # a new thread would otherwise take memory on the first GPU
    return torch.cuda.stream(torch.cuda.Stream())


def _write_state(folder: Path, suffix: str, tensors: Tensors) -> Shards:
    folder.mkdir(exist_ok=True)
    return {f"state{suffix}": write_shard(folder / f"state{suffix}", tensors)}

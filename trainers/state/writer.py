"""One rank's writing of weights and checkpoints, in threads beside the next update."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...protocol.clock import awake_time
from ...protocol.files import create_folder, retried
from ...protocol.weights import manifest
from ...protocol.weights.deltas import Snapshot, Span, write_delta
from ...protocol.weights.tensors import Tensors, can_overflow, write_shard
from ...protocol.weights.versions import Shards

# Once a file has more than this share of changed elements, a delta is neither small nor quick.
_MOST_CHANGED = 0.25


class WriteQueue:
    """A thread that writes files in order. All ranks must queue the same folders in the same order.

    `gather` returns every rank's value on the first rank.
    """

    def __init__(
        self,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
        thread: Executor | None = None,
    ) -> None:
        self._gather = gather
        self._thread = thread or ThreadPoolExecutor(1)
        self.last_progress = awake_time()

    def submit(self, work: Callable[..., Shards], *arguments: Any) -> Future[Shards]:
        def run() -> Shards:
            self.last_progress = awake_time()
            return work(*arguments)

        return self._thread.submit(run)

    def join(self, parts: list[Future[Shards]]) -> Future[Shards]:
        """On the first rank the result is every rank's shards, or the first error of any."""

        def gather() -> Shards:
            shards: Shards = {}
            for results in self._gather([part.exception() or part.result() for part in parts]):
                for result in results:
                    if isinstance(result, BaseException):
                        raise result
                    shards |= result
            return dict(sorted(shards.items()))

        return self.submit(gather)


class _FolderWrite(NamedTuple):
    folder: Path
    shards: Future[Shards]
    queue: WriteQueue
    queued_at: float


class StateWriter:
    """Writes versions in one queue, and checkpoints and full copies in another, so that the workers
    never wait behind those. One folder of each sort may be under way at a time."""

    def __init__(
        self,
        device: torch.device,
        buffer_bytes: int,
        spares_gpu: bool = False,
        queues: tuple[WriteQueue, WriteQueue] | None = None,
        patience: float = math.inf,
    ) -> None:
        self._patience = patience
        self._device, self._buffer_bytes, self._spares_gpu = device, buffer_bytes, spares_gpu
        self._urgent, self._bulk = queues or (WriteQueue(), WriteQueue())
        self._snapshots: dict[str, Snapshot] = {}
        self._changes: dict[str, list[Span]] = {}
        self._writes: dict[str, _FolderWrite] = {}
        self.has_finished = threading.Event()
        """This is set whenever a folder's files are all written, to wake the loop."""

    def compare(self, files: Iterable[tuple[str, Tensors]], wants_delta: bool) -> bool:
        """Copy the weights, and find what changed since the last call. Returns whether a delta is
        wanted and worthwhile."""
        for suffix, tensors in files:
            snapshot, before = _finite_snapshot(tensors), self._snapshots.get(suffix)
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

    def last_copy(self, suffix: str) -> Tensors:
        """The tensors of one file, as `compare` last copied them. At first there are none."""
        return self._snapshots[suffix].tensors() if suffix in self._snapshots else {}

    def write_version(self, folder: Path, as_delta: bool) -> None:
        """Begin to write the weights that `compare` last copied."""
        changes, self._changes = self._changes, {}
        wanted = changes if as_delta else None
        self._write_weights("version", self._urgent, folder, self._snapshots, wanted)

    def write_copy(self, folder: Path) -> None:
        """Begin to write the same weights in full, beside their delta."""
        self._write_weights("copy", self._bulk, folder, self._snapshots)

    def write_evaluated(self, folder: Path, files: Iterable[tuple[str, Tensors]]) -> None:
        """Copy other weights to the host, and begin to write them in full."""
        snapshots = {}
        for suffix, tensors in files:
            snapshots[suffix] = _finite_snapshot(tensors)
            snapshots[suffix].move_to_host()
        self._write_weights("evaluated", self._urgent, folder, snapshots)

    def write_checkpoint(self, folder: Path, files: Iterable[tuple[str, Tensors]]) -> None:
        """Returns once what is left to write fits in the buffer."""
        parts: list[Future[Shards]] = []
        unwritten: deque[int] = deque()
        for suffix, tensors in files:
            parts.append(self._bulk.submit(retried, _write_state, folder, suffix, tensors))
            unwritten.append(size := sum(tensor.nbytes for tensor in tensors.values()))
            del tensors  # a layer of experts is tens of gigabytes, and the next is as large
            while unwritten and sum(unwritten) + size > self._buffer_bytes:
                parts[-len(unwritten)].exception()  # an error is for `join` to pass on
                unwritten.popleft()
        self._join("checkpoint", self._bulk, folder, parts)

    def finished(self, folder: Path) -> Shards | None:
        """On the first rank, return the folder's shards once all ranks have written theirs."""
        write = next(write for write in self._writes.values() if write.folder == folder)
        if write.shards.done():
            return write.shards.result()
        if awake_time() - max(write.queued_at, write.queue.last_progress) > self._patience:
            raise TimeoutError(
                f"writing {folder} has been stuck at one file for {self._patience:g} s. "
                "If the filesystem is just slow, raise cluster.hang_timeout_seconds."
            )
        return None

    def seal_if_written(
        self, folder: Path, kind: str, base: str | None, state: dict[str, Any]
    ) -> manifest.Manifest | None:
        """On the first rank, make a folder whole by writing its manifest, if it is `finished`."""
        try:
            if (shards := self.finished(folder)) is None:
                return None
            manifest.seal(folder, sealed := manifest.Manifest(kind, base, shards, state))
        except Exception:
            manifest.remove_sealed(folder)  # on a full disk, this makes room to say so
            raise
        return sealed

    def _write_weights(
        self,
        slot: str,
        queue: WriteQueue,
        folder: Path,
        snapshots: dict[str, Snapshot],
        changes: dict[str, list[Span]] | None = None,
    ) -> None:
        def write(suffix: str, snapshot: Snapshot) -> Shards:
            create_folder(folder)
            if changes is not None:
                entry = write_delta(folder / (name := f"delta{suffix}"), changes[suffix])
            else:
                with _side_stream(self._device):
                    entry = write_shard(folder / (name := f"model{suffix}"), snapshot.tensors())
            return {name: entry | {"checksums": snapshot.checksums}}

        parts = [queue.submit(retried, write, *item) for item in snapshots.items()]
        self._join(slot, queue, folder, parts)

    def _join(
        self, slot: str, queue: WriteQueue, folder: Path, parts: list[Future[Shards]]
    ) -> None:
        self._writes[slot] = _FolderWrite(folder, queue.join(parts), queue, awake_time())
        self._writes[slot].shards.add_done_callback(lambda _: self.has_finished.set())


def _finite_snapshot(tensors: Tensors) -> Snapshot:
    snapshot = Snapshot(tensors)
    if not snapshot.is_finite() and (name := _first_broken(tensors)):
        raise FloatingPointError(f"{name} is no longer finite, and was not published")
    return snapshot


def _first_broken(tensors: Tensors) -> str | None:
    """A single number may be infinite from the start, as the bound of a clip in Gemma 4's tower."""
    for name, tensor in tensors.items():
        is_bound = not tensor.dim() and not name.endswith(manifest.SCALE)
        if can_overflow(tensor) and (tensor.isnan() if is_bound else ~tensor.isfinite().all()):
            return name
    return None


def _side_stream(device: torch.device) -> AbstractContextManager[Any]:
    """On the default stream, the copies to the host would hold the update up."""
    if device.type != "cuda":
        return nullcontext()
    torch.cuda.set_device(device)  # a new thread would otherwise take memory on the first GPU
    return torch.cuda.stream(torch.cuda.Stream())


def _write_state(folder: Path, suffix: str, tensors: Tensors) -> Shards:
    create_folder(folder)
    return {f"state{suffix}": write_shard(folder / f"state{suffix}", tensors)}

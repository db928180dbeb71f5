"""The weights on one device of an engine: loading them whole, and changing them in place."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

from ...models.trained_weights import trained_weights
from ...protocol.run.directory import Run
from ...protocol.weights import deltas, node_cache
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.pieces import Region, partial_sums
from .on_demand import OnDemand
from .placement import Placement

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], Placement]
"""Puts every tensor into the model, and says where each went."""
PartialSums = list[tuple[Region, int]]
"""One device's contribution to the checksums of the weights."""
_StagedDelta = tuple[list[deltas.Span], dict[str, str]]
"""The changes, and the checksums that the weights must have after them."""


class Replica:
    """One device's copy of the model, or its shard. Reach it by an engine's `on_replicas`."""

    def __init__(self, loader: Loader, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._placement = Placement()
        self._thread = ThreadPoolExecutor(1)
        self._staged: Future[_StagedDelta | None] = Future()

    def load(self, route: list[Path]) -> PartialSums:
        """Loads a version, given the folders of a full copy and of the deltas after it."""
        self.forget()
        self._placement = self._loader(deltas.read_version(route))
        return partial_sums(self._placement.pieces)

    def load_share(self, full: Path) -> PartialSums:
        """Loads a full copy, but reads only what this device needs, and so checks no hashes."""
        self.forget()
        with OnDemand(full) as version:
            self._placement = self._loader(version.tensors())
        return partial_sums(self._placement.pieces)

    def unused(self) -> frozenset[str]:
        """The tensors of the last load that this device does not hold, and does not need."""
        return self._placement.unused

    def load_checkpoint(self, run_dir: Path, folder: Path | None) -> None:
        """Loads a checkpoint's weights. None stands for the model that the run began with."""
        self.forget()
        run = Run(run_dir)
        self._loader(trained_weights(run.first_config()).read(run, folder))

    def forget(self) -> None:
        """Lets go of the model's tensors, so that their memory can be freed."""
        self._placement = Placement()

    def stage(self, folder: Path, cache: Path | None) -> None:
        """Begins to read a delta in a thread, through the node's `cache` if one is given."""
        self._staged = self._thread.submit(self._read, folder, cache)

    def is_staged(self) -> bool:
        return self._staged.done()

    def staged_checksums(self) -> dict[str, str] | None:
        """Waits for the staged version. Returns None if it is a full copy and no delta."""
        staged = self._staged.result()
        return staged[1] if staged else None

    def apply(self) -> PartialSums:
        """Changes the weights in place by the staged delta."""
        staged, self._staged = self._staged.result(), Future()
        assert staged
        deltas.apply(staged[0], self._placement.pieces)
        self._placement.refresh()
        return partial_sums(self._placement.pieces)

    def _read(self, folder: Path, cache: Path | None) -> _StagedDelta | None:
        folder = node_cache.fetch(folder, cache) if cache else folder
        manifest, on_gpu = read_manifest(folder), self._device.type == "cuda"
        if manifest.base is None:
            return None
        held = deltas.by_name(self._placement.pieces)

        def read(name: str) -> list[deltas.Span]:
            with torch.cuda.device(self._device) if on_gpu else nullcontext():
                return deltas.read_delta(folder / name, manifest.shards[name], held, pinned=on_gpu)

        with ThreadPoolExecutor(4) as threads:
            spans = [span for shard in threads.map(read, manifest.shards) for span in shard]
        return spans, deltas.expected_checksums(manifest)

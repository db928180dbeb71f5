"""The weights on one device of an engine: loading them whole, and changing them in place."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

from ...models.export import read_weights
from ...protocol.run.directory import Run
from ...protocol.weights import deltas, node_cache
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.pieces import Piece, Region, partial_sums

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], list[Piece]]
"""Puts every tensor into the model, and says where each went, as far as it can tell."""


class Replica:
    def __init__(self, loader: Loader, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._pieces: list[Piece] = []
        self._thread = ThreadPoolExecutor(1)
        self._staged: Future[tuple[list[deltas.Span], dict[str, str]] | None] = Future()

    def load(self, route: list[str]) -> list[tuple[Region, int]]:
        """From full weights and the deltas after them. Returns the sums of what it then holds."""
        self.forget()
        self._pieces = self._loader(deltas.read_version([Path(folder) for folder in route]))
        return partial_sums(self._pieces)

    def load_checkpoint(self, run_dir: str, folder: str | None) -> None:
        """None stands for the model that the run began with."""
        self.forget()
        self._loader(read_weights(Run(Path(run_dir)), Path(folder) if folder else None))

    def forget(self) -> None:
        self._pieces = []

    def stage(self, folder: str, cache: str | None) -> None:
        """Begin to read and decompress a delta, while the engine goes on."""
        self._staged = self._thread.submit(self._read, Path(folder), cache)

    def is_staged(self) -> bool:
        return self._staged.done()

    def staged_checksums(self) -> dict[str, str] | None:
        """Waits for it. None if the version is no delta."""
        staged = self._staged.result()
        return staged[1] if staged else None

    def apply(self) -> list[tuple[Region, int]]:
        staged, self._staged = self._staged.result(), Future()
        assert staged
        deltas.apply(staged[0], self._pieces)
        return partial_sums(self._pieces)

    def _read(
        self, folder: Path, cache: str | None
    ) -> tuple[list[deltas.Span], dict[str, str]] | None:
        folder = node_cache.fetch(folder, Path(cache)) if cache else folder
        manifest, on_gpu = read_manifest(folder), self._device.type == "cuda"
        if manifest.base is None:
            return None

        def read(name: str) -> list[deltas.Span]:
            with torch.cuda.device(self._device) if on_gpu else nullcontext():
                return deltas.read_delta(folder / name, manifest.shards[name], pinned=on_gpu)

        with ThreadPoolExecutor(4) as threads:
            spans = [span for own in threads.map(read, manifest.shards) for span in own]
        return spans, deltas.expected_checksums(manifest)

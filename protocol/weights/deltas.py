"""The elements in which two versions differ: found and applied on the device, compressed between.

A file's tensors are laid end to end and cut into spans of whole rows. For each change a span holds
the gap from the one before (int32) and the difference of the bits (zigzag, so that small negative
ones are small). Each byte of those makes a plane of its own, and each plane a zstd frame.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import zstandard

from .. import files
from .manifest import Manifest, read_manifest
from .pieces import BITS, Piece, as_matrix, checksums, partial_sums
from .tensors import DTYPE_NAMES, DTYPES, Tensors, can_overflow, read_file, write_shard

# On a GPU each span costs a wait for the device. On a CPU a small one stays in the cache.
SPAN_ELEMENTS = {"cuda": 1 << 27, "cpu": 1 << 22}
_GAP_BYTES = 4
_THREADS = ThreadPoolExecutor(min(16, os.cpu_count() or 1))

Part = tuple[str, int, int, int]
"""A tensor's name, the first row, and the numbers of rows and columns."""
Held = dict[str, list[Piece]]
"""A reader's pieces, by the name of their tensor."""


@dataclass(frozen=True)
class Span:
    """The changes in a run of whole rows, which may cross from one tensor into the next."""

    dtype: torch.dtype
    parts: list[Part]
    planes: torch.Tensor
    """Bytes on the host: a row for each plane, and a column for each change."""


class Snapshot:
    """A copy of one file's tensors, which nothing changes."""

    def __init__(self, tensors: Tensors) -> None:
        self._layout: dict[torch.dtype, dict[str, torch.Size]] = defaultdict(dict)
        for name, tensor in tensors.items():
            self._layout[tensor.dtype][name] = tensor.shape
        self._flats = {
            dtype: torch.cat([tensors[name].reshape(-1) for name in shapes])
            for dtype, shapes in self._layout.items()
        }
        self.elements = sum(len(flat) for flat in self._flats.values())
        pieces = [Piece.whole(name, tensor) for name, tensor in self.tensors().items()]
        self.checksums = checksums(partial_sums(pieces))

    def tensors(self) -> Tensors:
        views: Tensors = {}
        for dtype, shapes in self._layout.items():
            flats = self._flats[dtype].split([shape.numel() for shape in shapes.values()])
            views |= {n: flat.view(shapes[n]) for n, flat in zip(shapes, flats, strict=True)}
        return views

    def is_finite(self) -> bool:
        floats = [flat for flat in self._flats.values() if can_overflow(flat) and len(flat)]
        return all(torch.stack(flat.aminmax()).isfinite().all() for flat in floats)

    def move_to_host(self) -> None:
        self._flats = {dtype: flat.cpu() for dtype, flat in self._flats.items()}

    def changes_since(self, before: "Snapshot") -> Iterator[Span]:
        """Yields the spans that differ. On a GPU, synchronize before reading their planes."""
        tensors = self.tensors()
        for dtype, flat in self._flats.items():
            shapes = {name: as_matrix(tensors[name]).shape for name in self._layout[dtype]}
            start, bits = 0, BITS[dtype.itemsize]
            for parts in _cut(shapes, SPAN_ELEMENTS[flat.device.type]):
                within = slice(start, start := start + _elements(parts))
                old = before._flats[dtype][within].to(flat.device)
                planes = _encode(old.view(bits), flat[within].view(bits))
                if planes.numel():
                    yield Span(dtype, parts, planes.to("cpu", non_blocking=True))


def write_delta(path: Path, spans: list[Span]) -> dict[str, Any]:
    """Compresses the spans into one file, and returns its entry in the manifest."""
    planes = {
        f"{index}/{number}": plane
        for index, span in enumerate(spans)
        for number, plane in enumerate(span.planes)
    }
    frames = dict(zip(planes, _THREADS.map(_compress, planes.values()), strict=True))
    listed = [
        {"dtype": DTYPE_NAMES[span.dtype], "changes": span.planes.shape[1], "parts": span.parts}
        for span in spans
    ]
    return write_shard(path, frames) | {"spans": listed}


def read_delta(path: Path, shard: dict[str, Any], held: Held, pinned: bool = False) -> list[Span]:
    """Reads those of a file's spans that reach into the `held` pieces, given the file's entry in
    the manifest. `pinned` is for a GPU's sake."""
    spans = {}
    for index, entry in enumerate(shard["spans"]):
        if any(_reaches(part, piece) for part in entry["parts"] for piece in held.get(part[0], ())):
            dtype = DTYPES[entry["dtype"]]
            shape = (_GAP_BYTES + dtype.itemsize, entry["changes"])
            planes = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
            spans[str(index)] = Span(dtype, entry["parts"], planes)
    jobs = []
    for key, frame in read_file(path, shard, tuple(f"{index}/" for index in spans)):
        name, number = key.split("/")
        jobs.append(_THREADS.submit(_decompress, frame, spans[name].planes[int(number)]))
    for job in jobs:
        job.result()
    return list(spans.values())


def by_name(pieces: Iterable[Piece]) -> Held:
    held = defaultdict(list)
    for piece in pieces:
        held[piece.name].append(piece)
    return dict(held)


@torch.no_grad()
def apply(spans: Iterable[Span], pieces: list[Piece]) -> None:
    """Change the pieces in place. Nothing here waits for the device."""
    held = by_name(pieces)
    for span in spans:
        planes = span.planes.to(pieces[0].matrix.device, non_blocking=True)
        differences, start = _decode(planes, _elements(span.parts)), 0
        for name, first_row, rows, columns in span.parts:
            part = differences[start : (start := start + rows * columns)].view(rows, columns)
            for piece in held.get(name, ()):
                piece.add_bits(first_row, part)


def read_version(route: list[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a full copy and the deltas after it add up to, a file at a time."""
    manifests = [read_manifest(folder) for folder in route]
    for (name, shard), *later in zip(*(m.shards.items() for m in manifests), strict=True):
        if not later:
            yield from read_file(route[0] / name, shard)
            continue
        tensors = dict(read_file(route[0] / name, shard))
        pieces = [Piece.whole(*item) for item in tensors.items()]
        for folder, (delta_name, delta) in zip(route[1:], later, strict=True):
            apply(read_delta(folder / delta_name, delta, by_name(pieces)), pieces)
        if checksums(partial_sums(pieces)) != delta["checksums"]:
            raise files.Damaged(f"the deltas up to {route[-1]} do not add up to its checksums")
        yield from tensors.items()


def expected_checksums(manifest: Manifest) -> dict[str, str]:
    """By tensor, the checksum that a worker must find once it holds this version."""
    shards = manifest.shards.values()
    return {name: value for shard in shards for name, value in shard.get("checksums", {}).items()}


def _cut(shapes: dict[str, torch.Size], most: int) -> Iterator[list[Part]]:
    """Cuts matrices into spans of at most `most` elements, but never through a row."""
    parts: list[Part] = []
    room = most
    for name, (rows, columns) in shapes.items():
        row = 0
        while columns and row < rows:
            if parts and room < columns:
                yield parts
                parts, room = [], most
            count = min(rows - row, max(1, room // columns))
            parts.append((name, row, count, columns))
            row, room = row + count, room - count * columns
    if parts:
        yield parts


def _reaches(part: Part, piece: Piece) -> bool:
    _, first_row, rows, _ = part
    return first_row < piece.row + len(piece.matrix) and piece.row < first_row + rows


def _elements(parts: list[Part]) -> int:
    return sum(rows * columns for _, _, rows, columns in parts)


def _encode(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The byte planes (4 + itemsize, changes) that turn the integers `old` into `new`."""
    places = (old != new).nonzero().view(-1)
    gaps = places.diff(prepend=places.new_zeros(1)).int()
    differences = new[places] - old[places]
    zigzag = differences << 1 ^ differences >> 8 * new.itemsize - 1
    return torch.cat([ints.view(torch.uint8).view(-1, ints.itemsize).T for ints in (gaps, zigzag)])


def _decode(planes: torch.Tensor, elements: int) -> torch.Tensor:
    """The difference to add to each of a span's `elements`, most of which are 0."""
    bits = BITS[len(planes) - _GAP_BYTES]
    gaps, zigzag = (part.T.flatten().clone() for part in planes.tensor_split([_GAP_BYTES]))
    zigzag = zigzag.view(bits)
    differences = zigzag >> 1 & torch.iinfo(bits).max ^ -(zigzag & 1)
    places = gaps.view(torch.int32).cumsum(0)
    return differences.new_zeros(elements).scatter_(0, places, differences)


def _compress(plane: torch.Tensor) -> torch.Tensor:
    # Such bytes rarely repeat in runs, so a long least match is both faster and smaller.
    settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=8)
    frame = zstandard.ZstdCompressor(compression_params=settings).compress(plane.numpy().data)
    return torch.frombuffer(bytearray(frame), dtype=torch.uint8)


def _decompress(frame: torch.Tensor, plane: torch.Tensor) -> None:
    reader = zstandard.ZstdDecompressor().stream_reader(frame.numpy().data)
    if reader.readinto(plane.numpy().data) != len(plane):
        raise files.Damaged("a delta holds fewer changes than its manifest says")

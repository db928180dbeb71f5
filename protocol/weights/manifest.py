"""Folders of safetensors files, sealed by a manifest: weights and checkpoints. Needs no torch."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from .. import files

MANIFEST = "manifest.json"
_BLOCK_BYTES = 8 << 20
SCALE = ".fp8_scale"
"""In a version for FP8 workers, the names of the scales end with this."""


@dataclass(frozen=True)
class Manifest:
    """What a sealed folder holds. A checkpoint's `state` is all that it saves besides tensors."""

    kind: str
    """`full` or `delta` for weights, or `checkpoint`."""
    base: str | None
    """The version that these weights build on. Full weights have none."""
    shards: dict[str, dict[str, Any]]
    """By file name: its `size`, and its `tensors` as a hash by name. Weights also have the
    `checksums` of what a worker must then hold, and a delta has its `spans`."""
    state: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(shard["size"] for shard in self.shards.values())


Prefix = str | tuple[str, ...]
"""Selects tensors by name, as `str.startswith` does: `""` takes all, and `()` none."""
RawTensor = tuple[str, dict[str, Any], bytearray]
"""A tensor as safetensors stores it: its name, its entry in the file's header, and its bytes."""


def hash_tensor(dtype: str, shape: list[int], data: Any) -> str:
    digest = _digest(dtype, shape)
    digest.update(data)
    return digest.hexdigest()


def _digest(dtype: str, shape: list[int]) -> xxhash.xxh3_64:
    return xxhash.xxh3_64(f"{dtype}{shape}".encode())


def seal(folder: Path, manifest: Manifest) -> None:
    """Writes the manifest, which marks the folder as whole. Every shard must be on disk."""
    files.write_json(folder / MANIFEST, {**vars(manifest), "hash": _hash_fields(vars(manifest))})
    files.sync_folder(folder.parent)


def is_sealed(folder: Path) -> bool:
    return files.exists(folder / MANIFEST)


def remove_sealed(folder: Path) -> None:
    """The manifest goes first, so that a half-deleted folder is never taken for a whole one."""
    with suppress(OSError):  # then a later sweep takes it
        files.delete(folder / MANIFEST)
        files.remove(folder)


def read_manifest(folder: Path) -> Manifest:
    """Raises FileNotFoundError if the folder is not sealed, and Damaged if its hash differs."""
    fields: dict[str, Any] | None = files.read_record(folder / MANIFEST, dict)
    if fields is None:
        raise FileNotFoundError(f"{folder / MANIFEST} is missing")
    if fields.pop("hash", None) != _hash_fields(fields):
        raise files.Damaged(f"{folder / MANIFEST} is damaged: its hash does not match")
    return Manifest(**fields)


def read_header(file: BinaryIO) -> dict[str, dict[str, Any]]:
    """A safetensors file's entries, in the order of their data, which follows."""
    length = int.from_bytes(file.read(8), "little")
    if length > 100_000_000:  # the format's own limit
        raise ValueError("not a safetensors file, whose header may have 100 MB")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))


def read_places(file: BinaryIO, shard: dict[str, Any]) -> list[tuple[str, dict[str, Any], int]]:
    """Each tensor's name, entry and first byte in a file, whose manifest lists it as `shard`."""
    size = file.seek(0, 2)
    file.seek(0)
    with as_damage(file):
        if size != shard["size"]:
            raise ValueError(f"it has {size} bytes, not {shard['size']}")
        header = read_header(file)
        if header.keys() != shard["tensors"].keys():
            raise ValueError("it holds other tensors than the manifest says")
        places, position = [], 0
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            if not position == start <= end <= size:
                raise ValueError(f"{name} is out of place")
            places.append((name, entry, file.tell() + start))
            position = end
    return places


def read_shard(
    path: Path, shard: dict[str, Any], prefix: Prefix = "", keeps_data: bool = True
) -> Iterator[RawTensor]:
    """Yields the tensors whose names begin with `prefix`, each checked against its hash.

    The reads are plain ones, since mmap is slow on Lustre and NFS. Without `keeps_data` they pass
    through one small buffer, which is quicker, and the tensors come without their bytes.
    """
    buffer = memoryview(bytearray(0 if keeps_data else min(_BLOCK_BYTES, shard["size"])))
    with path.open("rb") as file, as_damage(file):
        for name, entry, first_byte in read_places(file, shard):
            if not name.startswith(prefix):
                continue
            file.seek(first_byte)
            start, end = entry["data_offsets"]
            data = bytearray(end - start if keeps_data else 0)
            steps = range(start, end, _BLOCK_BYTES)
            digest = _digest(entry["dtype"], entry["shape"])
            for block in [data] if keeps_data else (buffer[: end - at] for at in steps):
                if file.readinto(block) < len(block):
                    raise ValueError(f"{name} is cut short")
                digest.update(block)
            if digest.hexdigest() != shard["tensors"][name]:
                raise ValueError(f"the hash of {name} does not match")
            yield name, entry, data


@contextmanager
def as_damage(file: BinaryIO) -> Iterator[None]:
    """Reports what is wrong with a file's contents as Damaged."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise files.Damaged(f"{file.name} is damaged: {error}") from None


def find_damage(
    folder: Path, part: int = 0, parts: int = 1, tick: Callable[[], None] = lambda: None
) -> str | None:
    """Says what is wrong with a folder, if anything. Ranks share the work by `part` of `parts`.

    An I/O error is raised instead: it may pass, and must not cost a good checkpoint.
    """
    return next(all_damage(folder, part, parts, tick), None)


def find_loss(folder: Path) -> str | None:
    """Like `find_damage`, but it reads no tensors, and so finds only missing or cut files."""
    return next(all_damage(folder, reads_tensors=False), None)


def all_damage(
    folder: Path,
    part: int = 0,
    parts: int = 1,
    tick: Callable[[], None] = lambda: None,
    reads_tensors: bool = True,
) -> Iterator[str]:
    """Yields a sentence for each file of a folder that is missing or damaged."""
    prefix: Prefix = "" if reads_tensors else ()

    def check(name: str) -> None:
        for _ in read_shard(folder / name, shards[name], prefix, keeps_data=False):
            tick()

    try:
        shards = read_manifest(folder).shards
    except FileNotFoundError:
        yield f"{folder / MANIFEST if files.exists(folder) else folder} is missing"
        return
    except files.Damaged as error:
        yield str(error)
        return
    for name in list(shards)[part::parts]:
        try:
            files.retried(check, name)
        except FileNotFoundError:
            yield f"{folder / name} is missing"
        except files.Damaged as error:
            yield str(error)


def link_folder(source: Path, target: Path) -> bool:
    """Gives a sealed folder a second name. Returns False if the filesystem has no hard links."""
    files.create_folder(target)
    try:
        for name in (*read_manifest(source).shards, MANIFEST):
            files.link(source / name, target / name)
    except (OSError, files.Damaged):
        remove_sealed(target)
        return False
    files.sync_folder(target)
    files.sync_folder(target.parent)
    return True


def _hash_fields(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())

"""What is known of one plain file of a run, and the check of the file against that."""

import json
import math
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import xxhash

from .. import files
from ..weights.manifest import read_header, read_shard

T = TypeVar("T")
EVERY_BYTE, QUICK, SIZES = math.inf, 1 << 24, -1
"""How thorough a check is, as the size of the largest file that it hashes."""
_BLOCK_BYTES = 1 << 23
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 15
_STREAMS = 8  # one stream gets only a fraction of what Lustre or NFS can deliver


@dataclass(frozen=True)
class FileFacts:
    """What is known of one file. With nothing, it must be there and look whole for its type."""

    size: int | None = None
    hash: str | None = None
    tensors: dict[str, str] | None = None
    """The hash of each tensor, where that was known already."""
    source: str | None = None
    """The file that it is a copy of."""
    sample: str | None = None
    """For a file that began as a hard link to its source, the hash of some evenly spread pieces.
    It shows an overwritten model at once, where reading all would take minutes."""
    modified: int | None = None
    """For such a file, the time of its last change, in nanoseconds."""
    needs_copy: bool | None = None
    """Its source may be overwritten, so a job replaces the link by a copy."""
    may_change: bool | None = None
    """The user's code may write to it."""
    text: str | None = None
    """The whole content of a small record."""
    symlink: str | None = None


Listing = dict[Path, FileFacts]


def for_each(work: Callable[[Path], T], sizes: Mapping[Path, int]) -> dict[Path, T]:
    """Call `work` for each file, and for several at a time if any is large."""
    if max(sizes.values(), default=0) <= QUICK:
        return {path: work(path) for path in sizes}
    with ThreadPoolExecutor(_STREAMS) as pool:
        return dict(zip(sizes, pool.map(work, sizes), strict=True))


def survey(folder: Path, known: Collection[Path] = ()) -> Listing:
    """Sync and hash the files under a folder that was just written, other than those `known`."""

    def describe(path: Path) -> FileFacts:
        if files.retried(path.is_symlink):
            return FileFacts(symlink=os.readlink(path))
        files.sync(path)
        return FileFacts(sizes[path], files.retried(hash_file, path))

    def walk(parent: Path) -> dict[Path, int]:
        found: dict[Path, int] = {}
        for path in (parent / name for name in files.list_all(parent, parent != folder)):
            if stat.S_ISDIR((status := files.retried(os.lstat, path)).st_mode):
                found |= walk(path)
            elif path not in known:
                found[path] = status.st_size
        return found

    return for_each(describe, sizes := walk(folder))


def damage_of(path: Path, facts: FileFacts, depth: float) -> str | None:
    """Say how a file differs from its facts, in words that follow its path, or return None."""
    if facts.symlink:
        return None if files.exists(path) else "is missing"
    if (status := stat_or_none(path)) is None:
        return "is missing"
    if facts.may_change:
        return None
    if facts.text:  # an edit by hand is the user's own business
        content, whole = files.retried(path.read_bytes), facts.text.encode()
        return "is cut short" if content != whole and whole.startswith(content) else None
    if facts.size not in (None, status.st_size):
        if facts.sample and status.st_nlink > 1:
            return describe_change(facts, status)
        return f"is damaged: it has {status.st_size:,} bytes, not {facts.size:,}"
    if facts.hash and status.st_size <= depth:
        return (
            None if files.retried(hash_file, path) == facts.hash else describe_change(facts, status)
        )
    if facts.sample and depth != SIZES:
        return (
            None
            if files.retried(hash_sample, path) == facts.sample
            else describe_change(facts, status)
        )
    if not facts.hash and depth != SIZES:
        try:
            files.retried(_check_content, path, facts, status.st_size, depth)
        except (files.Damaged, ValueError, LookupError) as error:
            return f"is damaged: {str(error).removeprefix(f'{path} is damaged: ')}"
    return None


def describe_change(facts: FileFacts, status: os.stat_result) -> str:
    is_linked = facts.sample and status.st_nlink > 1
    return f"has changed along with {facts.source}" if is_linked else "has changed"


def _check_content(path: Path, facts: FileFacts, size: int, depth: float) -> None:
    """Check a file that has no hash of its own: by its tensors' hashes, or else by its format."""
    if facts.tensors and size <= depth:
        for _ in read_shard(path, vars(facts)):
            pass
    elif path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix in (".safetensors", ".jsonl"):
        with path.open("rb") as file:
            if path.suffix == ".jsonl":
                is_whole = size and os.pread(file.fileno(), 1, size - 1) == b"\n"
            else:
                ends = [entry["data_offsets"][1] for entry in read_header(file).values()]
                is_whole = file.tell() + max(ends, default=0) == size
        if not is_whole:
            raise ValueError("it is cut short")


def stat_or_none(path: Path) -> os.stat_result | None:
    try:
        return files.retried(os.stat, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_blocks(path: Path, tick: Callable[[], None]) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            tick()
            yield block


def hash_file(path: Path, tick: Callable[[], None] = lambda: None) -> str:
    digest = xxhash.xxh3_64()
    for block in read_blocks(path, tick):
        digest.update(block)
    return digest.hexdigest()


def hash_sample(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

"""Manifests of the plain files that a run needs: its model, data, code, configs and export.

Each is a JSON file in the run's `manifests/`. It proves the files whole, and says where a lost one
can be had again. Weights and checkpoints carry their own manifests.
"""

import glob
import json
import logging
import math
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from .. import files
from ..weights.manifest import read_header, read_shard

log = logging.getLogger("slurmrl")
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


class Inventory:
    """The manifest of one folder of a run. Without one, as in format 1, `guess` stands in."""

    def __init__(self, root: Path, folder: Path, guess: Callable[[], Listing] = dict) -> None:
        self.root, self.folder, self._guess = root, folder, guess
        self.path = root / "manifests" / f"{'-'.join(folder.relative_to(root).parts)}.json"

    def record(self, listing: Listing) -> None:
        fields = {
            str(path.relative_to(self.folder)): {
                name: value for name, value in vars(facts).items() if value is not None
            }
            for path, facts in sorted(listing.items())
        }
        files.create_folder(self.path.parent)
        files.write_json(self.path, {"entries": fields})

    def read(self) -> Listing:
        """Raises `Damaged` if the manifest is missing or damaged."""

        def build(entries: dict[str, dict[str, Any]]) -> Listing:
            return {self.folder / name: FileFacts(**facts) for name, facts in entries.items()}

        return files.read_required(self.path, build)

    @cached_property
    def listing(self) -> Listing:
        try:
            return self.read()
        except files.Damaged:
            return self._guess()

    def find_damage(self, depth: float = QUICK) -> dict[Path, str]:
        """A sentence for each file that is not as it was. An I/O error is raised instead."""
        sizes = {path: facts.size or 0 for path, facts in self.listing.items()}
        found = for_each(lambda path: _damage(path, self.listing[path], depth), sizes)
        return {path: f"{path} {damage}" for path, damage in found.items() if damage}

    def require(self, unless: Callable[[Path], bool] = lambda path: False) -> None:
        """Raise `Damaged` unless a quick check passes, but for the files that `unless` names."""
        if damage := [text for path, text in self.find_damage().items() if not unless(path)]:
            raise refusal(self.root, damage)

    def secure(self, tick: Callable[[], None] = lambda: None) -> None:
        """Hash the files that were linked unread, and copy those that need it.

        This is left to a job, since a model may have hundreds of GB. It is done once, and again
        only for a file that has been touched. `tick` is called for each block, from any thread.
        """
        linked = {path: facts for path, facts in self.listing.items() if facts.sample}
        before = {path: files.retried(os.stat, path) for path in linked}
        sizes = {path: status.st_size for path, status in before.items()}
        shared = [path for path in linked if linked[path].needs_copy and before[path].st_nlink > 1]
        with _copies({path: sizes[path] for path in shared}, tick) as copies:
            if shared and not copies:
                log.warning("%s stays a link to its source, for lack of room", self.folder)
                linked |= {path: replace(linked[path], needs_copy=None) for path in shared}

            def secure(path: Path) -> FileFacts:
                return _secure(path, linked[path], before[path], copies.get(path), tick)

            try:
                secured = for_each(secure, sizes)
            except files.Damaged as error:
                raise refusal(self.root, [str(error)]) from None
        if (listing := self.listing | secured) != self.listing:
            self.record(listing)
            self.listing = listing

    def broken_links(self) -> list[str]:
        """What was too large or too secret to freeze is linked, and its original may go."""
        links = {path: facts.symlink for path, facts in self.listing.items() if facts.symlink}
        lost = {path: to for path, to in links.items() if not os.path.exists(to)}
        return [f"{path} leads to {to}, which is missing" for path, to in lost.items()]

    def is_lost(self, path: Path) -> bool:
        """Whether the file holds nothing that restoring it would destroy, such as an edit."""
        facts = self.listing[path]
        if facts.text or facts.symlink or facts.may_change:
            return bool(_damage(path, facts, SIZES))
        status = _stat(path)
        return status is None or (status.st_size == 0 and bool(facts.size))

    def can_restore(self, path: Path, depth: float) -> bool:
        return _has_spare(self.listing[path], depth)

    def restore(self, made_again: Path | None = None) -> list[Path]:
        """Put back each lost file whose source, or namesake in `made_again`, has the same hash.

        Returns those that it has put back.
        """

        def put_back(path: Path) -> None:
            facts = self.listing[path]
            if made_again:
                facts = replace(facts, source=str(made_again / path.name))
            if _has_spare(facts, QUICK):
                _put_back(path, facts)

        lost = {path: f.size or 0 for path, f in self.listing.items() if self.is_lost(path)}
        return [path for path in for_each(put_back, lost) if not self.is_lost(path)]


def refusal(root: Path, damage: list[str]) -> files.Damaged:
    """The error for a job that cannot do without these damaged files."""
    advice = f"`dispatch_job verify {root} --quick` says what can still be done."
    return files.Damaged("\n".join([*damage[:10], advice]))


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
        return FileFacts(sizes[path], files.retried(_hash, path))

    def walk(parent: Path) -> dict[Path, int]:
        found: dict[Path, int] = {}
        for path in (parent / name for name in files.list_all(parent, parent != folder)):
            if stat.S_ISDIR((status := files.retried(os.lstat, path)).st_mode):
                found |= walk(path)
            elif path not in known:
                found[path] = status.st_size
        return found

    return for_each(describe, sizes := walk(folder))


def copy_file(source: Path, target: Path, tick: Callable[[], None] = lambda: None) -> FileFacts:
    """Copy a file, and hash it on the way."""

    def copy() -> FileFacts:
        digest = xxhash.xxh3_64()
        with target.open("wb") as file:
            for block in _blocks(source, tick):
                digest.update(block)
                file.write(block)
            size = file.tell()
        files.sync(target)
        return FileFacts(size, digest.hexdigest(), source=str(source))

    try:
        return files.retried(copy)
    except OSError as error:
        error.filename = error.filename or str(target)
        raise


def link_file(source: Path, target: Path, needs_copy: bool = False) -> FileFacts:
    """Give a file a second name, or else copy it. A link is whole only after `Inventory.secure`."""
    try:
        files.link(source.resolve(), target)
    except OSError:
        files.delete(target)
        return copy_file(source, target)
    status, sample = files.retried(os.stat, target), files.retried(_sample, target)
    facts = FileFacts(status.st_size, source=str(source), needs_copy=needs_copy or None)
    return replace(facts, sample=sample, modified=status.st_mtime_ns)


def link_again(source: Path, target: Path, earlier: Listing) -> FileFacts | None:
    """Link to a file of `earlier` that was made from `source`, unless either has changed since."""
    status = files.retried(os.stat, source)
    for path, facts in earlier.items():
        is_same = (facts.source, facts.modified) == (str(source), status.st_mtime_ns)
        if is_same and not any(_damage(each, facts, QUICK) for each in (source, path)):
            files.link(path, target)
            return facts if path.samefile(source) else replace(facts, needs_copy=None)
    return None


class _Copy(NamedTuple):
    path: Path
    hash: str | None


@contextmanager
def _copies(sizes: Mapping[Path, int], tick: Callable[[], None]) -> Iterator[dict[Path, _Copy]]:
    """Copy all of these files to temporary names, or none: the checkpoints need the room more."""
    temporaries = {path: _temporary(path) for path in sizes}

    def copy(path: Path) -> _Copy:
        return _Copy(temporaries[path], copy_file(path, temporaries[path], tick).hash)

    def discard() -> None:
        for temporary in temporaries.values():
            files.remove(temporary)

    def has_room(path: Path) -> bool:
        total, _, free = files.retried(shutil.disk_usage, path)
        return not total or sum(sizes.values()) <= free / 2  # some FUSE mounts report no size

    for path in sizes:
        for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*"):
            files.remove(left_by_a_kill)
    try:
        try:
            copies = for_each(copy, sizes) if all(map(has_room, sizes)) else {}
        except OSError as error:  # a quota does not show in the free space
            if not files.is_disk_full(error):
                raise
            copies = {}
            discard()
        yield copies
    finally:
        discard()


def _secure(
    path: Path,
    facts: FileFacts,
    before: os.stat_result,
    copy: _Copy | None,
    tick: Callable[[], None],
) -> FileFacts:
    if facts.hash and facts.modified == before.st_mtime_ns and not copy:
        return facts
    digest = copy.hash if copy else files.retried(_hash, path, tick)
    is_still = files.retried(os.stat, path).st_mtime_ns == before.st_mtime_ns
    if not is_still or facts.hash not in (None, digest):
        raise files.Damaged(f"{path} {_changed(facts, before)}")
    if copy:
        # With the same time, the copy matches the manifest both before and after its next write.
        files.retried(lambda: os.utime(copy.path, ns=(before.st_atime_ns, before.st_mtime_ns)))
        files.rename(copy.path, path)
        files.sync_folder(path.parent)
    return replace(facts, hash=digest, modified=before.st_mtime_ns)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")


def _changed(facts: FileFacts, status: os.stat_result) -> str:
    is_linked = facts.sample and status.st_nlink > 1
    return f"has changed along with {facts.source}" if is_linked else "has changed"


def _damage(path: Path, facts: FileFacts, depth: float) -> str | None:
    if facts.symlink:
        return None if files.exists(path) else "is missing"
    if (status := _stat(path)) is None:
        return "is missing"
    if facts.may_change:
        return None
    if facts.text:  # an edit by hand is the user's own business
        content, whole = files.retried(path.read_bytes), facts.text.encode()
        return "is cut short" if content != whole and whole.startswith(content) else None
    if facts.size not in (None, status.st_size):
        if facts.sample and status.st_nlink > 1:
            return _changed(facts, status)
        return f"is damaged: it has {status.st_size:,} bytes, not {facts.size:,}"
    if facts.hash and status.st_size <= depth:
        return None if files.retried(_hash, path) == facts.hash else _changed(facts, status)
    if facts.sample and depth != SIZES:
        return None if files.retried(_sample, path) == facts.sample else _changed(facts, status)
    if not facts.hash and depth != SIZES:
        try:
            files.retried(_check_content, path, facts, status.st_size, depth)
        except (files.Damaged, ValueError, LookupError) as error:
            return f"is damaged: {str(error).removeprefix(f'{path} is damaged: ')}"
    return None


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


def _put_back(path: Path, facts: FileFacts) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if facts.text:
        files.write_atomic(path, facts.text.encode())
    elif facts.symlink:
        path.symlink_to(facts.symlink)
    elif facts.source:
        source, temporary = Path(facts.source), _temporary(path)
        try:
            # A link is not read here. If its time differs, the job hashes it.
            made = (link_file if facts.sample else copy_file)(source, temporary)
            if None in (made.hash, facts.hash) or made.hash == facts.hash:
                if made.hash:
                    temporary.chmod(temporary.stat().st_mode | source.stat().st_mode & 0o100)
                files.rename(temporary, path)
        finally:
            files.remove(temporary)


def _has_spare(facts: FileFacts, depth: float) -> bool:
    if not facts.source:
        return bool(facts.text or facts.symlink)
    with suppress(OSError):  # a source that cannot be read is as good as gone
        return not _damage(Path(facts.source).resolve(), replace(facts, may_change=None), depth)
    return False


def _stat(path: Path) -> os.stat_result | None:
    try:
        return files.retried(os.stat, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _blocks(path: Path, tick: Callable[[], None]) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            tick()
            yield block


def _hash(path: Path, tick: Callable[[], None] = lambda: None) -> str:
    digest = xxhash.xxh3_64()
    for block in _blocks(path, tick):
        digest.update(block)
    return digest.hexdigest()


def _sample(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

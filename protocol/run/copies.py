"""Bringing a file into a run as a copy or a hard link, and bringing a lost one back."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from .. import files
from .file_facts import (
    QUICK,
    FileFacts,
    Listing,
    damage_of,
    describe_change,
    for_each,
    hash_file,
    hash_sample,
    read_blocks,
)


def copy_file(source: Path, target: Path, tick: Callable[[], None] = lambda: None) -> FileFacts:
    """Copy a file, and hash it on the way."""

    def copy() -> FileFacts:
        digest = xxhash.xxh3_64()
        with target.open("wb") as file:
            for block in read_blocks(source, tick):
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
    status, sample = files.retried(os.stat, target), files.retried(hash_sample, target)
    facts = FileFacts(status.st_size, source=str(source), needs_copy=needs_copy or None)
    return replace(facts, sample=sample, modified=status.st_mtime_ns)


def freeze_file(source: Path, target: Path) -> FileFacts:
    """Link a large file, for a job to copy unless the link is safe. Saving a model or a data set
    over another may write into the old files, unless they are read-only. The hub's cache names its
    files by their hash, and never rewrites one."""
    stays = source.resolve().parent.name == "blobs" or not source.stat().st_mode & 0o222
    return link_file(source, target, needs_copy=not stays)


def link_again(source: Path, target: Path, earlier: Listing) -> FileFacts | None:
    """Link to a file of `earlier` that was made from `source`, unless either has changed since."""
    status = files.retried(os.stat, source)
    for path, facts in earlier.items():
        is_same = (facts.source, facts.modified) == (str(source), status.st_mtime_ns)
        if is_same and not any(damage_of(each, facts, QUICK) for each in (source, path)):
            files.link(path, target)
            return facts if path.samefile(source) else replace(facts, needs_copy=None)
    return None


def copy_tree(source: Path, target: Path, links: Callable[[Path], bool]) -> None:
    """Copy a folder of another run, with hard links for the files that `links` names."""
    target.mkdir(parents=True, exist_ok=True)
    for name in files.list_all(source, may_be_empty=True):
        path, copy = source / name, target / name
        if name == "__pycache__" or files.is_unfinished(name):
            continue
        if path.is_symlink():
            copy.symlink_to(path.readlink())
        elif path.is_dir():
            copy_tree(path, copy, links)
        elif links(path):
            files.link_or_copy(path, copy)
        else:
            files.copy(path, copy)
            _keep_executable(path, copy)
    files.sync_folder(target)


def _keep_executable(source: Path, copy: Path) -> None:
    copy.chmod(copy.stat().st_mode | source.stat().st_mode & 0o100)


class _Copy(NamedTuple):
    path: Path
    hash: str | None


def awaits_copy(facts: FileFacts, status: os.stat_result) -> bool:
    """Whether a file is still a link to a source that may be overwritten. Once it has been
    secured, its other names are those in forks, unless it was lost and linked again."""
    if not facts.needs_copy or status.st_nlink == 1:
        return False
    with suppress(OSError):
        return not facts.hash or os.path.samestat(status, os.stat(facts.source or ""))
    return False


@contextmanager
def copy_all_or_none(
    sizes: Mapping[Path, int], tick: Callable[[], None]
) -> Iterator[dict[Path, _Copy]]:
    """Copy all of these files to temporary names, or none: the checkpoints need the room more."""
    temporaries = {path: files.hidden_name(path) for path in sizes}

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


def secure_link(
    path: Path,
    facts: FileFacts,
    before: os.stat_result,
    copy: _Copy | None,
    tick: Callable[[], None],
) -> FileFacts:
    """Hash a linked file, and replace it by its `copy` if there is one. Raises `Damaged` if it has
    changed since it was first hashed, or since it had the status `before`."""
    if facts.hash and facts.modified == before.st_mtime_ns and not copy:
        return facts
    digest = copy.hash if copy else files.retried(hash_file, path, tick)
    is_still = files.retried(os.stat, path).st_mtime_ns == before.st_mtime_ns
    if not is_still or facts.hash not in (None, digest):
        raise files.Damaged(f"{path} {describe_change(facts, before)}")
    if copy:
        # With the same time, the copy matches the manifest both before and after its next write.
        files.retried(lambda: os.utime(copy.path, ns=(before.st_atime_ns, before.st_mtime_ns)))
        files.rename(copy.path, path)
        files.sync_folder(path.parent)
    return replace(facts, hash=digest, modified=before.st_mtime_ns)


def has_spare(facts: FileFacts, depth: float) -> bool:
    """Whether `put_back` could restore the file: from the manifest, or from an unchanged source."""
    if not facts.source:
        return bool(facts.text or facts.symlink)
    with suppress(OSError):  # a source that cannot be read is as good as gone
        return not damage_of(Path(facts.source).resolve(), replace(facts, may_change=None), depth)
    return False


def put_back(path: Path, facts: FileFacts) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if facts.text:
        files.write_atomic(path, facts.text.encode())
    elif facts.symlink:
        path.symlink_to(facts.symlink)
    elif facts.source:
        source, temporary = Path(facts.source), files.hidden_name(path)
        try:
            # A link is not read here. If its time differs, the job hashes it.
            made = (link_file if facts.sample else copy_file)(source, temporary)
            if None in (made.hash, facts.hash) or made.hash == facts.hash:
                if made.hash:
                    _keep_executable(source, temporary)
                files.rename(temporary, path)
        finally:
            files.remove(temporary)

"""Deltas on the node's own disk, so that a node reads each once, however many workers it has."""

import fcntl
import shutil
from pathlib import Path

from .. import files
from .manifest import MANIFEST, read_manifest
from .versions import parse_name

_KEPT_VERSIONS = 4


def fetch(folder: Path, cache: Path) -> Path:
    """The local copy of a delta, or `folder` itself where the disk is short or has no locks.

    Of full weights the copy has only the manifest, which tells a worker to look elsewhere.
    """
    try:
        cache.mkdir(exist_ok=True)
        with (cache / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # only this node's workers take it
            return _copy_once(folder, cache)
    except OSError:  # if the fault is the shared side's, the reader will meet it again
        return folder


def _copy_once(folder: Path, cache: Path) -> Path:
    copy, partial = cache / folder.name, cache / ".partial"
    if copy.exists():
        return copy
    manifest = read_manifest(folder)
    _evict(cache, folder.name)
    files.remove(partial)
    # The agent keeps its own files on that disk, and must never find it full.
    if manifest.base and manifest.size > shutil.disk_usage(cache).free / 4:
        return folder
    try:
        partial.mkdir()
        for name in (MANIFEST, *(manifest.shards if manifest.base else ())):
            shutil.copyfile(folder / name, partial / name)
        return partial.rename(copy)
    finally:
        files.remove(partial)


def _evict(cache: Path, newest: str) -> None:
    attempt, version = parse_name(newest)
    for name in files.list_names(cache):
        if parse_name(name) <= (attempt, version - _KEPT_VERSIONS):
            files.remove(cache / name)

"""Deltas on the node's own disk, so that a node reads each once, however many workers it has."""

import fcntl
import shutil
from pathlib import Path

from . import files
from .manifest import MANIFEST, read_manifest
from .weights import parse_name

_KEPT_VERSIONS = 4


def fetch(folder: Path, cache: Path) -> Path:
    """The local copy of a version. Of full weights, which may not fit, it has the manifest only."""
    cache.mkdir(exist_ok=True)
    copy, partial = cache / folder.name, cache / ".partial"
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # safe here: the disk is not shared
        if not copy.exists():
            manifest = read_manifest(folder)
            _evict(cache, folder.name)
            files.remove(partial)
            partial.mkdir()
            for name in (MANIFEST, *(manifest.shards if manifest.base else ())):
                shutil.copyfile(folder / name, partial / name)
            partial.rename(copy)
    return copy


def _evict(cache: Path, newest: str) -> None:
    attempt, version = parse_name(newest)
    for name in files.list_names(cache):
        if parse_name(name) <= (attempt, version - _KEPT_VERSIONS):
            files.remove(cache / name)

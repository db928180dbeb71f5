"""Checks one rank's share of a folder against its hashes, in threads. It needs no torch.

A rank begins on the checkpoint that it expects to continue before it imports anything else. That
also brings the files into the node's memory, where restoring them then finds them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from ...config.errors import Fatal
from ...protocol.files import Damaged
from ...protocol.run.directory import Run
from ...protocol.weights.checkpoints import find_lineage
from ...protocol.weights.manifest import find_damage

_STREAMS = 8


class FolderCheck:
    """Begins as it is made. The `ranks` together cover all of the folder's files."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._has_moved = threading.Event()
        threads, parts = ThreadPoolExecutor(_STREAMS), ranks * _STREAMS
        self._parts = [
            threads.submit(find_damage, folder, part, parts, self._has_moved.set)
            for part in range(rank, parts, ranks)
        ]

    def damage(self, tick: Callable[[], None]) -> str | None:
        """Wait for the result. An I/O error is raised, since it must not cost a good checkpoint."""
        for part in self._parts:
            wait_while_moving(part, self._has_moved, tick)
        return next(filter(None, [part.result() for part in self._parts]), None)


_ahead: dict[Path, FolderCheck] = {}


def check_ahead(run: Run, attempt: int, rank: int, ranks: int) -> None:
    """Begin on the checkpoint that the attempt will try first. The first rank decides that later,
    and then meets any error that is passed over here."""
    _ahead.clear()
    with suppress(OSError, Damaged, Fatal):
        if (lineage := find_lineage(run, before=attempt)) and lineage.checkpoints:
            folder = run.checkpoints / lineage.checkpoints[-1]
            _ahead[folder] = FolderCheck(folder, rank, ranks)


def take_check(folder: Path) -> FolderCheck | None:
    """The check that `check_ahead` began in this process, if it is of that folder."""
    return _ahead.pop(folder, None)


def wait_while_moving(work: Future, has_moved: threading.Event, tick: Callable[[], None]) -> None:
    """Show signs of life only while bytes move, so that a stuck disk counts as a hang."""
    while not wait([work], timeout=1).done:
        if has_moved.is_set():
            has_moved.clear()
            tick()

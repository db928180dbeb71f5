"""Noticing that a user's file changes or goes away while a run is being made from it."""

import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..config.errors import BadInput


class FileWatch:
    """Remembers the state of some files, so that what was read of them is known to fit together."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._states = {path: _state(path) for path in paths}

    def add(self, path: Path) -> None:
        if path not in self._states:
            self._states[path] = _state(path)

    @contextmanager
    def reading(self, *paths: Path) -> Iterator[None]:
        """After the block, raise BadInput if one of `paths`, or by default any file, has changed.

        That takes the place of the block's own error, which would blame the file's content.
        """
        try:
            yield
        except Exception:
            self._check(paths or self._states)
            raise
        self._check(paths or self._states)

    def _check(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if (state := _state(path)) != self._states[path]:
                what = "went away" if state is None else "changed"
                raise BadInput(
                    f"{path} {what} while it was being read. Try again when nothing writes to it."
                ) from None


def _state(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # A pipe's time changes with every write.
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else ()

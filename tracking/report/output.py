"""The report's file, which appears whole or not at all, and is as private as its runs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ...config.errors import BadInput
from ...protocol import files
from ...protocol.run.access import as_private_as, find_barriers
from ...protocol.run.directory import Run

_MARK = b'<meta name="generator" content="slurmrl report">'


@contextmanager
def private_file(path: Path, runs: Sequence[Run]) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` if the block ends without an error."""
    _check_place(path)
    temporary = files.hidden_name(path)
    try:
        # It is closed to all at first, since whoever opens a file can read on after a chmod.
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            _set_mode(temporary, runs)
            yield file
            file.flush()
            os.fsync(file.fileno())
        files.rename(temporary, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        files.remove(temporary)


def _check_place(path: Path) -> None:
    if path.is_dir():
        raise BadInput(f"--output: {path} is a folder. Name a file, as in {path / 'report.html'}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise BadInput(f"--output: there is no folder {path.parent} that you can write to")
    if path.is_symlink() or (path.exists() and not _is_replaceable(path)):
        raise BadInput(f"{path} exists and is not a report. Choose another name with --output.")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not (start := file.read(1024)) or _MARK in start


def _set_mode(path: Path, runs: Sequence[Run]) -> None:
    """Open the file as far as the umask allows, to those who can read all that it is made from."""
    sources = [run.root / name / "rows.jsonl" for run in runs for name in run.data_submissions()]
    for attempt in (attempt for run in runs for attempt in run.attempts()):
        sources += [attempt.metrics, attempt.samples]
    closed = sum(find_barriers(path, sources))
    with as_private_as(*(run.root for run in runs)):
        umask = os.umask(0o077)  # which is the only way to read it. Leaving the block restores it.
    with suppress(OSError):  # some filesystems fail, and others do nothing
        path.chmod(0o666 & ~umask & ~closed)
    if path.stat().st_mode & closed:
        raise BadInput(
            f"a run is private, and files in {path.parent} cannot be closed to other users. "
            "With --output, choose a filesystem that has permissions."
        )

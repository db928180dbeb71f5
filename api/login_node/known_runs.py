"""The runs that this user has started, wherever they are: one small file for each."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ...protocol import files
from ...protocol.run.directory import Run


def remember(run: Run) -> None:
    """Add a run to the list, or do nothing: it must start even if the home folder is full."""
    with suppress(OSError, RuntimeError):
        path = os.fsencode(run.root)
        _index().mkdir(parents=True, exist_ok=True)
        files.write_atomic(_index() / hashlib.sha256(path).hexdigest()[:24], path, durable=False)


def known_runs() -> list[Run]:
    """Find the runs that were remembered, and those in ./runs.

    A run that is gone keeps its entry, since its filesystem may only be missing on this host.
    """
    folders = list(Path("runs").glob("*/"))
    with suppress(OSError, RuntimeError):
        for name in files.list_names(_index()):
            with suppress(OSError):
                folders.append(Path(os.fsdecode((_index() / name).read_bytes())))
    runs = {}
    for run in map(Run, folders):
        with suppress(OSError, ValueError):
            if run.exists():
                runs[os.path.realpath(run.root)] = run
    return sorted(runs.values(), key=lambda run: run.root)


def _index() -> Path:
    """Raises RuntimeError for a user who has no home folder."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return (Path(state) if os.path.isabs(state) else Path.home() / ".local/state") / "slurmrl/runs"

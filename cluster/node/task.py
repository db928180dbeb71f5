"""Runs one task of a side job on this node. It is to the task what the keeper is to an agent."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...protocol.run.side import Exit, JobFolder
from ...runtime.children import (
    adopt_orphans,
    allow_many_files,
    kill_descendants,
    on_parent_death,
    python_command,
)
from .keeper import scratch_folder


def run_task(
    job: JobFolder, index: int, cwd: Path, module: str, arguments: Sequence[object]
) -> int:
    """Run the module, and return its exit status. Its TMPDIR and its processes end with it."""
    job.record_exit(index, None)
    adopt_orphans()
    allow_many_files()
    with scratch_folder() as scratch, job.log(index).open("ab") as log:
        try:
            return subprocess.run(
                python_command(module, *arguments),
                cwd=cwd if os.path.isdir(cwd) else job.folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: on_parent_death(signal.SIGKILL),
            ).returncode
        finally:
            kill_descendants(os.getpid())


def main(folder: str, index: str, cwd: str, module: str, *arguments: str) -> None:
    """Run one task for the local back end, and record its exit.

    `run_task` adopts and kills all descendants of its process. It therefore needs a process of its
    own, and must not run in the caller of the API, which may be a notebook with other children.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    on_parent_death(signal.SIGTERM)
    job = JobFolder(Path(folder))
    code = run_task(job, int(index), Path(cwd), module, arguments)
    job.record_exit(int(index), Exit(code, was_told=False))


if __name__ == "__main__":
    main(*sys.argv[1:])

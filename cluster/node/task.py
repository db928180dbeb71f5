"""Runs one task of a side job on this node. It is to the task what the keeper is to an agent."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ...protocol.run.side import JobFolder
from ...runtime.children import adopt_orphans, allow_many_files, on_parent_death, python_command
from .keeper import scratch_folder


def run_task(
    job: JobFolder,
    index: int,
    cwd: Path,
    module: str,
    arguments: Sequence[object],
    environment: Mapping[str, str],
) -> int:
    """Run the module, and return its exit status. Its TMPDIR and its processes end with it."""
    job.record_exit(index, None)
    earlier = psutil.Process().children(recursive=True)
    adopt_orphans()
    allow_many_files()
    with scratch_folder() as scratch, job.log(index).open("ab") as log:
        try:
            return subprocess.run(
                python_command(module, *arguments),
                cwd=cwd if os.path.isdir(cwd) else job.folder,
                env={**environment, "PYTHONUNBUFFERED": "1", "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: on_parent_death(signal.SIGKILL),
            ).returncode
        finally:
            for leftover in set(psutil.Process().children(recursive=True)) - set(earlier):
                with suppress(psutil.Error):
                    leftover.kill()

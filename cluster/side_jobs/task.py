"""One task of a side job, where it runs: it starts the module, and records how that ended."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from ...config.errors import Fatal
from ...protocol.files import Damaged
from ...protocol.run.side import Exit, JobFolder, SideFolder
from ...runtime.children import (
    adopt_orphans,
    allow_many_files,
    on_parent_death,
    python_command,
    start_logging,
)
from ...runtime.process import describe
from ..node.keeper import make_scratch


def run_under_slurm(folder: str, cwd: str, module: str, tasks: dict[str, list[str]]) -> None:
    """What submitit pickles, by name. An array's job has one of `tasks`, and else each node has."""
    warnings: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR2):  # submitit's handlers would need scontrol
        signal.signal(number, lambda number, _: warnings.append(number))
    index, arguments = list(tasks.items())[int(os.environ["SLURM_PROCID"])]
    job = JobFolder(Path(folder))
    if (earlier := job.exit(int(index))) and not earlier.code and len(tasks) == 1:
        return  # it was requeued just as it had finished
    code = run_task(job, int(index), cwd, module, arguments, os.environ)
    job.record_exit(int(index), Exit(code, bool(warnings) or code == -signal.SIGTERM))
    if code:
        sys.exit(1)


def run_task(
    job: JobFolder,
    index: int,
    cwd: str,
    module: str,
    arguments: list[str],
    environment: Mapping[str, str],
) -> int:
    """The module gets a TMPDIR of its own. Neither that nor any process outlives it."""
    job.record_exit(index, None)
    scratch, earlier = make_scratch(), psutil.Process().children(recursive=True)
    adopt_orphans()
    allow_many_files()
    try:
        with job.log(index).open("ab") as log:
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
        for left in set(psutil.Process().children(recursive=True)) - set(earlier):
            with suppress(psutil.Error):
                left.kill()
        shutil.rmtree(scratch, ignore_errors=True)


def serve_side(main: Callable[..., None]) -> NoReturn:
    """The entry point of a module whose arguments begin with a `SideFolder` and a task's index."""
    start_logging()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    folder, index, *more = sys.argv[1:]
    try:
        main(SideFolder(Path(folder)), int(index), *more)
    except Exception as error:
        failure = describe(Fatal(error) if isinstance(error, Damaged) else error)
        print(failure.message, file=sys.stderr)
        os._exit(1)  # a clean exit would wait for the rewards
    os._exit(0)

"""Side jobs: `python -m slurmrl.MODULE ARGUMENTS` for each list of arguments, and how each stands.

On Slurm they go through submitit. States come from the tasks' own files and from squeue, since
submitit can tell them only where there is sacct.
"""

import io
import os
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import psutil

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol import files
from ...protocol.run.side import Exit, JobFolder, Launch
from ..backends.slurm import commands as slurm
from ..backends.slurm.directives import site_directives
from ..containers.entry import freeze_package, make_entry
from ..node.child import tail
from .task import run_task, run_under_slurm

# Directives that describe one particular job, and not the site.
_NOT_INHERITED = (
    "dependency", "signal", "job-name", "output", "error", "begin", "deadline", "nodelist",
)  # fmt: skip
_ALSO_SET = ("array-inx", "error", "open-mode", "signal")
_FILESYSTEM_LAG_SECONDS = 90
_ENDINGS = {
    "CANCELLED": "it was cancelled",
    "TIMEOUT": "it reached its time limit",
    "OUT_OF_MEMORY": "it ran out of memory",
    "NODE_FAIL": "its node failed",
    "PREEMPTED": "it was preempted",
    "FORGOTTEN": "it was cancelled or killed, and Slurm no longer lists it",
}
# A script that exits within the grace time would not be requeued.
_AFTER_SRUN = """status=$?
job=$SLURM_JOB_ID
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
((status)) && [[ $(scontrol show job "$job") =~ PreemptTime=[0-9] ]] && scontrol requeue "$job"
exit "$status\""""


@dataclass(frozen=True)
class Task:
    state: Literal["pending", "running", "completed", "failed"]
    detail: str = ""
    """Why it waits; or why it failed, with the end of its log."""
    job_id: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state in ("completed", "failed")


def for_side_job(overrides: Sequence[str]) -> list[str]:
    """`overrides`, after those that forget what only the main job asked of Slurm."""
    return [*(f"cluster.sbatch.{name}=null" for name in _NOT_INHERITED), *overrides]


def start(
    config: Config,
    folder: Path,
    module: str,
    arguments: Sequence[Sequence[object]],
    *,
    name: str,
    gpus: int,
    shared: Sequence[Path] = (),
    one_per_node: bool = False,
    directives: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> "SideJob":
    """Returns once the job is queued or, on the local backend, once each task has had its turn.

    `folder` is absolute, and for this job alone. The tasks make an array, or with `one_per_node`
    a single job with a node for each. A container sees `folder` and `shared`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    job, workdir = JobFolder(folder), str(cwd or Path.cwd())
    tasks = {str(index): [*map(str, each)] for index, each in enumerate(arguments)}
    owner = (socket.gethostname(), os.getpid(), psutil.Process().create_time())
    if config.cluster.backend == "slurm":
        groups = [tasks] if one_per_node else [{index: each} for index, each in tasks.items()]
        wanted = {"job-name": name, **site_directives(config, gpus), **(directives or {})}
        calls = [(str(folder), workdir, module, group) for group in groups]
        ids = _submit(config, job, calls, wanted, gpus, shared)
        job.record_launch(Launch(len(tasks), ids * len(groups[0]), *owner))
    else:
        job.record_launch(Launch(len(tasks), [], *owner))
        for index, each in enumerate(tasks.values()):
            code = run_task(job, index, workdir, module, each, {**os.environ, **config.cluster.env})
            job.record_exit(index, Exit(code, was_told=False))
    return SideJob(folder)


class SideJob:
    """Any later command can open one by its folder."""

    def __init__(self, folder: Path) -> None:
        self._job = JobFolder(folder)
        if (launch := self._job.launch()) is None:
            raise files.Damaged(f"{folder} holds no job")
        self._launch = launch
        self.job_id = launch.job_ids[0].partition("_")[0] if launch.job_ids else None
        self._over: dict[int, Task] = {}
        self._missed_since: dict[int, float] = {}

    def log(self, index: int) -> Path:
        return self._job.log(index)

    def tasks(self) -> list[Task]:
        query, indices = cache(_ask_slurm), range(self._launch.tasks)
        tasks = [self._over.get(index) or self._task(index, query) for index in indices]
        self._over = {index: task for index, task in enumerate(tasks) if task.is_over}
        return tasks

    def wait(
        self, seconds: float | None = None, show: Callable[[list[Task]], None] = lambda _: None
    ) -> list[Task]:
        """Until every task is over, or for `seconds` at most. `show` sees each change."""
        began, shown = time.monotonic(), None
        while True:
            if (tasks := self.tasks()) != shown:
                show(shown := tasks)
            waited, left = time.monotonic() - began, sum(not task.is_over for task in tasks)
            if not left or (seconds is not None and waited > seconds):
                return tasks
            time.sleep(min(0.5 + waited / 30, 10) + left / 10)  # each is a call to the controller

    def cancel(self) -> None:
        if self.job_id:
            slurm.cancel(self.job_id)

    def _task(self, index: int, query: Callable[[str], slurm.Job | None]) -> Task:
        job_id = self._launch.job_ids[index] if self.job_id else None
        if (ended := self._job.exit(index)) and not ended.code:
            return Task("completed", "", job_id)
        # The file is read again after the question, or a task could end between the two.
        found = query(job_id) if job_id else self._ask_owner(index)
        if (ended := self._job.exit(index)) and not ended.code:
            return Task("completed", "", job_id)
        if found and found.is_waiting:
            return Task("pending", found.reason, job_id)
        if ended and not ended.was_told:
            return self._failed(index, _describe(ended.code), job_id, with_slurms_log=False)
        if found is None:
            who = "Slurm does not answer" if job_id else f"only {self._launch.host} can tell"
            return Task("running" if self._has_begun(index) else "pending", who, job_id)
        if found.is_alive:
            return Task("running", "", job_id)
        if found.state == "COMPLETED":
            since = self._missed_since.setdefault(index, time.monotonic())
            if time.monotonic() - since < _FILESYSTEM_LAG_SECONDS:
                return Task("running", "it has ended, but its result does not show yet", job_id)
        if not job_id:
            return self._failed(index, "the command that ran it has ended", None, False)
        cause = _describe(ended.code) if ended else f"it ended as {found.state}, without a result"
        return self._failed(index, _ENDINGS.get(found.state, cause), job_id, with_slurms_log=True)

    def _ask_owner(self, index: int) -> slurm.Job | None:
        """On the local backend, the command stands in for Slurm."""
        launch = self._launch
        if launch.host != socket.gethostname():
            return None
        with suppress(psutil.Error):
            owner = psutil.Process(launch.pid)
            is_same = abs(owner.create_time() - launch.process_started) < 1
            if is_same and owner.status() != psutil.STATUS_ZOMBIE:
                return slurm.Job("RUNNING" if self._has_begun(index) else "PENDING")
        return slurm.Job("FORGOTTEN")

    def _has_begun(self, index: int) -> bool:
        return self.log(index).name in files.list_names(self._job.folder)

    def _failed(self, index: int, cause: str, job_id: str | None, with_slurms_log: bool) -> Task:
        logs = [self.log(index), self._job.slurm_log(index if "_" in (job_id or "") else 0)]
        listed = files.list_names(self._job.folder)
        tails = [tail(log) for log in logs[: 1 + with_slurms_log] if log.name in listed]
        return Task("failed", "\n".join([cause, *filter(None, tails)]), job_id)


def _ask_slurm(job_id: str) -> slurm.Job | None:
    found = slurm.query(job_id)
    if found and found.state == "FORGOTTEN":
        return next(iter(slurm.accounts([job_id]).values()), found)
    return found


def _describe(code: int) -> str:
    if code > 0:
        return f"it exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"it was killed by {signal.Signals(-code).name}{hint}"


def _submit(
    config: Config,
    job: JobFolder,
    calls: list[tuple[str, str, str, dict[str, list[str]]]],
    directives: dict[str, str],
    gpus: int,
    shared: Sequence[Path],
) -> list[str]:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise BadInput("there is no sbatch here. cluster.backend=local uses this machine.")
    if "\\" in str(job.folder):
        raise BadInput(f"Slurm cannot write a log to a path with a backslash, as in {job.folder}")
    job.submitit.mkdir()
    freeze_package(job.folder)
    entry = make_entry(config, job.folder, [job.submitit, job.folder, *shared], gpus)
    log = JobFolder(Path(str(job.folder).replace("%", "%%"))).slurm_log("%a" if calls[1:] else 0)
    requeue = (
        {} if config.cluster.sbatch.keys() & {"requeue", "no-requeue"} else {"requeue": "true"}
    )
    directives = {"output": str(log), "ntasks-per-node": "1", **requeue, **directives}
    directives["nodes"] = str(len(calls[0][-1]))
    srun = "srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --export=ALL"
    if cpus := directives.get("cpus-per-task"):  # some versions of srun do not inherit it
        srun += f" --cpus-per-task={shlex.quote(cpus)}"
    # submitit quotes as for a shell, but sbatch also takes a backslash within quotes for an escape.
    flags: dict[str, Any] = {
        name.replace("-", "_"): value == "true" or value.replace("\\", "\\\\")
        for name, value in directives.items()
    }
    setup = [
        f"cd {shlex.quote(os.getcwd())}",
        *entry.setup,
        f"cd {shlex.quote(str(job.submitit))} || exit",
        "export SUBMITIT_LOG_LEVEL=ERROR",
    ]
    with chdir(job.submitit), _scrubbed_environment([*directives, *_ALSO_SET]):
        # By this name here and on the nodes, because submitit would expand a %j in the real one.
        executor = SlurmExecutor("/proc/self/cwd", python=f"{srun} {entry.python} -P")
        executor.update_parameters(
            time=None,  # its default is five minutes
            wckey=None,
            signal_delay_s=0,
            stderr_to_stdout=True,
            use_srun=False,
            setup=setup,
            teardown=[_AFTER_SRUN],
            additional_parameters=flags,
        )
        try:
            with redirect_stderr(io.StringIO()):  # or a refusal would show twice
                jobs = executor.map_array(run_under_slurm, *zip(*calls, strict=True))
        except FailedJobError as error:
            raise BadInput(f"Slurm refused the job:\n{str(error).strip()}") from None
    for link in job.submitit.glob(".submission_file_*"):
        link.unlink()  # it leads through /proc
    return [each.job_id for each in jobs]


@contextmanager
def _scrubbed_environment(directives: Sequence[str]) -> Iterator[None]:
    """submitit's own `clean_env` would drop the variables by which Slurm is found."""
    kept = slurm.environment(directives)
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)

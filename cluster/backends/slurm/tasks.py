"""Submits side jobs through submitit, with the same directives and container entry as a run.

submitit is not asked how they stand, because it needs sacct for that, which not every site has.
"""

import io
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path

from ....config.errors import BadInput
from ....config.schema import Config
from ....protocol.run.side import Exit, JobFolder, Launch
from ....protocol.run.submission import this_process
from ...containers.entry import freeze_package, make_entry
from ...node.task import run_task
from ..base import TaskSet
from . import commands
from .directives import srun_command, task_directives

_SET_BY_SUBMITIT = ("array-inx", "error", "open-mode", "signal")
# A script that exits within the grace time of a preemption would not be requeued.
_AFTER_SRUN = """status=$?
job=$SLURM_JOB_ID
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
((status)) && [[ $($scontrol show job "$job") =~ PreemptTime=[0-9] ]] && $scontrol requeue "$job"
exit "$status\""""


def submit_tasks(config: Config, tasks: TaskSet) -> None:
    """Queue the tasks as an array, or as one job if they run together."""
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    clusters: list[str] = []

    class Executor(SlurmExecutor):
        """Keeps the name of the cluster that took the job, which submitit drops."""

        @staticmethod
        def _get_job_id_from_submission_command(string: bytes | str) -> str:
            clusters.extend(re.findall(r"on cluster (\S+)", os.fsdecode(string)))
            return SlurmExecutor._get_job_id_from_submission_command(string)

    if not shutil.which("srun"):
        raise BadInput("there is no srun here. cluster.backend=local uses this machine.")
    job, gpus = JobFolder(tasks.folder), config.cluster.gpus_per_node or 0
    directives = task_directives(config, tasks)
    names_cluster = "clusters" in directives
    job.submitit.mkdir()
    freeze_package(job.folder)
    entry = make_entry(config, job.folder, [job.submitit, job.folder, *tasks.shared], gpus)
    python = f"{shlex.join(srun_command(directives))} {entry.python} -P"
    setup = [
        f"cd {shlex.quote(os.getcwd())}",
        *entry.setup,
        f"cd {shlex.quote(str(job.submitit))} || exit",
        "export SUBMITIT_LOG_LEVEL=ERROR",
        'scontrol="scontrol -M $SLURM_CLUSTER_NAME"' if names_cluster else "scontrol=scontrol",
    ]
    # submitit quotes as for a shell, but sbatch also takes a backslash within quotes for an escape.
    flags = {
        name.replace("-", "_"): value == "true" or value.replace("\\", "\\\\")
        for name, value in directives.items()
    }
    # Only strings are pickled, because an image's Python may differ from this one.
    numbered = [(index, [*map(str, words)]) for index, words in enumerate(tasks.arguments)]
    per_job = [numbered] if tasks.together else [[task] for task in numbered]
    calls = [(str(job.folder), str(tasks.cwd), tasks.module, group) for group in per_job]
    with chdir(job.submitit), _scrubbed_environment([*directives, *_SET_BY_SUBMITIT]):
        # The folder has this name here and on the nodes. submitit would expand %j in the real one.
        executor = Executor("/proc/self/cwd", python=python)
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
        # Should this command be killed before it learns the ids, the next one finds this record.
        job.record_launch(launch := Launch(*this_process(), len(numbered), [], str(job.folder)))
        try:
            with redirect_stderr(io.StringIO()):  # or a refusal would show twice
                queued = executor.map_array(run_on_node, *zip(*calls, strict=True))
        except BaseException as error:
            job.forget_launch()
            if isinstance(error, FailedJobError):
                raise BadInput(f"Slurm refused the job:\n{str(error).strip()}") from None
            raise
    job_ids = [each.job_id for each, group in zip(queued, per_job, strict=True) for _ in group]
    job.record_launch(replace(launch, job_ids=job_ids, cluster=next(iter(clusters), None)))
    for link in job.submitit.glob(".submission_file_*"):
        link.unlink()  # it leads through /proc


def run_on_node(folder: str, cwd: str, module: str, tasks: list[tuple[int, list[str]]]) -> None:
    """Run this node's task, and record its exit. `tasks` has one for each node of the job."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR2):  # submitit's handlers would need scontrol
        signal.signal(number, lambda number, _: received.append(number))
    job, (index, arguments) = JobFolder(Path(folder)), tasks[int(os.environ["SLURM_PROCID"])]
    if (earlier := job.exit(index)) and not earlier.code and len(tasks) == 1:
        return  # it was requeued just as it had finished
    code = run_task(job, index, Path(cwd), module, arguments)
    job.record_exit(index, Exit(code, was_told=bool(received) or code == -signal.SIGTERM))
    if code:
        sys.exit(1)


@contextmanager
def _scrubbed_environment(directives: Sequence[str]) -> Iterator[None]:
    """submitit's `clean_env` is no use here: it drops the variables by which Slurm is found."""
    kept = commands.environment(directives)
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)

"""The local back end. The command itself is the job, and each node is a slice of this machine."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from ...protocol.run.side import Exit, JobFolder, Launch
from ...protocol.run.submission import CommandProcess, Ending, JobRef, Submission, this_process
from ...runtime.children import python_command, start_child
from ..node.child import tail
from ..node.environment import visible_gpus
from ..plan.placement import Plan, make_plan
from .base import MAX_FAILED_STARTS, Backend, JobStatus, NodeGroup, TaskSet, keeper_command


class LocalBackend(Backend):
    """Runs jobs as children of the command, with no queue and no container."""

    runs_here = True

    def survey(self, config: Config) -> tuple[list[NodeGroup], dict[str, Any]]:
        return [], {"gpus_per_node": len(visible_gpus())}

    def gpus_per_node(self, config: Config, nodes: int) -> int:
        available, gpus = len(visible_gpus()), config.cluster.gpus_per_node
        if gpus is None:
            gpus = max(1, available // nodes) if available else 0
        if nodes * gpus > available:
            raise BadInput(
                f"the plan needs {nodes * gpus} GPUs ({nodes} x cluster.gpus_per_node), but this "
                f"machine shows {available}. Use cluster.backend=slurm, or "
                "cluster.gpus_per_node=0 for CPUs."
            )
        return gpus

    def host_bytes(self, config: Config, plan: Plan) -> int:
        return psutil.virtual_memory().total // (len(plan.nodes) * plan.gpus_per_node)

    def check(self, config: Config) -> list[str]:
        if config.cluster.container.image or config.cluster.setup:
            return ["a local job uses neither cluster.container nor cluster.setup"]
        return []

    def submit(self, job: Submission) -> None:
        """There is no queue: the job runs while the command polls a `LocalJob`."""

    def run_tasks(self, config: Config, tasks: TaskSet) -> None:
        job, environment = JobFolder(tasks.folder), {**os.environ, **config.cluster.env}
        job.record_launch(Launch(*this_process(), len(tasks.arguments), [], str(job.folder)))
        for index, arguments in enumerate(tasks.arguments):
            words = job.folder, index, tasks.cwd, tasks.module, *arguments
            command = python_command("cluster.node.task", *words)
            with start_child(command, environment, start_new_session=True) as task:
                try:
                    task.wait()
                finally:  # on Ctrl-C, let it clean up
                    task.terminate()
                    task.wait()
            if task.returncode:  # it was killed before it could record the task's own exit
                job.record_exit(index, Exit(task.returncode, was_told=False))

    def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
        return {job: _command_status(job) for job in jobs}

    def cancel(self, job: JobRef) -> None:
        """There is nothing to cancel: the job's processes end with the command that runs them."""


class LocalJob:
    """Does for a local run what the batch script does on Slurm: launches it until it has ended."""

    def __init__(self, run: Run, submission: Submission) -> None:
        self._run, self._submission = run, submission
        self._log = submission.folder / "local.log"
        self._launches = 0
        self._keepers: list[subprocess.Popen[bytes]] = []

    def is_alive(self) -> bool:
        """Launch the keepers if none is running, and return False once the run has ended."""
        if self._keepers and self._keepers[0].poll() is not None:
            for keeper in self._keepers[1:]:
                keeper.terminate()
        if any(keeper.poll() is None for keeper in self._keepers):
            return True
        if self._submission.ending():
            return False
        if (recorded := self._submission.keeper()) and _is_running(recorded):
            return True  # another caller has launched it
        if self._launches - len(self._submission.marked("began")) >= MAX_FAILED_STARTS:
            self._submission.end(Ending("failed", f"no agent starts:\n{tail(self._log)}"))
            return False
        self._launch()
        return True

    def _launch(self) -> None:
        config, gpus = self._submission.config, visible_gpus()
        plan, self._launches = make_plan(config), self._launches + 1
        command = [*keeper_command(self._run, self._submission), f"--launch=local-{self._launches}"]
        self._keepers = []
        with as_private_as(self._run.root), self._log.open("ab") as log:
            for index in range(len(plan.nodes)):
                devices = ",".join(gpus[index * plan.gpus_per_node :][: plan.gpus_per_node])
                keeper = start_child(
                    [*command, f"--node={index}"],
                    {**os.environ, "CUDA_VISIBLE_DEVICES": devices, **config.cluster.env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the command, which asks for a stop
                )
                self._keepers.append(keeper)
            self._submission.record_keeper(CommandProcess(*this_process(self._keepers[0].pid)))


def _command_status(job: JobRef) -> JobStatus:
    if job.place == "copied":
        return JobStatus("stopped", False, reason=f"this is a copy, and the job is {job.folder}'s")
    if job.host != socket.gethostname():
        return JobStatus("running", True, reason=f"cannot ask its host, {job.host}", is_known=False)
    if _is_running(job):
        return JobStatus("running", True)
    return JobStatus("stopped", False, reason="the command that ran it was killed")


def _is_running(wanted: CommandProcess) -> bool:
    """Return whether the process is alive on this host."""
    with suppress(psutil.Error):
        process = psutil.Process(wanted.pid)
        is_same = abs(process.create_time() - wanted.process_started) < 2  # ids are used again
        is_here = wanted.host == socket.gethostname()
        return is_here and is_same and process.status() != psutil.STATUS_ZOMBIE
    return False

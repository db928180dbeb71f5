"""What the commands need from whatever runs their jobs, and the records that they exchange."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from ...config.schema import Config, Container
from ...protocol.run.directory import Run
from ...protocol.run.submission import JobRef, Submission
from ...runtime.children import python_command
from ..plan.placement import Plan

State = Literal["pending", "running", "completed", "stopped", "failed"]

MAX_FAILED_STARTS = 3
"""A job gives up after this many launches in which no agent began."""
SUSPENDED = "the job is suspended"


@dataclass(frozen=True)
class JobStatus:
    """How a job stands, in the same words for every back end, and for runs and side jobs."""

    state: State
    is_alive: bool
    """Whether processes may still run. That is so for a moment even after a run has ended."""
    job_id: str | None = None
    reason: str | None = None
    """Why the job waits, or why it ended."""
    error: str | None = None
    """Why the job failed, usually with the end of its log."""
    is_known: bool = True
    """False if the back end gave no answer, which does not mean that the job is dead."""
    start: float | None = None
    """When the job started, in Unix time. While it waits, this is the scheduler's estimate."""
    seconds_left: int | None = None
    """The time until the job's limit."""
    launch: str | None = None
    """The name of the job's current launch, where the back end can tell it."""


@dataclass(frozen=True)
class TaskSet:
    """A side job: `python -m slurmrl.MODULE ARGUMENTS`, once for each list of arguments."""

    name: str
    folder: Path
    """An absolute path to a folder for this job alone."""
    module: str
    arguments: Sequence[Sequence[object]]
    cwd: Path
    shared: Sequence[Path] = ()
    """The folders that a container must see, besides `folder`."""
    together: bool = False
    """Whether the tasks must run at the same time, each on a different node."""


@dataclass(frozen=True)
class NodeGroup:
    """Those nodes of a partition that are alike."""

    partition: str
    is_default: bool
    time: str
    count: int
    cpus: int
    memory_mb: int
    gpus: int
    gpu_type: str | None

    def describe(self) -> str:
        gpus = " ".join(filter(None, [str(self.gpus), self.gpu_type, "GPUs"]))
        return (
            f"{self.partition}{' (default)' if self.is_default else ''}: {self.count} nodes with "
            f"{gpus}, {self.cpus} CPUs and {self.memory_mb >> 10} GB; time limit {self.time}"
        )


class Backend(ABC):
    """Checks, submits, queries and cancels jobs. It keeps no state between calls."""

    runs_here: ClassVar[bool]
    """Whether all of a job's nodes are the machine on which the command was typed."""

    @abstractmethod
    def survey(self, config: Config) -> tuple[list[NodeGroup], dict[str, Any]]:
        """Return the cluster's nodes, and a profile's `cluster` section that suits them."""

    def gpus_per_node(self, config: Config, nodes: int) -> int | None:
        """Return the GPUs that each node gets, or None to leave that to the placement."""
        return config.cluster.gpus_per_node

    @abstractmethod
    def host_bytes(self, config: Config, plan: Plan) -> int | None:
        """Return the host memory that the memory plan may count on for each GPU, if known."""

    def memory_limit(self, config: Config) -> int | None:
        """Return the bytes of host memory that the job requests for each GPU, if it does."""
        return None

    def container(self, config: Config) -> Container | None:
        """Return the container in which the job's processes run, if they run in one."""
        return None

    @abstractmethod
    def check(self, config: Config) -> list[str]:
        """Raise `BadInput` if the job cannot be submitted from here, or else return warnings."""

    def rehearse(self, config: Config, plan: Plan, run: Run) -> tuple[str | None, list[str]]:
        """Try the job without queueing it. Return when it would start, and warnings."""
        return None, []

    def stage(
        self,
        config: Config,
        plan: Plan,
        run: Run,
        submission: Submission,
        extra: int | None,
        draft: Path,
    ) -> str | None:
        """Put what the nodes need into `draft`, which will become the job's folder, and return its
        batch script, if any. The draft's name is the submission's token."""
        return None

    @abstractmethod
    def submit(self, job: Submission) -> None:
        """Queue the job of a frozen submission, and record its id there."""

    def find(self, job: Submission) -> JobRef | None:
        """Look in the queue for a job whose id was never recorded. Raise `BadInput` if the queue
        gives no answer."""
        return None

    @abstractmethod
    def run_tasks(self, config: Config, tasks: TaskSet) -> None:
        """Start a side job, and record its launch. Without a queue, this waits for its end."""

    @abstractmethod
    def query(self, jobs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus]:
        """Return the status of every job, with as few calls to the scheduler as possible."""

    def explain_end(self, submission: Submission, status: JobStatus) -> JobStatus:
        """Add what the submission's folder says about a job that ended without a result."""
        return status

    @abstractmethod
    def cancel(self, job: JobRef) -> None:
        """Remove the job from the queue, and end it if it runs."""


def keeper_command(run: Run, submission: Submission, extra: int | None = None) -> list[str]:
    """Return the command that a back end starts on every node, except for its `--launch`."""
    command = python_command("cluster.node.keeper", run.root, "--submission", submission.number)
    return command if extra is None else [*command, "--extra", str(extra)]

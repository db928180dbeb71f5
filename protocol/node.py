"""Between an agent and its processes: small files on the node's own disk.

The agent alone polls the shared pointer and writes the heartbeat, however many workers it has.
"""

import ctypes
import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ..config.errors import BadInput, Fatal, OutOfMemory, WorkersNeedRoom
from . import files
from .attempt import Failure
from .memory import MemoryPlan
from .run import Run
from .tickets import Pointer

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OPEN_FILES = 1 << 17
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL")


@dataclass(frozen=True)
class Assignment:
    """All that an agent tells a process at its start."""

    name: str
    scratch: str
    run_dir: str
    submission: int
    extra: int | None
    launch: str
    attempt: int
    starts: int
    """How often its agent has started it before."""
    rendezvous: str | None
    on_gpu: bool
    memory: MemoryPlan
    ranks: int
    workers: int
    worker_nodes: list[str]
    poll_seconds: float
    job_end: float | None
    """By this node's clock."""
    teacher_nodes: list[str] = field(default_factory=list)

    @classmethod
    def from_fields(cls, memory: Any, **fields: Any) -> "Assignment":
        return cls(memory=MemoryPlan.from_fields(**memory), **fields)


@dataclass(frozen=True)
class Status:
    beat: int = 0
    is_loading: bool = True
    """Starting, or reading weights: it may rightly be still for a while."""
    is_ready: bool = False
    workers_per_gpu: int = 1
    """How many a worker wants on its GPU. The agent starts the others."""
    step: int | None = None
    delivered: int = 0
    holding: list[str] = field(default_factory=list)
    asleep: str | None = None
    outage: str | None = None
    result: str | None = None
    failure: dict[str, Any] | None = None


class Mailbox:
    """One process's files."""

    def __init__(self, scratch: Path, name: str) -> None:
        self.assignment_path = scratch / f"{name}.assignment"
        self._status_path = scratch / f"{name}.status"

    def assign(self, assignment: Assignment) -> None:
        files.remove(self._status_path)
        files.write_json(self.assignment_path, assignment, durable=False)

    def assignment(self) -> Assignment | None:
        return files.read_record(self.assignment_path, Assignment.from_fields)

    def report(self, status: Status) -> None:
        files.write_json(self._status_path, status, durable=False)

    def status(self) -> Status:
        return files.read_record(self._status_path, Status) or Status()


def mirror_pointer(scratch: Path, pointer: Pointer | None) -> None:
    if pointer is None:
        files.remove(scratch / "LATEST")
    else:
        files.write_json(scratch / "LATEST", pointer, durable=False)


class Process:
    """A rank or a worker, seen from the inside."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.run = Run(Path(assignment.run_dir))
        self.submission = self.run.submission(assignment.submission)
        extra = assignment.extra
        job = self.submission if extra is None else self.submission.extra(extra)
        self.config = self.run.with_frozen_code(job)
        self.scratch = Path(assignment.scratch)
        self.status = Status()
        self._mailbox = Mailbox(self.scratch, assignment.name)
        self._reported = 0.0
        self._pointer: tuple[bytes | None, Pointer | None] = (None, None)

    def report(self, **changes: Any) -> None:
        """Show the agent that the main thread is moving, and tell it what has changed."""
        status = replace(self.status, **changes)
        if status != self.status or time.monotonic() - self._reported > 0.5:
            self.status, self._reported = replace(status, beat=status.beat + 1), time.monotonic()
            self._mailbox.report(self.status)

    def pointer(self) -> Pointer | None:
        path = self.scratch / "LATEST"
        if (content := files.read_listed(path)) != self._pointer[0]:
            parsed = files.parse_record(content, Pointer.from_fields, path) if content else None
            self._pointer = (content, parsed)
        return self._pointer[1]


def serve(main: Callable[[Process], None]) -> NoReturn:
    """The entry point of every rank and worker. Call it before any slow import."""
    become_child()
    faulthandler.enable()
    sys.setswitchinterval(0.0005)  # threads that move weights must not queue for the interpreter
    faulthandler.register(signal.SIGUSR2)
    # Imports are most of a restart. Other libraries import these two if they can, to no purpose.
    sys.modules.update(dict.fromkeys(("mlflow", "sklearn")))  # type: ignore[arg-type]
    gc.set_threshold(50_000)  # imports, like decoding steps, make objects by the thousand
    assignment = files.read_record(Path(sys.argv[1]), Assignment.from_fields)
    assert assignment is not None
    process = Process(assignment)
    process.report()
    try:
        main(process)
    except BaseException as error:
        process.report(failure=vars(describe(error, process.status.step)))
        try:
            traceback.print_exc()
        finally:
            os._exit(1)  # a clean exit could wait for ever on the other ranks
    os._exit(0)


def describe(error: BaseException, step: int | None = None) -> Failure:
    if files.is_disk_full(error):
        return Failure(
            f"the disk or quota is full: {error}. Free some space, then resume.", "fatal"
        )
    if isinstance(error, Fatal | BadInput):
        return Failure(str(error), "fatal", step)
    if isinstance(error, OutOfMemory | WorkersNeedRoom):
        return Failure(str(error), "memory" if isinstance(error, OutOfMemory) else "room", step)
    lost_peer = type(error).__name__.startswith("Dist") or any(t in str(error) for t in _LOST_PEER)
    trace = "".join(traceback.format_exception(error, limit=-6)).rstrip()
    return Failure(trace, "peer" if lost_peer else "raised", step)


def become_child(runs_user_code: bool = False) -> None:
    """Die with the parent, and leave signals to it: Slurm sends TERM to every process at once."""
    # An ignored signal would stay so in the user's subprocesses, which they could not terminate.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, (lambda *_: None) if runs_user_code else signal.SIG_IGN)
    if runs_user_code:
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    on_parent_death(signal.SIGKILL)
    start_logging()


def allow_many_files() -> None:
    """Slurm passes on the login shell's limit, often 1,024, and each Gloo group costs a rank an
    open file for each of its peers. Children inherit the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS allows less than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("slurmrl")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def on_parent_death(send: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, send)


def adopt_orphans() -> None:
    """Descendants whose parents die become our children, so that we can still find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int) -> list[psutil.Process]:
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    return descendants


def python_command(module: str, *arguments: object) -> list[str]:
    # -P keeps the working directory, with the user's own modules, off the import path.
    return [sys.executable, "-P", "-m", f"slurmrl.{module}", *map(str, arguments)]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)

"""Between an agent and its processes: small files on the node's own disk.

The agent alone polls the shared pointer and writes the heartbeat, however many workers it has.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import files
from ..run.memory import MemoryPlan
from .tickets import Pointer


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
    teacher_nodes: list[str] = field(default_factory=list)
    memory_limit: int | None = None
    """The bytes of host memory that the job has requested for each GPU, if it has."""
    node: str = ""
    """The name of the node on which this process runs."""
    reward_nodes: list[str] = field(default_factory=list)
    reward: str = ""
    """For a scorer of the reward service, its reward's key in the config."""

    @classmethod
    def from_fields(cls, memory: Any, **fields: Any) -> "Assignment":
        return cls(memory=MemoryPlan.from_fields(**memory), **fields)


@dataclass(frozen=True)
class Status:
    """All that a process tells its agent. A change in any field shows that it is moving."""

    beat: int = 0
    is_loading: bool = True
    """It is starting or reading weights, and may rightly be still for a while."""
    is_ready: bool = False
    step: int | None = None
    delivered: int = 0
    holding: list[str] = field(default_factory=list)
    asleep: str | None = None
    outage: str | None = None
    meeting: str | None = None
    """The one that it has joined, if it is part of a worker that spans nodes."""
    result: str | None = None
    failure: dict[str, Any] | None = None


class Mailbox:
    """One process's two files: its assignment from the agent, and its status for the agent."""

    def __init__(self, scratch: Path, name: str) -> None:
        self.assignment_path = scratch / f"{name}.assignment"
        self._status_path = scratch / f"{name}.status"

    def assign(self, assignment: Assignment) -> None:
        files.delete(self._status_path)
        files.write_json(self.assignment_path, assignment, durable=False)

    def assignment(self) -> Assignment | None:
        return files.read_record(self.assignment_path, Assignment.from_fields)

    def report(self, status: Status) -> None:
        files.write_json(self._status_path, status, durable=False)

    def status(self) -> Status:
        return files.read_record(self._status_path, Status) or Status()


def tell_seconds_left(scratch: Path, seconds: float) -> None:
    """Say how long the job still has. Unlike its end, that stays true through a suspension."""
    files.write_atomic(scratch / "seconds-left", str(seconds).encode(), durable=False)


def seconds_left(scratch: Path) -> float:
    return float(files.read_listed(scratch / "seconds-left") or "inf")


def mirror_pointer(scratch: Path, pointer: Pointer | None) -> None:
    """Copy the shared pointer to the node's disk, where its workers poll it."""
    if pointer is None:
        files.delete(scratch / "LATEST")
    else:
        files.write_json(scratch / "LATEST", pointer, durable=False)

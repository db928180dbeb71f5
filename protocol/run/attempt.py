"""An attempt is one start of the trainer.

It writes only inside its folder or under its number, so one that lingers cannot harm the next.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import files
from ..exchange.tickets import Pointer
from .memory import MemoryPlan


@dataclass(frozen=True)
class AttemptRecord:
    """What the first node's agent decided as it began the attempt. All other nodes follow it."""

    submission: int
    launch: str
    step: int
    """The newest checkpoint's step at the start. Restarts that do not raise it are capped."""
    rendezvous: str | None = None
    """Where the ranks meet, if they are on several nodes: `host:port`."""
    note: str | None = None
    """For a rewind, the sentence that tells the user about it."""
    memory: MemoryPlan | None = None
    """It is None for a rewind, which starts no trainer, and in format 1."""

    @classmethod
    def from_fields(cls, memory: Any = None, **fields: Any) -> "AttemptRecord":
        return cls(memory=memory and MemoryPlan.from_fields(**memory), **fields)


@dataclass(frozen=True)
class Start:
    """The checkpoint that an attempt continues."""

    step: int
    checkpoints: list[str]
    """The checkpoints that the attempt inherited, oldest first. It continues the last."""
    history: list[list[int]]
    """Pairs of an earlier attempt and the last of its steps that survives."""


@dataclass(frozen=True)
class Failure:
    """Why a process, or a whole attempt, ended early."""

    message: str
    kind: str = "raised"
    """`fatal`: a restart cannot help. `raised`: an exception. `killed`: a signal or a hang.
    `peer`: a rank only lost its connection to the one that really failed.
    `memory`: its GPU ran out. `room`: the trainer made way for workers whose GPU ran out."""
    step: int | None = None


class Attempt:
    """The folder of one attempt. Each reader returns None until its record has been written."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder = folder
        self.number = number
        self.claims = folder / "claims"
        self.rollouts = folder / "rollouts"
        self.heartbeats = folder / "heartbeats"
        self.teaching = folder / "teaching"
        self.scoring = folder / "scoring"
        self.logs = folder / "logs"
        self.traces = folder / "traces"
        self.metrics = folder / "metrics.jsonl"
        self.samples = folder / "samples.jsonl"
        self.evaluations = folder / "evaluations.jsonl"
        self.evaluation_samples = folder / "evaluation-samples.jsonl"
        self.warnings = folder / "warnings.jsonl"
        self.start_path = folder / "start.json"
        self.checkpoint_pointer = folder / "LATEST_CHECKPOINT"

    def begin(self, record: AttemptRecord) -> None:
        """Create the subfolders, and then the record by which the nodes notice the attempt."""
        for folder in (self.claims, self.rollouts, self.heartbeats, self.logs):
            files.create_folder(folder)
        files.write_json(self.folder / "attempt.json", record)

    def record(self, polling: bool = False) -> AttemptRecord | None:
        return files.read_record(self.folder / "attempt.json", AttemptRecord.from_fields, polling)

    def record_start(self, start: Start) -> None:
        files.write_json(self.start_path, start)

    def start(self) -> Start | None:
        return files.read_record(self.start_path, Start)

    def record_failure(self, failure: Failure) -> None:
        files.write_json(self.folder / "failure.json", failure)

    def failure(self) -> Failure | None:
        return files.read_record(self.folder / "failure.json", Failure)

    def announce(self, pointer: Pointer) -> None:
        """Tell the workers which weights to use, and which tickets are open."""
        # It need not be durable, since a power cut leads to a new attempt with a new pointer.
        files.write_json(self.folder / "LATEST", pointer, durable=False)

    def pointer(self) -> Pointer | None:
        return files.read_record(self.folder / "LATEST", Pointer.from_fields, polling=True)

    def remove_transients(self) -> None:
        """Remove what only a running attempt needs. Its logs and metrics stay."""
        for folder in (self.claims, self.rollouts, self.heartbeats, self.teaching, self.scoring):
            files.remove(folder)

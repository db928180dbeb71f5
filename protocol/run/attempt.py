"""One start of the trainer. It writes only inside its own folder, and under its own number."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import files
from ..exchange.tickets import Pointer
from .memory import MemoryPlan


@dataclass(frozen=True)
class AttemptRecord:
    submission: int
    launch: str
    step: int
    """Of the newest checkpoint when it began. Restarts that do not raise it are capped."""
    rendezvous: str | None = None
    """Where the ranks meet, if they are on several nodes: `host:port`."""
    note: str | None = None
    memory: MemoryPlan | None = None
    """None for a rewind, which starts no trainer, and in format 1."""

    @classmethod
    def from_fields(cls, memory: Any = None, **fields: Any) -> "AttemptRecord":
        return cls(memory=memory and MemoryPlan.from_fields(**memory), **fields)


@dataclass(frozen=True)
class Start:
    """The checkpoint that an attempt continues."""

    step: int
    checkpoints: list[str]
    """Those that it inherited, oldest first. It continues the last."""
    history: list[list[int]]
    """Pairs of an earlier attempt and the last of its steps that survives."""


@dataclass(frozen=True)
class Failure:
    message: str
    kind: str = "raised"
    """`fatal`: a restart cannot help. `raised`: an exception. `killed`: a signal or a hang.
    `peer`: a rank only lost its connection to the one that really failed.
    `memory`: its GPU ran out. `room`: the trainer made way for workers whose GPU ran out."""
    step: int | None = None


class Attempt:
    def __init__(self, folder: Path, number: int) -> None:
        self.folder = folder
        self.number = number
        self.claims = folder / "claims"
        self.rollouts = folder / "rollouts"
        self.heartbeats = folder / "heartbeats"
        self.teaching = folder / "teaching"
        self.logs = folder / "logs"
        self.traces = folder / "traces"
        self.metrics = folder / "metrics.jsonl"
        self.samples = folder / "samples.jsonl"
        self.warnings = folder / "warnings.jsonl"
        self.checkpoint_pointer = folder / "LATEST_CHECKPOINT"

    def begin(self, record: AttemptRecord) -> None:
        for folder in (self.claims, self.rollouts, self.heartbeats, self.logs):
            folder.mkdir()
        files.write_json(self.folder / "attempt.json", record)

    def record(self) -> AttemptRecord | None:
        return files.read_record(self.folder / "attempt.json", AttemptRecord.from_fields)

    def record_start(self, start: Start) -> None:
        files.write_json(self.folder / "start.json", start)

    def start(self) -> Start | None:
        return files.read_record(self.folder / "start.json", Start)

    def record_failure(self, failure: Failure) -> None:
        files.write_json(self.folder / "failure.json", failure)

    def failure(self) -> Failure | None:
        return files.read_record(self.folder / "failure.json", Failure)

    def announce(self, pointer: Pointer) -> None:
        # Not durable: after a power cut there is a new attempt, with a pointer of its own.
        files.write_json(self.folder / "LATEST", pointer, durable=False)

    def pointer(self) -> Pointer | None:
        return files.read_record(self.folder / "LATEST", Pointer.from_fields)

    def remove_transients(self) -> None:
        for folder in (self.claims, self.rollouts, self.heartbeats, self.teaching):
            files.remove(folder)

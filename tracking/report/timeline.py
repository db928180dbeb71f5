"""Where a run's time went, and its restarts, with the steps that they rolled back."""

from contextlib import suppress
from typing import NamedTuple

from ...protocol.files import Damaged
from ...protocol.run.attempt import Attempt, AttemptRecord, Failure
from ...protocol.run.directory import Run
from ..feed import is_finite
from ..log import Record, Tail

_PHASES = {
    "wait_seconds": "Waiting for the batch",
    "update_seconds": "Updating",
    "publish_seconds": "Publishing weights",
    "checkpoint_seconds": "Checkpointing",
}


class _Work(NamedTuple):
    """What an attempt did, whether or not it survives."""

    number: int
    record: AttemptRecord
    failure: Failure | None
    first_step: int
    """The step of the checkpoint that it began from."""
    steps: list[Record]


def timeline(run: Run, rows: list[Record]) -> Record:
    """The seconds of each phase, and the restarts. `rows` are the surviving metrics."""
    kept = {(row.get("attempt"), row["step"]) for row in rows}
    restarts: list[Record] = []
    lost_seconds, reached, last_time, before = 0.0, 0, None, None
    for work in filter(None, map(_work_of, run.attempts())):
        # A rewind starts no trainer, so the attempt after it belongs to the same restart.
        if before and (work.record.note or not before.record.note):
            lost = max(0, reached - work.first_step)
            restart = {"attempt": work.number, "step": work.first_step, "lost_steps": lost}
            restarts.append(restart | {"cause": _cause(before, work), "pause_seconds": None})
        if work.steps and restarts and last_time:
            began = work.steps[0]["time"] - work.steps[0]["step_seconds"]
            restarts[-1]["pause_seconds"] = max(0, began - last_time)
        if before:  # the newest attempt has lost nothing, though it may be ahead of `rows`
            undone = (row for row in before.steps if (before.number, row["step"]) not in kept)
            lost_seconds += sum(row["step_seconds"] for row in undone)
        reached, before = work.first_step, work
        if work.steps:
            reached, last_time = work.steps[-1]["step"], work.steps[-1]["time"]
    seconds = [
        (label, sum(row[name] for row in rows if is_finite(row.get(name))))
        for name, label in _PHASES.items()
    ]
    return {"seconds": [*seconds, ("Rolled back", lost_seconds)], "restarts": restarts}


def _work_of(attempt: Attempt) -> _Work | None:
    """None for an attempt that has not begun, or whose records are damaged."""
    with suppress(Damaged):
        if record := attempt.record():
            fields = ("step", "time", "step_seconds")
            rows = Tail(attempt.metrics).records("step")
            timings = ({name: row.get(name) for name in fields} for row in rows)
            steps = [each for each in timings if all(map(is_finite, each.values()))]
            first_step = (attempt.start() or record).step
            return _Work(attempt.number, record, attempt.failure(), first_step, steps)
    return None


def _cause(before: _Work, after: _Work) -> str:
    if after.record.note:
        return after.record.note
    is_resumed = after.record.submission != before.record.submission
    if before.failure:
        return f"resumed after: {before.failure.message}" if is_resumed else before.failure.message
    if is_resumed:
        return "resumed"
    return "the job was requeued" if after.record.launch != before.record.launch else "unknown"

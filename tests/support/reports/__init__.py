"""Runs whose logs a test writes itself, for reports on them. A benchmark uses this too."""

import shutil
import tempfile
from pathlib import Path

from slurmrl.data.store import Row, Writer
from slurmrl.protocol.run.attempt import AttemptRecord, Start
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking.log import append

RELEASES = Path(__file__).parents[1] / "releases"
SHOWN = "#groups[aria-busy=false]"
"""This is on the page once a search has ended, and so also once the report has opened."""


def old_run(folder, archive="format-1"):
    with tempfile.TemporaryDirectory() as unpacked:
        shutil.unpack_archive(RELEASES / f"{archive}.tar.xz", unpacked, filter="data")
        return Run(shutil.move(Path(unpacked, "run"), folder))


def blank_run(folder, rows=None):
    """A real run's directory, with these rows in both splits and no attempt."""
    run, rows = old_run(folder), rows or [Row("a prompt", data_set="train")]
    for name in ("attempts", "checkpoints", "weights"):
        shutil.rmtree(run.root / name)
    writer = Writer(run.data)
    with writer.file:
        for row in rows:
            writer.add(row)
    for split in ("train", "eval"):
        writer.write_split(split, range(len(rows)))
    return run


def add_attempt(run, metrics, samples=(), history=(), launch="1", note=None):
    """`metrics` has a dictionary for each step. `history` is as in `Start`."""
    start = history[-1][1] if history else 0
    attempt = run.new_attempt(AttemptRecord(1, launch, start, note=note))
    attempt.record_start(Start(start, [], list(history)))
    timing = {"step_seconds": 10, "wait_seconds": 7, "update_seconds": 3}
    for step, row in enumerate(metrics, start + 1):
        when = {"step": step, "attempt": attempt.number, "time": 1000 * attempt.number + 10 * step}
        append(attempt.metrics, [when | timing | {"loss": 0.5} | row])
    append(attempt.samples, samples)
    return attempt


def sample(step, completion, reward=0.0, row=0, **more):
    scores = {"reward": reward, "rewards": {"exact": reward}}
    return {"step": step, "row": row, "completion": completion, **scores, **more}

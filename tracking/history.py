"""The surviving history: what all attempts logged, less the steps that a restart rolled back."""

import math
from collections.abc import Iterator
from typing import Literal

from ..data.store import Rows
from ..protocol.run import Run
from .log import Record, Tail


def surviving(run: Run, log: Literal["metrics", "samples"]) -> Iterator[Record]:
    for attempt in reversed(run.attempts()):
        if start := attempt.start():
            for number, last_step in [*start.history, (attempt.number, math.inf)]:
                records = Tail(getattr(run.attempt(int(number)), log)).records()
                yield from (record for record in records if record["step"] <= last_step)
            return


def metrics(run: Run) -> list[Record]:
    """One row per step. An evaluation is logged when it ends, and joins its step's row here."""
    rows: dict[int, Record] = {}
    for record in surviving(run, "metrics"):
        rows[record["step"]] = record | rows.get(record["step"], {})
    return [rows[step] for step in sorted(rows)]


def samples(run: Run) -> Iterator[Record]:
    rows = Rows(run.data, "train")
    prompt_key = run.submissions()[0].config.data.prompt_key
    for record in surviving(run, "samples"):
        columns = rows[record["row"]].columns
        ours = {**record, "prompt": columns[prompt_key]}
        yield ours | {name: value for name, value in columns.items() if name not in ours}


def warnings(run: Run) -> list[str]:
    return [r["text"] for attempt in run.attempts() for r in Tail(attempt.warnings).records()]

"""The surviving history: what all attempts logged, less the steps that a restart rolled back."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

from ..data.store import Rows, prompt_text
from ..protocol.run.attempt import Attempt
from ..protocol.run.directory import Run
from .log import Record, Tail, backwards


def parts(run: Run) -> list[tuple[Attempt, float]]:
    """Each attempt that counts, oldest first, with the last of its steps that does."""
    for attempt in reversed(run.attempts()):
        if start := attempt.start():
            return [*((run.attempt(n), last) for n, last in start.history), (attempt, math.inf)]
    return []


def surviving(run: Run, log: Literal["metrics", "samples"]) -> Iterator[Record]:
    for attempt, last_step in parts(run):
        records = Tail(getattr(attempt, log)).records()
        yield from (record for record in records if record["step"] <= last_step)


def metrics(run: Run) -> list[Record]:
    """One row per step. An evaluation is logged when it ends, and joins its step's row here."""
    return _joined(surviving(run, "metrics"))


def newest(run: Run, field: str, count: int) -> list[Record]:
    """The last rows that have `field`. It reads from the end, so a long run costs no more."""
    found = (
        record
        for attempt, last_step in reversed(parts(run))
        for record in backwards(attempt.metrics, field)
        if record["step"] <= last_step
    )
    return _joined(reversed(list(islice(found, count))))


def _joined(records: Iterable[Record]) -> list[Record]:
    rows: dict[int, Record] = {}
    for record in records:
        rows[record["step"]] = record | rows.get(record["step"], {})
    return [rows[step] for step in sorted(rows)]


def samples(run: Run, wanted: Callable[[Record], bool] = bool) -> Iterator[Record]:
    rows = Rows(run.data, "train")
    for record in filter(wanted, surviving(run, "samples")):
        row = rows[record["row"]]
        ours = record | {"row": row.number, "data_set": row.data_set, "prompt": row.prompt}
        if "images" in record:
            ours["images"] = [str(run.images / name) for name in record["images"]]
        yield ours | {name: value for name, value in row.columns.items() if name not in ours}


def texts(sample: Record) -> tuple[str, str]:
    """What stands before the model's first word, and all from there on."""
    if "turn_rewards" not in sample:
        return prompt_text(sample["prompt"]), sample["completion"]
    roles = [message["role"] for message in sample["conversation"]]
    first = roles.index("assistant")
    talks = [sample["conversation"][first:], *sample["side_conversations"]]
    rest = "\n(in another conversation)\n".join(map(prompt_text, talks))
    return prompt_text(sample["conversation"][:first]), rest


def warnings(run: Run) -> list[str]:
    return [r["text"] for attempt in run.attempts() for r in Tail(attempt.warnings).records()]

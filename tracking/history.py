"""The surviving history: what all attempts logged, less the steps that a restart rolled back."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import Literal

from ..data.store import Row, Rows, prompt_text
from ..protocol.files import Damaged
from ..protocol.run.attempt import Attempt
from ..protocol.run.directory import Run
from ..protocol.weights.checkpoints import find_start
from .log import Record, Tail, backwards, from_step

_RECENT_ATTEMPTS = 50
_SAMPLE_FIELDS = ("row", "completion", "reward", "rewards")
# An episode and an evaluation's sample are known by one field each, and have these further ones.
_FURTHER_NAMES = {
    "turn_rewards": ("mistakes", "conversation", "side_conversations", "cut_by"),
    "set_key": ("evaluation", "completion_length"),
}
_OWN_NAMES = {
    *_SAMPLE_FIELDS, *_FURTHER_NAMES, "step", "data_set", "details", "truncated", "advantage",
    "flat", "images", "shadowed",
}  # fmt: skip


def surviving_attempts(run: Run) -> list[tuple[Attempt, float]]:
    """The attempts behind the run's state, oldest first, each with its last surviving step."""
    for attempt in map(run.attempt, range(run.attempts_begun(), 0, -1)):
        if start := find_start(run, attempt):
            return [*((run.attempt(n), last) for n, last in start.history), (attempt, math.inf)]
    return []


def surviving(run: Run, log: Literal["metrics", "samples"]) -> Iterator[Record]:
    """Yield the records of one of the logs, without those of steps that were rolled back."""
    for attempt, last_step in surviving_attempts(run):
        records = Tail(attempt.metrics if log == "metrics" else attempt.samples).records("step")
        yield from (record for record in records if record["step"] <= last_step)


def metrics(run: Run) -> list[Record]:
    """One row per step. An evaluation is logged when it ends, and joins its step's row here."""
    return _joined(surviving(run, "metrics"))


def newest(run: Run, field: str, count: int) -> list[Record]:
    """The last rows that have `field`. It reads from the end, so a long run costs no more."""
    found = (
        record
        for attempt, last_step in reversed(surviving_attempts(run))
        for record in backwards(attempt.metrics, field)
        if record["step"] <= last_step
    )
    return _joined(reversed(list(islice(found, count))))


def _joined(records: Iterable[Record]) -> list[Record]:
    rows: dict[int, Record] = {}
    for record in records:
        # Each line is parsed into its own copies of the names, which would be most of the memory.
        row = {sys.intern(name): value for name, value in record.items()}
        rows[row["step"]] = row | rows.get(row["step"], {})
    return [rows[step] for step in sorted(rows)]


def logged_samples(
    attempts: list[tuple[Attempt, float]], first: float, last: float
) -> Iterator[Record]:
    """Yield what `surviving_attempts` logged of the samples of some steps, and read no others."""
    for attempt, last_step in attempts:
        if first <= (end := min(last, last_step)):
            for record in from_step(attempt.samples, first, *_SAMPLE_FIELDS):
                if record["step"] > end:
                    break
                yield record
            first = end + 1


def row_reader(run: Run, attempts: list[tuple[Attempt, float]]) -> Callable[[int, int], Row]:
    """Return a function that finds a logged sample's row, from its `step` and its `row`. Each
    of the `surviving_attempts` may have had other data."""
    folder_of, rows_in = cache(run.data_in), cache(partial(Rows, split="train"))

    def read(step: int, index: int) -> Row:
        folder = folder_of(next(attempt for attempt, last in attempts if step <= last))
        if index not in range(len(rows_in(folder))):
            raise Damaged(f"{folder / 'train.index'} lacks row {index} of the samples")
        return rows_in(folder)[index]

    return read


def evaluation_samples(run: Run) -> Iterator[tuple[Record, Row]]:
    """Yield the samples that the surviving evaluations kept, by step, each with its row."""
    by_step: dict[int, tuple[Attempt, list[Record]]] = {}
    for attempt, last_step in surviving_attempts(run):
        records = Tail(attempt.evaluation_samples).records("step", "images", *_SAMPLE_FIELDS)
        for step, group in groupby(records, lambda record: record["step"]):
            if step <= last_step:  # an evaluation that a crash cut short is done again
                by_step[step] = attempt, list(group)
    rows_of = cache(lambda attempt: Rows(run.data_in(attempt), "eval"))
    for attempt, kept in map(by_step.__getitem__, sorted(by_step)):
        rows = rows_of(attempt)
        yield from ((each, rows[each["row"]]) for each in kept if each["row"] in range(len(rows)))


def samples(
    run: Run,
    wanted: Callable[[Record], bool] = bool,
    steps: tuple[float, float] = (0, math.inf),
    split: str = "train",
) -> Iterator[Record]:
    """Yield the logged samples, each joined with its row's prompt and columns."""
    if split == "eval":
        in_steps = (
            pair for pair in evaluation_samples(run) if steps[0] <= pair[0]["step"] <= steps[1]
        )
        found = (pair for pair in in_steps if wanted(pair[0]))
    else:
        read_row = row_reader(run, attempts := surviving_attempts(run))
        records = filter(wanted, logged_samples(attempts, *steps))
        found = ((record, read_row(record["step"], record["row"])) for record in records)
    for record, row in found:
        yield with_row(with_paths(record, run.images), row)


def with_paths(record: Record, folder: Path) -> Record:
    """Give a sample the paths of its images in `folder`, in place of their names."""
    paths = [str(folder / name) for name in record.get("images", ())]
    return record | {"images": paths} if "images" in record else record


def with_row(record: Record, row: Row) -> Record:
    """Join a record with its row. Columns whose names are taken go under `shadowed`."""
    record = record | {"row": row.number, "data_set": row.data_set, "prompt": row.prompt}
    taken, shadowed = _own_names(record) | record.keys(), {}
    for name, value in row.columns.items():
        if name not in taken:
            record[name] = value
        elif (name, value) != ("prompt", row.prompt):
            shadowed[name] = value
    return record | {"shadowed": shadowed} if shadowed else record


def is_joined(record: Record) -> bool:
    """Whether a row of a user's file is a sample that `with_row` made."""
    return all(name in record for name in ("step", "row", "data_set", "reward", "rewards"))


def columns_of(sample: Record) -> Record:
    """Return the columns of the row that a sample was joined with."""
    own = _own_names(sample)
    return {n: v for n, v in sample.items() if n not in own} | (sample.get("shadowed") or {})


def _own_names(sample: Record) -> set[str]:
    """The names of the fields that such a sample may have."""
    return _OWN_NAMES.union(*(names for mark, names in _FURTHER_NAMES.items() if mark in sample))


def texts(sample: Record) -> tuple[str, str]:
    """Split a sample into the text before the model's first word, and all from there on."""
    if "turn_rewards" not in sample:
        return prompt_text(sample["prompt"]), sample["completion"]
    roles = [message["role"] for message in sample["conversation"]]
    first = roles.index("assistant")
    conversations = [sample["conversation"][first:], *sample["side_conversations"]]
    rest = "\n(in another conversation)\n".join(map(prompt_text, conversations))
    return prompt_text(sample["conversation"][:first]), rest


def recent_attempts(run: Run) -> list[Attempt]:
    """The attempts whose warnings and failures are still of interest, oldest first."""
    highest = run.highest_attempt()
    return [run.attempt(n + 1) for n in range(max(0, highest - _RECENT_ATTEMPTS), highest)]


def warnings(run: Run) -> list[str]:
    """The warnings of the recent attempts, even of those that were rolled back."""
    tails = (Tail(attempt.warnings) for attempt in recent_attempts(run))
    return [record["text"] for tail in tails for record in tail.records("text")]

"""Reading, checking and storing data sets, whatever kind of policy their rows are for."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from ...config.errors import BadInput
from ...config.limits import COLUMNS
from ...config.schema import Config
from .. import sequences
from ..sets import DataSet
from ..store import Row, Rows, Summary, Writer
from .earlier import EarlierData, FrozenSet
from .left_out import check_selections
from .own_rows import EnvironmentHooks
from .pass_rates import filter_by_pass_rate, read_pass_rates
from .splits import HELD_OUT, StoredSet, divide, identity

_FIRST_ROWS = 200
_MOST_CURVES = 64


class RowCheck(Protocol):
    """What the caller requires of the rows, such as that its rewards can score them."""

    def check(self, row: Row, where: str, why_no_answer: Callable[[Row], str]) -> None:
        """Raise BadInput if the row, which `where` locates, cannot be used."""

    def check_all_used(self) -> None:
        """After the last row, raise BadInput if the config names a source that no row has."""

    def warnings(self) -> list[str]:
        """Return what is doubtful about the rows so far."""


def check_first_of(sets: Mapping[str, DataSet], row_check: RowCheck) -> None:
    """Check the first rows of those data sets that are local."""
    check_selections([*sets.values()])
    for key, data_set in sets.items():
        if data_set.source.pass_rates:
            next(read_pass_rates(data_set), None)
        if not os.path.isabs(data_set.source.path):
            continue
        first_rows = islice(_checked(key, data_set, row_check), _FIRST_ROWS)
        if not data_set.transform and not sum(1 for _ in first_rows):
            raise BadInput(f"{data_set.key}: {data_set.source.path} has no rows")


def evaluated_sets(config: Config, sets: Mapping[str, DataSet]) -> dict[str, DataSet]:
    """Those that a later evaluation of a run must read. Held-out rows are among the others."""
    return {
        k: each for k, each in sets.items() if each.split == "eval" or config.data.eval_fraction
    }


@dataclass
class Preparation(ABC):
    """Stores the rows of one data set after another in `target`, and tallies what it saw."""

    config: Config
    target: Path
    row_check: RowCheck
    hooks: EnvironmentHooks | None

    def __post_init__(self) -> None:
        self.writer = Writer(self.target)
        self.has_images = False
        self.columns: dict[str, None] = {}
        self.rows_read = Counter[str]()
        self.sources: set[str] = set()
        self.warnings: list[str] = []

    @abstractmethod
    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        """`read` one data set, put its rows into the kind's form, and `write` them."""

    def store_all(
        self,
        sets: Mapping[str, DataSet],
        of_run: Path | None = None,
        earlier: EarlierData | None = None,
        most_rows: int | None = None,
    ) -> tuple[list[StoredSet], dict[str, int]]:
        """Returns the stored sets, and each split's count of rows. `prepare.py` explains the
        arguments."""
        kept = earlier.kept if earlier else {}
        read = [each for key, each in sets.items() if key not in kept]
        warnings = check_selections([each for each in read if each.split == "eval" or not of_run])
        for key, frozen in kept.items():  # their rows keep their numbers, and new rows get others
            split = sets[key].split
            self.rows_read[split] = max(self.rows_read[split], frozen.next_number())
        with self.writer.file:
            parts = [
                self.copy(key, data_set, kept[key])
                if key in kept
                else self.add(key, data_set, most_rows)
                for key, data_set in sets.items()
            ]
        if not most_rows:  # or the other rows may have what these lack
            self.check_media_keys()
            if not of_run:
                self.row_check.check_all_used()
        divide(self.config, parts, Rows(of_run, "eval") if of_run else None, earlier)
        if earlier and self.config.data.eval_fraction and not any(part.held_out for part in parts):
            warnings.append(
                "no row is held out any more, since the run may have trained on them all"
            )
        for part in () if of_run else parts:  # after `divide`, so that the same rows are held out
            if part.data_set.source.pass_rates and not part.kept_id:
                filter_by_pass_rate(part)
        return parts, _write_splits(parts, self, warnings)

    def read(self, part: StoredSet) -> Iterator[tuple[str, Row]]:
        """Yield a data set's checked and numbered rows, each after its place in the source."""
        data_set = part.data_set
        for where, row in _checked(part.set_key, data_set, self.row_check, self.hooks):
            self.rows_read[data_set.split] += 1
            if row is None:
                part.counts["filtered"] += 1
                continue
            row.number = self.rows_read[data_set.split] - 1
            yield where, row

    def copy(self, key: str, data_set: DataSet, frozen: FrozenSet) -> StoredSet:
        """Store a data set that the run has prepared before."""
        part = StoredSet(data_set, key, len(self.writer), kept_id=frozen.report["id"])
        for row, is_held_out in frozen.rows(with_pictures=True):
            row.data_set, row.set_key = data_set.name, key
            where = f"row {row.number} of {data_set.name}"
            self.row_check.check(row, where, lambda _: "it has no answer")
            if is_held_out:
                part.held_out.add(len(self.writer))
            part.add(
                identity(row), max(map(sequences.length, row.sequences), default=len(row.token_ids))
            )
            self.write(where, row)
        part.counts.update({what: frozen.report[what] for what in ("filtered", "dropped", "cut")})
        return part

    def check_media_keys(self) -> None:
        data = self.config.data
        if data.image_key and not self.has_images:
            raise BadInput(f"data.image_key: no row has an image in {data.image_key!r}")
        if data.video_key and not self.has_images:
            raise BadInput(f"data.video_key: no row has a video in {data.video_key!r}")

    def write(self, where: str, row: Row) -> None:
        self.columns |= dict.fromkeys(row.columns)
        if len(self.columns) > COLUMNS:
            raise BadInput(f"{where}: the rows have more than {COLUMNS:,} different columns")
        if row.columns.get("data_source") and len(self.sources) <= _MOST_CURVES:
            self.sources.add(row.data_source)
        self.has_images |= bool(row.pictures)
        self.writer.add(row)


def _checked(
    key: str, data_set: DataSet, row_check: RowCheck, hooks: EnvironmentHooks | None = None
) -> Iterator[tuple[str, Row | None]]:
    for where, row in data_set.rows():
        if row is not None:
            row.set_key = key
            row_check.check(row, where, data_set.why_no_answer)
            try:
                if hooks:
                    hooks.check(row)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
        yield where, row


def _write_splits(
    parts: list[StoredSet], preparation: Preparation, warnings: list[str]
) -> dict[str, int]:
    """Write the splits' indexes and the summary, and return the number of rows in each split."""
    train = [part for part in parts if part.data_set.split == "train"]
    evals = parts[len(train) :]
    sets = [(part.data_set.name, part.rows) for part in evals]
    if held_out := sum(len(part.held_out) for part in train):
        sets.append((HELD_OUT, held_out))
    preparation.writer.write_split("train", chain(*(part.places() for part in train)))
    held = [*(part.places() for part in evals), *(sorted(part.held_out) for part in train)]
    preparation.writer.write_split("eval", chain(*held))
    rows = {"train": sum(part.rows for part in train), "eval": sum(count for _, count in sets)}
    notes = {
        "dropped": "are dropped as too long",
        "cut": "are cut as too long",
        "unlike": "are not in the plain chat template, which the reward_model reward will use",
        "leaked": "are also evaluated on, and so are left out of training",
        "unrated": "are not in its file of pass rates, and so are left out of training",
        "shared": "are both trained and evaluated on",
    }
    counted = [
        f"{part.counts[what]:,} prompts of {part.origin} {note}"
        for part in parts
        for what, note in notes.items()
        if part.counts[what]
    ]
    Summary(
        list(preparation.columns),
        sets,
        sorted(preparation.sources) if 1 < len(preparation.sources) <= _MOST_CURVES else [],
        [part.report() for part in parts],
        warnings + counted + preparation.warnings + preparation.row_check.warnings(),
    ).write(preparation.target)
    return {split: count for split, count in rows.items() if count}

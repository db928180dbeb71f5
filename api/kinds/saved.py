"""The file of samples that `score` reads, whatever kind of policy has made them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from ...config.errors import BadInput, suggest
from ...config.schema import Config, Source
from ...data.columns import look_up
from ...data.readers.reading import read_rows
from ...data.sets import DataSet, as_prompt, data_sets
from ...data.store import Row
from ...rewards.row_check import RewardCheck
from ...tracking.history import columns_of, is_joined

T = TypeVar("T")


class SavedFile:
    """Its rows are the data's with a sample each, or the lines of `samples --json` or of `eval`."""

    def __init__(self, config: Config, path: Path) -> None:
        wanted = {"completion", "truncated", *data_sets(config.data)[0].header_names()}
        rows = read_rows(Source(os.path.abspath(path)), "FILE", True, wanted)
        first = list(islice(rows, 1))
        self.path, self._rows = path, chain(first, rows)
        self.is_logged = any(is_joined(stored) for _, stored in first)
        self.is_evaluated = any(_is_evaluated(stored) for _, stored in first)

    def samples(
        self, config: Config, take: Callable[[dict[str, Any]], T]
    ) -> Iterator[tuple[Row, T]]:
        """Yield each row with its sample, which `take` removes from the stored columns."""
        sets, reward_check = data_sets(config.data), RewardCheck(config)
        for data_set in sets:
            data_set.skips_images = True
        for index, (where, stored) in enumerate(self._rows):
            try:
                sample, data_set = take(stored), _data_set_of(stored, sets)
                if is_joined(stored):  # it has been through the transform and the template
                    row = data_set.shape(columns_of(stored), as_prompt(stored.get("prompt")))
                else:
                    with redirect_stdout(sys.stderr):  # a transform's prints
                        row = _shape(data_set, stored, index)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            reward_check.check(row, where, data_set.why_no_answer)
            yield row, sample


def _is_evaluated(stored: dict[str, Any]) -> bool:
    return is_joined(stored) and "set_key" in stored


def _data_set_of(stored: dict[str, Any], sets: list[DataSet]) -> DataSet:
    name = stored.get("data_set") or sets[0].name
    if _is_evaluated(stored):  # its set may have a training set's name, or have been an override
        sets = [each for each in sets if f".{each.split}." in str(stored["set_key"])] or sets
        found = next((each for each in sets if each.name == name), None)
        return found or replace(sets[0], name=str(name))
    named = {each.name: each for each in reversed(sets)}
    if name not in named and len(named) > 1:
        raise BadInput(f"there is no data set {name!r}. {suggest(str(name), named)}")
    return named.get(name, sets[0])


def _shape(data_set: DataSet, stored: dict[str, Any], index: int) -> Row:
    """Make a row as training would."""
    if len(rows := data_set.transformed(stored, index)) != 1:
        raise BadInput(f"the transform makes {len(rows)} rows of this one, and score needs one")
    try:
        if not data_set.template:
            look_up(rows[0], data_set.prompt_key)
    except KeyError:  # most rewards never look at it
        return data_set.shape(rows[0], as_prompt(rows[0].get("prompt") or ""))
    return data_set.shape(rows[0])

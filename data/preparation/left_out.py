"""Making sure that no file of a folder is left out, or joined with others, in silence."""

from contextlib import suppress

from ...config.errors import BadInput
from ..columns import fold
from ..readers.files import DataFile, find_files
from ..readers.layout import listed
from ..readers.reading import read_file
from ..sets import DataSet

_MOST_OPENED = 32


def check_selections(data_sets: list[DataSet]) -> list[str]:
    """Return warnings about the files that the data sets leave out or join.

    A training set is refused if rows with the same columns lie beside it, in a file that no set
    reads.
    """
    local = [s for s in data_sets if s.reads_files]
    selections = [find_files(s.source, s.key, s.split == "train") for s in local]
    read = {file for s in selections for file in s.files}
    warnings = []
    for data_set, selection in zip(local, selections, strict=True):
        key, first = data_set.key, selection.files[0]
        unplaced = [file for file in selection.unplaced if file not in read]
        beside = [file for file in unplaced if first.path.is_relative_to(file.path.parent)]
        if data_set.split == "train" and (alike := _alike(data_set, first, beside[:_MOST_OPENED])):
            raise BadInput(
                f"{key}: {listed(alike)} has rows like those of {first}, but its name gives no "
                f"split. To train on it, put `train` in its name or add it to data.train. To leave "
                f"it out, set {key}.split."
            )
        if unread := unplaced + [file for file in selection.passed_over if file not in read]:
            warnings.append(f"{key} does not read {listed(unread)}")
        if selection.is_mixed:
            warnings.append(f"{key} joins {listed(selection.files)}")
    return warnings


def _alike(data_set: DataSet, reference: DataFile, others: list[DataFile]) -> list[DataFile]:
    """Return the `others` whose first row has the columns that matter in `reference`. A file of
    statistics, say, has not."""
    if not others:
        return []
    columns = _first_columns(data_set, reference)
    needed = columns & data_set.header_names() or columns
    return [file for file in others if needed and needed <= _first_columns(data_set, file)]


def _first_columns(data_set: DataSet, file: DataFile) -> set[str]:
    with suppress(BadInput):
        for _, row in read_file(file, data_set.source, data_set.key, data_set.header_names()):
            return set(map(fold, row))
    return set()

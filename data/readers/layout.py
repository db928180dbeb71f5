"""Which of a folder's data files make up one split of one subset.

All paths here are relative to the folder. docs/data.md gives the rules.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath
from typing import Generic, TypeVar

from ...config.errors import BadInput, suggest
from ...config.schema import Source
from .card import NameIndex, Subset
from .split_names import (
    TRAIN,
    default_split,
    is_for_training,
    keywords,
    named_split,
    no_such_split,
    splits_by_name,
    words,
)

# Folders that only divide the rows up: 2026-01, shard_3, lang=en.
_PARTITION = re.compile(r"(shard|part|chunk|batch|rank)?[\W\d_]+|\w+=.*", re.I)
_MOST_LISTED = 4
T = TypeVar("T")
U = TypeVar("U")


@dataclass
class Selection(Generic[T]):
    """The files that a data set reads, and those that a warning may have to name."""

    files: list[T]
    unplaced: list[T] = field(default_factory=list)
    """Files that name no split while others do, so that nobody can tell where they belong."""
    passed_over: list[T] = field(default_factory=list)
    """Files that the folder's layout leaves out, though the user may expect them to be read."""
    is_mixed: bool = False
    """Whether the files are joined into one split though their names suggest several tables."""

    def map(self, convert: Callable[[T], U]) -> "Selection[U]":
        """Return the same selection with every file converted."""
        lists = (self.files, self.unplaced, self.passed_over)
        files, unplaced, passed_over = ([convert(file) for file in files] for files in lists)
        return Selection(files, unplaced, passed_over, self.is_mixed)


@dataclass(frozen=True)
class FolderLayout:
    """Finds the split and the subset that a source asks for among the names of a folder's files."""

    source: Source
    key: str
    for_training: bool
    saved: Collection[PurePath]
    """The folders that hold a `DatasetDict`."""

    def choose(self, names: list[PurePath], card: list[Subset]) -> Selection[PurePath]:
        """Select files as the data set's card declares, or else by what their names say."""
        index = NameIndex(names)
        # A download may hold only some of the subsets that its card declares, or none.
        present = {s.name: s for s in card if s.files(index)}
        wanted = self.source.subset
        if not present or (wanted and wanted not in present):
            root = PurePath(wanted or "")
            if inside := [name for name in names if name.is_relative_to(root)]:
                return self._by_names(inside, root)
            known = present or {name.parts[0] for name in names if len(name.parts) > 1}
            advice = suggest(str(wanted), sorted(known)) if known else "The folder has none."
            raise BadInput(f"{self.key}.subset: there is no subset {wanted!r}. {advice}")
        subset = present[wanted] if wanted else self._default(present)
        if subset.patterns is None:
            selection = self._by_names(sorted(subset.files(index)), subset.folder)
        else:
            selection = self._as_declared(subset.splits(index))
        declared = {name for s in card for name in s.files(index)}
        selection.passed_over += [name for name in names if name not in declared]
        return selection

    def _default(self, subsets: dict[str, Subset]) -> Subset:
        defaults = [s for s in subsets.values() if s.is_default or len(subsets) == 1]
        if len(defaults) != 1:
            raise self._several_subsets(subsets)
        return defaults[0]

    def _as_declared(self, splits: dict[str, list[PurePath]]) -> Selection[PurePath]:
        if not (given := self.source.split):
            return Selection(splits[default_split(splits, self.key, self.for_training)])
        if len(meant := named_split(given, splits)) != 1:
            raise no_such_split(given, splits, self.key)
        return Selection(splits[meant[0]])

    def _by_names(self, names: list[PurePath], root: PurePath) -> Selection[PurePath]:
        relative = [name.relative_to(root) for name in names]
        saved = {path.relative_to(root) for path in self.saved if path.is_relative_to(root)}
        splits, unplaced, passed_over = splits_by_name(relative, saved), [], []
        if not splits and (self.source.split or TRAIN) == TRAIN:
            return Selection(names, is_mixed=len({_table_of(name.parent) for name in relative}) > 1)
        if self.source.split:
            chosen = self._named(self.source.split, relative, splits)
        else:
            split = default_split(set(splits.values()), self.key, self.for_training)
            chosen = [name for name in splits if splits[name] == split]
            unplaced = [name for name in relative if name not in splits]
            if self.for_training:
                passed_over = [n for n, s in splits.items() if s != split and is_for_training(s)]
        subsets = {_subset_of(name, splits[name], saved) for name in chosen if name in splits}
        if len(subsets) > 1:
            raise self._several_subsets(str(root / path) for path in subsets if path.parts)
        is_mixed = len(set(map(_table_of, chosen))) > 1
        return Selection(chosen, unplaced, passed_over, is_mixed).map(root.joinpath)

    def _named(
        self, given: str, names: list[PurePath], splits: dict[PurePath, str]
    ) -> list[PurePath]:
        """Return the files of the split `given`, or else those of one split whose paths have its
        words."""
        if meant := named_split(given, set(splits.values())):
            return [name for name in splits if splits[name] in meant]
        phrase = f" {' '.join(words(given))} "
        found = [name for name in names if phrase in f" {' '.join(words(name))} "]
        if len({splits.get(name) for name in found}) != 1 or "[" in given:
            raise no_such_split(given, set(splits.values()), self.key)
        return found

    def _several_subsets(self, subsets: Iterable[str]) -> BadInput:
        choices = listed(sorted(subsets), " or ", most=20)
        return BadInput(
            f"{self.key}: {self.source.path} holds several subsets. Choose one with "
            f"{self.key}.subset={choices}, or name the files with a glob."
        )


def listed(names: Collection[object], between: str = ", ", most: int = _MOST_LISTED) -> str:
    """Join the first few names for a message, and say how many more there are."""
    shown = between.join(str(name) for name in list(names)[:most])
    return f"{shown} (and {len(names) - most:,} more)" if len(names) > most else shown


def _subset_of(name: PurePath, split: str, saved: Collection[PurePath]) -> PurePath:
    """Return the folders above the one that names the file's split."""
    folders = name.parent.parent if name.parent.parent in saved else name.parent
    above = takewhile(lambda part: not set(keywords(part)) & set(keywords(split)), folders.parts)
    return PurePath(*(part for part in above if not _PARTITION.fullmatch(part)))


def _table_of(name: PurePath) -> tuple[str, ...]:
    """Strip from a path what tells one table's shards apart: numbers, hashes and partitions."""
    parts = (part for part in name.parts if not _PARTITION.fullmatch(part))
    return tuple(re.sub(r"[\da-f-]{16,}|\d+|\..*", "", part) for part in parts)

"""The subsets and splits that a data set's README.md declares under `configs`, as on the hub."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import PurePath
from typing import IO, Any

import yaml

from ...config.errors import BadInput
from ...config.limits import DEPTH, TOO_DEEP
from .split_names import TRAIN

CARD = "README.md"
_MOST_BYTES = 4 << 20
_TOO_LARGE = f"its YAML is larger than {_MOST_BYTES >> 20} MiB"
_FRONT_MATTER = re.compile(r"\s*---[^\S\n]*\n(.*?)(\n---|\Z)", re.S)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class NameIndex:
    """A folder's files by the start of their paths. A card may have thousands of subsets, so none
    may look at every file."""

    def __init__(self, names: Sequence[PurePath]) -> None:
        self._names = names
        self._sorted = sorted((str(name), place) for place, name in enumerate(names))

    def matching(self, globs: list[PurePath]) -> list[PurePath]:
        """Return the files that match one of the globs, in the order in which they were given."""
        places: set[int] = set()
        for glob in globs:
            fixed = re.split(r"[*?[]", str(glob), maxsplit=1)[0]
            first, end = (bisect_left(self._sorted, (s,)) for s in (fixed, f"{fixed}\U0010ffff"))
            near = (place for _, place in self._sorted[first:end])
            places.update(p for p in near if glob_matches(glob.parts, self._names[p].parts))
        return [self._names[place] for place in sorted(places)]


@dataclass(frozen=True)
class Subset:
    """One entry of a card's `configs`. The hub calls it a subset, and `datasets` a config."""

    name: str
    is_default: bool
    folder: PurePath
    patterns: dict[str, list[str]] | None
    """The globs of each split. With None, the names of the folder's files give the splits."""

    def splits(self, names: NameIndex) -> dict[str, list[PurePath]]:
        """Return those of `names` in each declared split, leaving out the empty splits."""
        found = {
            split: names.matching([self.folder / glob for glob in globs])
            for split, globs in (self.patterns or {}).items()
        }
        return {split: files for split, files in found.items() if files}

    def files(self, names: NameIndex) -> set[PurePath]:
        """Return those of `names` that belong to this subset."""
        if self.patterns is None:
            return set(names.matching([PurePath(escape(str(self.folder)), "**")]))
        return {name for files in self.splits(names).values() for name in files}


def read_card(file: IO[bytes], folder: PurePath, where: str) -> list[Subset]:
    """Return the subsets that a README declares, if any. Its paths are relative to `folder`."""
    content = file.read(_MOST_BYTES)
    front = _FRONT_MATTER.match(content.decode("utf-8-sig", "replace"))
    if front and not front[2] and len(content) == _MOST_BYTES:
        raise BadInput(f"{where}: {_TOO_LARGE}")
    if not front or not front[2] or not re.search("^configs:", front[1], re.M):
        return []
    try:
        _check_size(front[1], where)
        configs = yaml.load(front[1], _LOADER)["configs"]
        # Older cards list only their subsets' names.
        return [_subset(c, folder) for c in configs or () if not isinstance(c, str)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(
            f"{where}: cannot read its `configs`: {type(error).__name__}: {cause}"
        ) from None


def _check_size(text: str, where: str) -> None:
    """Refuse YAML that its aliases blow up, or whose depth would overflow the loader's stack."""
    size, anchored, opened = 0, dict[str, int](), list[tuple[str, int]]()
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            opened.append((event.anchor or "", size))
            size += 1 + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = size - start
        if isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor or "", _MOST_BYTES)  # or it holds itself
        if len(opened) > DEPTH:
            raise BadInput(f"{where}: {TOO_DEEP}")
        if size > _MOST_BYTES:
            raise BadInput(f"{where}: {_TOO_LARGE}, counting each use of an alias")


def _subset(config: dict[str, Any], folder: PurePath) -> Subset:
    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    patterns: dict[str, list[str]] = {}
    for entry in as_list(config.get("data_files") or []):
        split, paths = (TRAIN, entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns.setdefault(str(split), []).extend(map(str, as_list(paths)))
    name = str(config["config_name"])
    is_default = name == "default" or bool(config.get("default"))
    return Subset(name, is_default, folder / str(config.get("data_dir") or ""), patterns or None)


def glob_matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Match a path against a glob, both split at `/`. A `*` stays within a folder, and `**` does
    not. An archive stands for all its members."""
    if not pattern:
        return False
    *folders, last = pattern
    reached: Sequence[int] = [0]  # the parts at which the rest of the pattern may begin
    for glob in folders:
        if glob == "**":
            reached = range(min(reached, default=len(parts)), len(parts))
        else:
            reached = [i + 1 for i in reached if i + 1 < len(parts) and fnmatchcase(parts[i], glob)]
    return any(
        fnmatchcase(parts[i], last)
        and (last == "**" or i + 1 == len(parts) or parts[i].lower().endswith(".zip"))
        for i in reached
    )

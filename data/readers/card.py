"""The subsets and splits that a data set's README.md declares under `configs`, as on the hub."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

import yaml

from ...config.errors import BadInput
from .split_names import TRAIN

CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.S)


@dataclass(frozen=True)
class Subset:
    """One entry of a card's `configs`. The hub calls it a subset, and `datasets` a config."""

    name: str
    is_default: bool
    folder: PurePath
    patterns: dict[str, list[str]] | None
    """The globs of each split. With None, the names of the folder's files give the splits."""

    def splits(self, names: Collection[PurePath]) -> dict[str, list[PurePath]]:
        """Return those of `names` in each declared split, leaving out the empty splits."""
        found = {}
        for split, globs in (self.patterns or {}).items():
            patterns = [(self.folder / glob).parts for glob in globs]
            found[split] = [n for n in names if any(_matches(glob, n.parts) for glob in patterns)]
        return {split: files for split, files in found.items() if files}

    def files(self, names: Collection[PurePath]) -> set[PurePath]:
        """Return those of `names` that belong to this subset."""
        if self.patterns is None:
            return {name for name in names if name.is_relative_to(self.folder)}
        return {name for files in self.splits(names).values() for name in files}


def read_card(content: bytes, folder: PurePath, where: str) -> list[Subset]:
    """Return the subsets that a README declares, if any. Its paths are relative to `folder`."""
    front = _FRONT_MATTER.match(content.decode("utf-8-sig", "replace"))
    if not front or not re.search("^configs:", front[1], re.M):
        return []
    try:
        configs = yaml.load(front[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["configs"]
        # Older cards list only their subsets' names.
        return [_subset(c, folder) for c in configs or () if not isinstance(c, str)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(
            f"{where}: cannot read its `configs`: {type(error).__name__}: {cause}"
        ) from None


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


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Match a path against a glob, both split at `/`. A `*` stays within a folder, and `**` does
    not. An archive stands for all its members."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or len(pattern) == 1 or _matches(pattern, parts[1:])
    is_archive = len(pattern) == 1 and parts[0].lower().endswith(".zip")
    return fnmatchcase(parts[0], pattern[0]) and (is_archive or _matches(pattern[1:], parts[1:]))

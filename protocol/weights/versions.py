"""The life of published versions: their names, chains and deletion, and the final export."""

import re
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .. import files
from ..provenance import CARD, STAGES
from ..run.attempt import Attempt
from ..run.directory import Run
from ..run.file_facts import FileFacts, survey
from ..run.parts import export_of, is_weights, model_of
from .manifest import SCALE, find_damage, is_sealed, read_manifest, remove_sealed

_NAME = re.compile(r"\d+-v\d+(\.full|\.eval)?")
_EVALUATED = ".eval"
Shards = dict[str, dict[str, Any]]
"""The manifest's entries for some files, by file name."""


def version_name(attempt: int, version: int) -> str:
    return f"{attempt}-v{version:06}"


def parse_name(name: str) -> tuple[int, int]:
    """The attempt and the version of a name such as `2-v000040`."""
    attempt, _, version = name.removesuffix(_EVALUATED).partition("-v")
    return int(attempt), int(version)


def copy_name(name: str) -> str:
    """The folder with a full copy of a version that was published as a delta."""
    return f"{name}.full"


def evaluated_name(name: str) -> str:
    """The full weights on which a version's step is evaluated, if others sample for training."""
    return name + _EVALUATED


def is_only_evaluated(name: str) -> bool:
    return name.endswith(_EVALUATED)


class Catalog:
    """Which version builds on which. It remembers what it has read, since that never changes."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._bases: dict[str, str | None] = {}

    def route(self, name: str) -> list[Path]:
        """The nearest full weights, and then each delta up to this version."""
        listed, route = files.list_names(self._parent), list[Path]()
        step: str | None = name
        while step:
            if copy_name(step) in listed and is_sealed(self._parent / copy_name(step)):
                return [self._parent / copy_name(step), *route]
            if step not in self._bases:
                self._bases[step] = read_manifest(self._parent / step).base
            route.insert(0, self._parent / step)
            step = self._bases[step]
        return route

    def unneeded(self, wanted: Collection[str]) -> list[str]:
        """The folders without which these versions can still be rebuilt.

        A full copy's delta stays too, for workers that hold the version before it. If a chain
        cannot be followed, no folder is known to be unneeded.
        """
        try:
            needed = {*wanted, *(folder.name for name in wanted for folder in self.route(name))}
        except (FileNotFoundError, files.Damaged):  # a worker will say so
            return []
        needed |= {name.removesuffix(copy_name("")) for name in needed}
        self._bases = {name: base for name, base in self._bases.items() if name in needed}
        return [n for n in files.list_names(self._parent) if _NAME.fullmatch(n) and n not in needed]

    def is_fp8(self, name: str) -> bool:
        """Whether this version was published for FP8 workers."""
        shards = read_manifest(self.route(name)[0]).shards.values()
        return any(tensor.endswith(SCALE) for shard in shards for tensor in shard["tensors"])

    def find_damage(self, name: str) -> str | None:
        """Says what is wrong with any folder that this version needs."""
        try:
            return next(filter(None, map(find_damage, self.route(name))), None)
        except (FileNotFoundError, files.Damaged) as error:
            return str(error)


def show_latest(run: Run, attempt: Attempt, folder: Path) -> None:
    """Name `folder` in the LATEST file beside it. That file is for people and scripts alone."""
    if not run.is_superseded(attempt):
        files.write_atomic(folder.parent / "LATEST", f"{folder.name}\n".encode())


def remove_folders(run: Run, attempt: Attempt, parent: Path, names: Collection[str]) -> None:
    """Deletes these versions or checkpoints.

    It never touches a later attempt's, since this one may be superseded without knowing it.
    """
    if run.is_superseded(attempt):
        return
    for name in names:
        if int(name.partition("-")[0]) <= attempt.number:
            remove_sealed(parent / name)


def export(run: Run, attempt: Attempt, fill: Callable[[Path], Shards | None]) -> None:
    """Replaces the run's export by a folder that `fill` writes, which no reader sees half done.

    If `fill` returns the files of its tensors, their hashes are known and need no second reading.
    """
    staging = run.root / f".export-{secrets.token_hex(4)}"
    files.create_folder(staging)
    try:
        shards = fill(staging) or {}
        known = {staging / n: FileFacts(s["size"], tensors=s["tensors"]) for n, s in shards.items()}
        listing, inventory = survey(staging, known) | known, export_of(run)
        if run.is_superseded(attempt):
            return
        files.delete(inventory.path)
        if files.exists(run.export):
            files.rename(run.export, Path(f"{staging}-old"))
        files.rename(staging, run.export)
    finally:
        files.remove(staging)
    files.sync_folder(run.root)
    needed = (path for path in listing if path.name not in (CARD, STAGES))
    inventory.record({run.export / path.relative_to(staging): listing[path] for path in needed})
    inventory.require()
    for leftover in run.root.glob(".export-*"):
        files.remove(leftover)


def model_settings(run: Run) -> list[Path]:
    """The files of the run's model other than its tensors, once they have been found whole."""
    (model := model_of(run)).require(unless=is_weights)
    settings = (path for path in model.listing if not is_weights(path))
    return [path for path in settings if not path.is_relative_to(run.adapter)]


def complete_model(run: Run, folder: Path, shards: Shards) -> None:
    """Add to a folder of weights their index, and the original config and tokenizer."""
    for path in model_settings(run):
        files.copy(path, folder / path.name)
    if len(shards) > 1:
        places = {tensor: name for name, shard in shards.items() for tensor in shard["tensors"]}
        size = sum(shard["size"] for shard in shards.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)

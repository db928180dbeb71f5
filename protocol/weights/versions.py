"""The life of published versions: their names, chains and deletion, and the final export."""

import secrets
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .. import files
from ..run.attempt import Attempt
from ..run.directory import Run
from .manifest import find_damage, is_sealed, read_manifest, remove_sealed


def version_name(attempt: int, version: int) -> str:
    return f"{attempt}-v{version:06}"


def parse_name(name: str) -> tuple[int, int]:
    """The attempt and the version of a name such as `2-v000040`."""
    attempt, _, version = name.partition("-v")
    return int(attempt), int(version)


def copy_name(name: str) -> str:
    """The folder with a full copy of a version that was published as a delta."""
    return f"{name}.full"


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

    def needed_by(self, names: Collection[str]) -> set[str]:
        """The folders from which these versions can be rebuilt.

        A full copy's delta stays too, for workers that hold the version before it. If a chain
        cannot be followed, no folder is known to be unneeded.
        """
        needed = set(names)
        for name in names:
            try:
                needed |= {folder.name for folder in self.route(name)}
            except (FileNotFoundError, files.Damaged):  # a worker will say so
                return set(files.list_names(self._parent))
        needed |= {name.removesuffix(copy_name("")) for name in needed}
        self._bases = {name: base for name, base in self._bases.items() if name in needed}
        return needed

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


def remove_unneeded(run: Run, attempt: Attempt, parent: Path, keep: Collection[str]) -> None:
    """Deletes the folders in `parent` other than `keep`.

    It never touches a later attempt's, since this one may be superseded without knowing it.
    """
    if run.is_superseded(attempt):
        return
    for name in files.list_names(parent):
        owner = name.partition("-")[0]
        if owner.isdecimal() and int(owner) <= attempt.number and name not in keep:
            remove_sealed(parent / name)


def link_model(run: Run, weights: str, folder: Path) -> None:
    """Turn a full version into a Hugging Face folder."""
    manifest = read_manifest(run.weights / weights)
    for name in manifest.shards:
        files.link_or_copy(run.weights / weights / name, folder / name)
    complete_model(run, folder, manifest.shards)


def export(run: Run, attempt: Attempt, fill: Callable[[Path], None]) -> None:
    """Replaces the run's export by a folder that `fill` writes, which no reader sees half done."""
    staging = run.root / f".export-{secrets.token_hex(4)}"
    files.create_folder(staging)
    fill(staging)
    if run.is_superseded(attempt):
        files.remove(staging)
        return
    if files.exists(run.export):
        files.rename(run.export, Path(f"{staging}-old"))
    files.rename(staging, run.export)
    files.sync_folder(run.root)
    for leftover in run.root.glob(".export-*"):
        files.remove(leftover)


def complete_model(run: Run, folder: Path, shards: dict[str, dict[str, Any]]) -> None:
    """Add to a folder of weights their index, and the original config and tokenizer."""
    for name in files.list_names(run.model):
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            shutil.copyfile(run.model / name, folder / name)
    if len(shards) > 1:
        places = {tensor: name for name, shard in shards.items() for tensor in shard["tensors"]}
        size = sum(shard["size"] for shard in shards.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)
    for path in folder.iterdir():
        files.sync(path)

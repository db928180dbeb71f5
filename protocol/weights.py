"""The life of published versions: their names, their deletion, and the final export."""

import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from . import files
from .attempt import Attempt
from .manifest import read_manifest, remove_sealed
from .run import Run


def version_name(attempt: Attempt, version: int) -> str:
    return f"{attempt.number}-v{version:06}"


def show_latest(run: Run, attempt: Attempt, folder: Path) -> None:
    """Name `folder` in the LATEST file beside it. That file is for people and scripts alone."""
    if not run.is_superseded(attempt):
        files.write_atomic(folder.parent / "LATEST", f"{folder.name}\n".encode())


def remove_unneeded(run: Run, attempt: Attempt, parent: Path, keep: Collection[str]) -> None:
    """Never touches a later attempt's folders: this one may be a zombie without knowing it."""
    if run.is_superseded(attempt):
        return
    for name in files.list_names(parent):
        owner = name.partition("-")[0]
        if owner.isdecimal() and int(owner) <= attempt.number and name not in keep:
            remove_sealed(parent / name)


def export(run: Run, attempt: Attempt, weights: str) -> None:
    """Turn a version into a Hugging Face folder, with the original config and tokenizer."""
    manifest = read_manifest(run.weights / weights)
    staging = run.root / f".export-{secrets.token_hex(4)}"
    staging.mkdir()
    shutil.copytree(
        run.model,
        staging,
        ignore=shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    for name in manifest.shards:
        files.link_or_copy(run.weights / weights / name, staging / name)
    if len(manifest.shards) > 1:
        places = {t: name for name, shard in manifest.shards.items() for t in shard["tensors"]}
        index = {"metadata": {"total_size": manifest.size}, "weight_map": places}
        files.write_json(staging / "model.safetensors.index.json", index)
    for path in staging.iterdir():
        files.sync(path)
    if run.is_superseded(attempt):
        files.remove(staging)
        return
    if run.export.name in files.list_names(run.root):
        run.export.rename(f"{staging}-old")
    staging.rename(run.export)
    files.sync(run.root)
    for leftover in run.root.glob(".export-*"):
        files.remove(leftover)

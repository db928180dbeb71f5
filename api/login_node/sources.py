"""The user's files that a run is made from: freezing them, and keeping the run as private."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...config.references import (
    command_scripts,
    node_functions,
    other_models,
    transforms,
    user_file,
)
from ...config.schema import Config
from ...data.readers.files import find_files, is_lerobot, lerobot_files
from ...data.store import image_files
from ...models.checks import describe_as_scorer
from ...models.files import freeze_model, locate_model, small_files, weight_files, weights_in
from ...protocol import files
from ...protocol.provenance import STAGES
from ...protocol.run.access import restrict
from ...protocol.run.copies import freeze_file, link_file
from ...protocol.run.directory import Run
from ...protocol.run.file_facts import Listing, stat_or_none, survey
from ...protocol.run.inventory import Inventory
from ...protocol.run.parts import code_of, is_weights, model_of
from ...protocol.run.stages import ParentWeights
from ...protocol.weights.versions import model_settings
from ...runtime.freezing import CodeSnapshot
from ..kinds.base import Prepared
from . import log
from .initial_adapter import adapter_files, freeze_adapter

_SLOW_BYTES = 5e9


@dataclass(frozen=True)
class UserCode:
    """The Python files and the further models that a job needs, as they are on the login node."""

    files: list[Path]
    snapshots: dict[Path, CodeSnapshot]
    """For each folder that holds some of `files`, they and all that they import or name."""
    models: dict[str, Path]
    """The folders of reward models and teachers, by their path in the config."""

    @classmethod
    def find(cls, config: Config, run: Run, frozen: Collection[str] = ()) -> "UserCode":
        """Find what a config names, less what is `frozen`, and download the hub's models."""
        named = [*_files(node_functions(config)), *map(Path, command_scripts(config).values())]
        files = [file for file in named if str(file) not in frozen]
        snapshots = {
            folder: CodeSnapshot([file for file in files if file.parent == folder], run.root)
            for folder in dict.fromkeys(file.parent for file in files)
        }
        keys = {name: key for key, name in other_models(config).items() if name not in frozen}
        return cls(files, snapshots, {name: locate_model(name, key) for name, key in keys.items()})

    def sources(self) -> Iterator[Path]:
        """Yield the files that `freeze` copies, for `keep_private`."""
        for snapshot in self.snapshots.values():
            yield from snapshot.sources
        for name, folder in self.models.items():
            yield from model_sources(name, folder)

    def freeze(self, target: Path, run: Run) -> dict[str, str]:
        """Copy all into `target`. Returns each file's and model's copy, relative to the run."""
        copies: dict[str, Path] = {}
        originals: dict[Path, Path] = {}
        weights: Listing = {}
        for index, (folder, snapshot) in enumerate(self.snapshots.items()):
            snapshot.write(copy := target / (f"folder-{index + 1}" if index else ""))
            copies |= {str(file): copy / file.name for file in self.files if file.parent == folder}
            originals[copy] = folder
            _warn_of_links(snapshot.too_large, "it is too large")
            _warn_of_links(snapshot.credentials, "it seems to hold credentials")
        models = {target / f"model-{index}": name for index, name in enumerate(self.models)}
        frozen = [part for last in run.submissions()[-1:] for part in code_of(run, last)]
        earlier = {path: facts for part in frozen for path, facts in part.listing.items()}
        for copy, name in models.items():
            copies[name], originals[copy] = copy, self.models[name]
            weights |= freeze_model(self.models[name], copy, earlier)
        if copies and target.is_relative_to(run.root / "code"):  # an evaluation uses it only once
            listing = _with_sources(survey(target, weights), originals)
            for path, facts in listing.items():
                # Code may keep a cache or a log beside itself, in a file that was frozen with it.
                if path.suffix != ".py" and path.parent not in models:
                    listing[path] = replace(facts, may_change=True)
            Inventory(run.root, target).record(listing | weights)
        return {name: str(copy.relative_to(run.root)) for name, copy in copies.items()}


def freeze_run_model(
    run: Run, config: Config, prepared: Prepared, parent: ParentWeights | None
) -> Listing:
    """Copy the model and any adapter that a run begins with. Returns the facts of their files.

    For a stage of `parent`, the source is what `preview_export` gave.
    """
    source, facts, adapter = prepared.original or prepared.model, prepared.facts, prepared.adapter
    if parent and source != parent.run.export:
        _freeze_preview(source, run.model)
        source, weights = parent.run.export, Listing()
    else:
        note_slow_copy("model", weight_files(source), run)
        weights = freeze_model(source, run.model)
    if prepared.original:
        _freeze_settings(prepared.model, run.model)
    weights |= freeze_adapter(adapter, run) if adapter else {}
    if config.algorithm.name == "reward_model":
        describe_as_scorer(run.model, facts.stop_token_ids)
    return _with_sources(survey(run.model, weights), {run.model: source}) | weights


def freeze_rows(prepared: Path, target: Path, run: Run) -> Listing:
    """Copy a folder of prepared rows, and return the facts of its files.

    A link among them stands for a large file of the source, which is frozen as weights are.
    """
    files.create_folder(target)
    links = {path: path.readlink() for path in prepared.iterdir() if path.is_symlink()}
    note_slow_copy("data", links.values(), run)
    for path in set(prepared.iterdir()) - links.keys():
        files.copy(path, target / path.name)
    frozen = Listing()
    for path, source in links.items():
        is_own_copy = source.is_relative_to(run.root) and source.stat().st_nlink == 1
        freeze = link_file if is_own_copy else freeze_file
        frozen[target / path.name] = freeze(source, target / path.name)
    return survey(target, frozen) | frozen


def note_slow_copy(what: str, paths: Iterable[Path], run: Run) -> None:
    """Tell the user why the command will take minutes, where hard links cannot reach."""
    device, found = run.root.stat().st_dev, filter(None, map(stat_or_none, paths))
    if (size := sum(each.st_size for each in found if each.st_dev != device)) > _SLOW_BYTES:
        log.info(f"Copying the {what}'s {size / 1e9:,.0f} GB, since it is on another filesystem.")


@contextmanager
def preview_export(parent: ParentWeights) -> Iterator[Path]:
    """Yield the parent's export, or a folder with the tokenizer, template and shapes that it would
    have. The weights there are those from before the training, and only their headers count."""
    if export := parent.export():
        yield export
        return
    from ...models.export_settings import add_training_settings  # numpy would slow --dry-run

    first = parent.run
    while awaited := ParentWeights.awaited_by(first):  # the parent may be a stage that waits too
        first = awaited.run
    model_of(first).require()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if first.first_config().model.kind == "text":
            for path in (*model_settings(parent.run), first.model / "config.json"):
                files.copy(path, folder / path.name)
            add_training_settings(parent.run, folder)
        else:  # the parent was submitted with the settings that it will export
            _freeze_settings(parent.run.model, folder)
        for path in weights_in(first.model):
            (folder / path).symlink_to(first.model / path)
        yield folder


def _freeze_preview(preview: Path, model: Path) -> None:
    from ...models.export_settings import drop_quantization

    _freeze_settings(preview, model)
    drop_quantization(model)


def _freeze_settings(source: Path, model: Path) -> None:
    for path in small_files(source):
        if not is_weights(path) and path.name != STAGES:  # both come with the weights
            files.create_folder((copy := model / path.relative_to(source)).parent)
            files.copy(path, copy)


def _with_sources(listing: Listing, originals: dict[Path, Path]) -> Listing:
    """Say of each copied file where it came from, given the original of each copied folder."""
    found = {}
    for path, facts in listing.items():
        copy = next(folder for folder in path.parents if folder in originals)
        source = None if facts.symlink else str(originals[copy] / path.relative_to(copy))
        found[path] = replace(facts, source=source)
    return found


def data_sources(config: Config, prepared: Path, run: Run) -> Iterator[Path]:
    """Yield the files from which the rows in the folder `prepared` were made."""
    for split, sources in (("train", config.data.train), ("eval", config.data.eval)):
        for source in sources:
            yield from map(Path, filter(None, [source.pass_rates]))
            if is_lerobot(source.path):
                yield from lerobot_files(Path(source.path))
            elif os.path.isabs(source.path):
                selection = find_files(source, f"data.{split}", split == "train")
                yield from (file.path for file in selection.files)
            elif source.path or not source.tasks:  # an environment's rows may come from the hub too
                yield from _hub_cache()
    for file in _files(transforms(config)):
        yield from CodeSnapshot([file], run.root).sources
    yield from image_files(prepared)


def model_sources(name: str, folder: Path) -> list[Path]:
    """Return the files of a model, which the config calls `name`, for `keep_private`."""
    if parent := ParentWeights.named_by(name):
        return [parent.run.root]
    return [*small_files(folder), *weight_files(folder)] if os.path.isabs(name) else _hub_cache()


def adapter_sources(name: str | None, folder: Path | None) -> list[Path]:
    """The same for the adapter that a run begins with, if there is one."""
    if not (name and folder):
        return []
    return adapter_files(folder) if os.path.isabs(name) else _hub_cache()


def keep_private(folder: Path, sources: Iterable[Path]) -> None:
    """Close `folder` to whoever cannot read all of `sources`, and warn if that changes it."""
    if reason := restrict(folder, sources):
        log.warning(f"not everyone can read {reason}, so {folder} is closed to them too")


def _warn_of_links(paths: list[Path], why: str) -> None:
    if paths:
        more = f" The same goes for {len(paths) - 1:,} more." if paths[1:] else ""
        log.warning(f"{paths[0]} is linked and not frozen, as {why}. Leave it as it is.{more}")


def _hub_cache() -> list[Path]:
    """What was downloaded without a login is public, even in a private home folder. With a login
    it may be gated or private, so it is taken to be as private as the cache."""
    from huggingface_hub import constants, get_token

    return [Path(constants.HF_HUB_CACHE)] if get_token() else []


def _files(functions: dict[str, str]) -> list[Path]:
    return [Path(file) for reference in functions.values() if (file := user_file(reference))]

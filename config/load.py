"""From a YAML file and `key=value` overrides to a frozen Config, and back to YAML.

Loading merges the layers, resolves `${...}`, validates every value against the schema, fills in the
method's defaults, makes paths absolute, and then checks the keys against each other.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from .checks.values import validate
from .errors import BadInput
from .kinds import kind_of
from .presets import drop_derived, with_defaults
from .reading.interpolation import escape
from .reading.layers import Layers
from .reading.paths import absolute_paths
from .reading.scalars import restore_scalar, validate_scalar
from .reading.yaml_text import dump_yaml, parse_yaml, read_yaml
from .schema import ROOT, Config, Source

_STARTED = datetime.now()  # once, so that a sweep's runs share a folder
_LONGEST_STEM = 200  # a folder's name may have 255 bytes
_ROOM_WHEN_SAVED = 32
"""A saved config spells out every default, path and `${...}`, and so outgrows the limits."""


def load_config(
    path: Path, overrides: Sequence[str] = (), profiles: Sequence[Path] = (), trains: bool = True
) -> Config:
    """Load a new run's config. Paths are relative to their file, or in an override to the shell.

    A command that never `trains` needs no `data.train`.
    """
    return _load_new(_read_config(path), path, overrides, profiles, trains)


def load_text(text: str, overrides: Sequence[str] = (), profiles: Sequence[Path] = ()) -> Config:
    """Load a config that is in no file, as if it were run.yaml in the working directory."""
    content = parse_yaml(text, "the config")
    return _load_new(content, Path.cwd() / "run.yaml", overrides, profiles, trains=True)


def _load_new(
    content: dict[str, Any],
    path: Path,
    overrides: Sequence[str],
    profiles: Sequence[Path],
    trains: bool,
) -> Config:
    drop_derived(content)
    if isinstance(lora := content.get("lora"), dict):
        lora.pop("format", None)  # the file may be an old run's
    if isinstance(model := content.get("model"), dict):
        model.pop("kind", None)  # likewise, and an override may name another model
    return validate(_load(Layers(validate_scalar, profiles), path, content, overrides), trains)


def load_saved(path: Path, overrides: Sequence[str] | None = None, trains: bool = True) -> Config:
    """Load a run's saved config, with the defaults that the run began with.

    A later job passes its `overrides`, even if there are none, and gets a validated config. Without
    them the file is only read, which is quick enough for `status`.
    """
    content = _read_config(path, _ROOM_WHEN_SAVED)
    environment = content.get("environment") or {}
    if any(map(environment.get, ("fn", "tools", "agent", "command"))):
        environment.setdefault("secrets", ["*"])  # in format 1, episodes got every variable
    if (lora := content.get("lora") or {}).get("rank"):
        lora.setdefault("format", 1)
    if isinstance(model := content.get("model"), dict):
        model.setdefault("kind", "text")  # whatever has become of the folder that it came from
    if overrides is None:
        try:
            return _load(Layers(restore_scalar), path, content, ())
        except BadInput as error:  # the user has typed no key, and needs to know where it stands
            raise BadInput(f"{path} is damaged: {error}") from None
    return validate(_load(Layers(validate_scalar), path, content, overrides), trains)


def load_site(overrides: Sequence[str], profiles: Sequence[Path]) -> Config:
    """Load the settings of a command that has a cluster but no run, such as `doctor`."""
    layers = Layers(validate_scalar, profiles)
    stand_ins = {"model": {"path": "none"}, "data": {"train": "-"}, "rewards": ["exact"]}
    layers.add_file(stand_ins, Path())
    return validate(_finish(layers, overrides))


def earlier_run_dirs(folder: Path) -> list[Path]:
    """If `folder` is a default `run_dir`, return the earlier ones of its name, newest first."""
    if not (found := re.fullmatch(rf"(.*)-{_STARTED:%Y%m%d-%H%M%S}(-\d+)?", folder.name)):
        return []
    pattern = re.compile(rf"{re.escape(found[1])}-\d{{8}}-\d{{6}}(-\d+)?")
    return sorted((f for f in folder.parent.glob("*/") if pattern.fullmatch(f.name)), reverse=True)


def dump_config(config: Config) -> str:
    """YAML that `load_saved` reads back to the same values."""
    return dump_yaml(escape(_as_dict(config)))


def flatten(config: Config) -> dict[str, Any]:
    """Every value, under the dotted key that would override it."""
    return dict(ROOT.leaves(_as_dict(config) | {"derived": {}}))


def _as_dict(config: Config) -> dict[str, Any]:
    """Without the many keys of a data set's `environment`, where it has none of its own."""
    content = asdict(config)
    for split in ("train", "eval"):
        for source, fields in zip(getattr(config.data, split), content["data"][split], strict=True):
            if not source.environment.is_given:
                del fields["environment"]
    return content


def _read_config(path: Path, room: int = 1) -> dict[str, Any]:
    if not isinstance(content := read_yaml(path, room), dict):
        raise BadInput(f"{path} must hold keys and values, such as `model: {{path: ...}}`")
    return content


def _load(layers: Layers, path: Path, content: dict[str, Any], overrides: Sequence[str]) -> Config:
    layers.add_file({"name": escape(path.stem)} | content, path)
    config = _finish(layers, overrides)
    name = config.name or path.stem
    return replace(config, name=name, run_dir=config.run_dir or str(_new_run_dir(name)))


def _finish(layers: Layers, overrides: Sequence[str]) -> Config:
    for override in overrides:
        layers.add_override(override)
    config, given = layers.build(), set(layers.folders)
    config = config.with_values(dict(absolute_paths(config, layers.folders)))
    if "model.kind" not in given:
        config = config.with_values({"model.kind": kind_of(config)})
    return _with_unseen_states(_with_environments_rows(with_defaults(config, given)))


def _with_environments_rows(config: Config) -> Config:
    """An environment with rows needs no `data.train`, and names a data set that has no path."""
    if config.environment.has_rows and not config.data.train:
        config = config.with_values({"data.train": [Source()]})
    names = {}
    for key, source in config.data.sources.items():
        if not (source.path or source.name) and (env := config.for_set(key).environment).has_rows:
            names[f"{key}.name"] = Path(str(env.args.get("id", env.fn))).name.removesuffix(".py")
    return config.with_values(names)


def _with_unseen_states(config: Config) -> Config:
    """An evaluation's initial states follow those that its tasks are trained from."""
    firsts = {}
    for index, source in enumerate(config.data.eval):
        if source.initial_states and source.first_state is None:
            trained = (each for each in config.data.train if set(each.tasks) & set(source.tasks))
            ends = (each.states.stop for each in trained)
            firsts[f"data.eval.{index}.first_state"] = max(ends, default=0)
    return config.with_derived(firsts)


def _new_run_dir(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name)[:_LONGEST_STEM] + f"-{_STARTED:%Y%m%d-%H%M%S}"
    folder, copy = Path.cwd() / "runs" / stem, 1
    while os.path.exists(folder):
        copy += 1
        folder = folder.with_name(f"{stem}-{copy}")
    return folder

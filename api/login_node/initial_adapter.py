"""A new run that begins from an adapter: finding it and its model, and freezing it into the run."""

import os
from pathlib import Path

from ...config.errors import BadInput
from ...config.presets import default_rate
from ...config.schema import Config
from ...models.diffusion import read_pipeline
from ...models.diffusion.initial import PipelineLora
from ...models.diffusion.stored import ADAPTER, ADAPTERS
from ...models.files import check_model_path, locate_model
from ...models.hub import TOKENIZER_FILES, fetch_adapter, is_adapter_on_hub
from ...models.lora.initial import SETTINGS, WEIGHTS, InitialAdapter
from ...models.shape import read_shape
from ...protocol import files
from ...protocol.run.copies import copy_file
from ...protocol.run.directory import Run
from ...protocol.run.file_facts import Listing

_TEMPLATE = "chat_template.jinja"


def with_base_model(config: Config, asks_hub: bool = True) -> Config:
    """If `model.path` is an adapter, make it `lora.path`, and the model the one that it names."""
    path = config.model.path
    if os.path.isabs(path):
        is_adapter = os.path.isfile(os.path.join(path, SETTINGS))
    else:
        is_adapter = asks_hub and is_adapter_on_hub(path, SETTINGS)
    if not is_adapter:
        return config
    if config.lora.path:
        raise BadInput(f"model.path: {path} is an adapter. With lora.path it must be the model.")
    base = _open(path, "model.path").base_model
    base = os.path.abspath(base) if os.path.exists(base) else base  # as peft would take it
    try:
        check_model_path(base)
        if asks_hub:
            locate_model(base, weights=False)
    except BadInput as error:
        raise BadInput(
            f"{error}\nThe adapter {path} names that model. If it is elsewhere, give "
            f"model.path=THE_MODEL lora.path={path}."
        ) from None
    config = config.with_values({"model.path": base, "lora.path": path})
    if "trainer.lr" in config.derived:
        config = config.with_derived({"trainer.lr": default_rate(config)})
    return config


def check_local_adapter(config: Config) -> None:
    if config.lora.path and os.path.isabs(config.lora.path):
        _open(config.lora.path)


def settle_adapter(config: Config, model: Path) -> tuple[Config, Path | None]:
    """Return the config with its `lora` section settled, and the folder of its first adapter."""
    if not config.lora.is_on:
        return config, None
    matrices = read_shape(model).matrices
    if not config.lora.path:
        if not matrices.experts:
            # transformers may know experts that we do not find in the files. The memory plan and
            # the workers would not expect an adapter on those.
            if config.lora.expert_rank:
                raise BadInput("lora.expert_rank: this model has no experts that can be adapted")
            config = config.with_derived({"lora.expert_rank": 0})
        return config, None
    adapter = _open(config.lora.path)
    found = adapter.settings(matrices, config.algorithm.name == "reward_model")
    names = "rank", "alpha", "targets", "expert_rank"
    return _with_settings(config, {name: getattr(found, name) for name in names}), adapter.folder


def settle_pipeline_adapter(config: Config, model: Path) -> tuple[Config, Path]:
    """The same for a diffusers pipeline whose config has a `lora.path`."""
    if not os.path.isabs(path := config.lora.path or ""):
        names = (SETTINGS, WEIGHTS) if is_adapter_on_hub(path, SETTINGS) else (ADAPTER, ADAPTER)
        folder = fetch_adapter(path, "lora.path", *names, others=ADAPTERS.values())
    elif not (folder := Path(path)).is_dir():
        raise BadInput(f"lora.path: there is no folder {path}")
    adapter = PipelineLora(folder, has_two=len(read_pipeline(model).transformers) > 1)
    return _with_settings(config, adapter.settings(model)), folder


def _with_settings(config: Config, settings: dict[str, object]) -> Config:
    """Give the `lora` section an adapter's own settings, which the user may only repeat."""
    derived = {}
    for name, own in settings.items():
        if (given := getattr(config.lora, name)) in (None, []):
            derived[f"lora.{name}"] = own
        elif _in_order(given) != own:
            raise BadInput(f"lora.{name}={given}, but the adapter has {own}. Leave the key out.")
    return config.with_derived(derived)


def with_adapters_tokenizer(model: Path, adapter: Path, folder: Path) -> Path:
    """Fill `folder` with links that show the model as the run will have it.

    An adapter comes with the tokenizer and the template with which it was trained, if it has any.
    """
    folder.mkdir()
    shown = {name: model / name for name in files.list_all(model)}
    if _replaces_template(adapter):
        shown.pop(_TEMPLATE, None)
    for name, path in (shown | {path.name: path for path in _tokenizer_files(adapter)}).items():
        (folder / name).symlink_to(path)
    return folder


def adapter_files(adapter: Path) -> list[Path]:
    own = (adapter / name for name in (SETTINGS, WEIGHTS, *ADAPTERS.values()))
    return [*filter(Path.exists, own), *_tokenizer_files(adapter)]


def freeze_adapter(adapter: Path, run: Run) -> Listing:
    """Copy an adapter into a run whose model is frozen. Returns the facts of the new files."""
    files.create_folder(run.adapter)
    if _replaces_template(adapter):
        files.remove(run.model / _TEMPLATE)
    places = {
        (run.model if path.name in TOKENIZER_FILES else run.adapter) / path.name: path
        for path in adapter_files(adapter)
    }
    return {place: copy_file(path, place) for place, path in places.items()}


def _open(path: str, key: str = "lora.path") -> InitialAdapter:
    if not os.path.isabs(path):
        return InitialAdapter(fetch_adapter(path, key, SETTINGS, WEIGHTS), key)
    if not os.path.isdir(path):
        raise BadInput(f"{key}: there is no folder {path}")
    return InitialAdapter(Path(path), key)


def _tokenizer_files(adapter: Path) -> list[Path]:
    return [adapter / name for name in sorted(TOKENIZER_FILES) if (adapter / name).is_file()]


def _replaces_template(adapter: Path) -> bool:
    """Whether its template is in its tokenizer's config, which the model's file would overrule."""
    return b'"chat_template"' in (files.read_bytes(adapter / "tokenizer_config.json") or b"")


def _in_order(value: object) -> object:
    return sorted(value) if isinstance(value, list) else value

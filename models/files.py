"""Finding the model on the login node, and what its files say about it."""

import json
import os
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.kinds import KINDS
from ..config.schema import PIPELINE_INDEX
from ..protocol import files
from ..protocol.run.copies import freeze_file, link_again
from ..protocol.run.file_facts import FileFacts, Listing, for_each
from ..protocol.run.parts import STATISTICS, is_weights
from ..protocol.run.stages import ParentWeights
from .chat.template import Template
from .families import VISION_FAMILIES, family_of
from .hub import SMALL_FILES, TEMPLATES, fetch_model, weight_names

PREPROCESSOR, TOKENIZER = "policy_preprocessor.json", "tokenizer"
"""In the folder of a robot policy."""
_MOST_SETTINGS_BYTES = 64 << 20


def check_model_path(path: str, key: str = "model.path") -> None:
    """Refuses a folder that holds no model. A name on the hub is checked when it is fetched."""
    if os.path.isabs(path) and not ParentWeights.named_by(path):
        if not os.path.isdir(path):
            raise BadInput(f"{key}: there is no folder {path}")
        if os.path.isfile(os.path.join(path, "adapter_config.json")):
            raise BadInput(f"{key}: {path} is an adapter. Use `dispatch_job export --merge` first.")
        if not os.path.isfile(os.path.join(path, "config.json")):
            raise BadInput(f"{key}: {path} has no config.json")
        for file in (*Path(path).glob("*config.json"), *Path(path).glob("*.index.json")):
            if file.is_file() and file.stat().st_size > _MOST_SETTINGS_BYTES:
                raise BadInput(f"{key}: {file} is larger than {_MOST_SETTINGS_BYTES >> 20} MiB")
        weight_files(Path(path), key)


def locate_model(path: str, key: str = "model.path", weights: bool = True) -> Path:
    """The folder of a model that is given by path or by name, downloaded if need be.

    A run stands for its export. Only a new run can do with weights that are not exported.
    """
    if parent := ParentWeights.named_by(path):
        if not (export := parent.export()) and weights:
            raise BadInput(
                f"{key}: {path} is a run, and not exported as a whole model. "
                "Write one with `dispatch_job export --merge`, and give that folder."
            )
        return export or parent.run.model
    return Path(path) if os.path.isabs(path) else fetch_model(path, key, weights)


def parts_of(folder: Path) -> list[Path]:
    """The subfolders that a pipeline's index lists, or that of a robot policy's tokenizer."""
    if (folder / PREPROCESSOR).is_file() and (folder / TOKENIZER).is_dir():
        return [folder / TOKENIZER]
    if not (folder / PIPELINE_INDEX).is_file():
        return []
    index = json.loads((folder / PIPELINE_INDEX).read_bytes())
    names = (name for name in files.list_all(folder) if isinstance(index.get(name), list))
    return [folder / name for name in names if all(index[name]) and (folder / name).is_dir()]


def small_files(folder: Path) -> list[Path]:
    """The model's files other than weights: its config, tokenizer and templates."""
    paths = (part / name for part in (folder, *parts_of(folder)) for name in files.list_all(part))
    patterns = (*SMALL_FILES, STATISTICS)
    return [path for path in paths if any(fnmatch(path.name, each) for each in patterns)]


def weights_in(model: Path) -> list[Path]:
    """Relative to the model's folder. A pipeline has them in those of its parts."""
    paths = (part / name for part in (model, *parts_of(model)) for name in files.list_names(part))
    return [path.relative_to(model) for path in paths if is_weights(path)]


def weight_files(folder: Path, key: str = "model.path") -> list[Path]:
    """The model's safetensors files. If one is missing, the error names the config's `key`."""
    if networks := [part for part in parts_of(folder) if (part / "config.json").exists()]:
        return [path for part in networks for path in weight_files(part, key)]
    if not (names := weight_names(folder)):
        raise BadInput(
            f"{key}: {folder} has no weights in safetensors. "
            "transformers' from_pretrained and save_pretrained convert other formats."
        )
    for name in names:
        if not (folder / name).exists():
            raise BadInput(f"{key}: {folder} lacks {name}, which its index names")
    return [folder / name for name in names]


def freeze_model(source: Path, target: Path, earlier: Listing | None = None) -> Listing:
    """Copies a model into a run, because nodes are offline and may not see the hub's cache.

    The weights are linked unread where the filesystem allows it. Returns the facts of their files.
    Those that the run has frozen before, and that `earlier` lists, are not copied a second time.
    """
    target.mkdir(parents=True, exist_ok=True)
    for part in parts_of(source):
        (target / part.name).mkdir(exist_ok=True)
    for path in small_files(source):
        files.copy(path, target / path.relative_to(source))
    if additional := sorted((source / TEMPLATES).glob("*.jinja")):
        _inline_templates(additional, target)
    return freeze_weights(source, target, earlier)


def freeze_weights(source: Path, target: Path, earlier: Listing | None = None) -> Listing:
    """The part of `freeze_model` that concerns the safetensors files."""

    def freeze(path: Path) -> FileFacts:
        again = link_again(path, copy := target / path.relative_to(source), earlier or {})
        return again or freeze_file(path, copy)

    try:
        frozen = for_each(freeze, {path: path.stat().st_size for path in weight_files(source)})
    except OSError as error:
        if not files.is_disk_full(error):
            raise
        raise BadInput(f"there is no room to copy {source} to {target}") from None
    return {target / path.relative_to(source): facts for path, facts in frozen.items()}


def _inline_templates(additional: list[Path], model: Path) -> None:
    """Moves named templates into the tokenizer's config, since a run's model has no subfolders.

    The default template moves too, because transformers ignores the config's if there is a file.
    """
    templates = {path.stem: path.read_text("utf-8") for path in additional}
    if (default := model / "chat_template.jinja").exists():
        templates["default"] = default.read_text("utf-8")
        default.unlink()
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    _set_template(model / "tokenizer_config.json", listed)
    if any(model.glob("*processor_config.json")):  # a processor never reads the tokenizer's
        _set_template(model / "processor_config.json", templates)


def _set_template(config: Path, value: Any) -> None:
    settings = json.loads(config.read_bytes()) if config.exists() else {}
    config.write_text(json.dumps(settings | {"chat_template": value}, indent=2))


def hide_torch() -> None:
    """Keeps transformers from importing torch, which can take a minute on a shared filesystem."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def load_tokenizer_and_config(model: Path) -> tuple[Any, Any]:
    """The tokenizer and the language model's config. Refuses a model that cannot be trained."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    try:
        model_config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:
        if KINDS["robot"].is_in(model):  # only a name on the hub can be mistaken so
            raise BadInput("model.path is a robot policy. Add model.kind=robot.") from None
        raise BadInput(f"model.path: transformers cannot read {model}: {error}") from None
    family = family_of(model_config)
    if family.name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not family.has_vision:
        raise BadInput(
            f"model.path: a {family.name} is not a causal language model, nor one of "
            f"the vision-language families {', '.join(VISION_FAMILIES)}"
        )
    return tokenizer, model_config.get_text_config()


def stop_token_ids(model: Path, tokenizer: Any, model_config: Any) -> list[int]:
    """The tokens that end a turn. Chat models often name one in only one of three places, and
    base models only in their template."""
    found = [tokenizer.eos_token_id, getattr(model_config, "eos_token_id", None)]
    if (generation := model / "generation_config.json").exists():
        try:
            found.append(json.loads(generation.read_bytes()).get("eos_token_id"))
        except (ValueError, AttributeError, RecursionError) as error:
            raise BadInput(f"model.path: cannot read {generation}: {error}") from None
    listed = [ids if isinstance(ids, list) else [ids] for ids in found if ids is not None]
    stops = {token for ids in listed for token in ids}
    return sorted({*stops, *Template(tokenizer).ending_tokens(stops)})

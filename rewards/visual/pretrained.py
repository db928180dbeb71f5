"""Finding and loading the Hugging Face models that score images."""

import json
from typing import Any

from ...config.errors import BadInput
from ...models.files import locate_model


def settings_of(path: str, key: str, architectures: tuple[str, ...], what: str) -> dict[str, Any]:
    """Return a model's config.json, if its architecture's name ends in one of `architectures`.
    Otherwise raise BadInput, saying that the model at the config's `key` is not `what`."""
    folder = locate_model(path, key)
    try:
        settings = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise BadInput(f"{key}: {folder} has no readable config.json") from None
    if not any(name.endswith(architectures) for name in settings.get("architectures") or []):
        raise BadInput(f"{key}: {path} is not {what}")
    if not any(folder.glob("*processor_config.json")):
        raise BadInput(f"{key}: {path} has no preprocessor_config.json")
    return settings


def load_pretrained(auto_class: Any, path: str, device: str | None) -> tuple[Any, Any]:
    """Return a model and its processor. The model is in float32, since the scores of a prompt's
    samples may be so close that rounding would reorder them."""
    import torch
    from transformers import AutoProcessor
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    folder = locate_model(path, "args.path")
    model, loaded = auto_class.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loaded["missing_keys"]):
        raise BadInput(f"{path} has no weights for {', '.join(missing[:3])}")
    model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
    return model, AutoProcessor.from_pretrained(folder, trust_remote_code=False)

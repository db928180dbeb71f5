"""The table of model families, and `family_of`, the one place that reads a `model_type`.

To add a family, add its `model_type` here. If no existing class describes it, subclass `Family` in
a file of its own. A type that is not listed still trains, padded, as transformers runs it.
Nothing in this package imports torch or transformers until a method needs them.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...config.schema import Config
from .base import Family, PlainAttention
from .deepseek import SigmoidRouted
from .gemma_text import Gemma2, Gemma4Text
from .gemma_vision import Gemma3, Gemma4
from .gpt_oss import GptOss
from .hybrids import GatedDeltaNet, NemotronH
from .idefics3 import Idefics3
from .llava import Llava
from .mixtral import Mixtral
from .qwen_vision import Qwen3VL, Qwen25VL, Qwen35
from .vision import VisionLanguage

_PLAIN_ATTENTION = (
    "gemma", "gemma3_text", "glm4", "gpt2", "gpt_neox", "llama", "mistral",
    "olmo2", "olmo3", "phi3", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen3", "qwen3_moe",
    "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3",
)  # fmt: skip
PACKED_FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(_PLAIN_ATTENTION, PlainAttention),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), SigmoidRouted),
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), GatedDeltaNet),
    "gemma2": Gemma2,
    "gemma4_text": Gemma4Text,
    "gpt_oss": GptOss,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
}
VISION_FAMILIES: dict[str, type[VisionLanguage]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "qwen2_5_vl": Qwen25VL,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Qwen3VL),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen35),
}
FAMILIES: dict[str, type[Family]] = {**PACKED_FAMILIES, **VISION_FAMILIES}
NO_VISION = (
    "there is an image, and this run can show none. That needs a family that sees, the files of "
    "its processor, and a model.images that is not false"
)
NO_VIDEO = (
    "there is a video, and this run can show none. That needs Qwen2.5-VL, Qwen3-VL, Qwen3.5 or "
    "Gemma 4, the files of its processor, and a model.images that is not false"
)


def family_of(config: Any) -> Family:
    """The family of a model, from its transformers config."""
    name = str(getattr(config, "model_type", ""))
    text_config = getattr(config, "text_config", None)
    text = None if text_config is None else family_of(text_config)
    return FAMILIES.get(name, Family)(name, config, text)


def read_family(folder: Path) -> Family:
    """The family of the model in a folder, without importing transformers.

    Its config then lacks the keys that the file leaves at their defaults. A damaged file gives the
    plain `Family`, so that transformers gets to say what is wrong with it.
    """
    try:
        stored = (folder / "config.json").read_bytes()
        return family_of(json.loads(stored, object_hook=lambda keys: SimpleNamespace(**keys)))
    except (OSError, ValueError, RecursionError):
        return family_of(None)


def can_see(folder: Path) -> bool:
    """Whether the model can be shown images, which one that came without its processor cannot."""
    return read_family(folder).has_vision and any(folder.glob("*processor_config.json"))


def shows_images(config: Config, folder: Path) -> bool:
    """Whether this run holds the vision tower of the model in `folder`, and can show it images."""
    family = read_family(folder)
    if config.model.images is None:  # a run of release 1, in which these always saw
        return family.name in ("idefics3", "smolvlm", "llava")
    return config.model.images and family.has_vision

"""What `rollout.fp8_weights` and `rollout.fp8_cache` change in vLLM's arguments."""

from typing import Any

import torch

from ....config.errors import Fatal
from ....config.schema import Config
from .fp8_weights import QUANTIZATION

_ADA = (8, 9)


def fp8_settings(config: Config, on_gpu: bool) -> dict[str, Any]:
    """Raises Fatal on a GPU without FP8, where the login node could not know its type."""
    rollout, settings = config.rollout, {}
    if rollout.fp8_weights:
        settings["quantization"] = QUANTIZATION
    if rollout.fp8_cache:
        settings["kv_cache_dtype"] = "fp8"
    if settings and on_gpu and (torch.version.hip or torch.cuda.get_device_capability() < _ADA):
        raise Fatal(
            "rollout.fp8_weights and rollout.fp8_cache need an NVIDIA GPU from Ada or Hopper on, "
            f"and this is a {torch.cuda.get_device_name()}. Resume with both set to false."
        )
    return settings

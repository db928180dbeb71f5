"""LoRA: putting an adapter into a model, and its files in peft's format."""

from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ..config.schema import Config, Lora
from ..protocol import files
from ..protocol.tensors import Tensors, write_shard
from .model_files import VISION_FAMILIES

WEIGHTS = "adapter_model.safetensors"
_PREFIX, _HEADS = "base_model.model.", ("lm_head", "embed_out", "score")


def add_adapter(model: Any, lora: Lora) -> Any:
    """In place, so that the model keeps its class. Only the adapter and a score's head train."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    targets = lora.targets or sorted({name.rpartition(".")[2] for name in linear} - set(_HEADS))
    if model.config.model_type in VISION_FAMILIES:  # vLLM serves no adapter in a vision tower
        own = {id(module) for module in model.get_decoder().modules()}
        inside = [name for name in linear if id(model.get_submodule(name)) in own]
        targets = [name for name in inside if name.endswith(tuple(f".{t}" for t in targets))]
    settings = LoraConfig(r=lora.rank or 0, lora_alpha=_alpha(lora), target_modules=targets)
    inject_adapter_in_model(settings, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_of_adapter(name))
    return model


def is_of_adapter(name: str) -> bool:
    return ".lora_" in name or name.startswith("score.")


def file_name(name: str) -> str:
    """Of a parameter, in an adapter's file."""
    return _PREFIX + name.replace(".default.", ".")


def set_adapter(model: Any, tensors: Tensors) -> None:
    for name, parameter in model.named_parameters():
        if file_name(name) in tensors:
            parameter.data.copy_(tensors[file_name(name)])


def layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def write_adapter(folder: Path, tensors: Tensors, config: Config) -> None:
    modules = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in tensors}
    scores = config.algorithm.name == "reward_model"
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scores else "CAUSAL_LM",
        "base_model_name_or_path": config.model.path,
        "r": config.lora.rank,
        "lora_alpha": _alpha(config.lora),
        "target_modules": sorted(modules - {"score.weight"}),
        "modules_to_save": ["score"] if scores else None,
        "bias": "none",
    }
    write_shard(folder / WEIGHTS, tensors)
    files.write_json(folder / "adapter_config.json", settings)


def _alpha(lora: Lora) -> Any:
    return lora.alpha or 2 * (lora.rank or 0)

"""LoRA: putting an adapter into a model, and its files in peft's format."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ..config.schema import Config, Lora
from ..protocol import files
from ..protocol.weights.tensors import Tensors, write_shard
from ..runtime.device import product_in_fp32
from .families import family_of

WEIGHTS = "adapter_model.safetensors"
_PREFIX, _HEADS = "base_model.model.", ("lm_head", "embed_out", "score")


def add_adapter(model: Any, lora: Lora) -> Any:
    """Adds an adapter in place, so that the model keeps its class, and freezes the model."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    endings = lora.targets or sorted({name.rpartition(".")[2] for name in linear} - set(_HEADS))
    targets = family_of(model.config).adapter_targets(model, linear, endings)
    settings = LoraConfig(r=lora.rank, lora_alpha=_alpha(lora), target_modules=targets)
    inject_adapter_in_model(settings, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_of_adapter(name))
    for layer in _layers(model):
        _round_once(layer)
    return model


def project(
    inputs: torch.Tensor, weight_IO: torch.Tensor, bias: torch.Tensor | None, change: torch.Tensor
) -> torch.Tensor:
    """A frozen linear module's output plus an adapter's `change` to it, summed before rounding.

    peft and vLLM round the module's output first. An adapter that RL has trained changes it by less
    than half a step of bfloat16, so their sum rounds back to what it was, and most of the adapter
    is lost. Summed in float32, it is kept on average. `addmm` will not do: cuBLAS rounds first too.
    """
    total = product_in_fp32(inputs.flatten(0, -2), weight_IO).view(change.shape).add_(change)
    return (total if bias is None else total.add_(bias)).to(inputs.dtype)


class _Projection(torch.autograd.Function):
    """`project` for training, since torch has no gradient for a product in a wider dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        change: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        is_transposed: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(weight)  # the parameter itself: a view would outlive ZeRO-3's release
        ctx.is_transposed = is_transposed
        return project(inputs, weight if is_transposed else weight.T, bias, change)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        weight_OI = weight.T if ctx.is_transposed else weight
        return upstream @ weight_OI if ctx.needs_input_grad[0] else None, upstream, None, None, None


def _round_once(layer: Any) -> None:
    """Makes one of peft's layers compute through `project`."""
    base, is_transposed = layer.base_layer, isinstance(layer.base_layer, Conv1D)
    if not isinstance(layer.base_layer, torch.nn.Linear | Conv1D):
        return

    # Each weight is used within its own module's call, which is when ZeRO-3 gathers it.
    def frozen(inputs: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        return _Projection.apply(inputs, change, base.weight, base.bias, is_transposed)

    def adapted(inputs: torch.Tensor) -> torch.Tensor:
        narrow = layer.lora_A["default"](inputs) * layer.scaling["default"]
        return base(inputs, layer.lora_B["default"](narrow))

    base.forward, layer.forward = frozen, adapted


def is_of_adapter(name: str) -> bool:
    """Whether this parameter trains. A scoring head does, since the model comes without one."""
    return ".lora_" in name or name.startswith("score.")


def file_name(name: str) -> str:
    """The name that peft gives a parameter in an adapter's file."""
    return _PREFIX + name.replace(".default.", ".")


def set_adapter(model: Any, tensors: Tensors) -> None:
    """Copies the tensors of an adapter's file into a model that has one."""
    for name, parameter in model.named_parameters():
        if file_name(name) in tensors:
            parameter.data.copy_(tensors[file_name(name)])


def with_file_names(parts: Iterable[Tensors]) -> Tensors:
    """An adapter's parameters in one dict, under the names that its file has."""
    return {file_name(name): tensor for part in parts for name, tensor in part.items()}


def merged(model: Any, adapter: Tensors) -> Iterator[Tensors]:
    """Folds an adapter's file into a model that has one, and yields each weight that changes.

    Each sum is made in float32, and rounded once.
    """
    dtype = model.dtype
    set_adapter(model, adapter)
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            module.float().merge()
            yield {f"{name}.weight": module.to(dtype).get_base_layer().weight.detach()}
        elif name == "score":
            yield {"score.weight": module.weight.detach()}


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """Scales the adapter by 0. Skipping it would show ZeRO-3 the modules in an unusual order."""
    layers = _layers(model)
    for layer in layers:
        layer.set_scale("default", 0.0)
    yield
    for layer in layers:
        layer.set_scale("default", 1.0)


def _layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def write_adapter(folder: Path, tensors: Tensors, config: Config) -> None:
    """Writes tensors that have their file names as an adapter that peft and vLLM load."""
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

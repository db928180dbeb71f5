"""Turning a checkpoint into what diffusers loads: a whole pipeline, or an adapter for one."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from ...protocol import files
from ...protocol.run.directory import Run
from ...protocol.run.parts import is_weights, model_of
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.tensors import Tensors, read_file, write_shard
from ..export import MASTER_WEIGHT, in_shards
from ..files import weight_files
from ..hub import DIFFUSERS_WEIGHTS
from ..trained_weights import EMA
from .stored import ADAPTER, TRAINED

_Named = Iterator[tuple[str, torch.Tensor]]


def write_pipeline(run: Run, checkpoint: Path | None, folder: Path) -> None:
    """Writes the transformer, with any adapter merged. The other networks' weights are linked."""
    (model := model_of(run)).require()
    for path in model.listing:
        files.create_folder((copy := folder / path.relative_to(run.model)).parent)
        if not is_weights(path):
            files.copy(path, copy)
        elif path.parent.name != TRAINED:
            files.link_or_copy(path, copy)
    _write_transformer(folder / TRAINED, transformer_at(run, checkpoint))


def write_pipeline_adapter(run: Run, checkpoint: Path, folder: Path) -> None:
    """diffusers gives an adapter without settings a scale of 1, so ours goes into B."""
    dtype, adapter = getattr(torch, run.facts.stored_dtype), _adapter(run, checkpoint)
    write_shard(folder / ADAPTER, {f"{TRAINED}.{name}": t.to(dtype) for name, t in adapter.items()})


def transformer_at(run: Run, checkpoint: Path | None) -> _Named:
    """Each tensor in the dtype that it came in. An adapter's sum is rounded once."""
    paths = weight_files(run.model / TRAINED)
    opened = [safe_open(path, "pt") for path in paths]
    rest = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
    adapter: Tensors = {}
    if checkpoint and run.first_config().lora.is_on:
        adapter = _adapter(run, checkpoint)
    elif checkpoint:
        for name, master in _masters(checkpoint):
            yield name, master.to(rest.pop(name).get_tensor(name).dtype)
    for name, file in rest.items():
        tensor = file.get_tensor(name)
        first, second = (f"{name.removesuffix('.weight')}.lora_{part}.weight" for part in "AB")
        if first in adapter:
            tensor = (adapter[second] @ adapter[first]).add_(tensor).to(tensor.dtype)
        yield name, tensor


def _adapter(run: Run, checkpoint: Path) -> Tensors:
    scale = run.first_config().lora.scale
    return {
        name.replace(".default.", "."): tensor * scale if ".lora_B." in name else tensor
        for name, tensor in _masters(checkpoint)
    }


def _masters(checkpoint: Path) -> _Named:
    """The weights that trained, or their EMA if the checkpoint has one."""
    for file, shard in read_manifest(checkpoint).shards.items():
        has_ema = any(name.startswith(f"{EMA}/") for name in shard["tensors"])
        prefix = f"{EMA}/" if has_ema else MASTER_WEIGHT
        for name, tensor in read_file(checkpoint / file, shard, prefix):
            yield name.removeprefix(prefix), tensor


def _write_transformer(folder: Path, tensors: _Named) -> None:
    shards = [write_shard(folder / str(n), part) for n, part in enumerate(in_shards(tensors))]
    stem, places = DIFFUSERS_WEIGHTS.removesuffix(".safetensors"), dict[str, str]()
    for number, shard in enumerate(shards):
        numbered = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        files.rename(folder / str(number), folder / (name := f"{stem}{numbered}.safetensors"))
        places |= dict.fromkeys(shard["tensors"], name)
    if len(shards) > 1:
        size = sum(shard["size"] for shard in shards)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        files.write_json(folder / f"{DIFFUSERS_WEIGHTS}.index.json", index)

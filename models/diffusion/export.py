"""Turning a checkpoint into what diffusers loads: a whole pipeline, or an adapter for one."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

from ...protocol import files
from ...protocol.run.directory import Run
from ...protocol.run.parts import is_weights, model_of
from ...protocol.weights.tensors import Tensors, write_shard
from ..export import read_masters, write_network
from ..hub import DIFFUSERS_WEIGHTS
from . import read_pipeline
from .initial import PipelineLora
from .stored import ADAPTED, ADAPTERS

_Named = Iterator[tuple[str, torch.Tensor]]


def write_pipeline(run: Run, checkpoint: Path | None, folder: Path) -> None:
    """Writes each transformer, with any adapter merged. The other networks' weights are linked."""
    (model := model_of(run)).require()
    family = read_pipeline(run.model)
    for path in (path for path in model.listing if path.parent != run.adapter):
        files.create_folder((copy := folder / path.relative_to(run.model)).parent)
        if not is_weights(path):
            files.copy(path, copy)
        elif path.parent.name not in family.transformers:
            files.link_or_copy(path, copy)
    in_policy = {(each.path, each.name) for each in family.policy_tensors().values()}
    for prefix, part in family.policy_parts.items():
        trained = ((n.removeprefix(prefix), t) for n, t in transformer_at(run, checkpoint, prefix))
        left_out = (each for each in family.folder.tensors(part) if each[:2] not in in_policy)
        tensors = chain(trained, ((t.name, t.read()) for t in left_out))
        write_network(folder / part / DIFFUSERS_WEIGHTS, tensors)


def write_pipeline_adapter(run: Run, checkpoint: Path, folder: Path) -> None:
    """diffusers gives an adapter without settings a scale of 1, so ours goes into B."""
    dtype, adapter = getattr(torch, run.facts.stored_dtype), _adapter(run, checkpoint)
    for prefix, part in read_pipeline(run.model).policy_parts.items():
        if names := [name for name in adapter if name.startswith(prefix)]:
            own = {ADAPTED + name.removeprefix(prefix): adapter[name].to(dtype) for name in names}
            write_shard(folder / ADAPTERS[part], own)


def transformer_at(run: Run, checkpoint: Path | None, prefix: str = "") -> _Named:
    """The policy's tensors whose names have this prefix, each in the dtype that it came in.

    An adapter's sum is rounded once."""
    stored = read_pipeline(run.model).policy_tensors()
    rest = {name: tensor for name, tensor in stored.items() if name.startswith(prefix)}
    adapter: Tensors = {}
    if run.first_config().lora.is_on:
        adapter = _adapter(run, checkpoint)
    elif checkpoint:
        for name, master in read_masters(checkpoint):
            if name.startswith(prefix):
                yield name, master.to(rest.pop(name).read().dtype)
    for name in rest:
        tensor = rest[name].read()
        first, second = (f"{name.removesuffix('.weight')}.lora_{part}.weight" for part in "AB")
        if first in adapter:
            tensor = (adapter[second] @ adapter[first]).add_(tensor).to(tensor.dtype)
        yield name, tensor


def _adapter(run: Run, checkpoint: Path | None) -> Tensors:
    """Its factors, with its scale in B. Without a checkpoint, those that the run began with."""
    lora = run.first_config().lora
    if not checkpoint:
        has_two = len(read_pipeline(run.model).transformers) > 1
        return PipelineLora(run.adapter, has_two).tensors() if lora.path else {}
    return {
        name.replace(".default.", "."): tensor * lora.scale if ".lora_B." in name else tensor
        for name, tensor in read_masters(checkpoint)
    }

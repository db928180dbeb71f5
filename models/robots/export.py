"""Turning a checkpoint back into a policy's folder, with every file and tensor that came in."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...protocol import files
from ...protocol.run.directory import Run
from ...protocol.run.parts import is_weights, model_of
from ..export import read_masters, write_network
from ..lora.layers import dithered
from ..tensors.headers import stored_tensors
from . import read_policy

_Named = Iterator[tuple[str, torch.Tensor]]


def trained_at(run: Run, checkpoint: Path | None) -> _Named:
    """The weights that the run changes, by the network's names and in the dtypes of its files.

    An adapter is merged, in such a way that rounding keeps it on average.
    """
    config, folder = run.first_config(), read_policy(run.model)
    adapted, factors = folder.adapted_modules(config), {}
    rest = [name for name in folder.trained_shapes(config) if ".lora_" not in name]
    for name, master in read_masters(checkpoint) if checkpoint else ():
        if name in rest:
            rest.remove(name)
            yield name, master.to(folder.tensors[name].read().dtype)
        elif ".lora_" in name:
            factors[name] = master
    yield from ((name, folder.tensors[name].read()) for name in rest)
    for seed, module in enumerate(adapted):
        total = weight = folder.tensors[name := f"{module}.weight"].read()
        if checkpoint:
            first, second = (factors[f"{module}.lora_{part}.default.weight"] for part in "AB")
            total = torch.addmm(weight.float(), second, first, alpha=config.lora.scale)
            total = dithered(total, seed) if weight.dtype == torch.bfloat16 else total
        yield name, total.to(weight.dtype)


def write_policy(run: Run, checkpoint: Path | None, folder: Path) -> None:
    """Any adapter is merged, and any value head left out."""
    (model := model_of(run)).require()
    for path in (path for path in model.listing if not is_weights(path)):
        files.create_folder((copy := folder / path.relative_to(run.model)).parent)
        files.copy(path, copy)
    write_network(folder / "model.safetensors", _as_stored(run, checkpoint))


def _as_stored(run: Run, checkpoint: Path | None) -> _Named:
    """Each tensor under the name that it came in."""
    own = read_policy(run.model).tensors
    rest = {tensor.name: tensor for tensor in stored_tensors(run.model)}
    for name, tensor in trained_at(run, checkpoint):
        yield rest.pop(own[name].name).name, tensor
    yield from ((name, stored.read()) for name, stored in rest.items())

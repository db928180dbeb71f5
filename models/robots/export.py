"""Turning a checkpoint back into a policy's folder, with every file and tensor that came in."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...protocol import files
from ...protocol.run.directory import Run
from ...protocol.run.parts import is_weights, model_of
from ..export import read_masters, write_network
from ..tensors.headers import stored_tensors
from ..trained_weights import CRITIC
from . import read_policy

_Named = Iterator[tuple[str, torch.Tensor]]


def trained_at(run: Run, checkpoint: Path | None) -> _Named:
    """What a version of the checkpoint's step would hold, in float32."""
    if checkpoint:
        yield from (each for each in read_masters(checkpoint) if not each[0].startswith(CRITIC))
        return
    folder = read_policy(run.model)
    for name, shape in folder.trained_shapes(run.first_config()).items():
        yield name, torch.zeros(shape) if ".lora_" in name else folder.tensors[name].read().float()


def write_policy(run: Run, checkpoint: Path | None, folder: Path) -> None:
    """Any adapter is merged, and any value head left out."""
    (model := model_of(run)).require()
    for path in (path for path in model.listing if not is_weights(path)):
        files.create_folder((copy := folder / path.relative_to(run.model)).parent)
        files.copy(path, copy)
    write_network(folder / "model.safetensors", _as_stored(run, checkpoint))


def _as_stored(run: Run, checkpoint: Path | None) -> _Named:
    """Each tensor under the name and in the dtype that it came in. A sum is rounded once."""
    own, scale = read_policy(run.model).tensors, run.first_config().lora.scale
    rest, factors = {each.name: each for each in stored_tensors(run.model)}, {}
    for name, master in trained_at(run, checkpoint):
        if ".lora_" in name:
            factors[name] = master
        else:
            yield own[name].name, master.to(rest.pop(own[name].name).read().dtype)
    for module in (name.partition(".lora_A.")[0] for name in factors if ".lora_A." in name):
        first, second = (factors[f"{module}.lora_{part}.default.weight"] for part in "AB")
        weight = (stored := rest.pop(own[f"{module}.weight"].name)).read()
        yield stored.name, torch.addmm(weight.float(), second, first, alpha=scale).to(weight.dtype)
    yield from ((name, stored.read()) for name, stored in rest.items())

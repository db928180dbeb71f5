"""Robot policies with random weights. All but the weights is as their own libraries wrote it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from slurmrl.models.robots import read_policy
from slurmrl.models.robots.completing import refitted
from slurmrl.models.robots.new import write_small_flow
from slurmrl.models.robots.openvla_import import convert_openvla

from . import seeded
from .seeded import ACTION, FRONT, STATE, WRIST

TYPES = ("small_flow", "smolvla", "pi05", "openvla_oft")
REAL_SIZE = "smolvla-450m"
"""SmolVLA as it is published: chunks of 50 in 10 steps, from images of 512 pixels."""
WRITTEN = Path(__file__).with_name("written")
SHAPES = {FRONT: (24, 24, 3), WRIST: (24, 24, 3), STATE: (8,), ACTION: (7,)}


def make_policy(folder: Path, name: str, shapes=None, **settings) -> Path:
    """Saves one of `TYPES`, or `REAL_SIZE`. Keywords change its config.json.

    `shapes` has those of `action`, `observation.state` and its cameras, for another robot's.
    """
    sizes = {key: shape[0] for key, shape in (shapes or SHAPES).items() if len(shape) == 1}
    statistics = seeded.statistics(sizes)
    if name == "small_flow":
        tiny = {"chunk_size": 4, "width": 32, "channels": 4, "word_buckets": 8}
        write_small_flow(folder, shapes or SHAPES, statistics, **tiny | settings)
        return folder
    if name == "openvla_oft":
        source = make_openvla(folder.with_name(f"{folder.name}-original"), sizes[STATE])
        convert_openvla(source, folder, [FRONT, WRIST])
    else:
        shutil.copytree(WRITTEN / name, folder, ignore=shutil.ignore_patterns("res*", "tens*"))
        seeded.write_tokenizer(folder / "tokenizer")
        dtype = torch.bfloat16 if name == REAL_SIZE else torch.float32
        save_file(_weights(name, dtype), folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if shapes:
        refitted(read_policy(folder), shapes, statistics)
    return folder


def make_openvla(folder: Path, state: int = 8) -> Path:
    """A checkpoint as OpenVLA-OFT's fine-tuning leaves it."""
    seeded.write_tokenizer(folder)
    shutil.copy(WRITTEN / "openvla_oft/config.json", folder)
    weights, prefix = _weights("openvla_oft", torch.float32), "proprio_projector."
    projector = {n.replace(prefix, "module."): weights.pop(n) for n in [*weights] if prefix in n}
    first = seeded.weight(f"{prefix}fc1.weight", (len(projector["module.fc1.weight"]), state))
    projector["module.fc1.weight"] = torch.from_numpy(first)
    torch.save(projector, folder / "proprio_projector--10_checkpoint.pt")
    save_file(weights, folder / "model.safetensors")
    return folder


def results_of(name: str) -> dict:
    """What the policy's own library made of the seeded observations."""
    return json.loads((WRITTEN / name / "results.json").read_text())


def _weights(name: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    shapes = json.loads((WRITTEN / name / "tensors.json").read_text()).items()
    return {each: torch.from_numpy(seeded.weight(each, shape)).to(dtype) for each, shape in shapes}

"""A learner's tensors, whole and by name, whatever the sharding: gathering and restoring them.

So a checkpoint opens under any number of ranks and any ZeRO stage. The ranks take turns to own a
file's worth of tensors, and all ranks must run through these iterators together.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from deepspeed import zero
from safetensors import safe_open

from ...config import buffers
from ...models.trained_weights import trained_weights
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.tensors import Tensors
from .learner import Learner

_MOMENTS = ("exp_avg", "exp_avg_sq")

Files = Iterator[tuple[str, Tensors]]
"""This rank's tensors, by the end of their file's name."""


def own_weights(learner: Learner) -> Files:
    """On the device, in the dtype and under the names of the model's own files.

    They may be the live parameters, so copy them before the next update.
    """
    tensors: Tensors = {}
    seen, trained = set(), trained_weights(learner.config)
    for name, tensor in learner.model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and trained.is_published(name):
            seen.add(id(tensor))  # a tied weight is stored once
            tensors[name] = tensor

    def fetch(names: list[str], mine: bool) -> Tensors:
        shard: Tensors = {}
        for name in names:
            tensor = tensors[name]
            dtype = learner.stored_dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
            with zero.GatheredParameters([tensor]):
                if mine:
                    shard[name] = tensor.detach().to(dtype, copy=hasattr(tensor, "ds_id"))
        return trained.with_file_names(learner.model, shard) if mine else {}

    return _in_turns(learner, plan_shards(tensors, learner.stored_dtype.itemsize), fetch)


def own_state(learner: Learner) -> Files:
    """Copies on the host."""
    parameters = learner.parameters()

    def fetch(names: list[str], mine: bool) -> Tensors:
        shard: Tensors = {}
        for name in names:
            state = {"weight": fragments.safe_get_full_fp32_param(parameters[name])}
            for moment in _MOMENTS:
                state[moment] = fragments.safe_get_full_optimizer_state(parameters[name], moment)
            if mine:
                shard |= {f"{part}/{name}": t.to("cpu", copy=True) for part, t in state.items()}
        return shard

    return _in_turns(learner, plan_shards(parameters, 12), fetch)


def read_checkpoint(learner: Learner, folder: Path) -> None:
    """The files are mapped, so that each rank reads only its own part of them."""
    manifest = read_manifest(folder)
    with ExitStack() as stack:
        file_of: dict[str, Any] = {}
        for name, shard in manifest.shards.items():
            file = stack.enter_context(safe_open(folder / name, "pt"))
            file_of |= dict.fromkeys(shard["tensors"], file)
        for part in ("weight", *_MOMENTS):
            for name, parameter in learner.parameters().items():
                learner.tick()
                key = f"{part}/{name}"
                _restore(parameter, part, file_of[key].get_tensor(key))
            if part == "weight":
                learner.idle_step()
    learner.set_optimizer_steps(manifest.state["optimizer_steps"])


def _restore(parameter: Any, part: str, value: torch.Tensor) -> None:
    if not hasattr(parameter, "ds_id"):
        if part == "weight":
            fragments.safe_set_full_fp32_param(parameter, value)
        else:
            fragments.safe_set_full_optimizer_state(parameter, value, part)
        return
    # ZeRO-3's own setter fails where the ranks do not divide a tensor evenly.
    size = parameter.ds_tensor.ds_numel
    local = value.flatten()[dist.get_rank() * size :][:size]
    local = torch.nn.functional.pad(local, (0, size - len(local)))
    if part == "weight":
        fragments.safe_set_local_fp32_param(parameter, local)
    else:
        fragments.safe_set_local_optimizer_state(parameter, local, part)


def plan_shards(tensors: Tensors, bytes_per_element: int) -> list[list[str]]:
    """Cut only between layers, since renaming may merge the tensors of one."""
    shards: list[list[str]] = []
    filled = buffers.SHARD_BYTES
    for _, group in groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = list(group)
        elements = sum(getattr(tensors[n], "ds_numel", tensors[n].numel()) for n in layer)
        if filled + elements * bytes_per_element > buffers.SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1] += layer
        filled += elements * bytes_per_element
    return shards


def _in_turns(
    learner: Learner, plan: list[list[str]], fetch: Callable[[list[str], bool], Tensors]
) -> Files:
    """In each round all ranks gather a file for each rank, and then all work on theirs at once."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for first in range(0, len(plan), ranks):
        shard: Tensors = {}
        for owner, names in enumerate(plan[first : first + ranks]):
            learner.tick()
            shard |= fetch(names, owner == rank)
        if shard:
            numbered = f"-{first + rank + 1:05}-of-{len(plan):05}" if len(plan) > 1 else ""
            yield f"{numbered}.safetensors", shard

"""Divides a learner's tensors among files, whole and by name, whatever the sharding.

So a checkpoint opens under any number of ranks and any ZeRO stage. The ranks take turns to hold a
file's worth of tensors, and all ranks must run through these iterators together.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby, product, zip_longest
from typing import Any

import torch

from ...config import buffers
from ...models.tensors.float32 import float32_copies
from ...models.trained_weights import trained_weights
from ...protocol.weights.tensors import Tensors
from .learner import Learner
from .mesh import STATE_PARTS
from .zero import whole_shape

Files = Iterator[tuple[str, Tensors]]
"""The files that this rank is to write: the end of each one's name, and its tensors."""


def weight_files(learner: Learner) -> Files:
    """The weights to publish: on the device, in the dtype and under the names of the model's files.

    They may be the live parameters, so copy them before the next update.
    """
    tensors: Tensors = {}
    seen, trained = set(), trained_weights(learner.config)
    for name, tensor in learner.model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and trained.is_published(name, tensor.requires_grad):
            seen.add(id(tensor))  # a tied weight is stored once
            tensors[name] = tensor
    exact = float32_copies(learner.model)

    def fetch(files: list[list[str]]) -> Tensors:
        shard: Tensors = {}
        for owner, names in enumerate(files):
            learner.tick()
            for name in names:
                whole = learner.mesh.collect(exact.get(tensors[name], tensors[name]), owner)
                if whole is not None:
                    shard[name] = whole.to(learner.published_dtype(name, whole))
        return trained.with_file_names(learner.model, shard) if shard else {}

    return _in_turns(learner, plan_shards(tensors, learner.stored_dtype.itemsize), fetch)


def state_files(learner: Learner) -> Files:
    """The files of a checkpoint, as copies on the host."""
    parameters, parts = learner.networks.named(), (*STATE_PARTS, *learner.averages)

    def collect(parameter: torch.Tensor, part: str, owner: int) -> torch.Tensor | None:
        with learner.reaching(parameter, part) as state:
            return learner.mesh.collect_state(parameter, state, owner)

    def fetch_next(keys: tuple[Any, ...]) -> Tensors:
        """A tensor for each rank. All then copy theirs at once, and a GPU holds no more of them."""
        learner.tick()
        wanted = {owner: key for owner, key in enumerate(keys) if key}
        found = {
            f"{part}/{name}": collect(parameters[name], part, owner)
            for owner, (name, part) in wanted.items()
        }
        return {
            key: whole.to("cpu", copy=True) for key, whole in found.items() if whole is not None
        }

    def fetch(files: list[list[str]]) -> Tensors:
        shard: Tensors = {}
        for keys in zip_longest(*(product(names, parts) for names in files)):
            shard |= fetch_next(keys)
        return shard

    return _in_turns(learner, plan_shards(parameters, len(parts) * torch.float32.itemsize), fetch)


def plan_shards(tensors: Tensors, bytes_per_element: int) -> list[list[str]]:
    """List each file's tensors. A layer is never cut, since renaming may merge its tensors."""
    shards: list[list[str]] = []
    filled = buffers.SHARD_BYTES
    for _, group in groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = list(group)
        elements = sum(whole_shape(tensors[name]).numel() for name in layer)
        if filled + elements * bytes_per_element > buffers.SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1] += layer
        filled += elements * bytes_per_element
    return shards


def _in_turns(
    learner: Learner, plan: list[list[str]], fetch: Callable[[list[list[str]]], Tensors]
) -> Files:
    """In each round all ranks gather a file for each rank, and then all work on theirs at once."""
    rank, ranks = learner.mesh.rank, learner.mesh.size
    for first in range(0, len(plan), ranks):
        if shard := fetch(plan[first : first + ranks]):
            numbered = f"-{first + rank + 1:05}-of-{len(plan):05}" if len(plan) > 1 else ""
            yield f"{numbered}.safetensors", shard

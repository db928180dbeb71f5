"""Puts a checkpoint back into a learner: first its weights, and later the optimizer's moments.

Between the two the weights can be published, so the workers begin while the ranks still compile.
All ranks call each function together. Files are mapped, so a rank reads only its share.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...models.tensors.float32 import float32_copies
from ...protocol.weights.manifest import read_manifest
from .learner import Learner
from .mesh import STATE_PARTS

_WEIGHT, *_MOMENTS = STATE_PARTS


@torch.no_grad()
def restore_weights(learner: Learner, folder: Path) -> None:
    """Restore the master weights, their averages and the model's. Call this before `warm_up`.

    An average that the run did not keep until now begins at these weights.
    """
    _read(learner, folder, [_WEIGHT])
    shards = read_manifest(folder).shards.values()
    saved = {key.partition("/")[0] for shard in shards for key in shard["tensors"]}
    for name, average in learner.averages.items():
        if name in saved:
            _read(learner, folder, [name])
        else:
            average.restart()
    exact, trained = float32_copies(learner.networks), learner.networks.named().values()
    _refuse(_unread(learner, restored=set(trained)), f"{folder} lacks it")
    for parameter in trained:
        learner.tick()
        learner.mesh.take_master(parameter)
        if parameter in exact:
            exact[parameter].copy_(learner.mesh.whole_master(parameter))


def restore_moments(learner: Learner, folder: Path) -> None:
    """Call this after `warm_up`, whose idle step creates the moments, and would change them."""
    _read(learner, folder, _MOMENTS)
    learner.set_optimizer_steps(read_manifest(folder).state["optimizer_steps"])


def require_initial_weights(learner: Learner) -> None:
    """For a start without a checkpoint. Raises if the learner was built to expect one."""
    _refuse(_unread(learner, restored=set()), "there is none")


def _read(learner: Learner, folder: Path, parts: Sequence[str]) -> None:
    with ExitStack() as stack:
        places: dict[tuple[str, str], tuple[Any, str]] = {}
        for name, shard in read_manifest(folder).shards.items():
            file = stack.enter_context(safe_open(folder / name, "pt"))
            for key in shard["tensors"]:
                part, _, saved = key.partition("/")
                places[part, learner.parameter_name(saved)] = file, key
        for part in parts:
            for name, parameter in learner.networks.named().items():
                learner.tick()
                file, key = places[part, name]
                with learner.reaching(parameter, part) as state:
                    learner.mesh.restore_state(parameter, state, file.get_tensor(key))


def _unread(learner: Learner, restored: set[torch.Tensor]) -> list[str]:
    """The parameters that were left for a checkpoint to fill, but for those that it does."""
    return [name for name, parameter in learner.unread() if parameter not in restored]


def _refuse(unread: list[str], reason: str) -> None:
    if unread:
        raise RuntimeError(f"{unread[0]} was to come from a checkpoint, but {reason}")

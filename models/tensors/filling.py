"""Giving a hollow network its weights, one at a time, so that no rank need hold it whole."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ...config.errors import Fatal
from .headers import StoredTensor

Shard = Callable[[torch.nn.Parameter], None]
"""Leaves each rank its part of the first rank's parameter, in place. All call it together."""


def fill(
    model: Any,
    stored: Mapping[str, StoredTensor],
    dtype: torch.dtype,
    device: Any,
    shard: Shard | None,
) -> Any:
    """Reads all that the model's files hold in one dtype, as ZeRO needs it. Returns the model."""
    for name, empty in model.state_dict(keep_vars=True).items():
        if name not in stored or stored[name].shape != list(empty.shape):
            raise Fatal(f"the model's files have no {name} of the shape {list(empty.shape)}")
        is_parameter = isinstance(empty, torch.nn.Parameter)
        own = dtype if empty.is_floating_point() else empty.dtype
        tensor = torch.empty(empty.shape, dtype=own, device=device)
        if not (shard and is_parameter and dist.get_rank()):
            tensor.copy_(stored[name].read())
        if is_parameter:
            tensor = torch.nn.Parameter(tensor)
            if shard:
                shard(tensor)
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, tensor)
    for module in model.modules():  # the buffers that are computed, and not stored
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return model

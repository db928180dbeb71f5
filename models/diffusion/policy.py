"""The network that trains. It is read one tensor at a time, so no rank need ever hold it whole."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors.filling import Shard, fill
from .base import DiffusionFamily


def load_policy(
    family: DiffusionFamily, dtype: torch.dtype, device: Any = "cpu", shard: Shard | None = None
) -> Any:
    """Without dropout, and with all that its files hold in one dtype, as ZeRO needs it."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = family.build_policy().eval()
    return fill(model, family.policy_tensors(), dtype, device, shard)


class ByNoise(torch.nn.ModuleDict):
    """Two of Wan's transformers as one. The first takes the times from `boundary` up."""

    def __init__(self, transformers: dict[str, Any], boundary: float) -> None:
        super().__init__(transformers)
        self._boundary = boundary

    def forward(self, hidden_states: Tensor, timestep: Tensor, **inputs: Any) -> tuple[Tensor]:
        def run(transformer: Any, latents: Tensor, rows: Any) -> Tensor:
            own = {k: v[rows] if torch.is_tensor(v) else v for k, v in inputs.items()}
            return transformer(latents[rows], timestep[rows], **own)[0]

        is_noisy, parts, idle = timestep >= self._boundary, [], hidden_states.new_zeros(())
        for transformer, rows in zip(self.values(), (is_noisy, ~is_noisy), strict=True):
            if rows.any():
                parts.append(run(transformer, hidden_states, rows))
            elif dist.is_initialized():
                # Ranks must call the same modules, whatever their times. One token will do.
                idle = 0 * run(transformer, hidden_states[:, :, :1, :2, :2], slice(1)).sum()
        order = (~is_noisy).int().argsort(stable=True).argsort()
        return (torch.cat(parts)[order] + idle,)

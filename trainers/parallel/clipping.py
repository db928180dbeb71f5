"""Keeping some parameters' gradients out of the norm by which DeepSpeed clips all of them.

tests/unit/trainers/test_mtp.py fails when a private part that is used here moves.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def leave_out_of_norm(optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
    """These must be in parameter groups of their own. They are scaled as the others are clipped,
    and if their gradient is not finite the update is still skipped."""
    apart = set(map(id, parameters))
    # DeepSpeed takes a group's norm over a list, which below ZeRO-3 has only this rank's part.
    groups = getattr(optimizer, "bit16_groups", None) or optimizer.fp16_groups
    lists = getattr(optimizer, "params_in_partition", groups)
    ignored = {id(each) for each, group in zip(lists, groups, strict=True) if id(group[0]) in apart}

    def without_them(take_norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def norm(*arguments: Any, **options: Any) -> torch.Tensor:
            found = take_norm(*arguments, **options)  # it is -1 for one that is not finite
            return found.clamp(max=0) if id(arguments[-1]) in ignored else found

        return norm

    for name in ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload"):
        setattr(optimizer, name, without_them(getattr(optimizer, name)))

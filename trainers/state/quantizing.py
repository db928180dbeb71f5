"""Rounding a version's matrices to FP8, for workers that generate in it.

FP8 is a floating format, whose precision is the same over a range of 28,000 to 1. So one scale for
a whole matrix loses nothing against one for each row or block, and it survives any way of slicing
or fusing matrices. A scale is a power of two, and stays as it is until a weight outgrows it. A
delta therefore holds only the weights that have crossed to another code.
"""

from collections import defaultdict
from typing import Any

import torch

from ...models.tensors.fp8 import LARGEST_CODE, is_held_in_fp8, scale_name
from ...protocol.weights.tensors import FP8, Tensors

_HEADROOM = 2
_SMALLEST_SCALE = 2.0**-20  # for a matrix of zeros. float16 can still hold it
_ELEMENTS_AT_ONCE = 1 << 26


@torch.no_grad()
def quantized(tensors: Tensors, last_version: Tensors, text_config: Any) -> Tensors:
    """One file's tensors, with codes in place of the matrices, and with their scales."""
    matrices: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        if is_held_in_fp8(name, text_config):
            matrices[scale_name(name)].append(name)
    result = dict(tensors)
    for key, names in matrices.items():
        peaks = [torch.linalg.vector_norm(tensors[name], torch.inf) for name in names]
        result[key] = scale = _scale(torch.stack(peaks).max().float(), last_version.get(key))
        result |= {name: _codes(tensors[name], scale) for name in names}
    return result


def _scale(peak: torch.Tensor, last: torch.Tensor | None) -> torch.Tensor:
    """It is not finite if a weight is not, which is how the writer finds out."""
    fresh = (_HEADROOM * peak / LARGEST_CODE).clamp(min=_SMALLEST_SCALE).log2().ceil().exp2()
    if last is None:
        return fresh
    last = last.to(peak.device)
    return torch.where(peak <= LARGEST_CODE * last, last, fresh)


def _codes(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """In parts, since a layer's experts may be one tensor of gigabytes."""
    codes = torch.empty(weight.shape, dtype=FP8, device=weight.device)
    rows = max(1, _ELEMENTS_AT_ONCE // weight[0].numel())
    for target, part in zip(codes.split(rows), weight.split(rows), strict=True):
        target.copy_(part / scale)
    return codes

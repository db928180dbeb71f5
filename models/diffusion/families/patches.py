"""Families whose transformer takes each 2 x 2 patch of a latent as one token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..base import JOINT_ATTENTION, DiffusionFamily

if TYPE_CHECKING:
    from torch import Tensor


class PackedPatches(DiffusionFamily):
    lora_targets = JOINT_ATTENTION

    @property
    def patch(self) -> int:
        return 2

    def _unshifted_times(self, steps: int) -> list[float]:
        return [1 - step / steps for step in range(steps)]


def pack(latents: Tensor) -> Tensor:
    """[batch, tokens, 4 * channels]"""
    from torch.nn.functional import pixel_unshuffle

    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    from torch.nn.functional import pixel_shuffle

    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)

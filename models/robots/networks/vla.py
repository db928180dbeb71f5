"""What the vision-language-action networks share: their prompts, their images and their prefix."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..types.vla import VlaFolder
from .layers import Memory, Rotation


def tokenized(folder: VlaFolder, prompts: Sequence[str]) -> dict[str, Any]:
    """Padded only to the longest, since padding has no position and is attended to by none."""
    rows = folder.tokenizer([*prompts], max_length=folder.most_tokens, truncation=True).input_ids
    tokens = np.full((len(rows), max(map(len, rows))), -1)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return {"tokens": tokens.clip(0), "is_token": tokens >= 0}


def letterboxed(images: Tensor, size: tuple[int, int], is_centred: bool) -> Tensor:
    """Scaled to fit, with black around them, or else above and to the left of them."""
    ratio = max(old / new for old, new in zip(images.shape[2:], size, strict=True))
    height, width = (int(old / ratio) for old in images.shape[2:])
    rows, columns = size[0] - height, size[1] - width
    top, left = (rows // 2, columns // 2) if is_centred else (rows, columns)
    scaled = functional.interpolate(images, (height, width), mode="bilinear")
    return functional.pad(scaled, (left, columns - left, top, rows - top))


def image_tokens(
    see: Callable[[Tensor], Tensor], cameras: list[Tensor], has_camera: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens of all cameras in turn, from one pass, and which of them a row really has."""
    tokens = see(torch.stack(cameras, dim=1).flatten(0, 1)).unflatten(0, has_camera.shape)
    return tokens.flatten(1, 2), has_camera[..., None].expand(tokens.shape[:3]).flatten(1)


def summarized(hidden: Tensor, is_real: Tensor) -> Tensor:
    """The mean of the real tokens, at the scale that a new value head expects."""
    total = (hidden.detach().float() * is_real[..., None]).sum(1)
    return functional.layer_norm(total, total.shape[1:])


class ReadPrefix(NamedTuple):
    """An observation as the backbone has read it."""

    memories: list[Memory]
    """Those of each layer."""
    is_real: Tensor
    """[B, S]"""
    summary: Tensor

    @classmethod
    def of(
        cls, layers: Iterable[nn.Module], hidden: Tensor, is_real: Tensor, mask: Tensor, head: int
    ) -> "ReadPrefix":
        rotation, memories = Rotation.at(is_real.cumsum(1) - 1, head), list[Memory]()
        for layer in layers:
            hidden, *memory = layer(hidden, rotation, mask)
            memories.append(memory)
        return cls(memories, is_real, summarized(hidden, is_real))

    def followed_by(self, sees: Tensor, head: int) -> tuple[Rotation, Tensor]:
        """The rotation and the mask of T further tokens, which see the prefix, and of each other
        what `sees` [1 or T, T] says."""
        steps = torch.arange(sees.shape[1], device=sees.device)
        before = self.is_real[:, None].expand(-1, len(sees), -1)
        mask = torch.cat([before, sees.expand(len(before), -1, -1)], dim=2)
        return Rotation.at(self.is_real.sum(1, keepdim=True) + steps, head), mask

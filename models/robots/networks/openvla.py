"""OpenVLA-OFT's network. Its towers have timm's names, and its decoder attends both ways."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ....config.schema import Config
from ..base import Batch
from ..tokens import TokenPolicy
from ..types.openvla import STATE_PROJECTOR, TOWERS, OpenVlaFolder
from ..types.sizes import StackSize
from .layers import LayerStyle, PolicyLayer, Rotation, group
from .vla import image_tokens, summarized, tokenized

_TOWER_HEADS = 16
_SPACE, _STOP = 29871, 2
"""Llama 2's tokens before and after the actions."""
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
"""The mean and the deviation of the pixels that DINOv2 expects."""


class Perceptron(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        for number in range(1, len(widths)):
            self.add_module(f"fc{number}", nn.Linear(widths[number - 1], widths[number]))

    def forward(self, hidden: Tensor) -> Tensor:
        *inner, last = self.children()
        for linear in inner:
            hidden = functional.gelu(linear(hidden))
        return last(hidden)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.scale_factor


class TowerBlock(nn.Module):
    def __init__(self, size: StackSize, is_dino: bool) -> None:
        super().__init__()
        width = size.width
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = Perceptron(width, size.inner, width)
        self.ls1, self.ls2 = (LayerScale(width) if is_dino else nn.Identity() for _ in range(2))

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.attn["qkv"](self.norm1(hidden)).unflatten(2, (3, _TOWER_HEADS, -1))
        read = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        hidden = hidden + self.ls1(self.attn["proj"](read.transpose(1, 2).flatten(2)))
        return hidden + self.ls2(self.mlp(self.norm2(hidden)))


class TimmTower(nn.Module):
    """It takes pixels between -1 and 1, as SigLIP does."""

    def __init__(self, size: StackSize, patches: int, patch: int, is_dino: bool) -> None:
        super().__init__()
        self._is_dino = is_dino
        self.patch_embed = group(proj=nn.Conv2d(3, size.width, patch, patch))
        self.pos_embed = nn.Parameter(torch.zeros(1, patches, size.width))
        self.blocks = nn.ModuleList(TowerBlock(size, is_dino) for _ in range(size.layers))
        if is_dino:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, size.width))
            self.reg_token = nn.Parameter(torch.zeros(1, 4, size.width))

    def forward(self, pixels: Tensor) -> Tensor:
        if self._is_dino:
            mean, std = torch.tensor(_IMAGENET, device=pixels.device)[..., None, None]
            pixels = ((pixels.float() / 2 + 0.5 - mean) / std).to(pixels.dtype)
        hidden = self.patch_embed["proj"](pixels).flatten(2).transpose(1, 2) + self.pos_embed
        patches = hidden.shape[1]
        if self._is_dino:
            first = torch.cat([self.cls_token, self.reg_token], dim=1)
            hidden = torch.cat([first.expand(len(hidden), -1, -1), hidden], dim=1)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden[:, -patches:]


class OpenVla(TokenPolicy):
    folder: OpenVlaFolder

    def __init__(self, folder: OpenVlaFolder, config: Config) -> None:
        super().__init__(folder, config)
        decoder, text = folder.decoder, folder.settings.get("text_config") or {}
        patch = folder.shape(f"vision_backbone.{TOWERS[0]}.patch_embed.proj.weight")[-1]
        side, width = math.isqrt(folder.patches) * patch, decoder.width
        self.summary_size, self.image_size = width, (side, side)
        self._head = decoder.queries // text.get("num_attention_heads", 32)
        towers = {
            name: TimmTower(folder.tower(name), folder.patches, patch, name == TOWERS[0])
            for name in TOWERS
        }
        self.vision_backbone: Any = group(**towers)
        features = sum(folder.tower(name).width for name in TOWERS)
        self.projector = Perceptron(features, 4 * features, width, width)
        for size in folder.states.values():
            self.add_module(STATE_PROJECTOR, Perceptron(size, width, width))
        norm = partial(nn.RMSNorm, eps=text.get("rms_norm_eps", 1e-6))
        style = LayerStyle(self._head, norm, functional.silu)
        layers = nn.ModuleList(PolicyLayer(decoder, style) for _ in range(decoder.layers))
        words = folder.shape("language_model.lm_head.weight")[0]
        self.language_model: Any = group(
            model=group(embed_tokens=nn.Embedding(words, width), layers=layers, norm=norm(width)),
            lm_head=nn.Linear(width, words, bias=False),
        )

    def blocks(self) -> list[nn.Module]:
        seeing = (block for tower in self.vision_backbone.values() for block in tower.blocks)
        return [*seeing, *self.language_model.model.layers]

    def _logits(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Each action's place is an empty token, and is predicted from the one before it."""
        llama, folder = self.language_model.model, self.folder
        seen, _ = image_tokens(self._see, self._cameras(inputs), inputs["has_camera"])
        if folder.states:
            state = self.get_submodule(STATE_PROJECTOR)(inputs["state"].clamp(-1, 1).to(seen.dtype))
            seen = torch.cat([seen, state[:, None]], dim=1)
        tokens = functional.pad(inputs["tokens"], (0, 2), value=_STOP)
        tokens[:, -2] = _SPACE
        words, actions = llama.embed_tokens(tokens), folder.chunk * folder.action_size
        places = words.new_zeros(len(words), actions, words.shape[2])
        hidden = torch.cat([words[:, :1], seen, words[:, 1:-1], places, words[:, -1:]], dim=1)
        is_real = functional.pad(inputs["is_token"], (seen.shape[1], actions + 2), value=True)
        rotation = Rotation.at(is_real.cumsum(1) - 1, self._head)
        for layer in llama.layers:
            hidden = layer(hidden, rotation, is_real[:, None])[0]
        hidden = llama.norm(hidden)
        logits = self.language_model.lm_head(hidden[:, -actions - 2 : -2])
        # The bins are the last tokens before the vocabulary's padding, counted backwards.
        end = logits.shape[2] - folder.settings["pad_to_multiple_of"]
        bins = logits[..., end - self._bins : end].flip(2).unflatten(1, (folder.chunk, -1))
        return bins.float(), summarized(hidden, is_real)

    def _see(self, pixels: Tensor) -> Tensor:
        if (share := self.folder.settings["crop_area"] ** 0.5) < 1:
            steps = torch.linspace(-share, share, pixels.shape[2], device=pixels.device)
            grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2)
            grid = grid.expand(len(pixels), -1, -1, -1)
            pixels = functional.grid_sample(pixels.float(), grid, align_corners=True).to(self.dtype)
        features = [tower(pixels) for tower in self.vision_backbone.values()]
        return self.projector(torch.cat(features, dim=2))

    def _read(self, instructions: Sequence[str], state: np.ndarray) -> dict[str, Any]:
        asked = "In: What action should the robot take to {}?\nOut:"
        return tokenized(self.folder, [asked.format(text.lower()) for text in instructions])

    def _resize(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return functional.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)

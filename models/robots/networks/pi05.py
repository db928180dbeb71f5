"""π0.5's network."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SiglipVisionConfig, SiglipVisionModel

from ....config.schema import Config
from ...diffusion.flow import Field
from ..base import Batch
from ..flows import FlowPolicy, time_features
from ..types.pi05 import Pi05Folder
from .layers import GemmaNorm, LayerStyle, PolicyLayer, Rotation, group, prefix_layers
from .vla import ReadPrefix, image_tokens, letterboxed, tokenized

_TOWER_HEADS = 16
_STATE_BINS = np.linspace(-1, 1, 257)[:-1]


class TimedNorm(nn.Module):
    """The time sets its scale and its shift, and a gate for what follows it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, hidden: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.dense(time)[:, None].float().chunk(3, dim=2)
        normed = functional.rms_norm(hidden.float(), hidden.shape[2:], eps=1e-6)
        return torch.addcmul(shift, normed, 1 + scale).to(hidden.dtype), gate.to(hidden.dtype)


class TimedLayer(PolicyLayer):
    def forward(  # type: ignore[override]
        self, hidden: Tensor, rotation: Rotation, mask: Tensor, time: Tensor, *past: Tensor
    ) -> Tensor:
        normed, gate = self.input_layernorm(hidden, time)
        hidden = torch.addcmul(hidden, gate, self._attention(normed, rotation, mask, past)[0])
        normed, gate = self.post_attention_layernorm(hidden, time)
        return torch.addcmul(hidden, gate, self._mlp(normed))


class Pi05(FlowPolicy):
    folder: Pi05Folder

    def __init__(self, folder: Pi05Folder, config: Config) -> None:
        super().__init__(folder, config)
        tower, decoder, expert = folder.tower, folder.decoder, folder.expert
        side, actions = math.isqrt(folder.patches) * folder.patch, folder.settings["max_action_dim"]
        self.summary_size, self.image_size = decoder.width, (side, side)
        self._head = decoder.keys  # all queries share one head of keys
        style = LayerStyle(self._head, GemmaNorm, partial(functional.gelu, approximate="tanh"))
        vision = SiglipVisionConfig(
            hidden_size=tower.width,
            intermediate_size=tower.inner,
            num_hidden_layers=tower.layers,
            num_attention_heads=_TOWER_HEADS,
            image_size=side,
            patch_size=folder.patch,
            vision_use_head=False,
        )
        words = nn.Embedding(
            folder.shape(f"{folder.decoder_name}.embed_tokens.weight")[0], decoder.width
        )
        backbone = group(
            vision_tower=SiglipVisionModel._from_config(vision),
            multi_modal_projector=group(linear=nn.Linear(tower.width, decoder.width)),
            language_model=group(embed_tokens=words, layers=prefix_layers(decoder, style)),
        )
        layers = (TimedLayer(expert, style._replace(norm=TimedNorm)) for _ in range(expert.layers))
        gemma = group(layers=nn.ModuleList(layers), norm=TimedNorm(expert.width))
        self.model: Any = group(
            paligemma_with_expert=group(
                paligemma=group(model=backbone), gemma_expert=group(model=gemma)
            ),
            action_in_proj=nn.Linear(actions, expert.width),
            time_mlp_in=nn.Linear(expert.width, expert.width),
            time_mlp_out=nn.Linear(expert.width, expert.width),
            action_out_proj=nn.Linear(expert.width, actions),
        )

    def blocks(self) -> list[nn.Module]:
        both = self.model.paligemma_with_expert
        vlm, expert = both.paligemma.model, both.gemma_expert.model
        return [*vlm.vision_tower.encoder.layers, *vlm.language_model.layers, *expert.layers]

    def _observe(self, inputs: Batch) -> tuple[Field, Tensor]:
        prefix, model, own = self._prefix(inputs), self.model, self.folder.settings
        expert = model.paligemma_with_expert.gemma_expert.model
        rotation, mask = prefix.followed_by(prefix.is_real.new_ones(1, self._shape[0]), self._head)

        def field(points: Tensor, times: Tensor) -> Tensor:
            hidden = model.action_in_proj(points.to(self.dtype))
            time = time_features(times, hidden.shape[2], own["min_period"], own["max_period"])
            for linear in (model.time_mlp_in, model.time_mlp_out):
                time = functional.silu(linear(time.to(hidden.dtype)))
            for layer, past in zip(expert.layers, prefix.memories, strict=True):
                hidden = layer(hidden, rotation, mask, time, *past)
            return model.action_out_proj(expert.norm(hidden, time)[0]).float()

        return field, prefix.summary

    def _prefix(self, inputs: Batch) -> ReadPrefix:
        vlm = self.model.paligemma_with_expert.paligemma.model

        def see(pixels: Tensor) -> Tensor:
            return vlm.multi_modal_projector.linear(vlm.vision_tower(pixels).last_hidden_state)

        images, is_image = image_tokens(see, self._cameras(inputs), inputs["has_camera"])
        words = vlm.language_model.embed_tokens(inputs["tokens"])
        hidden = torch.cat([images, words * words.shape[2] ** 0.5], dim=1)
        is_real = torch.cat([is_image, inputs["is_token"]], dim=1)
        layers = vlm.language_model.layers
        return ReadPrefix.of(layers, hidden, is_real, is_real[:, None], self._head)

    def _read(self, instructions: Sequence[str], state: np.ndarray) -> dict[str, Any]:
        def prompt(instruction: str, bins: np.ndarray) -> str:
            task = instruction.strip().replace("_", " ").replace("\n", " ")
            return f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "

        bins = np.digitize(state, _STATE_BINS) - 1
        return tokenized(self.folder, [*map(prompt, instructions, bins)])

    def _resize(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return letterboxed(images, size, is_centred=True)

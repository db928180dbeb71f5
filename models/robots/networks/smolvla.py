"""SmolVLA's network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SmolVLMConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from ....config.schema import Config
from ...diffusion.flow import Field
from ..base import Batch
from ..flows import FlowPolicy, time_features
from ..types.smolvla import SmolVlaFolder
from .layers import LayerStyle, Memory, Outputs, PolicyLayer, Rotation, group, prefix_layers
from .vla import ReadPrefix, image_tokens, letterboxed, tokenized


class CrossLayer(PolicyLayer):
    """It attends only to the prefix, through its own projections of the backbone's keys and values.

    The first call makes those, and returns them for the others.
    """

    def forward(
        self, hidden: Tensor, rotation: Rotation, mask: Tensor, *past: Tensor, is_first: bool = True
    ) -> Outputs:
        keys, values = past
        if is_first:
            keys, values = (each.transpose(1, 2).flatten(2) for each in past)
            keys, values = self._heads("k", keys), self._heads("v", values)
        hidden = hidden + self._read(self.input_layernorm(hidden), rotation, mask, (keys, values))
        return hidden + self._mlp(self.post_attention_layernorm(hidden)), keys, values


class SmolVla(FlowPolicy):
    folder: SmolVlaFolder

    def __init__(self, folder: SmolVlaFolder, config: Config) -> None:
        super().__init__(folder, config)
        # The published padding token lies outside the vocabulary, which transformers warns of.
        vlm = SmolVLMConfig(**folder.backbone_settings | {"pad_token_id": None})
        own = folder.settings
        decoder, expert, text = folder.decoder, folder.expert, vlm.text_config
        self._head, self.summary_size = text.head_dim, decoder.width
        self.image_size = own["resize_imgs_with_padding"][1], own["resize_imgs_with_padding"][0]
        style = LayerStyle(self._head, partial(nn.RMSNorm, eps=text.rms_norm_eps), functional.silu)
        backbone = group(
            vision_model=SmolVLMVisionTransformer._from_config(vlm.vision_config),
            connector=SmolVLMConnector(vlm),
            text_model=group(
                embed_tokens=nn.Embedding(text.vocab_size, decoder.width),
                layers=prefix_layers(decoder, style),
            ),
        )
        every = own["self_attn_every_n_layers"]
        layers = nn.ModuleList(
            CrossLayer(expert, style, decoder.keys)
            if "cross" in own["attention_mode"] and (every <= 0 or index % every)
            else PolicyLayer(expert, style)
            for index in range(decoder.layers)
        )
        lm_expert = group(layers=layers, norm=style.norm(expert.width))
        self.model: Any = group(
            vlm_with_expert=group(vlm=group(model=backbone), lm_expert=lm_expert),
            state_proj=nn.Linear(own["max_state_dim"], decoder.width),
            action_in_proj=nn.Linear(own["max_action_dim"], expert.width),
            action_time_mlp_in=nn.Linear(2 * expert.width, expert.width),
            action_time_mlp_out=nn.Linear(expert.width, expert.width),
            action_out_proj=nn.Linear(expert.width, own["max_action_dim"]),
        )

    def blocks(self) -> list[nn.Module]:
        vlm, expert = self.model.vlm_with_expert.vlm.model, self.model.vlm_with_expert.lm_expert
        return [*vlm.vision_model.encoder.layers, *vlm.text_model.layers, *expert.layers]

    def _observe(self, inputs: Batch) -> tuple[Field, Tensor]:
        prefix, expert = self._prefix(inputs), self.model.vlm_with_expert.lm_expert
        steps = torch.arange(self.folder.chunk, device=self.device)
        in_turn = prefix.followed_by(steps[:, None] >= steps, self._head)
        across = Rotation.at(steps[None], self._head), prefix.is_real[:, None]
        projected: dict[int, Memory] = {}

        def field(points: Tensor, times: Tensor) -> Tensor:
            hidden = self._embed_actions(points, times)
            for index, (layer, past) in enumerate(zip(expert.layers, prefix.memories, strict=True)):
                if isinstance(layer, CrossLayer):
                    known = projected.get(index)
                    outputs = layer(hidden, *across, *(known or past), is_first=not known)
                    hidden, projected[index] = outputs[0], outputs[1:]
                else:
                    hidden = layer(hidden, *in_turn, *past)[0]
            return self.model.action_out_proj(expert.norm(hidden)).float()

        return field, prefix.summary

    def _prefix(self, inputs: Batch) -> ReadPrefix:
        """The images and the instruction see each other, and the state sees them and itself."""
        vlm = self.model.vlm_with_expert.vlm.model
        images, is_image = image_tokens(self._see, self._cameras(inputs), inputs["has_camera"])
        both = torch.cat([images, vlm.text_model.embed_tokens(inputs["tokens"])], dim=1)
        spare = self.folder.settings["max_state_dim"] - inputs["state"].shape[1]
        state = self.model.state_proj(functional.pad(inputs["state"], (0, spare)).to(both.dtype))
        hidden = torch.cat([both * both.shape[2] ** 0.5, state[:, None]], dim=1)
        is_real = functional.pad(torch.cat([is_image, inputs["is_token"]], 1), (0, 1), value=True)
        mask = is_real[:, None].repeat(1, is_real.shape[1], 1)
        mask[:, :-1, -1] = False
        return ReadPrefix.of(vlm.text_model.layers, hidden, is_real, mask, self._head)

    def _see(self, pixels: Tensor) -> Tensor:
        """The tower's own pass allows for padded images, and waits for the GPU to tell of them."""
        vlm = self.model.vlm_with_expert.vlm.model
        tower, side = vlm.vision_model, vlm.vision_model.embeddings.num_patches_per_side
        patches = tower.embeddings.patch_embedding(pixels)
        rows, columns = (torch.arange(n, device=self.device) * side // n for n in patches.shape[2:])
        places = tower.embeddings.position_embedding((rows[:, None] * side + columns).flatten())
        hidden = tower.encoder(patches.flatten(2).transpose(1, 2) + places).last_hidden_state
        return vlm.connector(tower.post_layernorm(hidden))

    def _embed_actions(self, points: Tensor, times: Tensor) -> Tensor:
        own, actions = self.folder.settings, self.model.action_in_proj(points.to(self.dtype))
        clock = time_features(times, actions.shape[2], own["min_period"], own["max_period"])
        both = torch.cat([actions, clock.to(actions.dtype)[:, None].expand_as(actions)], dim=2)
        return self.model.action_time_mlp_out(functional.silu(self.model.action_time_mlp_in(both)))

    def _read(self, instructions: Sequence[str], state: np.ndarray) -> dict[str, Any]:
        return tokenized(self.folder, [text.removesuffix("\n") + "\n" for text in instructions])

    def _resize(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return letterboxed(images, size, is_centred=False)

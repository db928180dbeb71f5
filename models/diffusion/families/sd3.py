"""Stable Diffusion 3 and 3.5: two CLIP encoders, whose pooled outputs count too, and T5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....config.errors import BadInput
from ..base import JOINT_ATTENTION, Canvas, Conditioning, DiffusionFamily, Encoders, tokenize
from ..folder import PipelineFolder

if TYPE_CHECKING:
    from torch import Tensor

_CLIP_TOKENS, _T5_TOKENS = 77, 256


class StableDiffusion3(DiffusionFamily):
    lora_targets = JOINT_ATTENTION
    text_tokens = _CLIP_TOKENS + _T5_TOKENS

    def __init__(self, folder: PipelineFolder) -> None:
        self.encoder_parts = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
        if folder.has("text_encoder_3"):  # the model was also trained with zeros in T5's place
            self.encoder_parts += ("tokenizer_3", "text_encoder_3")
        super().__init__(folder)

    def latent_shape(self, canvas: Canvas) -> tuple[int, ...]:
        positions = self.config.get("pos_embed_max_size", 96)
        if positions and max(self._grid(canvas)) > positions * self.patch:
            longest = positions * self.patch * self.compression
            raise BadInput(f"this model's height and width are at most {longest}")
        return super().latent_shape(canvas)

    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        import torch

        device, length = encoders["text_encoder"].device, encoders["tokenizer"].model_max_length

        def encode(suffix: str, length: int, **options: Any) -> Any:
            ids = tokenize(encoders[f"tokenizer{suffix}"], prompts, length, device).input_ids
            return encoders[f"text_encoder{suffix}"](ids, **options)

        clips = [encode(suffix, length, output_hidden_states=True) for suffix in ("", "_2")]
        pooled = torch.cat([clip.text_embeds for clip in clips], -1)
        states = torch.cat([clip.hidden_states[-2] for clip in clips], -1)
        shape = len(prompts), length + _T5_TOKENS, self.text_width
        text = states.new_zeros(shape)
        text[:, :length, : states.shape[-1]] = states
        if "text_encoder_3" in encoders:
            text[:, length:] = encode("_3", _T5_TOKENS).last_hidden_state
        return [{"text": t.clone(), "pooled": p.clone()} for t, p in zip(text, pooled, strict=True)]

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        return transformer(
            hidden_states=latents,
            timestep=1000 * times,
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            return_dict=False,
        )[0]

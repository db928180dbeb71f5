"""FLUX.1, which is told its guidance as an input and so takes no second pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Conditioning, Encoders, tokenize
from .patches import PackedPatches, pack, unpack

if TYPE_CHECKING:
    from torch import Tensor


class Flux(PackedPatches):
    encoder_parts = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")

    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        tokenizer, clip, t5_tokenizer, t5 = (encoders[part] for part in self.encoder_parts)
        ids = tokenize(tokenizer, prompts, tokenizer.model_max_length, clip.device).input_ids
        pooled = clip(ids).pooler_output
        text = t5(tokenize(t5_tokenizer, prompts, self.text_tokens, t5.device).input_ids)[0]
        return [{"text": t.clone(), "pooled": p.clone()} for t, p in zip(text, pooled, strict=True)]

    def needs_negative(self, guidance: float) -> bool:
        return False

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        import torch

        sides = (1, latents.shape[2] // 2, latents.shape[3] // 2)
        positions = torch.cartesian_prod(*(torch.arange(n, device=times.device) for n in sides))
        embeds_guidance = self.config.get("guidance_embeds")  # schnell has none, and ignores it
        tokens = transformer(
            hidden_states=pack(latents),
            timestep=times,
            guidance=torch.full_like(times, guidance) if embeds_guidance else None,
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            txt_ids=positions.new_zeros(batch["text"].shape[1], 3),
            img_ids=positions,
            return_dict=False,
        )[0]
        return unpack(tokens, latents)

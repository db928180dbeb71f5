"""SANA: Gemma reads each prompt after a fixed instruction, and the VAE is deterministic."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Conditioning, DiffusionFamily, Encoders, tokenize, unpadded

if TYPE_CHECKING:
    from torch import Tensor

_TOKENS = 300


class Sana(DiffusionFamily):
    text_tokens, text_width_key = _TOKENS, "caption_channels"

    @property
    def compression(self) -> int:
        return 2 ** (len(self.vae_config["encoder_block_out_channels"]) - 1)

    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        from diffusers import SanaPipeline

        # No file of the model holds the instruction with which it was trained.
        lines = inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"]
        instruction = "\n".join(lines.default)
        length = len(encoders["tokenizer"].encode(instruction)) + _TOKENS - 2
        return _read(encoders, prompts, instruction, length)

    def encode_negative(self, encoders: Encoders, prompt: str | None = None) -> Conditioning:
        return _read(encoders, [prompt or ""], "", _TOKENS)[0]

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        predicted = transformer(
            hidden_states=latents,
            timestep=1000 * times * self.config.get("timestep_scale", 1.0),
            encoder_hidden_states=batch["text"],
            encoder_attention_mask=batch["mask"],
            return_dict=False,
        )[0]
        return predicted[:, : self.channels]  # any further channels are a variance

    def _encode(self, vae: Any, signal: Tensor) -> Tensor:
        return vae.encode(signal.squeeze(2)).latent


def _read(
    encoders: Encoders, prompts: Sequence[str], instruction: str, length: int
) -> list[Conditioning]:
    """Gemma's states at the first token, and at those after the instruction."""
    tokenizer, gemma = encoders["tokenizer"], encoders["text_encoder"]
    tokenizer.padding_side = "right"
    texts = [instruction + prompt.lower().strip() for prompt in prompts]
    tokens = tokenize(tokenizer, texts, length, gemma.device)
    states = gemma(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
    kept = [0, *range(length - _TOKENS + 1, length)]
    return unpadded(states[:, kept], tokens.attention_mask[:, kept])

"""Qwen-Image: Qwen2.5-VL reads the prompt, and the VAE is one for video, given a single frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Conditioning, Encoders, unpadded
from .patches import PackedPatches, pack, unpack
from .video import CausalVae

if TYPE_CHECKING:
    from torch import Tensor

_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_TOKENS_BEFORE = 34  # of the template, before the prompt


class QwenImage(CausalVae, PackedPatches):
    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        reader = encoders["text_encoder"]
        tokens = encoders["tokenizer"](
            [_TEMPLATE.format(prompt) for prompt in prompts],
            max_length=_TOKENS_BEFORE + self.text_tokens,
            truncation=True,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        ).to(reader.device)
        states = reader.model(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        return unpadded(states[:, _TOKENS_BEFORE:], tokens.attention_mask[:, _TOKENS_BEFORE:])

    def encode_negative(self, encoders: Encoders, prompt: str | None = None) -> Conditioning:
        return super().encode_negative(encoders, prompt or " ")

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        tokens = transformer(
            hidden_states=pack(latents),
            timestep=times,
            encoder_hidden_states=batch["text"],
            encoder_hidden_states_mask=batch["mask"],
            img_shapes=[[(1, latents.shape[2] // 2, latents.shape[3] // 2)]] * len(latents),
            return_dict=False,
        )[0]
        return unpack(tokens, latents)

    def _guide(self, wanted: Tensor, unwanted: Tensor, guidance: float) -> Tensor:
        """Each token keeps the norm that it has without guidance."""
        guided = pack(super()._guide(wanted, unwanted, guidance))
        scales = pack(wanted).norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return unpack(guided * scales, wanted)

    def _encode(self, vae: Any, signal: Tensor) -> Tensor:
        return super()._encode(vae, signal).squeeze(2)

    def _decode(self, vae: Any, raw: Tensor) -> Tensor:
        return super()._decode(vae, raw.unsqueeze(2))

"""Cosmos-Predict 2.5, a world model, from text or from a first frame.

Its transformer begins by projecting each of a prompt's tokens from 100,352 elements to 1,024. Here
that projection is frozen and counts as an encoder, so what is stored of a prompt is 1 MiB, not 98.
Its pipeline also runs NVIDIA's guardrail over prompts and videos, and this does not.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....config.errors import BadInput
from ..base import Canvas, Conditioning, Encoders, tokenize
from ..folder import PipelineFolder
from .video import VideoFamily, with_held_frames

if TYPE_CHECKING:
    from torch import Tensor

_SYSTEM = "You are a helpful assistant who will provide prompts to an image generator."
_PROJECTION = "crossattn_proj.0."
_TIME_OF_HELD = 1e-4


class CosmosPredict(VideoFamily):
    first_frame = "optional"
    guardrail = (
        "Cosmos's pipeline checks each prompt and video with NVIDIA's guardrail, and a run does "
        "not. Under the NVIDIA Open Model License, your rights end if you bypass a guardrail "
        '"without a substantially similar Guardrail appropriate for your use case". So read the '
        "licence, and go on only if you have such a guardrail, or other terms."
    )
    text_width_key = "text_embed_dim"
    left_out = (_PROJECTION,)

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        if self.config["concat_padding_mask"] and not importlib.util.find_spec("torchvision"):
            raise BadInput(f"the transformer in {folder.path} needs torchvision. Install that.")
        if not self.config.get("use_crossattn_projection"):
            raise BadInput(f"the transformer in {folder.path} does not project its prompts")

    def build_policy(self) -> Any:
        return self.folder.build("transformer", use_crossattn_projection=False)

    def load_encoders(self, dtype: Any, device: Any = "cpu") -> Encoders:
        projection = {
            tensor.name.removeprefix(_PROJECTION): tensor.read().to(device, dtype)
            for tensor in self.folder.tensors("transformer")
            if tensor.name.startswith(_PROJECTION)
        }
        return super().load_encoders(dtype, device) | {"projection": projection}

    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        """Every layer's states, standardised and projected. The padding counts too."""
        import torch
        from torch.nn.functional import gelu, linear

        tokenizer, reader, length = (
            encoders["tokenizer"],
            encoders["text_encoder"],
            self.text_tokens,
        )

        def encode(prompt: str) -> Tensor:
            chat = [
                {"role": role, "content": [{"type": "text", "text": text}]}
                for role, text in (("system", _SYSTEM), ("user", prompt))
            ]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_vision_id=False)
            ids = tokenize(tokenizer, [text], length, reader.device, add_special_tokens=False)
            layers = reader.model(ids.input_ids, output_hidden_states=True).hidden_states[1:]
            states = torch.stack(layers, 2)[0]
            centred = states - states.mean(-1, keepdim=True)
            standardised = centred / (states.std(-1, keepdim=True) + 1e-8)
            return gelu(linear(standardised.flatten(1), **encoders["projection"]))

        return [{"text": encode(prompt)} for prompt in prompts]

    def encode_negative(self, encoders: Encoders, prompt: str | None = None) -> Conditioning:
        from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT

        return super().encode_negative(
            encoders, DEFAULT_NEGATIVE_PROMPT if prompt is None else prompt
        )

    def schedule(self, steps: int, canvas: Canvas) -> list[float]:
        """Its own solver's, which no shift gives, and which begins just below 1."""
        solver = self.folder.load("scheduler")
        solver.set_timesteps(steps)
        return solver.sigmas.tolist()

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        import torch

        latents, held = with_held_frames(latents, batch)
        return transformer(
            hidden_states=latents,
            condition_mask=held.to(latents).expand_as(latents[:, :1]),
            timestep=torch.where(held, _TIME_OF_HELD, times.view(-1, 1, 1, 1, 1)),
            encoder_hidden_states=batch["text"],
            padding_mask=latents.new_zeros(1, 1, *latents.shape[3:]),
            return_dict=False,
        )[0]

    def _guide(self, wanted: Tensor, unwanted: Tensor, guidance: float) -> Tensor:
        return wanted + guidance * (wanted - unwanted)

"""Wan 2.1 and 2.2, from text or from a first frame.

A model that needs a first frame takes it through further input channels, and 2.1's also through
CLIP. 2.2's 5B can do with or without one: it holds the frame, and gives its tokens the time 0.
2.2's A14B has one transformer for high noise, and another for low.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....config.errors import BadInput
from ..base import Canvas, Conditioning, DiffusionFamily, Encoders, tokenize, unpadded
from ..folder import PipelineFolder
from .video import STRIDE, VideoFamily, as_video, with_held_frames

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Wan(VideoFamily):
    text_width_key, has_float32_vae = "text_dim", True
    left_out = ("norm_added_q.",)  # which the I2V models' files hold, and diffusers ignores

    def __init__(self, folder: PipelineFolder) -> None:
        if folder.has("transformer_2"):
            self.transformers = (*self.transformers, "transformer_2")
            if not isinstance(folder.index.get("boundary_ratio"), float):
                raise BadInput(f"{folder.path} has two transformers, and no boundary_ratio")
        if folder.has("image_encoder"):
            self.encoder_parts = (*self.encoder_parts, "image_processor", "image_encoder")
        super().__init__(folder)
        if self.config.get("pos_embed_seq_len"):
            raise BadInput(f"{folder.path} needs a video's last frame, which slurmrl cannot give")
        if folder.index.get("expand_timesteps"):
            self.first_frame = "optional"
        elif self.config["in_channels"] > self.channels:
            self.first_frame = "required"

    def build_policy(self) -> Any:
        from ..policy import ByNoise

        if not self.transformers[1:]:
            return super().build_policy()
        both = {part: self.folder.build(part) for part in self.transformers}
        return ByNoise(both, 1000 * self.folder.index["boundary_ratio"])

    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        t5, texts = encoders["text_encoder"], [prompt_clean(prompt) for prompt in prompts]
        tokens = tokenize(encoders["tokenizer"], texts, self.text_tokens, t5.device)
        return unpadded(t5(tokens.input_ids, tokens.attention_mask)[0], tokens.attention_mask)

    def encode_first_frame(
        self, encoders: Encoders, vae: Any, image: Image, canvas: Canvas
    ) -> Conditioning:
        import torch

        if self.first_frame == "never":
            return DiffusionFamily.encode_first_frame(self, encoders, vae, image, canvas)
        if self.first_frame == "optional":
            return super().encode_first_frame(encoders, vae, image, canvas)
        # The frames that are to come are a grey that lies between two bytes.
        pixels = torch.full((1, canvas.frames, canvas.height, canvas.width, 3), 127.5)
        pixels[:, :1] = as_video(image, canvas)
        (latent,) = self.encode_pixels(vae, pixels)
        known = latent.new_zeros(STRIDE, *latent.shape[1:])
        known[:, 0] = 1
        conditioning = {"channels": torch.cat([known, latent])}
        if "image_encoder" in encoders:
            clip = encoders["image_encoder"]
            inputs = encoders["image_processor"](images=image, return_tensors="pt").to(clip.device)
            conditioning["image"] = clip(**inputs, output_hidden_states=True).hidden_states[-2][0]
        return conditioning

    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        import torch

        image = None
        if self.first_frame == "required":
            # A rank without work has no frame, and must call the same modules as the others.
            size = len(latents), STRIDE + self.channels, *latents.shape[2:]
            latents = torch.cat([latents, batch.get("channels", latents.new_zeros(size))], 1)
            if width := self.config.get("image_dim"):
                image = batch.get("image", latents.new_zeros(len(latents), 1, width))
        elif "holds" in batch:
            latents, held = with_held_frames(latents, batch)
            tokens_in_frame = latents.shape[3] * latents.shape[4] // self.patch**2
            times = (times[:, None] * ~held.flatten(1)).repeat_interleave(tokens_in_frame, 1)
        # There is no mask: the model was trained to attend to this many zeros.
        missing = self.text_tokens - batch["text"].shape[1]
        return transformer(
            hidden_states=latents,
            timestep=1000 * times,
            encoder_hidden_states=torch.nn.functional.pad(batch["text"], (0, 0, 0, missing)),
            encoder_hidden_states_image=image,
            return_dict=False,
        )[0]

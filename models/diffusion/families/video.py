"""What video families share: a causal VAE, and a first frame that is held while the rest flows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....config.errors import BadInput
from ..base import Canvas, Conditioning, DiffusionFamily, Encoders

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from ..flow import Field

STRIDE = 4
"""The frames in each latent frame but the first, which has one."""


class CausalVae(DiffusionFamily):
    """Wan's VAE or a copy of it, with statistics for each channel. It works through a video one
    latent frame at a time, so its activations do not grow with the video's length."""

    @property
    def channels(self) -> int:
        return self.vae_config["z_dim"]

    @property
    def compression(self) -> int:
        halvings = len(self.vae_config["dim_mult"]) - 1
        return 2**halvings * (self.vae_config.get("patch_size") or 1)

    def _statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        import torch

        rows = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        means, stds = rows.view(2, -1, *[1] * (3 if self.makes_video else 2))
        return means, 1 / stds

    def _encode(self, vae: Any, signal: Tensor) -> Tensor:
        return vae.encode(signal).latent_dist.mode()

    def _decode(self, vae: Any, raw: Tensor) -> Tensor:
        return vae.decode(raw).sample


class VideoFamily(CausalVae):
    makes_video = True

    @property
    def patch(self) -> int:
        return self.config["patch_size"][-1]

    def latent_shape(self, canvas: Canvas) -> tuple[int, ...]:
        if canvas.frames < 1 or canvas.frames % STRIDE != 1:
            raise BadInput(
                f"this model makes one frame more than a multiple of {STRIDE}, such as 17 or 81, "
                f"and not {canvas.frames}"
            )
        return self.channels, canvas.frames // STRIDE + 1, *self._grid(canvas)

    def encode_first_frame(
        self, encoders: Encoders, vae: Any, image: Image, canvas: Canvas
    ) -> Conditioning:
        """The frame's latent, which the transformer is shown in place of the first noisy one."""
        import torch

        (latent,) = self.encode_pixels(vae, as_video(image, canvas))
        return {"held_frame": latent, "holds": torch.ones(1, dtype=torch.bool, device=vae.device)}

    def field(
        self,
        transformer: Any,
        prompts: Sequence[Conditioning],
        guidance: float = 1.0,
        negative: Conditioning | None = None,
    ) -> Field:
        """A held frame gets its exact velocity, so it ends as given and nothing trains on it."""
        free = super().field(transformer, prompts, guidance, negative)
        held = {row: each["held_frame"] for row, each in enumerate(prompts) if "holds" in each}

        def velocity(latents: Tensor, times: Tensor) -> Tensor:
            result = free(latents, times).clone()
            for row, frame in held.items():
                result[row, :, :1] = (latents[row, :, :1] - frame.to(latents)) / times[row]
            return result

        return velocity if held else free


def with_held_frames(latents: Tensor, batch: Conditioning) -> tuple[Tensor, Tensor]:
    """The transformer's input, and which frames of it are held, as [batch, 1, frames, 1, 1]."""
    import torch

    held = latents.new_zeros(len(latents), 1, latents.shape[2], 1, 1, dtype=torch.bool)
    if "holds" not in batch:
        return latents, held
    held[:, 0, 0, 0] = batch["holds"]
    return torch.where(held, batch["held_frame"], latents), held


def as_video(image: Image, canvas: Canvas) -> Tensor:
    """The pixels of a batch of one video of one frame, stretched to the canvas."""
    import numpy as np
    import torch
    from PIL.Image import Resampling

    resized = image.convert("RGB").resize((canvas.width, canvas.height), Resampling.LANCZOS)
    return torch.from_numpy(np.array(resized))[None, None]

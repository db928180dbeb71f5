"""A run's pipeline as the trainer and the workers load it, so that both compute alike."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config.schema import Config, Diffusion, Lora
from ..images import Picture
from ..lora.layers import replace_forward_passes
from .base import Canvas, Conditioning, DiffusionFamily
from .flow import NOISY_STEPS
from .initial import PipelineLora
from .media import Caption, fitted
from .policy import ByNoise
from .sampler import FlowSampler

_CACHED_ELEMENTS = 2**30  # 2 GiB in bfloat16: 787 prompts of SD3.5
_CACHED_PICTURES = 64  # each is held as its own key, and a video's frames take tens of megabytes


@torch.no_grad()
def add_linear_adapter(model: Any, lora: Lora) -> Any:
    """Adds an adapter in place, and freezes the model. Submission has settled the targets."""
    from peft import LoraConfig, inject_adapter_in_model

    settings = {"r": lora.rank, "lora_alpha": lora.full_alpha, "target_modules": lora.targets}
    inject_adapter_in_model(LoraConfig(**settings, init_lora_weights="gaussian"), model)
    replace_forward_passes(model)
    for name, factor in first_factors(model, lora).items():
        model.get_parameter(name.replace(".weight", ".default.weight")).copy_(factor)
    return model


def first_factors(model: Any, lora: Lora) -> dict[str, torch.Tensor]:
    """Those of the adapter that `lora.path` names, if any, for the scale that the config has."""
    if not lora.path:
        return {}
    return PipelineLora(Path(lora.path), has_two=isinstance(model, ByNoise)).tensors(lora.scale)


def training_sampler(family: DiffusionFamily, own: Diffusion) -> FlowSampler:
    times = family.schedule(own.steps, Canvas.of(own))
    return FlowSampler(times, own.noise_level, NOISY_STEPS[own.noise])


class PromptEncoder:
    """The networks that do not train, with their newest results kept in host memory.

    Each prompt or picture is encoded alone, so that its bits never depend on what else was asked.
    """

    def __init__(
        self, family: DiffusionFamily, canvas: Canvas, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._family, self._canvas = family, canvas
        self._encoders, self.vae = (
            family.load_encoders(dtype, device),
            family.load_vae(dtype, device),
        )
        prompts = _CACHED_ELEMENTS // (family.text_tokens * family.text_width)
        self._text = lru_cache(prompts)(self._encode_text)
        self._frame = lru_cache(_CACHED_PICTURES)(self._encode_frame)
        self.latent = lru_cache(_CACHED_PICTURES)(self._encode_picture)
        """Of an image or a video to learn."""

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [each for each in (self.vae, *self._encoders.values()) if hasattr(each, "buffers")]

    def encode(self, caption: Caption) -> Conditioning:
        frame = self._frame(caption.first_frame) if caption.first_frame else {}
        return self._text(caption.text) | frame

    @torch.no_grad()
    def negative(self, config: Config) -> Conditioning:
        prompt = config.diffusion.negative_prompt
        return _on_host(self._family.encode_negative(self._encoders, prompt))

    @torch.no_grad()
    def _encode_text(self, prompt: str) -> Conditioning:
        return _on_host(self._family.encode_prompts(self._encoders, [prompt])[0])

    @torch.no_grad()
    def _encode_frame(self, frame: Picture) -> Conditioning:
        family, (image,) = self._family, fitted(frame, self._canvas)
        return _on_host(family.encode_first_frame(self._encoders, self.vae, image, self._canvas))

    @torch.no_grad()
    def _encode_picture(self, picture: Picture) -> torch.Tensor:
        pixels = torch.from_numpy(np.array(fitted(picture, self._canvas)))
        return self._family.encode_pixels(self.vae, pixels[None])[0].cpu()


def _on_host(conditioning: Conditioning) -> Conditioning:
    return {name: tensor.cpu() for name, tensor in conditioning.items()}

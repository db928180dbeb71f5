"""The `diffusion` section: how a generator of images or video samples and is trained."""

from dataclasses import dataclass
from typing import Annotated, Literal

from .keys import FIXED, RESUME, SCALE, Bounds

PIPELINE_INDEX = "model_index.json"
"""The file by which a folder is known to hold a diffusers pipeline."""
_SIDE, _COUNT = Bounds(ge=1, le=16384), Bounds(ge=1, le=4096)
_STEPS = Bounds(ge=2, le=1000)


@dataclass(frozen=True)
class Diffusion:
    """Only a [diffusion model](diffusion.md) has these."""

    height: Annotated[int, _SIDE, FIXED] = 512
    """Of what is generated, in pixels. SFT scales and crops each image to this size."""
    width: Annotated[int, _SIDE, FIXED] = 512
    """Likewise."""
    frames: Annotated[int, _COUNT, FIXED] = 1
    """Of a video."""
    first_frame: Annotated[bool | None, FIXED] = None
    """Whether each video [begins from a frame](video.md#first-frames): the row's image, or else the
    first of the row's video. Default: where the model needs one, or takes one and the row has an
    image."""
    skip_guardrail: Annotated[bool, FIXED] = False
    """Train Cosmos although a run never calls its guardrail, which [its licence
    restricts](video.md#cosmos). Without this, Cosmos is refused."""
    steps: Annotated[int, _STEPS] = 10
    """Denoising steps for the samples that are trained on."""
    eval_steps: Annotated[int, _STEPS] = 40
    """Denoising steps in an evaluation, none of which adds noise."""
    guidance: Annotated[float, Bounds(ge=1)] = 4.5
    """The scale of classifier-free guidance, in workers and trainer alike. 1 turns it off."""
    negative_prompt: str | None = None
    """What guidance steers away from. Default: the family's own, which is mostly empty."""
    noise: Literal["sde", "cps"] = "sde"
    """The noisy step: Flow-GRPO's, or that of coefficients-preserving sampling."""
    noise_level: Annotated[float, Bounds(gt=0)] = 0.7
    """How much noise such a step adds. With `cps`, the default is 0.8 and the most is 1."""
    window: Annotated[int | None, Bounds(ge=1)] = None
    """Only so many consecutive steps, placed at random in the first half, are noisy, stored and
    trained on. Default: all."""
    clip: Annotated[float, Bounds(gt=0, le=1)] = 1e-4
    """How far a step's probability ratio may move from 1. With a window, the default is 1e-5."""
    micro_batch: Annotated[int, _COUNT] = 8
    """Latents in one forward pass of one rank. Guidance doubles them."""
    sampling_batch: Annotated[int, _COUNT, RESUME | SCALE] = 16
    """Samples that a worker denoises at once, across prompts. Guidance doubles them."""

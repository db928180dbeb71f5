"""The `diffusion` section: how a generator of images or video samples and is trained."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from .keys import EVAL, FIXED, RESUME, SCALE, Bounds

PIPELINE_INDEX = "model_index.json"
"""The file by which a folder is known to hold a diffusers pipeline."""
PIPELINE_ADAPTER = "pytorch_lora_weights.safetensors"
"""The file from which diffusers loads an adapter."""
_SIDE, _COUNT = Bounds(ge=1, le=16384), Bounds(ge=1, le=4096)
_STEPS = Bounds(ge=2, le=1000)


class FlowMethod(NamedTuple):
    """What a diffusion method asks of the data, the workers and the plan."""

    keys: tuple[str, ...]
    """Those that it reads, of the section's keys that not all methods read."""
    has_noisy_steps: bool = False
    """It learns from the steps that led to a sample, and not just from the result."""
    has_lagging_copy: bool = False
    reads_examples: bool = False
    """Each row that it trains on has an example of what should be drawn."""


_OF_ROLLOUTS = (
    "steps", "eval_steps", "guidance", "negative_prompt", "sampling_batch",
    "train_every", "rewards_apart",
)  # fmt: skip
_OF_NOISY_STEPS = (*_OF_ROLLOUTS, "noise", "noise_level", "window", "clip")
FLOW_METHODS = {
    "sft": FlowMethod((), reads_examples=True),
    "flow_grpo": FlowMethod(_OF_NOISY_STEPS, has_noisy_steps=True),
    "nft": FlowMethod((*_OF_ROLLOUTS, "nft_beta", "lag", "lag_steps"), has_lagging_copy=True),
    "ddrl": FlowMethod(
        (*_OF_NOISY_STEPS, "sft_weight", "exponential_advantages"),
        has_noisy_steps=True,
        reads_examples=True,
    ),
}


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
    """Denoising steps for the samples that are trained on. In `ddrl`, the default is 20."""
    eval_steps: Annotated[int, _STEPS, RESUME | EVAL] = 40
    """Denoising steps in an evaluation, none of which adds noise."""
    guidance: Annotated[float, Bounds(ge=1), RESUME | EVAL] = 4.5
    """The scale of classifier-free guidance, in workers and trainer alike. 1 turns it off, which
    is the default in `nft` and `ddrl`."""
    negative_prompt: Annotated[str | None, RESUME | EVAL] = None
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
    train_every: Annotated[int, _COUNT] = 1
    """Of the steps that a method could train on, take the first and then every so many. In `ddrl`,
    the default is 2."""
    rewards_apart: bool = False
    """Standardise each reward by itself and take their weighted mean, so that no reward's units
    count. Otherwise their weighted sum is standardised. In `ddrl`, the default is true."""
    nft_beta: Annotated[float, Bounds(gt=0)] = 1.0
    """`nft` moves from its lagging copy by about 1 over this. 0.1 is faster and less stable."""
    lag: Annotated[float, Bounds(ge=0, lt=1)] = 0.5
    """The share of itself that `nft`'s lagging copy keeps after a step."""
    lag_steps: Annotated[int, Bounds(ge=1)] = 500
    """Steps over which that share rises from 0."""
    sft_weight: Annotated[float, Bounds(gt=0)] = 0.01
    """The weight of `ddrl`'s SFT term."""
    exponential_advantages: bool = False
    """In `ddrl`, replace an advantage A by -exp(-A), which weighs bad samples most."""
    ema: Annotated[float | None, Bounds(gt=0, lt=1)] = None
    """Evaluate and export a moving average of the weights, which keeps this share of itself after
    each step, such as 0.9."""
    micro_batch: Annotated[int | None, _COUNT] = None
    """Latents in one forward pass of one rank. Guidance doubles them. Default: planned."""
    sampling_batch: Annotated[int | None, _COUNT, RESUME | SCALE | EVAL] = None
    """Samples that a worker denoises at once, across prompts. Guidance doubles them. Default:
    planned."""

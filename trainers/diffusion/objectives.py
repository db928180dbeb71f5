"""The formulas of the diffusion methods, each from tensors to one loss for each sample."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ...models.diffusion.flow import Field, add_noise, estimate_data, sample_means
from ..algorithms.losses import LARGEST_LOG

LARGEST_ADVANTAGE = 5.0


def standardised(rewards: Tensor, groups: Tensor, scale: Literal["batch", "group"]) -> Tensor:
    """Each reward less its group's mean, over the standard deviation of the batch or the group.

    `rewards` is [samples, rewards], and `groups` numbers each sample's group. A reward that is NaN
    was not given: it counts in no mean, and comes out as 0.
    """
    rewards = rewards.double()  # in float32, a mean's rounding would be an advantage
    result, of_batch = torch.zeros_like(rewards), _deviations(rewards)
    for group in groups.unique():
        own = rewards[groups == group]
        deviations = of_batch if scale == "batch" else _deviations(own)
        result[groups == group] = (own - own.nanmean(0)) / (deviations + 1e-4)
    return result.nan_to_num(0.0).float()


def _deviations(rewards: Tensor) -> Tensor:
    return (rewards - rewards.nanmean(0)).square().nanmean(0).sqrt()


def advantages(
    rewards: Tensor, groups: Tensor, weights: Tensor, scale: Literal["batch", "group"] = "batch"
) -> Tensor:
    """The weighted mean of rewards that are `standardised` apart, so that no reward's units count.

    To standardise their sum instead, pass it as the only reward.
    """
    shares = torch.nn.functional.normalize(weights.double(), p=1, dim=0)
    mean = standardised(rewards, groups, scale) @ shares.float()
    return mean.clamp(-LARGEST_ADVANTAGE, LARGEST_ADVANTAGE)


def exponential(advantages: Tensor) -> Tensor:
    """The transform in DDRL's paper, which weighs bad samples most."""
    return -(-advantages).exp()


def training_times(normal: Tensor, shift: float = 3.0) -> Tensor:
    """Logit-normal times from standard normal draws, shifted towards the noise."""
    unshifted = normal.sigmoid()
    return shift * unshifted / (1 + (shift - 1) * unshifted)


def velocity_gap(velocity: Tensor, other: Tensor) -> Tensor:
    return sample_means((velocity - other) ** 2)


def flow_matching(velocity: Tensor, data: Tensor, noise: Tensor) -> Tensor:
    """`velocity` is the network's at `add_noise(data, noise, times)`."""
    return velocity_gap(velocity, noise - data)


def noise_like(data: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """A sample's noise depends on neither its batch nor the device."""
    return torch.stack([torch.randn(data.shape[1:], generator=g) for g in generators]).to(data)


def denoising(field: Field, data: Tensor, seeds: Sequence[int]) -> Tensor:
    """SFT's loss: `flow_matching`, at the time and with the noise that each seed draws."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    normal = torch.stack([torch.randn((), generator=each) for each in generators])
    times, noise = training_times(normal).to(data), noise_like(data, generators)
    return flow_matching(field(add_noise(data, noise, times), times), data, noise)


def clipped(log_ratios: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's loss, and whether it was clipped, which leaves a sample no gradient."""
    ratios = log_ratios.clamp(max=LARGEST_LOG).exp()
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.where(held > free, held, free), held > free


def negative_aware(
    velocity: Tensor,
    old_velocity: Tensor,
    data: Tensor,
    points: Tensor,
    times: Tensor,
    advantages: Tensor,
    beta: float = 1.0,
) -> Tensor:
    """DiffusionNFT's loss. `points` are the sampled `data`, noised afresh to `times`.

    The departure from the lagging copy should explain a good sample, and its opposite a bad one.
    """

    def error(implied: Tensor) -> Tensor:
        misses = estimate_data(points, implied, times) - data
        sizes = sample_means(misses.detach().abs()).clamp(min=1e-5)
        return sample_means(misses**2) / sizes

    old = old_velocity.detach()
    departure = beta * (velocity - old)
    good = (0.5 + advantages / (2 * LARGEST_ADVANTAGE)).clamp(0, 1)
    mixed = good * error(old + departure) + (1 - good) * error(old - departure)
    return LARGEST_ADVANTAGE * mixed / beta


def lag(step: int, most: float, steps: int) -> float:
    """The share of itself that DiffusionNFT's lagging copy keeps after this step."""
    return most * min(step / steps, 1)


def ema_decay(step: int, most: float) -> float:
    """The same for the EMA. It is less at first, or the start would weigh on it for long."""
    return min((1 + step) / (10 + step), most)

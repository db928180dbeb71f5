"""The formulas of the diffusion methods, each from tensors to one loss for each sample.

With `step` the `Transition` that the network gives now, and `reached` the stored next latents:

- SFT is `flow_matching`, at `training_times`.
- Flow-GRPO, with either noisy step, is `clipped` of `step.log_prob(reached)` less its old value,
  plus a multiple of `step.kl(reference_step)`.
- DDRL is `clipped` of the old `step.distance(reached)` less the new, which leaves out the variance,
  plus a multiple of `flow_matching` on examples.
- DiffusionNFT is `negative_aware`, plus a multiple of `velocity_gap` to the reference.
"""

from typing import Literal

import torch
from torch import Tensor

from ...models.diffusion.flow import estimate_data, sample_means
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
    mean = standardised(rewards, groups, scale) @ (weights / weights.abs().sum()).float()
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


def lag(step: int) -> float:
    """The share of itself that DiffusionNFT's lagging copy keeps after this step."""
    return min(0.001 * step, 0.5)

"""The mathematics of a rectified flow, whatever it generates.

Between data x₀ and noise ε lies x = (1 - t)x₀ + tε, and a network's velocity estimates ε - x₀.
Sampling goes from t = 1 to 0. The first dimension of every tensor is the batch, and each sample has
a time of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]
"""The velocity at these points and times."""


def spread(values: Tensor, like: Tensor) -> Tensor:
    """One value for each sample, shaped to multiply `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def sample_means(values: Tensor) -> Tensor:
    """The mean over each sample's elements."""
    return values.reshape(len(values), -1).mean(1)


def add_noise(data: Tensor, noise: Tensor, times: Tensor) -> Tensor:
    return torch.lerp(data, noise, spread(times, data))


def estimate_data(points: Tensor, velocity: Tensor, times: Tensor) -> Tensor:
    return points - spread(times, points) * velocity


def estimate_noise(points: Tensor, velocity: Tensor, times: Tensor) -> Tensor:
    return points + spread(1 - times, points) * velocity


def euler_step(points: Tensor, velocity: Tensor, times: Tensor, next_times: Tensor) -> Tensor:
    return points - spread(times - next_times, points) * velocity


@dataclass(frozen=True)
class Transition:
    """The Gaussian from which a noisy step draws the next point.

    Log-probs and divergences are means over a sample's elements, not sums, as the methods publish
    them. That is why their clip ranges are so small.
    """

    mean: Tensor
    std: Tensor
    """One for each sample, as are the weights below."""
    precision: Tensor
    """The weight of a squared distance in the log-prob."""
    log_normalizer: Tensor
    kl_weight: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        return self.mean + spread(self.std, noise) * noise

    def distance(self, points: Tensor) -> Tensor:
        """The mean squared distance from the mean."""
        return sample_means((points - self.mean) ** 2)

    def log_prob(self, points: Tensor) -> Tensor:
        return -self.precision * self.distance(points) - self.log_normalizer

    def element_log_probs(self, points: Tensor) -> Tensor:
        """The terms of which `log_prob` is the mean."""
        squares = spread(self.precision, points) * (points - self.mean) ** 2
        return -squares - spread(self.log_normalizer, points)

    def kl(self, reference: "Transition") -> Tensor:
        return self.kl_weight * self.distance(reference.mean)


NoisyStep = Callable[[Tensor, Tensor, Tensor, Tensor, float], Transition]
"""Takes points, their velocity, their times, the next times, and a level of noise above 0."""


def sde_step(
    points: Tensor, velocity: Tensor, times: Tensor, next_times: Tensor, level: float
) -> Transition:
    """Flow-GRPO's step, of the stochastic equation that has the flow's marginals."""
    # The diffusion coefficient is infinite at t = 1, where the schedule's second time stands in.
    # Some shifts round that first time to just below 1.
    squared = level**2 * times / (1 - torch.where(times < 1 - 1e-6, times, next_times))
    pull = spread(squared / (2 * times), points) * estimate_noise(points, velocity, times)
    variance = squared * (times - next_times)
    return Transition(
        mean=euler_step(points, velocity + pull, times, next_times),
        std=variance.sqrt(),
        precision=1 / (2 * variance),
        log_normalizer=(2 * math.pi * variance).log() / 2,
        kl_weight=1 / (2 * squared),  # as published: the true KL also divides by the step
    )


def cps_step(
    points: Tensor, velocity: Tensor, times: Tensor, next_times: Tensor, level: float
) -> Transition:
    """Coefficients-preserving sampling, which swaps a part of the estimated noise for fresh noise.

    Its last step has no variance, so its log-prob and its KL are plain squared distances.
    """
    angle = level * math.pi / 2
    kept = math.cos(angle) * estimate_noise(points, velocity, times)
    return Transition(
        mean=add_noise(estimate_data(points, velocity, times), kept, next_times),
        std=math.sin(angle) * next_times,
        precision=torch.ones_like(times),
        log_normalizer=torch.zeros_like(times),
        kl_weight=torch.ones_like(times),
    )


NOISY_STEPS: dict[str, NoisyStep] = {"sde": sde_step, "cps": cps_step}

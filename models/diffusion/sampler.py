"""Sampling a batch from a flow, and keeping what training needs of the way there."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .flow import Field, NoisyStep, Transition, euler_step, sde_step


@dataclass(frozen=True)
class Trajectory:
    """One sample, in float32 and on the CPU. Rounded latents would move the ratio off 1."""

    result: Tensor
    window: range
    """The steps that were noisy."""
    latents: Tensor
    """Before each step of the window, and after its last. Without a window, only the result."""
    log_probs: Tensor
    """Of each step of the window."""


@dataclass(frozen=True)
class FlowSampler:
    times: Sequence[float]
    """From 1 to 0. Step `i` goes from `times[i]` to `times[i + 1]`."""
    level: float = 0.0
    """Of the noise in a window's steps. All other steps are Euler's."""
    noisy_step: NoisyStep = sde_step

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    def window(self, size: int | None, seed: int) -> range:
        """All steps, or `size` consecutive ones, placed by `seed` in the first half if they fit."""
        if size is None or size >= self.steps:
            return range(self.steps)
        first = random.Random(seed).randint(0, max(self.steps // 2 - size, 0))
        return range(first, first + size)

    def transition(self, field: Field, points: Tensor, steps: Tensor) -> Transition:
        """The noisy step from each point, whose number is in `steps`. The trainer asks this."""
        times = torch.tensor(self.times, device=points.device)
        now, then = times[steps], times[steps + 1]
        return self.noisy_step(points, field(points, now), now, then, self.level)

    @torch.no_grad()
    def sample(
        self,
        field: Field,
        shape: Sequence[int],
        seeds: Sequence[int],
        windows: Sequence[range] | None = None,
        device: torch.device | str = "cpu",
    ) -> list[Trajectory]:
        """One sample for each seed, whose noise depends on neither its batch nor the device."""
        windows = windows or [range(0)] * len(seeds)
        if any(windows) and self.level <= 0:
            raise ValueError("a window of noisy steps needs a level of noise above 0")
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def noise(rows: Sequence[int]) -> Tensor:
            drawn = [torch.randn(*shape, generator=generators[row]) for row in rows]
            return torch.stack(drawn).to(device)

        points = noise(range(len(seeds)))
        times = torch.tensor(self.times, device=device)[:, None].repeat(1, len(seeds))
        latents = [points.new_empty(len(window) + 1, *shape) for window in windows]
        log_probs = [points.new_empty(len(window)) for window in windows]
        for step in range(self.steps):
            inputs = points, field(points, times[step]), times[step], times[step + 1]
            before, points = points, euler_step(*inputs)
            if rows := [row for row, window in enumerate(windows) if step in window]:
                x, velocity, now, then = (each[rows] for each in inputs)
                transition = self.noisy_step(x, velocity, now, then, self.level)
                points[rows] = drawn = transition.draw(noise(rows))
                for row, log_prob in zip(rows, transition.log_prob(drawn), strict=True):
                    place = windows[row].index(step)
                    latents[row][place], latents[row][place + 1] = before[row], points[row]
                    log_probs[row][place] = log_prob
        results = [point.to("cpu", copy=True) for point in points]
        return [
            Trajectory(result, window, kept.cpu() if window else result[None], scores.cpu())
            for result, window, kept, scores in zip(
                results, windows, latents, log_probs, strict=True
            )
        ]

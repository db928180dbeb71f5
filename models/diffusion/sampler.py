"""Sampling a batch from a flow, and keeping what training needs of the way there."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import send
from .flow import Field, NoisyStep, Transition, euler_step, sde_step, spread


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
        times = send(torch.tensor(self.times), points.device)
        now, then = times[steps], times[steps + 1]
        return self.noisy_step(points, field(points, now), now, then, self.level)

    def sample(self, *arguments: Any) -> list[Trajectory]:
        """The result of `stepwise`."""
        return next(filter(None, self.stepwise(*arguments)))

    @torch.no_grad()
    def stepwise(
        self,
        field: Field,
        shape: Sequence[int],
        seeds: Sequence[int],
        windows: Sequence[range] | None = None,
        device: torch.device | str = "cpu",
    ) -> Iterator[list[Trajectory]]:
        """Yields an empty list after each step, and then one sample for each seed, whose noise
        depends on neither its batch nor the device. Only the last of these waits for a GPU."""
        windows = windows or [range(0)] * len(seeds)
        if any(windows) and self.level <= 0:
            raise ValueError("a window of noisy steps needs a level of noise above 0")
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def noise(wanted: Sequence[bool]) -> Tensor:
            drawn = torch.zeros(len(seeds), *shape)
            for row, generator in compress(zip(drawn, generators, strict=True), wanted):
                row.normal_(generator=generator)
            return send(drawn, device)

        points = noise([True] * len(seeds))
        times = send(torch.tensor(self.times)[:, None].repeat(1, len(seeds)), device)
        path, log_probs = {}, torch.zeros_like(times)
        for step in range(self.steps):
            inputs = points, field(points, times[step]), times[step], times[step + 1]
            before, points = points, euler_step(*inputs)
            if any(is_noisy := [step in window for window in windows]):
                transition = self.noisy_step(*inputs, self.level)
                drawn, chosen = transition.draw(noise(is_noisy)), torch.tensor(is_noisy)
                points = torch.where(spread(send(chosen, device), drawn), drawn, points)
                path[step], path[step + 1] = before, points
                log_probs[step] = transition.log_prob(drawn)
            yield []

        def trajectory(row: int, window: range) -> Trajectory:
            ends = [path[step] for step in (*window, window.stop)] if window else [points]
            latents = torch.stack([each[row] for each in ends]).cpu()
            scores = log_probs[window.start : window.stop, row].contiguous().cpu()
            return Trajectory(points[row].to("cpu", copy=True), window, latents, scores)

        yield [trajectory(row, window) for row, window in enumerate(windows)]

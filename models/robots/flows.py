"""Policies that denoise a chunk of actions. To explore, one step of that is Flow-GRPO's.

W is the width of an action in the network, which pads it. Padding gets no noise but its first, no
log-prob and no loss.
"""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...config.schema import Config
from ..diffusion.flow import Field, Transition, add_noise, euler_step, sde_step, spread
from .base import Batch, RobotPolicy
from .folder import PolicyFolder


class FlowPolicy(RobotPolicy):
    def __init__(self, folder: PolicyFolder, config: Config) -> None:
        super().__init__(folder)
        self._steps = config.robot.denoising_steps or folder.settings[str(folder.steps_key)]
        self._level = config.robot.noise_level
        self._size = folder.action_size
        self._shape = folder.chunk, folder.settings.get("max_action_dim", self._size)

    @abstractmethod
    def _observe(self, inputs: Batch) -> tuple[Field, Tensor]:
        """The velocity [B, T, W] in float32, and the summary of each observation.

        All that depends only on the observation is computed here, once for all denoising steps.
        """

    def _sample(
        self, inputs: Batch, generators: list[np.random.Generator], explores: np.ndarray
    ) -> tuple[Tensor, Batch, Tensor]:
        first, fresh = self._noise(generators), self._noise(generators)[..., : self._size]
        steps = np.array([each.integers(self._steps) for each in generators])
        sent = self._sent({"first": first, "fresh": fresh, "step": steps, "explores": explores})
        field, points = self._observe(inputs)[0], sent["first"]
        before, after, log_probs = points, sent["fresh"], torch.zeros_like(sent["fresh"])
        for step in range(self._steps):
            times = self._times(torch.full_like(sent["step"], step))
            start, velocity = points, field(points, times[0])
            points = euler_step(start, velocity, *times)
            if (explores & (steps == step)).any():
                is_noisy = spread(sent["explores"] & (sent["step"] == step), points)
                transition = self._transition(start, velocity, times)
                drawn = transition.draw(sent["fresh"])
                points[..., : self._size] = drawn.where(is_noisy, points[..., : self._size])
                before, after = start.where(is_noisy, before), drawn.where(is_noisy, after)
                log_probs = transition.element_log_probs(drawn).where(is_noisy, log_probs)
        record = {"step": sent["step"], "before": before, "after": after}
        return points[..., : self._size], record, log_probs

    def _score(self, inputs: Batch, record: Batch) -> tuple[Tensor, Tensor]:
        (field, summary), times = self._observe(inputs), self._times(record["step"])
        transition = self._transition(record["before"], field(record["before"], times[0]), times)
        return transition.element_log_probs(record["after"]), summary

    def _imitate(
        self, inputs: Batch, actions: Tensor, generators: list[np.random.Generator]
    ) -> Tensor:
        noise = self._noise(generators)
        times = np.array([self._imitation_time(each) for each in generators], np.float32)
        sent = self._sent({"noise": noise, "times": times})
        padded = functional.pad(actions, (0, self._shape[1] - self._size))
        points = add_noise(padded, sent["noise"], sent["times"])
        velocity = self._observe(inputs)[0](points, sent["times"])
        return (velocity - sent["noise"] + padded)[..., : self._size] ** 2

    def _imitation_time(self, generator: np.random.Generator) -> float:
        """As in π0, most are noisy. Only π0.5's settings can say otherwise."""
        usual = {"beta_alpha": 1.5, "beta_beta": 1.0, "scale": 0.999, "offset": 0.001}
        alpha, beta, scale, offset = (
            self.folder.settings.get(f"time_sampling_{key}", value) for key, value in usual.items()
        )
        return generator.beta(alpha, beta) * scale + offset

    def _noise(self, generators: list[np.random.Generator]) -> np.ndarray:
        return np.stack([each.standard_normal(self._shape, np.float32) for each in generators])

    def _times(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Those before and after each step."""
        return (self._steps - steps) / self._steps, (self._steps - steps - 1) / self._steps

    def _transition(
        self, points: Tensor, velocity: Tensor, times: tuple[Tensor, Tensor]
    ) -> Transition:
        return sde_step(points[..., : self._size], velocity[..., : self._size], *times, self._level)


def time_features(times: Tensor, size: int, shortest: float, longest: float) -> Tensor:
    """[B, size]: the sines and then the cosines of each time, with periods between these two."""
    fractions = torch.linspace(0, 1, size // 2, dtype=torch.float64, device=times.device)
    angles = times[:, None] * (2 * math.pi / (shortest * (longest / shortest) ** fractions))
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()

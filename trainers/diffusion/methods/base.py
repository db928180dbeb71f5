"""The seam of the diffusion methods that learn from rollouts."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ....data.drawings import Drawings
from ....models.diffusion.flow import Field
from ....models.diffusion.loaded import training_sampler
from ....models.diffusion.sampler import FlowSampler
from ...kind import ShardedUpdate
from ...parallel.learner import MicroBatch
from ...uniform import UniformKind
from ..inputs import DeviceInputs
from ..learner import DiffusionLearner


class RankedGroup(NamedTuple):
    """A prompt's samples, as one update sees them."""

    drawings: Drawings
    advantages: list[float]
    seed: int
    """For any noise that the method draws. It differs with each step, epoch and group."""


class RolloutLearner(DiffusionLearner):
    """The items of its micro-batches each have their group's `prompt`."""

    @abstractmethod
    def plan(self, kind: UniformKind, parts: list[list[RankedGroup]]) -> list[ShardedUpdate]:
        """Make an update of each part of a batch. Only the first rank's learner is asked."""

    @cached_property
    def _sampler(self) -> FlowSampler:
        return training_sampler(self._family, self.config.diffusion)

    @cached_property
    def _inputs(self) -> DeviceInputs:
        return DeviceInputs(self.device)

    def _field_of(self, network: Any, batch: MicroBatch) -> Field:
        return self._field(network, [self._inputs.conditioning(item.prompt) for item in batch])

    def _stack(self, batch: MicroBatch, name: str) -> torch.Tensor:
        return self._inputs.stack([getattr(item, name) for item in batch])

"""What the learners of a robot policy share: the policy, as DeepSpeed trains it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...config.references import matches
from ...config.schema import Config
from ...models.robots import read_policy
from ...models.robots.base import RobotPolicy
from ...models.robots.loading import load_robot_policy
from ...models.trained_weights import CRITIC
from ..parallel import zero
from ..parallel.layers import take_over
from ..parallel.learner import Learner, OneNetwork


class Actor(OneNetwork):
    """A policy, with any value head."""

    def __init__(self, policy: RobotPolicy, config: Config) -> None:
        super().__init__(policy)
        self._config = config
        trainer, blocks = config.trainer, policy.blocks()
        for index, block in enumerate(blocks):
            recomputes = index < trainer.recomputed_layers(len(blocks))
            take_over(block, block.forward, recomputes, is_sharded=trainer.zero_stage == 3)

    def forward(self, compute: Callable[[], Any]) -> Any:
        """A policy has several passes, and ZeRO must see each as a call of this module."""
        return compute()

    def lr_scale(self, name: str) -> float:
        if name.startswith(CRITIC):
            return self._config.critic.lr_scale
        scales = self._config.trainer.lr_scales.items()
        return next((scale for pattern, scale in scales if matches(pattern, name)), 1.0)


class RobotLearner(Learner):
    model: RobotPolicy

    @property
    def micro_batch(self) -> int:
        return self.config.robot.micro_batch or 1

    def describe(self) -> str:
        return f"of up to {self.micro_batch} observations"

    def _build(self, folder: Path, dtype: str, settings: dict[str, Any], resumes: bool) -> Actor:
        config, shard = self.config, zero.sharder(settings)
        self.model = load_robot_policy(
            read_policy(folder),
            config,
            getattr(torch, dtype),
            self.device,
            shard,
            with_value=config.algorithm.has_critic,
        )
        return Actor(self.model, config)

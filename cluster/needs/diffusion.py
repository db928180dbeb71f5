"""The `JobNeeds` of a diffusion model: its roles' plans, and its disk."""

from collections.abc import Iterator
from pathlib import Path

from ...config.limits import PREVIEW_BYTES
from ...config.schema import Config
from ...protocol.run.directory import Facts
from ...protocol.run.memory import TrainerPlan, WorkerPlan
from ...tracking.previews import most_previews
from ..plan.disk import CHECKPOINT_BYTES, FULL_VERSIONS, kept_checkpoints
from ..plan.placement import Plan
from .batched import BatchedNeeds
from .diffusion_roles import DiffusionRoles

_JPEG_BYTES = 0.5  # for each pixel


class DiffusionNeeds(BatchedNeeds):
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        super().__init__(config, facts, placement, model)
        self._roles = DiffusionRoles(config, facts, placement, model)
        pixels = config.diffusion.height * config.diffusion.width * config.diffusion.frames
        self._preview = min(round(_JPEG_BYTES * pixels), PREVIEW_BYTES)

    def trainers(self) -> Iterator[tuple[float, TrainerPlan]]:
        return self._roles.trainers()

    def workers(self, sleeps: bool) -> Iterator[tuple[float, WorkerPlan]]:
        return self._roles.workers(sleeps)

    def disk_bytes(self, data_bytes: int) -> tuple[int, int]:
        config, roles = self._config, self._roles
        version = roles.trained * roles.stored_itemsize
        checkpoint = roles.trained * CHECKPOINT_BYTES + roles.average_bytes
        surely, at_most = (count * checkpoint for count in kept_checkpoints(config))
        # The export links the networks that did not train, and a link may have to be a copy.
        models = (self._facts.model_bytes or 0) * (1 if roles.adapter else 2)
        versions = 2 if config.algorithm.is_offline else FULL_VERSIONS + 2
        rollouts = (config.rollout.max_staleness + 1) * self._step_bytes()
        rollouts += self._preview * most_previews(config, self._facts.rows.get("eval", 0))
        least = data_bytes + surely + version
        return least, data_bytes + at_most + models + versions * version + rollouts

    def _step_bytes(self) -> int:
        """The outcomes of one step."""
        if (config := self._config).algorithm.is_offline:
            return 0
        latent = self._roles.latent_bytes
        sample = latent * (config.noisy_steps + 1) + self._preview
        group = config.rollout.group_size * sample + self._roles.prompt_bytes
        group += latent if config.flow_method.reads_examples else 0
        return round(config.trainer.prompts_per_step * group)

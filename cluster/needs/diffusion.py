"""The `JobNeeds` of a diffusion model: the choice among its roles' plans, and its disk."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ...config.limits import PREVIEW_BYTES
from ...config.schema import Config
from ...protocol.run.directory import Facts
from ...protocol.run.memory import MemoryPlan, Role, Shortage, TrainerPlan, WorkerPlan
from ...tracking.previews import most_previews
from ..plan import memory
from ..plan.disk import CHECKPOINT_BYTES, FULL_VERSIONS, kept_checkpoints
from ..plan.memory import Hardware
from ..plan.placement import Plan
from ..plan.report import plan_report
from ..plan.verdict import Misfit, Verdict
from .diffusion_roles import DiffusionRoles

_JPEG_BYTES = 0.5  # for each pixel


class DiffusionNeeds:
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        self._config, self._facts, self._placement, self._model = config, facts, placement, model
        self._roles = DiffusionRoles(config, facts, placement, model)
        pixels = config.diffusion.height * config.diffusion.width * config.diffusion.frames
        self._preview = min(round(_JPEG_BYTES * pixels), PREVIEW_BYTES)

    def plans(
        self,
        hardware: Hardware,
        shortages: Sequence[Shortage] = (),
        running: MemoryPlan | None = None,
    ) -> list[MemoryPlan]:
        def every(beside: MemoryPlan | None) -> Iterator[MemoryPlan]:
            return (plan for _, plan in self._all_plans(hardware, beside))

        def within(limits: dict[Role, memory.Limit]) -> Iterator[tuple[float, MemoryPlan]]:
            for slowdown, plan in self._all_plans(hardware, running):
                if memory.obeys(plan, limits) and memory.fits_host(self._placement, hardware, plan):
                    yield slowdown, plan

        return memory.choose(self._placement, hardware, shortages, running, every, within)

    def judge(
        self, hardware: Hardware | None, shortages: Sequence[Shortage] = (), is_new_run: bool = True
    ) -> Verdict:
        def fits(config: Config, placement: Plan, on: Hardware, failed: Sequence[Shortage]) -> bool:
            return bool(
                DiffusionNeeds(config, self._facts, placement, self._model).plans(on, failed)
            )

        if hardware is None:
            return Verdict(None, self.plans(Hardware(None))[0])
        if found := self.plans(hardware, shortages):
            return Verdict(True, found[0])
        misfit = Misfit(self._config, self._placement, hardware, shortages, fits)
        return misfit.verdict(self._nearest(hardware), is_new_run, less_work=[])

    def report(self, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
        found, plan = None, verdict.plan
        if self._placement.gpus_per_node:
            on_host = memory.host_bytes_per_gpu(self._placement, plan)
            found = plan_report(plan, self._nearest(Hardware(None)), hardware, on_host)
        return {
            "fits": verdict.fits,
            "refusal": verdict.refusal,
            "memory": found,
            "gpu_bytes": None,
        }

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

    def _nearest(self, hardware: Hardware) -> MemoryPlan:
        every = (plan for _, plan in self._all_plans(hardware, None))
        return memory.nearest(self._placement, hardware, every)

    def _all_plans(
        self, hardware: Hardware, running: MemoryPlan | None
    ) -> Iterator[tuple[float, MemoryPlan]]:
        """Each after its slowdown."""
        config, placement, roles = self._config, self._placement, self._roles
        is_shared = placement.placement == "shared"
        trainers: list[tuple[float, TrainerPlan | None]]
        trainers = [(1.0, running.trainer if running and is_shared else None)]
        if placement.ranks and not running:
            trainers = [*roles.trainers()]
        workers: list[tuple[float, WorkerPlan | None]] = [(1.0, None)]
        if placement.workers:
            turns = memory.turns(config, placement, running)
            workers = [each for sleeps in turns for each in roles.workers(sleeps)]
        for (training, trainer), (generating, worker) in product(trainers, workers):
            plan = MemoryPlan(hardware.gpu_bytes, trainer, worker, is_shared)
            yield memory.step_slowdown(training, generating, plan.takes_turns), plan

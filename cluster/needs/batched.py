"""What the `JobNeeds` share of those policies whose passes take whole samples, and not tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...protocol.run.directory import Facts
from ...protocol.run.memory import MemoryPlan, Role, Shortage, TrainerPlan, WorkerPlan
from ..plan import memory
from ..plan.degrees import unless_given
from ..plan.memory import Hardware
from ..plan.placement import Plan
from ..plan.report import plan_report
from ..plan.shardings import GATHERING, OFFLOADING, RECOMPUTING, SHARES
from ..plan.trainer_needs import CONTEXT_BYTES, FRAGMENTATION, NCCL_BYTES, PROCESS_BYTES, ZeroSizes
from ..plan.verdict import Change, Misfit, Verdict


class BatchedNeeds(ABC):
    """It chooses among all pairs of the roles' plans."""

    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        self._config, self._facts, self._placement, self._model = config, facts, placement, model

    @abstractmethod
    def trainers(self) -> Iterator[tuple[float, TrainerPlan]]:
        """Each plan that the config allows, after how much longer than the best its update is."""

    @abstractmethod
    def workers(self, sleeps: bool) -> Iterator[tuple[float, WorkerPlan]]:
        """Likewise."""

    def less_work(self) -> list[Change]:
        """What only this kind can advise a job that does not fit, from small to large."""
        return []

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
            return bool(type(self)(config, self._facts, placement, self._model).plans(on, failed))

        if hardware is None:
            return Verdict(None, self.plans(Hardware(None))[0])
        if found := self.plans(hardware, shortages):
            return Verdict(True, found[0])
        misfit = Misfit(self._config, self._placement, hardware, shortages, fits)
        return misfit.verdict(self._nearest(hardware), is_new_run, self.less_work())

    def report(self, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
        found, plan = None, verdict.plan
        if self._placement.gpus_per_node:
            on_host = memory.host_bytes_per_gpu(self._placement, plan)
            least = self._nearest(Hardware(None))
            found = plan_report(plan, least, hardware, on_host, self._config.model.kind)
        return {
            "fits": verdict.fits,
            "refusal": verdict.refusal,
            "memory": found,
            "gpu_bytes": None,
        }

    @abstractmethod
    def disk_bytes(self, data_bytes: int) -> tuple[int, int]: ...

    def _nearest(self, hardware: Hardware) -> MemoryPlan:
        every = (plan for _, plan in self._all_plans(hardware, None))
        return memory.nearest(self._placement, hardware, every)

    def _all_plans(
        self, hardware: Hardware, running: MemoryPlan | None
    ) -> Iterator[tuple[float, MemoryPlan]]:
        """Each after its slowdown."""
        config, placement = self._config, self._placement
        is_shared = placement.placement == "shared"
        trainers: list[tuple[float, TrainerPlan | None]]
        trainers = [(1.0, running.trainer if running and is_shared else None)]
        if placement.ranks and not running:
            trainers = [*self.trainers()]
        workers: list[tuple[float, WorkerPlan | None]] = [(1.0, None)]
        if placement.workers:
            turns = memory.turns(config, placement, running)
            workers = [each for sleeps in turns for each in self.workers(sleeps)]
        for (training, trainer), (generating, worker) in product(trainers, workers):
            plan = MemoryPlan(hardware.gpu_bytes, trainer, worker, is_shared)
            yield memory.step_slowdown(training, generating, plan.takes_turns), plan


@dataclass(frozen=True)
class RankLoad:
    """What a rank holds apart from ZeRO's state. The sizes are bytes, unless they say otherwise."""

    parameters: int
    at_once: int
    """The parameters that a pass needs whole at one time."""
    activations: float
    stored_itemsize: int
    host_bytes: float = 0
    resting: Mapping[str, float] = field(default_factory=dict)
    """More that stays on the GPU."""
    before_update: float = 0
    """What preparing a batch takes for a while."""
    at_start: float = 0
    """What the GPU holds before it has the model."""


def rank_settings(config: Config, ranks: int) -> Iterator[tuple[float, int, bool, float]]:
    """The stages of ZeRO, offloading and recomputing that the config allows, after their cost."""
    trainer = config.trainer
    for stage, offloads, recomputes in product(
        unless_given(trainer.zero_stage, (2, 3) if ranks > 1 else (2,)),
        unless_given(trainer.offload_optimizer, (False, True)),
        unless_given(trainer.activation_checkpointing, (False, *SHARES, True)),
    ):
        slowdown = (1 + (RECOMPUTING - 1) * recomputes) * (OFFLOADING if offloads else 1)
        yield slowdown * (1 + GATHERING if stage == 3 else 1), stage, offloads, recomputes


def rank_plan(
    zero: ZeroSizes, load: RankLoad, recomputes: float, batch: int, tokens: int = 1
) -> TrainerPlan:
    """With micro-batches of `batch` samples, each of which has so many `tokens`."""
    stage, offloads, ranks = zero.stage, zero.offloads, zero.ranks
    # It keeps the last version, and a full copy that is being written holds on to another.
    published = 2 * zero.trained * load.stored_itemsize / ranks
    resting = {
        "weights": load.parameters * zero.itemsize / (ranks if stage == 3 else 1),
        "optimizer": zero.optimizer,
        **load.resting,
        "published": 0 if offloads else published,
    }
    update = {"gradients": zero.gradients(zero.trained), "activations": load.activations}
    working = max(load.activations + zero.bucket, zero.at_end_of_update, load.before_update)
    working += zero.gathered(load.parameters, load.at_once)
    peak = max(sum(resting.values()) + update["gradients"] + working, load.at_start)
    parts = resting | update
    parts["buffers"] = (1 + FRAGMENTATION) * peak - sum(parts.values())
    parts["runtime"] = CONTEXT_BYTES + (NCCL_BYTES if ranks > 1 else 0)
    kept = sum(resting.values()) + (0 if stage == 2 else update["gradients"])
    host = PROCESS_BYTES + load.host_bytes + (zero.on_host + published if offloads else 0)
    return TrainerPlan(
        stage,
        recomputes,
        offloads,
        batch * tokens,
        {name: math.ceil(part) for name, part in parts.items() if part},
        math.ceil((1 + FRAGMENTATION) * kept + parts["runtime"]),
        math.ceil(host),
        batch_samples=batch,
    )


def falling(largest: int) -> list[int]:
    """Sizes of batches to try, from that one down to a single sample."""
    sizes = [max(1, largest)]
    while sizes[-1] > 1:
        sizes.append(sizes[-1] * 2 // 3)
    return sizes

"""An agent's memory plans: choosing them for its node's hardware, and moving on from one that
ran out. What has run out is kept in the job's folder, so a requeue remembers it."""

import logging
from dataclasses import replace
from functools import cached_property

from ...config.errors import Fatal
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan, Role, Shortage
from ...protocol.run.submission import Submission
from ..plan.hardware import found_hardware
from ..plan.memory import Hardware, plans
from ..plan.placement import Plan
from ..plan.verdict import judge
from ..plan.workload import Workload

log = logging.getLogger("slurmrl")


class NodeMemory:
    def __init__(self, run: Run, job: Submission, placement: Plan, node: str) -> None:
        self._run, self._job, self._placement, self._node = run, job, placement, node
        self._written: list[Shortage] = []

    def for_attempt(self) -> MemoryPlan:
        """The first node decides for all ranks, and whether the roles take turns."""
        verdict = judge(self._work, self._hardware, self._of_the_attempt(), is_new_run=False)
        if verdict.refusal:
            raise Fatal(f"{verdict.refusal}\n`resume` takes such a change, and goes on from there.")
        return verdict.plan

    def for_workers(self, running: MemoryPlan) -> MemoryPlan | None:
        """For this node's workers, beside the attempt's trainer. None if no plan is left."""
        found = plans(self._work, self._hardware, self._of_own_workers(), running)
        return found[0] if found else None

    def why_no_workers(self) -> str:
        verdict = judge(self._work, self._hardware, self._of_own_workers(), is_new_run=False)
        return verdict.refusal or "the workers have no leaner memory plan beside this trainer"

    def trainer_ran_out(self, plan: MemoryPlan, attempt: int) -> None:
        shortage = self._shortage("trainer", plan, attempt)
        self._record(
            shortage, plans(self._work, self._hardware, [*self._of_the_attempt(), shortage])
        )

    def worker_ran_out(self, plan: MemoryPlan, attempt: int) -> None:
        shortage = self._shortage("rollout", plan, attempt)
        known = [*self._of_own_workers(), shortage]
        beside = plans(self._work, self._hardware, known, running=plan)
        if not beside and self._work.shares_gpus:
            beside = plans(self._work, self._hardware, known)
        self._record(shortage, beside)

    def _shortage(self, role: Role, plan: MemoryPlan, attempt: int) -> Shortage:
        own = plan.of(role)
        return Shortage(role, self._node, attempt, own.gpu_bytes, plan.peak(role), own.describe())

    def _record(self, shortage: Shortage, left: list[MemoryPlan]) -> None:
        if left:
            shortage = replace(shortage, next_plan=left[0].of(shortage.role).describe())
        log.warning("%s", shortage.describe())
        self._job.record_shortage(shortage)
        self._written.append(shortage)  # a listing may lag behind our own write

    def _of_the_attempt(self) -> list[Shortage]:
        """On GPUs of its own, a worker's trouble is its node's alone."""
        shortages = self._job.shortages() + self._written
        return [each for each in shortages if self._work.shares_gpus or each.role == "trainer"]

    def _of_own_workers(self) -> list[Shortage]:
        shortages = self._job.shortages() + self._written
        if self._work.shares_gpus:
            return shortages
        return [each for each in shortages if (each.role, each.node) == ("rollout", self._node)]

    @cached_property
    def _work(self) -> Workload:
        config = self._run.with_frozen_code(self._job)
        return Workload.read(config, self._run.facts, self._placement, self._run.model)

    @cached_property
    def _hardware(self) -> Hardware:
        return found_hardware(self._job.config, self._placement)

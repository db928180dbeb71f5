"""Chooses memory plans for a node's hardware, and a leaner one after a plan runs out of memory.

Each shortage is recorded in the job's folder, so that a requeued job does not repeat it.
"""

import logging
from dataclasses import replace
from functools import cached_property

from ...config.errors import Fatal
from ...protocol.files import retried
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan, Role, Shortage
from ...protocol.run.submission import Submission
from ..hardware import found_hardware
from ..needs import JobNeeds, job_needs
from ..plan.memory import Hardware
from ..plan.placement import Plan

log = logging.getLogger("slurmrl")


class NodeMemory:
    """Plans for one node. It reads the model's shape and the GPUs' size only when first asked."""

    def __init__(self, run: Run, job: Submission, placement: Plan, node: str) -> None:
        self._run, self._job, self._placement, self._node = run, job, placement, node
        self._shares_gpus = placement.placement == "shared"
        self._written: list[Shortage] = []

    def for_attempt(self) -> MemoryPlan:
        """Return the plan for all ranks, which also says whether the roles take turns."""
        verdict = self._needs.judge(self._hardware, self._attempt_shortages(), is_new_run=False)
        if verdict.refusal:
            raise Fatal(f"{verdict.refusal}\n`resume` takes such a change, and goes on from there.")
        return verdict.plan

    def for_workers(self, running: MemoryPlan) -> MemoryPlan | None:
        """Return a plan for this node's workers beside the running trainer, if one is left."""
        found = self._needs.plans(self._hardware, self._worker_shortages(), running)
        return found[0] if found else None

    def why_no_workers(self) -> str:
        verdict = self._needs.judge(self._hardware, self._worker_shortages(), is_new_run=False)
        return verdict.refusal or "the workers have no leaner memory plan beside this trainer"

    def ran_out(self, role: Role, plan: MemoryPlan, attempt: int) -> None:
        """Record that a role ran out of memory, so that its next plan is a leaner one."""
        used, peak = plan.of(role), plan.peak(role)
        shortage = Shortage(role, self._node, attempt, used.gpu_bytes, peak, used.describe())
        if role == "trainer":
            left = self._needs.plans(self._hardware, [*self._attempt_shortages(), shortage])
        else:
            known = [*self._worker_shortages(), shortage]
            left = self._needs.plans(self._hardware, known, running=plan)
            if not left and self._shares_gpus:  # the trainer may make room in a new attempt
                left = self._needs.plans(self._hardware, known)
        if left:
            shortage = replace(shortage, next_plan=left[0].of(role).describe())
        log.warning("%s", shortage.describe())
        self._job.record_shortage(shortage)
        self._written.append(shortage)  # a listing may lag behind our own write

    def _attempt_shortages(self) -> list[Shortage]:
        """A worker's shortage concerns the trainer only if they share GPUs."""
        shortages = self._job.shortages() + self._written
        return [each for each in shortages if self._shares_gpus or each.role == "trainer"]

    def _worker_shortages(self) -> list[Shortage]:
        shortages = self._job.shortages() + self._written
        if self._shares_gpus:
            return shortages
        return [each for each in shortages if (each.role, each.node) == ("rollout", self._node)]

    @cached_property
    def _needs(self) -> JobNeeds:
        config = self._run.with_frozen_code(self._job)
        facts = self._run.as_of(self._job).facts
        return retried(job_needs, config, facts, self._placement, self._run.model)

    @cached_property
    def _hardware(self) -> Hardware:
        return found_hardware(self._job.config, self._placement)

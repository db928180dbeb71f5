"""Choosing the memory settings that the user left unset: a pure function, without torch.

`plans` lists those that fit, from the fastest to the leanest. `check`, submission and a job's
agents all take its first. After a role has run out of memory, its GPU counts as smaller than it
seemed, and the same list then begins further down.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...config.buffers import USUAL_TOKENS
from ...protocol.run.memory import MemoryPlan, Role, Shortage, TrainerPlan, WorkerPlan
from . import worker_needs
from .trainer_needs import teacher_node_bytes, trainer_plan
from .workload import Workload

USABLE = 0.96
"""The share of a GPU that a plan may fill. The driver takes some, and the rest is a margin."""
_ROLES: tuple[Role, Role] = ("trainer", "rollout")
_MOST_TOKENS = 49152
_SHARES = tuple(eighths / 8 for eighths in range(1, 8))  # of the layers, to recompute
# After running out for the first, second and third time, a role gives up this share of the memory
# that it could do without. After the fourth it gives up all of it.
_CUTS = (0.15, 0.3, 0.5)
# Rough ratios of time, which only have to put the plans in the right order.
_RECOMPUTING, _ZERO3, _OFFLOADING = 1.3, 1.2, 2.0
_OVERHEAD_TOKENS = 1024  # a micro-batch's fixed cost is that of so many more tokens
_TRAINER_SHARE = 0.3  # of a step's time, where the roles share GPUs
_TAKING_TURNS = 1.25
_TENSOR_PARALLEL = 1.15  # for each doubling


@dataclass(frozen=True)
class Hardware:
    """The memory that a job's plans must fit into."""

    gpu_bytes: int | None
    """None stands for CPUs, whose memory is not planned."""
    host_bytes: int | None = None
    """For each GPU of a node. None where there is no known limit."""
    can_grow: bool = True
    """Whether the job could ask for more GPUs, nodes or host memory."""

    @property
    def size(self) -> float:
        return self.gpu_bytes or math.inf


@dataclass(frozen=True)
class _Limit:
    """The most bytes that a role may plan for on one GPU."""

    alone: float
    """For the role by itself."""
    peak: float
    """Together with what the other role holds on that GPU meanwhile."""


def plans(
    work: Workload,
    hardware: Hardware,
    shortages: Sequence[Shortage] = (),
    running: MemoryPlan | None = None,
) -> list[MemoryPlan]:
    """The plans that fit, fastest first, given the `shortages` that the run has met.

    With a plan that is `running`, its trainer stays as it is and only the workers are chosen.
    """
    if work.placement.teacher_nodes and teacher_node_bytes(work) > USABLE * hardware.size:
        return []
    lean = list(_with_leanest_workers(work, hardware, None)) if shortages else []
    limits = {role: _limit(role, hardware, shortages, _least(lean, role)) for role in _ROLES}
    if not (found := list(_within(work, hardware, limits, running))):
        # Nothing is as much leaner as was hoped for, but the leanest of all may be untried.
        untried = {role: _limit(role, hardware, shortages, None) for role in _ROLES}
        last_resorts = [
            plan
            for plan in _with_leanest_workers(work, hardware, running)
            if _obeys(plan, untried) and _fits_host(work, hardware, plan)
        ]
        if last_resorts:
            troubled = {shortage.role for shortage in shortages} & set(roles_of(last_resorts[0]))
            last = min(last_resorts, key=lambda plan: sum(map(plan.peak, troubled)))
            for role in roles_of(last):
                alone = max(limits[role].alone, last.of(role).gpu_bytes)
                limits[role] = _Limit(alone, max(limits[role].peak, last.peak(role)))
            found = list(_within(work, hardware, limits, running))
    return sorted(found, key=lambda plan: _slowdown(work, plan))


def leanest(work: Workload, hardware: Hardware) -> MemoryPlan:
    """The plan that comes nearest to fitting, to show where the memory goes."""

    def excess(plan: MemoryPlan) -> tuple[float, int]:
        peak = max(map(plan.peak, roles_of(plan)))
        on_host = host_bytes_per_gpu(work, plan) / (hardware.host_bytes or math.inf)
        return max(peak / (USABLE * hardware.size), on_host), peak

    return min(_with_leanest_workers(work, hardware, None), key=excess)


def roles_of(plan: MemoryPlan) -> list[Role]:
    return [role for role, part in zip(_ROLES, (plan.trainer, plan.worker), strict=True) if part]


def host_bytes_per_gpu(work: Workload, plan: MemoryPlan) -> int:
    """The host memory that a plan needs for each GPU, on the node that needs most."""
    of_rank = plan.trainer.host_bytes if plan.trainer else 0
    of_worker = plan.worker.host_bytes if plan.worker else 0
    most = max(
        node.ranks * of_rank + sum(map(len, node.workers)) * of_worker
        for node in work.placement.distinct_nodes
    )
    return math.ceil(most / max(1, work.placement.gpus_per_node))


def _least(lean: list[MemoryPlan], role: Role) -> int:
    return min((plan.of(role).gpu_bytes for plan in lean if role in roles_of(plan)), default=0)


def _limit(
    role: Role, hardware: Hardware, shortages: Sequence[Shortage], least: int | None
) -> _Limit:
    """A role's limit, lowered for each time that it has run out of memory.

    `least` is the role's bytes at its leanest. Without it, any leaner plan will do.
    """
    alone = peak = USABLE * hardware.size
    failed = {(s.own_bytes, s.peak_bytes) for s in shortages if s.role == role}
    for count, (own_bytes, peak_bytes) in enumerate(sorted(failed, reverse=True)):
        if least is None:
            cut = 0.0
        elif count < len(_CUTS) and own_bytes > least:
            cut = _CUTS[count] * (own_bytes - least)
        else:
            cut = math.inf  # only the last resort is left
        alone, peak = min(alone, own_bytes - cut), min(peak, peak_bytes - max(1, cut))
    return _Limit(alone, peak)


def _obeys(plan: MemoryPlan, limits: dict[Role, _Limit]) -> bool:
    return all(
        plan.of(role).gpu_bytes <= limits[role].alone and plan.peak(role) <= limits[role].peak
        for role in roles_of(plan)
    )


def _fits_host(work: Workload, hardware: Hardware, plan: MemoryPlan) -> bool:
    return host_bytes_per_gpu(work, plan) <= (hardware.host_bytes or math.inf)


def _within(
    work: Workload, hardware: Hardware, limits: dict[Role, _Limit], running: MemoryPlan | None
) -> Iterator[MemoryPlan]:
    """The plans within the limits: for each way to train, the workers that fit beside it."""
    known: dict[tuple[float, bool], list[WorkerPlan]] = {}
    for trainer, sleeps in _choices(work, running):
        workers: Sequence[WorkerPlan | None] = [None]
        if work.placement.workers:
            room = _room_for_workers(work, limits, trainer, sleeps)
            if (room, sleeps) not in known:
                known[room, sleeps] = worker_needs.worker_plans(work, hardware.size, room, sleeps)
            workers = known[room, sleeps]
        for worker in workers:
            plan = MemoryPlan(hardware.gpu_bytes, trainer, worker, work.shares_gpus)
            if _obeys(plan, limits) and _fits_host(work, hardware, plan):
                yield plan


def _room_for_workers(
    work: Workload, limits: dict[Role, _Limit], trainer: TrainerPlan | None, sleeps: bool
) -> float:
    alone, peak = limits["rollout"].alone, limits["rollout"].peak
    if trainer is None or not work.shares_gpus:
        return min(alone, peak)
    if sleeps:
        return min(alone, peak - trainer.resting_bytes)
    return min(alone, min(peak, limits["trainer"].peak) - trainer.gpu_bytes)


def _with_leanest_workers(
    work: Workload, hardware: Hardware, running: MemoryPlan | None
) -> Iterator[MemoryPlan]:
    for trainer, sleeps in _choices(work, running):
        worker = None
        if work.placement.workers:
            worker = worker_needs.leanest_workers(work, hardware.size, sleeps)
        yield MemoryPlan(hardware.gpu_bytes, trainer, worker, work.shares_gpus)


def _choices(
    work: Workload, running: MemoryPlan | None
) -> Iterator[tuple[TrainerPlan | None, bool]]:
    """Each way to train that the config allows, and whether the workers sleep."""
    if running and work.shares_gpus:
        return iter([(running.trainer, running.takes_turns)])
    if running or not work.placement.ranks:
        return iter([(None, False)])
    trainer, sleep = work.config.trainer, work.config.rollout.sleep
    settings = itertools.product(
        _unless_given(trainer.zero_stage, (2, 3)),
        _unless_given(trainer.offload_optimizer, (False, True)),
        _recomputation_and_budgets(work),
    )
    trainers = (
        trainer_plan(work, stage, recomputes, offloads, tokens)
        for stage, offloads, (recomputes, tokens) in settings
    )
    turns = _unless_given(sleep, (False, True)) if work.shares_gpus else (False,)
    return itertools.product(trainers, turns)


def _unless_given(value: object, choices: Sequence) -> Sequence:
    return choices if value is None else (value,)


def _recomputation_and_budgets(work: Workload) -> Iterator[tuple[bool | float, int]]:
    """How many layers to recompute, with each size of micro-batch that is worth trying for it."""
    trainer, budgets = work.config.trainer, _token_budgets(work)
    # Beyond these sizes, a larger micro-batch gains less than recomputing more layers costs.
    modest = {max(work.smallest_micro_batch, n) for n in (USUAL_TOKENS // 2, USUAL_TOKENS)}
    for recomputes in _unless_given(trainer.activation_checkpointing, (False, *_SHARES, True)):
        is_extra = trainer.activation_checkpointing is None and recomputes in _SHARES
        sizes = sorted(modest, reverse=True) if is_extra else budgets
        yield from ((recomputes, n) for n in _unless_given(trainer.micro_batch_tokens, sizes))


def _token_budgets(work: Workload) -> list[int]:
    """Sizes of micro-batch to try, from the largest that is any faster down to one sequence."""
    has_flash = work.on_gpu and work.model.packs and work.itemsize == 2
    budgets = [_MOST_TOKENS if has_flash else USUAL_TOKENS]
    while (smaller := budgets[-1] * 7 // 8 // 64 * 64) > work.smallest_micro_batch:
        budgets.append(smaller)
    return [*budgets, min(budgets[-1], work.smallest_micro_batch)]


def _slowdown(work: Workload, plan: MemoryPlan) -> float:
    """About how much longer a step takes than it would with endless memory."""
    training = generating = 1.0
    if trainer := plan.trainer:
        training += _OVERHEAD_TOKENS / min(trainer.micro_batch_tokens, work.largest_micro_batch)
        training *= 1 + (_RECOMPUTING - 1) * trainer.activation_checkpointing
        training *= _ZERO3 if trainer.zero_stage == 3 else 1
        training *= _OFFLOADING if trainer.offload_optimizer else 1
    if worker := plan.worker:
        # Each decoding step reads the weights and the cache, and the cache bounds the batch.
        weights, full = worker.parts["weights"], worker_needs.full_cache(work, worker)
        generating = (1 + weights / min(worker.cache_bytes, full)) / (1 + weights / full)
        generating *= _TENSOR_PARALLEL ** math.log2(worker.tensor_parallel)
    step = _TRAINER_SHARE * training + (1 - _TRAINER_SHARE) * generating
    return step * _TAKING_TURNS if plan.takes_turns else step

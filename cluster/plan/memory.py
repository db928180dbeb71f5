"""Choosing the memory settings that the user left unset: a pure function, without torch.

`plans` lists those that fit, from the fastest on. `check`, submission and a job's agents all take
its first. After a role has run out of memory, its GPU counts as smaller than it seemed, and the
same list then begins further down.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter

from ...config.schema import Config
from ...protocol.run.memory import MemoryPlan, Role, Shortage, TrainerPlan, WorkerPlan
from . import worker_needs
from .degrees import unless_given
from .placement import Plan
from .shardings import shardings
from .trainer_needs import teacher_node_bytes
from .workload import Workload

USABLE = 0.96
"""The share of a GPU that a plan may fill. The driver takes some, and the rest is a margin."""
_ROLES: tuple[Role, Role] = ("trainer", "rollout")
# After running out for the first, second and third time, a role gives up this share of the memory
# that it could do without. After the fourth it gives up all of it.
_CUTS = (0.15, 0.3, 0.5)
# Rough ratios of time, which only have to put the plans in the right order.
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
class Limit:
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
    lean = partial(_with_leanest_workers, work, hardware)
    within = partial(_within, work, hardware, running=running)
    return choose(work.placement, hardware, shortages, running, lean, within)


def choose(
    placement: Plan,
    hardware: Hardware,
    shortages: Sequence[Shortage],
    running: MemoryPlan | None,
    lean: Callable[[MemoryPlan | None], Iterable[MemoryPlan]],
    within: Callable[[dict[Role, Limit]], Iterable[tuple[float, MemoryPlan]]],
) -> list[MemoryPlan]:
    """`plans` for any kind of policy. `lean` gives at least its leanest plans beside a running one,
    and `within` those that fit the host and some limits, each after its slowdown."""
    least = list(lean(None)) if shortages else []
    limits = {role: _limit(role, hardware, shortages, _least(least, role)) for role in _ROLES}
    if not (found := list(within(limits))):
        # Nothing is as much leaner as was hoped for, but the leanest of all may be untried.
        untried = {role: _limit(role, hardware, shortages, None) for role in _ROLES}
        last_resorts = [
            plan
            for plan in lean(running)
            if obeys(plan, untried) and fits_host(placement, hardware, plan)
        ]
        is_shared = placement.placement == "shared"
        if not last_resorts and running and is_shared and obeys(running, untried):
            last_resorts = [running]  # the workers that need least of a GPU may overflow the host
        if last_resorts:
            troubled = {shortage.role for shortage in shortages} & set(roles_of(last_resorts[0]))
            last = min(last_resorts, key=lambda plan: sum(map(plan.peak, troubled)))
            for role in roles_of(last):
                alone = max(limits[role].alone, last.of(role).gpu_bytes)
                limits[role] = Limit(alone, max(limits[role].peak, last.peak(role)))
            found = list(within(limits))
    return [plan for _, plan in sorted(found, key=itemgetter(0))]


def leanest(work: Workload, hardware: Hardware) -> MemoryPlan:
    return nearest(work.placement, hardware, _with_leanest_workers(work, hardware, None))


def nearest(placement: Plan, hardware: Hardware, among: Iterable[MemoryPlan]) -> MemoryPlan:
    """The plan that comes nearest to fitting, to show where the memory goes."""

    def excess(plan: MemoryPlan) -> tuple[float, int]:
        peak = max(map(plan.peak, roles_of(plan)))
        on_host = host_bytes_per_gpu(placement, plan) / (hardware.host_bytes or math.inf)
        return max(peak / (USABLE * hardware.size), on_host), peak

    return min(among, key=excess)


def roles_of(plan: MemoryPlan) -> list[Role]:
    return [role for role, part in zip(_ROLES, (plan.trainer, plan.worker), strict=True) if part]


def host_bytes_per_gpu(placement: Plan, plan: MemoryPlan) -> int:
    """The host memory that a plan needs for each GPU, on the node that needs most."""
    of_rank = plan.trainer.host_bytes if plan.trainer else 0
    of_worker = plan.worker.host_bytes if plan.worker else 0
    most = max(
        node.ranks * of_rank + sum(map(len, node.workers)) * of_worker
        for node in placement.distinct_nodes
    )
    return math.ceil(most / max(1, placement.gpus_per_node))


def _least(lean: list[MemoryPlan], role: Role) -> int:
    return min((plan.of(role).gpu_bytes for plan in lean if role in roles_of(plan)), default=0)


def _limit(
    role: Role, hardware: Hardware, shortages: Sequence[Shortage], least: int | None
) -> Limit:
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
    return Limit(alone, peak)


def obeys(plan: MemoryPlan, limits: dict[Role, Limit]) -> bool:
    return all(
        plan.of(role).gpu_bytes <= limits[role].alone and plan.peak(role) <= limits[role].peak
        for role in roles_of(plan)
    )


def fits_host(placement: Plan, hardware: Hardware, plan: MemoryPlan) -> bool:
    return host_bytes_per_gpu(placement, plan) <= (hardware.host_bytes or math.inf)


def _within(
    work: Workload, hardware: Hardware, limits: dict[Role, Limit], running: MemoryPlan | None
) -> Iterator[tuple[float, MemoryPlan]]:
    """The plans within the limits, each with its slowdown. There are too many divided trainers to
    list, so those are left out that cannot be faster than a plan already found."""
    workers_in = cache(partial(worker_needs.worker_plans, work, hardware.size))

    def with_workers(trainer: TrainerPlan | None) -> Iterator[MemoryPlan]:
        if trainer and trainer.gpu_bytes > limits["trainer"].alone:
            return
        for sleeps in turns(work.config, work.placement, running):
            workers: Sequence[WorkerPlan | None] = [None]
            if work.placement.workers:
                workers = workers_in(_room_for_workers(work, limits, trainer, sleeps), sleeps)
            for worker in workers:
                plan = MemoryPlan(hardware.gpu_bytes, trainer, worker, work.shares_gpus)
                if obeys(plan, limits) and fits_host(work.placement, hardware, plan):
                    yield plan

    if running or not work.placement.ranks:
        plans = with_workers(_running_trainer(work, running))
        yield from ((_slowdown(work, plan, training=1.0), plan) for plan in plans)
        return
    best = math.inf
    for sharding in shardings(work):
        is_too_slow = step_slowdown(sharding.least_slowdown, generating=1.0) >= best
        if (is_too_slow and not sharding.is_plain) or not any(with_workers(sharding.leanest())):
            continue
        for trainer in sharding.plans():
            for plan in with_workers(trainer):
                best = min(best, slowdown := _slowdown(work, plan, sharding.slowdown(trainer)))
                yield slowdown, plan


def _room_for_workers(
    work: Workload, limits: dict[Role, Limit], trainer: TrainerPlan | None, sleeps: bool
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
    """The leanest trainer of each sharding, beside the leanest workers."""
    trainers = [_running_trainer(work, running)]
    if work.placement.ranks and not running:
        trainers = [sharding.leanest() for sharding in shardings(work)]
    for sleeps in turns(work.config, work.placement, running):
        worker = None
        if work.placement.workers:
            worker = worker_needs.leanest_workers(work, hardware.size, sleeps)
        for trainer in trainers:
            yield MemoryPlan(hardware.gpu_bytes, trainer, worker, work.shares_gpus)


def _running_trainer(work: Workload, running: MemoryPlan | None) -> TrainerPlan | None:
    """The trainer that the workers must fit beside, if there is one."""
    return running.trainer if running and work.shares_gpus else None


def turns(config: Config, placement: Plan, running: MemoryPlan | None) -> Sequence[bool]:
    """The choices of whether the workers sleep."""
    if placement.placement != "shared":
        return (False,)
    return unless_given(running.takes_turns if running else config.rollout.sleep, (False, True))


def _slowdown(work: Workload, plan: MemoryPlan, training: float) -> float:
    """About how much longer a step takes than it would with endless memory."""
    generating = 1.0
    if worker := plan.worker:
        # Each decoding step reads the weights and the cache, and the cache bounds the batch.
        weights, full = worker.parts["weights"], worker_needs.full_cache(work, worker)
        generating = (1 + weights / min(worker.cache_bytes, full)) / (1 + weights / full)
        generating *= _TENSOR_PARALLEL ** math.log2(worker.tensor_parallel)
    return step_slowdown(training, generating, plan.takes_turns)


def step_slowdown(training: float, generating: float, takes_turns: bool = False) -> float:
    slowdown = _TRAINER_SHARE * training + (1 - _TRAINER_SHARE) * generating
    return slowdown * (_TAKING_TURNS if takes_turns else 1)

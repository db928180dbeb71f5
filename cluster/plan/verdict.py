"""Whether a job fits its GPUs, and if not, the smallest changes with which it would."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ...models.trained_weights import trained_weights
from ...protocol.run.memory import MemoryPlan, Shortage, gibibytes
from .degrees import KEYS, check_degrees
from .memory import USABLE, Hardware, host_bytes_per_gpu, leanest, plans, roles_of
from .placement import Plan, make_extra_plan, make_plan
from .trainer_needs import teacher_node_bytes
from .worker_needs import model_bytes
from .workload import Workload

PLANNED_KEYS = (
    "trainer.micro_batch_tokens", "trainer.activation_checkpointing", "trainer.zero_stage",
    "trainer.offload_optimizer", "trainer.compile", "rollout.gpu_memory", "rollout.sleep",
    "rollout.tensor_parallel", "rollout.workers_per_gpu", "trainer.shard_within_node", *KEYS,
    "diffusion.micro_batch", "diffusion.sampling_batch", "robot.micro_batch",
)  # fmt: skip
"""The plan chooses each of these that is not set."""
_GPUS_PER_NODE = (2, 4, 8)
_NODES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_GPU_SIZES = (22, 39, 44, 79, 95, 139, 178, 191, 287)
_MOST_ADVICE = 3
_WHOSE = {"trainer": "a trainer's", "rollout": "a worker's"}

Change = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    """Whether a job fits its GPUs, with the plan to use or the reason to refuse it."""

    fits: bool | None
    """None if the GPU is unknown."""
    plan: MemoryPlan
    """The fastest that fits. Where none does, the one that comes nearest."""
    refusal: str | None = None

    def enforce(self) -> MemoryPlan | None:
        """Raises BadInput if the job does not fit. Returns the plan, if the GPU is known."""
        if self.refusal:
            raise BadInput(self.refusal)
        return self.plan if self.fits else None


def judge(
    work: Workload,
    hardware: Hardware | None,
    shortages: Sequence[Shortage] = (),
    is_new_run: bool = True,
) -> Verdict:
    """Chooses a plan. Only a new run is advised to change what a resume cannot.

    Raises BadInput if the config's degrees of parallelism do not suit the model.
    """
    check_degrees(work)
    if hardware is None:
        return Verdict(None, plans(work, Hardware(None))[0])
    if found := plans(work, hardware, shortages):
        return Verdict(True, found[0])
    nearest = leanest(work, hardware)
    if refusal := _beyond_one_node(work, hardware):
        return Verdict(False, nearest, refusal)

    def fits(config: Config, placement: Plan, on: Hardware, failed: Sequence[Shortage]) -> bool:
        return bool(plans(replace(work, config=config, placement=placement), on, failed))

    teacher = teacher_node_bytes(work) if work.placement.teacher_nodes else 0
    misfit = Misfit(work.config, work.placement, hardware, shortages, fits)
    return misfit.verdict(nearest, is_new_run, _shorter(work.config), teacher)


def _beyond_one_node(work: Workload, hardware: Hardware) -> str | None:
    """A refusal if the model's weights alone overflow a worker that has a whole node."""
    gpus, usable = max(work.placement.gpus_per_node, *_GPUS_PER_NODE), USABLE * hardware.size
    span = max(n for n in range(1, gpus + 1) if n.bit_count() == 1 and work.splits_over(n))
    weights = model_bytes(work) / span
    if not work.placement.workers or work.placement.worker_span > 1 or weights <= usable:
        return None
    advice = "Only larger GPUs would help."
    for nodes in _NODES if work.placement.ranks else ():  # other jobs have a single node
        if work.splits_over(size := gpus * nodes) and model_bytes(work) / size <= 0.8 * usable:
            change = {"cluster.placement": "separate", "cluster.gpus_per_node": gpus}
            change |= {"rollout.nodes": nodes, "rollout.tensor_parallel": size}
            advice = f"Use larger GPUs, or let a worker span nodes with {_spelled(change)}."
            break
    return (
        f"the job does not fit: a worker can span {span} GPUs of one node, and the weights alone "
        f"take {gibibytes(weights)} on each, of a usable {gibibytes(usable)}. {advice}"
    )


def _shorter(config: Config) -> list[Change]:
    limits = (use.length_key(key) for key in config.for_sets() for use in config.uses_of(key))
    lengths = {key: config.value(key) for key in limits}
    if not config.algorithm.is_offline and (longest := max(lengths.values())) >= 1024:
        shorter = (longest * eighths // 8 for eighths in (7, 6, 4, 2))
        return [{key: most for key, now in lengths.items() if now > most} for most in shorter]
    return []


@dataclass(frozen=True)
class Misfit:
    """A job of any kind of policy that has no plan left."""

    config: Config
    placement: Plan
    hardware: Hardware
    shortages: Sequence[Shortage]
    fits: Callable[[Config, Plan, Hardware, Sequence[Shortage]], bool]
    """Whether it would have one, with others in place of the fields above."""

    def verdict(
        self, nearest: MemoryPlan, is_new_run: bool, less_work: list[Change], teacher_bytes: int = 0
    ) -> Verdict:
        """`less_work` has the changes that only its kind knows, from small to large."""
        cause = "every memory plan that is lean enough to try has run out of GPU memory"
        if not self.shortages or not self.fits(self.config, self.placement, self.hardware, ()):
            cause = f"the job does not fit: {self._excess(nearest, teacher_bytes)}"
        return Verdict(False, nearest, f"{cause}. {self._advice(is_new_run, less_work)}")

    def _excess(self, plan: MemoryPlan, teacher_bytes: int) -> str:
        """Says in words which memory the leanest plan overflows."""
        hardware, usable = self.hardware, USABLE * self.hardware.size
        needs = {f"{_WHOSE[role]} GPU": plan.peak(role) for role in roles_of(plan)}
        if plan.shares_gpus:
            needs = {"a GPU that both roles share": max(needs.values())}
        if teacher_bytes:
            needs["a teacher's GPU"] = teacher_bytes
        who, most = max(needs.items(), key=lambda item: item[1])
        if most > usable:
            return f"at its leanest, {who} needs {gibibytes(most)} of a usable {gibibytes(usable)}"
        on_host = host_bytes_per_gpu(self.placement, plan)
        return (
            f"what its GPUs cannot hold takes {gibibytes(on_host)} of host "
            f"memory a GPU, and there are {gibibytes(hardware.host_bytes or 0)}"
        )

    def _advice(self, is_new_run: bool, less_work: list[Change]) -> str:
        """Suggests, for each kind of change, the smallest that helps, the mildest kinds first."""

        def helps(change: Change) -> bool:
            config, changed = self.config.with_values(change), self.hardware
            if size := change.get("cluster.memory_gb_per_gpu"):
                changed = replace(changed, host_bytes=size << 30)
            if size := change.get("cluster.gpu_memory_gb"):
                changed = replace(changed, gpu_bytes=size << 30)
            try:
                placement = (make_plan if self.placement.ranks else make_extra_plan)(config)
            except BadInput:
                return False
            # What ran out on a smaller GPU says nothing of a larger one.
            failed = () if "cluster.gpu_memory_gb" in change else self.shortages
            return self.fits(config, placement, changed, failed)

        found = []
        for kind in self._changes(is_new_run, less_work):
            if change := next(filter(helps, kind), None):
                found.append(_spelled(change))
            if len(found) == _MOST_ADVICE:
                break
        if not found:
            return "No single change is enough. Use more GPUs together with more host memory."
        others = (
            f" It would also fit with {', or with '.join(found[1:])}." if len(found) > 1 else ""
        )
        return f"The smallest change that would make it fit: {found[0]}.{others}"

    def _changes(self, is_new_run: bool, less_work: list[Change]) -> Iterator[list[Change]]:
        """Yields a list for each kind of change to the config, ordered from small to large."""
        config, placement, hardware = self.config, self.placement, self.hardware
        given = [key for key in PLANNED_KEYS if attrgetter(key)(config) is not None]
        yield [*({key: None} for key in given), *([dict.fromkeys(given)] if len(given) > 1 else [])]
        if hardware.can_grow:
            if hardware.host_bytes:
                now = hardware.host_bytes >> 30
                yield [
                    {"cluster.memory_gb_per_gpu": n} for n in range(now // 16 * 16 + 16, 257, 16)
                ]
            more = [
                {"cluster.gpus_per_node": n} for n in _GPUS_PER_NODE if n > placement.gpus_per_node
            ]
            # Where both roles are on every node, the two numbers of nodes must stay equal.
            keys = ["trainer.nodes"]
            if config.rollout.nodes and placement.placement != "separate":
                keys.append("rollout.nodes")
            most = more[-1] if more else {}
            counts = [n for n in _NODES if n > placement.trainer_nodes and placement.ranks]
            yield more + [most | dict.fromkeys(keys, n) for n in counts]
        yield less_work
        may_adapt = trained_weights(config).trains_everything and not config.rollout.fp8_weights
        if is_new_run and placement.ranks and may_adapt:
            yield [{"lora.rank": 32}]
        if hardware.can_grow and placement.ranks:
            # For the largest models: whole nodes for each role, with much host memory.
            large: Change = {"cluster.gpus_per_node": 8, "cluster.memory_gb_per_gpu": 256}
            if placement.workers:
                large |= {
                    "cluster.placement": "separate",
                    "rollout.nodes": config.rollout.nodes or 1,
                }
            yield [large | {"trainer.nodes": n} for n in _NODES]
        yield [{"cluster.gpu_memory_gb": n} for n in _GPU_SIZES if n << 30 > hardware.size]


def _spelled(change: Change) -> str:
    if size := change.get("cluster.gpu_memory_gb"):
        return f"GPUs of {size} GiB"
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in change.items())

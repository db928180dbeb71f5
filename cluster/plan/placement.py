"""Which role gets which GPUs of which node. Plain data, from a pure function."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ...config.errors import BadInput
from ...config.schema import Config
from ...config.schema.keys import PER_NODE
from ...rollout.engines.table import engine_spec


@dataclass(frozen=True)
class ScorerPlan:
    """One process of the reward service."""

    reward: str
    """The reward's key in the config."""
    gpus: tuple[int, ...]


@dataclass(frozen=True)
class NodePlan:
    """The roles that run on one node."""

    ranks: int = 0
    trainer_gpus: tuple[int, ...] = ()
    """Positions among the GPUs that the node was given."""
    workers: tuple[tuple[int, ...], ...] = ()
    """Each worker's GPUs."""
    teaches: bool = False
    assists: bool = False
    """Its GPUs belong to a worker that an earlier node runs."""
    scorers: tuple[ScorerPlan, ...] = ()

    @property
    def roles(self) -> list[str]:
        """Its roles, as `status` and `logs` call them."""
        present: dict[str, object] = {"trainer": self.ranks, "rollout": self.workers}
        present |= {"teacher": self.teaches, "reward": self.scorers}
        return [role for role in present if present[role]]


@dataclass(frozen=True)
class Plan:
    """The roles that run on each node of a job."""

    placement: str
    """A value of `cluster.placement`, or `train` without workers, or `extra` without a trainer."""
    gpus_per_node: int
    nodes: tuple[NodePlan, ...]
    """Those that train come first."""
    worker_span: int = 1
    """How many nodes one worker spans."""

    @cached_property
    def distinct_nodes(self) -> set[NodePlan]:
        return set(self.nodes)

    @cached_property
    def ranks(self) -> int:
        return sum(node.ranks for node in self.nodes)

    @cached_property
    def workers(self) -> int:
        return sum(len(node.workers) for node in self.nodes if not node.assists)

    @cached_property
    def trainer_nodes(self) -> int:
        return sum(node.ranks > 0 for node in self.nodes)

    @property
    def node_ranks(self) -> int:
        """The ranks on each node that trains."""
        return self.nodes[0].ranks

    @property
    def teacher_nodes(self) -> int:
        return sum(node.teaches for node in self.nodes)

    @property
    def reward_nodes(self) -> int:
        return sum(bool(node.scorers) for node in self.nodes)

    def with_tensor_parallel(self, size: int) -> "Plan":
        """The same GPUs generate, as workers of `size` each. The memory plan chooses it."""
        nodes = []
        for node in self.nodes:
            gpus = tuple(gpu for worker in node.workers for gpu in worker)
            nodes.append(replace(node, workers=_grouped(gpus, size)) if gpus else node)
        return replace(self, nodes=tuple(nodes))

    @property
    def poll_seconds(self) -> float:
        """Larger jobs poll less often, to spare the filesystem's metadata server."""
        return min(1.0, 0.05 * math.sqrt(len(self.nodes)))

    def describe(self) -> str:
        gpus = f"with {_count(self.gpus_per_node, 'GPU')} each" if self.gpus_per_node else "on CPUs"
        counts = {
            "trainer rank": self.ranks,
            "rollout worker": self.workers,
            "teacher node": self.teacher_nodes,
            "reward node": self.reward_nodes,
        }
        roles = ", ".join(_count(number, noun) for noun, number in counts.items() if number)
        return f"{self.placement}: {roles}; {_count(len(self.nodes), 'node')} {gpus}"


def placement_of(config: Config) -> str:
    if config.algorithm.is_offline:
        return "train"
    return config.cluster.placement or ("separate" if config.rollout.nodes else "shared")


def node_count(config: Config) -> int:
    return _main_nodes(config) + config.distill.nodes + _reward_nodes(config)


def _reward_nodes(config: Config) -> int:
    is_used = config.served_rewards and not config.algorithm.is_offline
    return config.reward_service.nodes if is_used else 0


def _main_nodes(config: Config) -> int:
    trainers, rollouts = config.trainer.nodes, config.rollout.nodes
    if config.algorithm.is_offline:
        return trainers or 1
    if placement_of(config) == "separate":
        return (trainers or 1) + (rollouts or 1)
    if trainers and rollouts and trainers != rollouts:
        raise BadInput(
            f"cluster.placement={placement_of(config)} puts both roles on every node, so "
            f"trainer.nodes={trainers} and rollout.nodes={rollouts} must be equal"
        )
    return trainers or rollouts or 1


def make_plan(config: Config) -> Plan:
    """Places a run's roles. Raises BadInput if they do not fit its nodes and GPUs."""
    plan = _trainer_and_workers(config)
    _check_ranks(config, plan.ranks)
    teachers = (NodePlan(teaches=True),) * config.distill.nodes
    scoring = (NodePlan(scorers=_scorers(config, plan.gpus_per_node)),) * _reward_nodes(config)
    return replace(plan, nodes=plan.nodes + teachers + scoring)


def _scorers(config: Config, gpus: int) -> tuple[ScorerPlan, ...]:
    """Deals out a reward node's GPUs. Scorers share them if there are too few, and each gets
    several if there are enough."""
    served = config.served_rewards
    counts = {key: each.processes or max(1, gpus // len(served)) for key, each in served.items()}
    if sum(counts.values()) > (most := PER_NODE.le or 0):
        raise BadInput(f"the rewards of a reward node may have at most {most:g} processes in all")
    keys = [key for key, count in counts.items() for _ in range(count)]
    each = max(1, gpus // max(1, len(keys))) if gpus else 0
    return tuple(
        ScorerPlan(key, tuple((index * each + offset) % gpus for offset in range(each)))
        for index, key in enumerate(keys)
    )


def _check_ranks(config: Config, ranks: int) -> None:
    sequence, tensor, experts = config.trainer.degrees
    for degrees in ({"sequence": sequence, "tensor": tensor}, {"expert": experts}):
        if ranks % math.prod(degrees.values()):
            given = (f"trainer.{kind}_parallel={n}" for kind, n in degrees.items() if n > 1)
            raise BadInput(
                f"{' times '.join(given)} does not divide the trainer's {_count(ranks, 'rank')}"
            )


def _trainer_and_workers(config: Config) -> Plan:
    placement, count, split = placement_of(config), _main_nodes(config), config.cluster.rollout_gpus
    if placement == "train":
        gpus = 1 if config.cluster.gpus_per_node is None else config.cluster.gpus_per_node
        return Plan(placement, gpus, (_node(config, tuple(range(gpus)), None),) * count)
    if split and placement != "colocate":
        raise BadInput("cluster.rollout_gpus applies only to cluster.placement=colocate")
    gpus = _gpus_per_node(config, placement)
    every = tuple(range(gpus))
    if placement == "separate":
        trainers = config.trainer.nodes or 1
        span = _worker_span(config, gpus, count - trainers)
        trainer, first = _node(config, every, None), _node(config, None, every, span)
        spanned = (first,) + (replace(first, assists=True),) * (span - 1)
        nodes = (trainer,) * trainers + spanned * ((count - trainers) // span)
        return Plan(placement, gpus, nodes, span)
    if placement == "shared" or not gpus:
        return Plan(placement, gpus, (_node(config, every, every),) * count)
    split = split or gpus // 2
    if not 0 < split < gpus:
        raise BadInput(
            f"colocate needs GPUs for both roles, but cluster.rollout_gpus={split} of "
            f"cluster.gpus_per_node={gpus} leaves one without. With one GPU, use shared."
        )
    return Plan(placement, gpus, (_node(config, every[:-split], every[-split:]),) * count)


def _worker_span(config: Config, gpus: int, nodes: int) -> int:
    size = config.rollout.tensor_parallel or 1
    if not gpus or size <= gpus or size % gpus:
        return 1
    if nodes % (span := size // gpus):
        raise BadInput(
            f"with rollout.tensor_parallel={size}, a worker spans {span} nodes, "
            f"which does not divide rollout.nodes={nodes}"
        )
    if (config.rollout.workers_per_gpu or 1) > 1:
        raise BadInput("rollout.workers_per_gpu must be 1 for workers that span nodes")
    return span


def make_extra_plan(config: Config) -> Plan:
    """Places the workers of a job that adds one rollout node to a run."""
    gpus = _gpus_per_node(config, "extra")
    return Plan("extra", gpus, (_node(config, None, tuple(range(gpus))),))


def _gpus_per_node(config: Config, placement: str) -> int:
    if config.cluster.gpus_per_node is not None:
        return config.cluster.gpus_per_node
    per_worker = config.rollout.tensor_parallel or 1
    if placement == "colocate":
        return 2 * (config.cluster.rollout_gpus or per_worker)
    return per_worker


def _node(
    config: Config, trainer: tuple[int, ...] | None, rollout: tuple[int, ...] | None, span: int = 1
) -> NodePlan:
    """Places roles on their GPUs. None means that a role is absent, and () that it runs on CPUs."""
    ranks = 0 if trainer is None else len(trainer) or config.trainer.cpu_ranks
    return NodePlan(
        ranks, trainer or (), () if rollout is None else _workers(config, rollout, span)
    )


def _workers(config: Config, gpus: tuple[int, ...], span: int) -> tuple[tuple[int, ...], ...]:
    size = config.rollout.tensor_parallel or 1
    if size > 1 and not (gpus and engine_spec(config, on_gpu=True).is_tensor_parallel):
        raise BadInput("rollout.tensor_parallel needs vLLM on GPUs")
    if len(gpus) * span % size:
        spanning = ". A worker can span whole nodes, under cluster.placement=separate"
        raise BadInput(
            f"rollout.tensor_parallel={size} does not divide a node's {len(gpus)} rollout GPUs"
            + (spanning if size > len(gpus) else "")
        )
    if not gpus:
        return ((),) * config.rollout.cpu_workers
    return _grouped(gpus, size)


def _grouped(gpus: tuple[int, ...], size: int) -> tuple[tuple[int, ...], ...]:
    return tuple(gpus[start : start + size] for start in range(0, len(gpus), size))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"

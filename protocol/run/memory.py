"""How each role uses a GPU's memory, and the record of a plan that ran out of it.

`cluster/plan` makes the plans. Each rank and worker is given one by its agent.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...config.buffers import USUAL_TOKENS
from ...config.schema import Config

Role = Literal["trainer", "rollout"]


@dataclass(frozen=True)
class TrainerPlan:
    """The settings that decide a rank's memory, and how much it is expected to use with them."""

    zero_stage: int = 2
    activation_checkpointing: bool | float = False
    """Whether layers are recomputed, or the share of them that is."""
    offload_optimizer: bool = False
    micro_batch_tokens: int = USUAL_TOKENS
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes that one rank holds on its GPU at its peak, by what they are for."""
    resting_bytes: int = 0
    """The bytes that it still holds there between two updates."""
    host_bytes: int = 0
    shard_within_node: bool = False
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    expert_parallel: int = 1
    batch_samples: int | None = None
    """In a micro-batch, a diffusion model's latents or a robot policy's decisions."""

    @property
    def gpu_bytes(self) -> int:
        return sum(self.parts.values())

    def settings(self) -> dict[str, Any]:
        """Return the settings by their names in the config's `trainer` section."""
        return {
            "zero_stage": self.zero_stage,
            "activation_checkpointing": self.activation_checkpointing,
            "offload_optimizer": self.offload_optimizer,
            "micro_batch_tokens": self.micro_batch_tokens,
            "shard_within_node": self.shard_within_node,
            "sequence_parallel": self.sequence_parallel,
            "tensor_parallel": self.tensor_parallel,
            "expert_parallel": self.expert_parallel,
        }

    def applied_to(self, config: Config) -> Config:
        if self.batch_samples:  # such a kind has a section of its name
            config = config.with_values({f"{config.model.kind}.micro_batch": self.batch_samples})
        return replace(config, trainer=replace(config.trainer, **self.settings()))

    def describe(self) -> str:
        words = [f"ZeRO-{self.zero_stage}"]
        if self.shard_within_node:
            words.append("shards within each node")
        degrees = {
            "sequences": self.sequence_parallel,
            "tensors": self.tensor_parallel,
            "experts": self.expert_parallel,
        }
        words += [f"{what} over {ranks} ranks" for what, ranks in degrees.items() if ranks > 1]
        is_shared = self.sequence_parallel * self.tensor_parallel > 1
        unit = "tokens a rank" if is_shared else "tokens"
        size = _samples(self.batch_samples) or f"{self.micro_batch_tokens:,} {unit}"
        words.append(f"micro-batches of {size}")
        if (share := self.activation_checkpointing) == 1:
            words.append("activation checkpointing")
        elif share:
            words.append(f"activation checkpointing in {share:.0%} of the layers")
        if self.offload_optimizer:
            words.append("the optimizer in host memory")
        return ", ".join(words)


@dataclass(frozen=True)
class WorkerPlan:
    """The settings that decide the workers' memory, and how much they are expected to use."""

    cache_bytes: int = 0
    """One worker's KV cache, on each of its GPUs."""
    cache_tokens: int | None = None
    sequences: int = 256
    """How many one worker generates at a time, at most."""
    tensor_parallel: int = 1
    sleeps: bool = False
    """Whether a worker frees its GPUs for each update, so that the roles take turns."""
    parks_weights: bool = False
    """Whether a sleeping worker keeps its weights in host memory for the next delta. If not, it
    reads the last full copy and every later delta whenever it wakes."""
    workers_per_gpu: int = 1
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes that all workers hold on one GPU."""
    resting_bytes: int = 0
    """The bytes that they still hold there during an update."""
    host_bytes: int = 0
    """The host memory that they need for each GPU."""
    nodes: int = 1
    """How many nodes one worker spans."""
    batch_samples: int | None = None
    """How many a worker denoises at a time, or how many episodes it plays, in place of
    `sequences`."""

    @property
    def gpu_bytes(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> str:
        words = [f"{self.tensor_parallel} GPUs each"] if self.tensor_parallel > 1 else []
        if self.nodes > 1:
            words.append(f"on {self.nodes} nodes")
        size = _samples(self.batch_samples) or f"{self.sequences:,} sequences"
        words.append(f"up to {size}")
        if self.cache_tokens:
            words.append(f"a KV cache of {self.cache_tokens:,} tokens")
        if self.sleeps:
            words.append("asleep during updates")
        return ", ".join(words)


@dataclass(frozen=True)
class MemoryPlan:
    """The plans of both roles. A role that the job does not have is None."""

    gpu_bytes: int | None
    """The size of the GPU that the plan was made for. None stands for CPUs."""
    trainer: TrainerPlan | None
    worker: WorkerPlan | None
    shares_gpus: bool = False

    @classmethod
    def from_fields(cls, trainer: Any, worker: Any, **fields: Any) -> "MemoryPlan":
        return cls(
            trainer=trainer and TrainerPlan(**trainer),
            worker=worker and WorkerPlan(**worker),
            **fields,
        )

    @property
    def takes_turns(self) -> bool:
        return self.worker is not None and self.worker.sleeps

    @property
    def tensor_parallel(self) -> int:
        return self.worker.tensor_parallel if self.worker else 1

    def block_rows(self, samples: int) -> int | None:
        """How many rows, with so many samples each, fill one of a worker's batches. It delivers
        those together, while it makes the next. None for a worker that has no such batches."""
        batch = self.worker and self.worker.batch_samples
        return max(1, batch // samples) if batch else None

    def block_batches(self, samples: int) -> int:
        """How many batches such a block takes, since a row is never divided."""
        return math.ceil(samples / ((self.worker and self.worker.batch_samples) or samples))

    def of(self, role: Role) -> TrainerPlan | WorkerPlan:
        plan = self.trainer if role == "trainer" else self.worker
        assert plan is not None
        return plan

    def beside(self, role: Role) -> int:
        """Return the bytes that the other role holds on the same GPU during this role's peak."""
        if not (self.shares_gpus and self.trainer and self.worker):
            return 0
        other = self.worker if role == "trainer" else self.trainer
        return other.resting_bytes if self.takes_turns else other.gpu_bytes

    def peak(self, role: Role) -> int:
        """Return the bytes in use on one of the role's GPUs at its peak, by both roles."""
        return self.of(role).gpu_bytes + self.beside(role)


@dataclass(frozen=True)
class Shortage:
    """A role ran out of memory. Every later plan gives it, and its GPU, less to hold."""

    role: Role
    node: str
    attempt: int
    own_bytes: int
    """What the plan expected the role itself to hold."""
    peak_bytes: int
    """The same, plus what the other role held on that GPU."""
    plan: str
    """The plan that ran out, in words for `status`."""
    next_plan: str | None = None
    """The plan that the role went on with, if one was left."""

    def describe(self) -> str:
        who = "the trainer" if self.role == "trainer" else f"a worker on {self.node}"
        then = f"It went on with {self.next_plan}" if self.next_plan else "It had no leaner plan"
        return f"attempt {self.attempt}: {who} ran out of GPU memory with {self.plan}. {then}."


def _samples(count: int | None) -> str | None:
    return f"{count:,} {'sample' if count == 1 else 'samples'}" if count else None


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"

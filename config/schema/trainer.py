"""The `lora`, `trainer` and `checkpoint` sections."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from .keys import EVAL, FIXED, NODES, PER_NODE, RESUME, TOKENS, Bounds

_NOT_SERVED = "vLLM serves no higher rank."


@dataclass(frozen=True)
class Lora:
    """Training an adapter in place of all weights."""

    MOST_RANK, MOST_EXPERT_RANK = 512, 128

    rank: Annotated[int | None, Bounds(ge=1, le=MOST_RANK, why=_NOT_SERVED)] = None
    """Train an adapter of this rank, and nothing else."""
    alpha: Annotated[float | None, Bounds(gt=0)] = None
    """The adapter is scaled by this over the rank. Default: twice the rank."""
    targets: list[str] = field(default_factory=list)
    """Ends of modules' names, such as `[q_proj, v_proj, experts]`. Default: the experts, and all
    linear modules [that vLLM adapts](lora.md#what-is-adapted)."""
    expert_rank: Annotated[int | None, Bounds(ge=0, le=MOST_EXPERT_RANK, why=_NOT_SERVED)] = None
    """The rank on each expert, with the same scale. 0 leaves the experts out. Default: an eighth
    of `lora.rank`, rounded up."""
    path: str | None = None
    """[Begin from this adapter](lora.md#beginning-from-an-adapter), a folder or a name on the hub.
    It sets the other keys."""
    format: Annotated[int, Bounds(ge=1, le=2)] = 2
    """Written into a run's config. 1 marks a run of release 1, whose modules peft chose."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    @property
    def full_alpha(self) -> float:
        """`alpha`, or its default."""
        return self.alpha or 2 * (self.rank or 0)

    @property
    def scale(self) -> float:
        return self.full_alpha / (self.rank or 1)

    @property
    def rank_of_experts(self) -> int:
        """`expert_rank`, or its default. Most models send a token through about eight experts."""
        usual = math.ceil((self.rank or 0) / 8) if self.format > 1 else 0
        return usual if self.expert_rank is None else self.expert_rank


class Degrees(NamedTuple):
    """Over how many ranks the trainer divides a sequence, a block's weights, and the experts."""

    sequence: int = 1
    tensor: int = 1
    experts: int = 1

    @property
    def row(self) -> int:
        """How many ranks share a micro-batch."""
        return self.sequence * self.tensor

    @property
    def cuts_weights(self) -> bool:
        return self.tensor > 1 or self.experts > 1


@dataclass(frozen=True)
class Trainer:
    """The trainer's ranks, its optimizer and its use of memory."""

    nodes: Annotated[int | None, NODES] = None
    """Nodes that train. Default: 1, or `rollout.nodes` where both roles are on every node."""
    cpu_ranks: Annotated[int, PER_NODE] = 1
    """Ranks on each node without GPUs. With GPUs there is one rank per GPU."""
    steps: Annotated[int, Bounds(ge=1, le=10**12)] = 100
    """How many batches to train on. Each is one update, unless `algorithm.minibatches` or `epochs`
    says otherwise. Methods without rollouts default to
    [a number of epochs](methods.md#length-and-rate) instead."""
    epochs: Annotated[float | None, Bounds(gt=0, le=10**6)] = None
    """In place of `trainer.steps`: passes over the data, rounded up to a whole step."""
    prompts_per_step: Annotated[int, Bounds(ge=1, le=10**6)] = 32
    """Prompts in one batch, each with `rollout.group_size` completions; without rollouts, rows."""
    micro_batch_tokens: Annotated[int | None, TOKENS] = None
    """Tokens in one forward pass of one rank. Default: [planned](memory.md)."""
    lr: Annotated[float, Bounds(ge=0)] = 1e-6
    """AdamW's peak learning rate. LoRA and some methods have
    [other defaults](methods.md#length-and-rate)."""
    lr_scales: Annotated[dict[str, float], Bounds(ge=0)] = field(default_factory=dict)
    """Multiples of `trainer.lr` by [pattern](methods.md#freezing), as in `{lora_B: 16}`. The first
    pattern that matches counts."""
    freeze: Annotated[list[str], FIXED] = field(default_factory=list)
    """Patterns of the parameters that do not train."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What follows the warm-up. `linear` and `cosine` fall towards 0 at `trainer.steps`."""
    warmup_steps: Annotated[int, Bounds(ge=0)] = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: Annotated[float, Bounds(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Bounds(ge=0)] = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    max_logprob_gap: Annotated[float | None, Bounds(gt=0)] = 0.5
    """The run [stops](faults.md#a-broken-run) where sampler and trainer disagree by more."""
    max_flat_steps: Annotated[int | None, Bounds(ge=1)] = 25
    """The run stops after this many steps in a row without a gradient, on an unsolved task."""
    router_balance: Annotated[float, Bounds(ge=0)] = 0.0
    """The weight of a loss that [spreads tokens over experts](experts.md), such as 0.001."""
    zero_stage: Annotated[int | None, Bounds(ge=1, le=3)] = None
    """What DeepSpeed shards over ranks: 1 the optimizer, 2 also gradients, 3 also weights.
    Default: [planned](memory.md)."""
    shard_within_node: bool | None = None
    """Under ZeRO-3, keep [a second set of shards](parallelism.md#sharding-within-a-node) on each
    node. Default: planned."""
    sequence_parallel: Annotated[int | None, Bounds(ge=1)] = None
    """Ranks that [divide each sequence](parallelism.md). Default: planned."""
    tensor_parallel: Annotated[int | None, Bounds(ge=1)] = None
    """Ranks that divide the weights of attention and MLPs, and the tokens. Default: planned."""
    expert_parallel: Annotated[int | None, Bounds(ge=1)] = None
    """Ranks that divide a layer's experts. Default: planned."""
    early_backward: bool | None = None
    """[Begin a step's backward passes](speed.md#early-backward-passes) while its last samples are
    being generated. Default: on GPUs, where the method allows."""
    offload_optimizer: bool | None = None
    """Keep the optimizer's state in host memory. Default: [planned](memory.md)."""
    activation_checkpointing: Annotated[bool | float | None, Bounds(ge=0, le=1)] = None
    """Compute activations again in the backward pass: in all layers, in none, or in a share of
    them such as 0.25. Default: [planned](memory.md)."""
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], RESUME | EVAL] = "auto"
    """What trainer and workers compute in. `auto` is bfloat16, except on CPUs that lack
    AVX-512's instructions for it."""
    fp32_head: Annotated[bool, RESUME | EVAL] = False
    """Keep logits in float32, in trainer and workers alike. It narrows `logprob_gap`."""
    compile: bool | None = None
    """Run a packed model's layers through `torch.compile`, or a diffusion model's blocks, in its
    workers too. Default: on GPUs."""
    full_weights_every: Annotated[int, Bounds(ge=1)] = 32
    """Versions between full copies of the weights. The others are deltas; with 1 there are none."""

    @property
    def degrees(self) -> Degrees:
        """With 1 for each that is not set."""
        given = self.sequence_parallel, self.tensor_parallel, self.expert_parallel
        return Degrees(*(degree or 1 for degree in given))

    def recomputed_layers(self, layers: int) -> int:
        """How many of so many layers `activation_checkpointing` covers."""
        return math.ceil(layers * (self.activation_checkpointing or 0))


@dataclass(frozen=True)
class Checkpoint:
    """When checkpoints are saved, and which are kept."""

    every_steps: Annotated[int, Bounds(ge=1)] = 50
    """Steps between checkpoints. One is also saved at a stop and at the end."""
    every_minutes: Annotated[float, Bounds(ge=0.001)] = 30.0
    """Also save after this long, for preemption that gives no warning."""
    keep: Annotated[int, Bounds(ge=1)] = 2
    """How many of the newest checkpoints to keep."""
    keep_every_steps: Annotated[int | None, Bounds(ge=1)] = None
    """Also save, and keep for good, the checkpoint of every step that is a multiple of this."""
    keep_best: bool = False
    """Also save at each evaluation, and keep the checkpoint with the best `eval_reward`."""
    hook: str | None = None
    """A `file.py:function`, called with each new checkpoint's folder, beside training."""

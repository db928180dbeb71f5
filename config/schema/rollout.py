"""The `rollout` and `eval` sections.

Nodes that `scale` adds may differ in how they generate, but not in what they generate.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from ..limits import SAMPLES_PER_PROMPT
from .keys import EVAL, NODES, PER_NODE, RESUME, SCALE, TOKENS, Bounds
from .rewards import Reward

LEAST_TEMPERATURE = 0.01
_TEMPERATURES = Bounds(ge=LEAST_TEMPERATURE, why="vLLM would raise a lower one to that.")
_TOP_KS = Bounds(ge=2, le=1024, why="Each token stores that many ids, and one has no gradient.")
_TOP_K_FOR_TOP_P = 64
_SHARE_OF_GPU = Bounds(gt=0, lt=1, why="It is a share of the GPU.")


@dataclass(frozen=True)
class Rollout:
    """The workers that generate, and how they sample."""

    nodes: Annotated[int | None, NODES] = None
    """Nodes that generate. Default: 1 under `separate`, else `trainer.nodes`."""
    cpu_workers: Annotated[int, PER_NODE, RESUME | SCALE] = 1
    """Workers on each node without GPUs."""
    engine: Annotated[Literal["auto", "vllm", "transformers"], RESUME | SCALE | EVAL] = "auto"
    """`auto` is vLLM on GPUs and transformers on CPUs."""
    tensor_parallel: Annotated[int | None, PER_NODE, RESUME | SCALE | EVAL] = None
    """GPUs per vLLM worker, which may be [several nodes'](parallelism.md#workers).
    Default: [planned](memory.md), within a node."""
    expert_parallel: Annotated[bool, RESUME | SCALE | EVAL] = False
    """Each of a worker's GPUs holds some experts whole, in place of a slice of every expert."""
    workers_per_gpu: Annotated[int | None, PER_NODE, RESUME | SCALE] = None
    """vLLM workers on each GPU. A second may help where
    [one leaves the GPU waiting](speed.md#workers). Default: 1."""
    group_size: Annotated[int, Bounds(ge=1, le=SAMPLES_PER_PROMPT)] = 8
    """Completions per prompt."""
    max_new_tokens: Annotated[int, TOKENS, RESUME | EVAL] = 256
    """The longest completion, or turn. One that is cut off is still scored and trained on.
    Default: [from the model](training.md#the-longest-completion)."""
    temperature: Annotated[float, _TEMPERATURES, RESUME | EVAL] = 1.0
    """The temperature of sampling, and of the trainer's log-probs."""
    top_p: Annotated[float, Bounds(gt=0, le=1), RESUME | EVAL] = 1.0
    """Sample among the likeliest tokens that have this share of the probability of the `top_k`.
    The trainer [replays the mask](methods.md#top-p-and-top-k)."""
    top_k: Annotated[int | None, _TOP_KS, RESUME | EVAL] = None
    """Sample among this many likeliest tokens. Default: all, or 64 if `top_p` is below 1."""
    router_replay: Annotated[bool, RESUME] = False
    """The trainer [uses the experts that the sampler chose](experts.md#router-replay)."""
    max_staleness: Annotated[int, Bounds(ge=0, le=10**6)] = 1
    """How many steps old a trained token may be. With 0, the roles take turns."""
    fp8_weights: bool = False
    """Workers generate with [FP8](fp8.md) weights, which the trainer rounds for them."""
    fp8_cache: bool = False
    """Workers keep their KV cache in [FP8](fp8.md), which speeds up long answers."""
    sleep: bool | None = None
    """Under `shared`, workers free their GPUs for each update. Default: [planned](memory.md)."""
    gpu_memory: Annotated[float | None, _SHARE_OF_GPU, RESUME | SCALE | EVAL] = None
    """vLLM's share of a GPU. Default: [planned](memory.md)."""

    @property
    def most_kept(self) -> int:
        """The most tokens that the sampler chooses among, or 0 if it has the whole vocabulary."""
        return self.top_k or (_TOP_K_FOR_TOP_P if self.top_p < 1 else 0)


@dataclass(frozen=True)
class Eval:
    """How held-out prompts are answered and scored, during training and by `eval`."""

    every_steps: Annotated[int, Bounds(ge=1), RESUME] = 50
    """Steps between evaluations. There is always one before the first update and at the end."""
    samples: Annotated[int, Bounds(ge=1, le=SAMPLES_PER_PROMPT)] = 1
    """Completions or episodes per prompt."""
    temperature: Annotated[float | None, Bounds(ge=0)] = None
    """0 is greedy. Default: 0 for a single sample, and else `rollout.temperature`."""
    top_p: Annotated[float | None, Bounds(gt=0, le=1)] = None
    """Replaces `rollout.top_p`."""
    top_k: Annotated[int | None, _TOP_KS] = None
    """Replaces `rollout.top_k`."""
    max_new_tokens: Annotated[int | None, TOKENS] = None
    """Replaces `rollout.max_new_tokens` and the training sets' own limits. That of an evaluation
    set comes first."""
    max_tokens: Annotated[int | None, Bounds(ge=2)] = None
    """Replaces `environment.max_tokens`, the longest conversation, in every environment."""
    rewards: list[Reward] = field(default_factory=list)
    """Replaces `rewards`, and has the same keys."""
    pass_by: list[str] = field(default_factory=list)
    """The name of the reward that says right or wrong for pass@k, or several for a mixture.
    Default: [the likeliest](rewards.md#right-or-wrong)."""

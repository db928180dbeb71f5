"""The two jobs, and each contender's best settings for them."""

import math
from dataclasses import dataclass

from slurmrl.config.schema import Config

OURS = ["slurmrl", "baseline"]
CONTENDERS = [*OURS, "trl", "verl-async", "verl-sync"]
SHAPES = ["tiny", "Qwen3-small", "1.5B", "Qwen3-1.7B", "Qwen3-4B", "7B", "Qwen3-8B"]
"""The dense ones with plain attention, which the limit and the peers' attention assume."""
# Shares of the GPU. A peer's cache holds all of its sequences in flight, so none is preempted, and
# the rest goes to its trainer, which then recomputes nothing.
_CACHE_SHARES = {"trl": 0.2, "verl-sync": 0.2, "verl-async": 0.3}


@dataclass
class BenchmarkJob:
    shape: str
    mean_length: int | None
    """Of the geometric lengths, before the limit cuts them. With None, they all reach it."""
    overrides: list[str]
    our_steps: tuple[int, int]
    """The fewest steps of slurmrl's warm-up, and of each timed stretch."""
    peer_steps: tuple[int, int]
    trl_micro_batch: int
    """In samples. TRL sorts a step's samples by length, so small batches have little padding."""
    verl_micro_batch_tokens: int


JOBS = {
    "long": BenchmarkJob(
        "Qwen3-1.7B",
        mean_length=2500,
        overrides=["trainer.prompts_per_step=16", "rollout.max_new_tokens=8192"],
        our_steps=(1, 1),
        peer_steps=(1, 1),
        trl_micro_batch=4,
        verl_micro_batch_tokens=16384,
    ),
    "fixed": BenchmarkJob(
        "1.5B",
        mean_length=None,
        overrides=[],
        our_steps=(10, 4),  # release 1 watches the GPU for 15 s before it adds a worker
        peer_steps=(2, 2),
        trl_micro_batch=64,
        verl_micro_batch_tokens=24576,
    ),
}


def in_whole_cycles(steps: int, name: str, config: Config) -> int:
    """An asynchronous system generates several steps' samples together, so that one long step is
    followed by short ones. Round up to whole such cycles."""
    cycle = 1 if name in ("trl", "verl-sync") else config.rollout.max_staleness + 1
    return cycle * math.ceil(steps / cycle)


def peer_settings(name: str, job: BenchmarkJob, config: Config, gpu_bytes: int) -> dict:
    # No samples outlive a synchronous peer's step, so its first, untimed one can be short.
    short = {"first_step_tokens": min(1024, config.rollout.max_new_tokens)}
    cache = {"kv_cache_memory_bytes": int(_CACHE_SHARES[name] * gpu_bytes)}
    # With the cache's size given, vLLM only checks that this share of the GPU is free.
    share = 0.05
    if name == "trl":
        # bfloat16 is TRL's fastest, though without master weights it rounds most of an update away.
        model = {"dtype": "bfloat16", "attn_implementation": "varlen" if gpu_bytes else "sdpa"}
        return short | {
            "model_init_kwargs": model,
            "per_device_train_batch_size": job.trl_micro_batch,
            "vllm_gpu_memory_utilization": share,
            "vllm": cache,
        }
    mode = {"trainer.v1.trainer_mode": "colocate_async"} if name == "verl-async" else short
    return mode | {
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": job.verl_micro_batch_tokens,
        "actor_rollout_ref.rollout.gpu_memory_utilization": share,
        "actor_rollout_ref.rollout.engine_kwargs.vllm": cache,
    }

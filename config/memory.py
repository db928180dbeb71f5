"""How vLLM and the trainer divide a GPU. Each role works it out alone, with the same result."""

import math
from dataclasses import dataclass

from .device import compute_dtype
from .schema import Config

SHARD_BYTES = 4 << 30
"""Weights and checkpoints are gathered, compared and written in files of about this size."""
MAX_SEQUENCES = 1024
_WORKING_BYTES = 4 << 30  # vLLM's activations, CUDA graphs and context
_ALONE, _USABLE = 0.85, 0.94
_LEAST_SPARE = 0.3


@dataclass(frozen=True)
class Load:
    """What the GPUs must hold."""

    parameters: int
    cached_per_token: int | None
    longest_prompt: int
    ranks: int
    workers: int
    shares_gpus: bool


@dataclass(frozen=True)
class Split:
    takes_turns: bool
    """The workers must sleep while the trainer steps."""
    trainer_bytes: int
    worker_bytes: int
    cache_bytes: int
    """The part of `worker_bytes` that is left for the KV cache. It may be negative."""


def split_gpu(config: Config, load: Load, gpu_bytes: int | None) -> Split:
    """None stands for CPUs."""
    rollout = config.rollout
    if gpu_bytes is None:
        return Split(load.shares_gpus and bool(rollout.sleep), 0, 0, 0)
    itemsize = 4 if compute_dtype(config, on_gpu=True) == "float32" else 2
    usable, engines = _USABLE * gpu_bytes, rollout.workers_per_gpu
    fixed = engines * (load.parameters * itemsize / rollout.tensor_parallel + _WORKING_BYTES)
    spare = usable - fixed - _trainer_state(config, load, itemsize, stepping=True)
    chosen = rollout.gpu_memory and rollout.gpu_memory * gpu_bytes
    # Side by side, the cache gets at most half of what is spare, and activations get the rest.
    beside = chosen or fixed + min(engines * _wanted_cache(config, load, itemsize), spare / 2)
    fits = 2 * (spare + fixed - beside) > _LEAST_SPARE * gpu_bytes
    takes_turns = load.shares_gpus and (not fits if rollout.sleep is None else rollout.sleep)
    if not load.shares_gpus:
        trainer, vllm = usable, chosen or _ALONE * gpu_bytes
    elif takes_turns:
        resting = _trainer_state(config, load, itemsize, stepping=False)
        trainer, vllm = (
            usable - engines * _WORKING_BYTES / 2,
            chosen or _ALONE * gpu_bytes - resting,
        )
    else:
        trainer, vllm = usable - beside, beside
    return Split(takes_turns, int(trainer), int(vllm / engines), int((vllm - fixed) / engines))


def sequences_in_flight(config: Config, workers: int) -> int:
    """What one worker may be given at a time. The floor is for evaluations."""
    prompts = math.ceil(config.trainer.prompts_per_step / workers)
    wanted = (config.rollout.max_staleness + 1) * prompts * config.rollout.group_size
    return min(max(wanted, 256), MAX_SEQUENCES)


def published_bytes(parameters: int, itemsize: int, ranks: int) -> int:
    """A rank's part of the last version, which it keeps to find the next one's changes."""
    whole = parameters * itemsize
    return min(whole, math.ceil(whole / SHARD_BYTES / ranks) * SHARD_BYTES)


def _wanted_cache(config: Config, load: Load, itemsize: int) -> float:
    if load.cached_per_token is None:
        return math.inf
    length = load.longest_prompt + config.rollout.max_new_tokens + 16  # blocks are rounded up
    tokens = sequences_in_flight(config, load.workers) * length
    return tokens * load.cached_per_token * itemsize


def _trainer_state(config: Config, load: Load, itemsize: int, stepping: bool) -> float:
    """On one GPU, without activations. Between steps ZeRO-2 holds no gradients."""
    stage, ranks = config.trainer.zero_stage, load.ranks
    weights = itemsize / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1) if stepping or stage != 2 else 0
    if config.trainer.offload_optimizer:
        return load.parameters * (weights + gradients)
    published = published_bytes(load.parameters, itemsize, ranks)
    return load.parameters * (weights + gradients + 12 / ranks) + published

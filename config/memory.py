"""How vLLM and the trainer divide a GPU. Each role works it out alone, with the same result."""

import math
from dataclasses import dataclass

from .device import compute_dtype, engine_name
from .schema import Config

SHARD_BYTES = 4 << 30
"""Weights and checkpoints are gathered, compared and written in files of about this size."""
_FEWEST_SEQUENCES, _MOST_SEQUENCES = 256, 1024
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
    """As planned, with one on each GPU."""
    shares_gpus: bool


@dataclass(frozen=True)
class Split:
    takes_turns: bool
    """The workers must sleep while the trainer steps."""
    trainer_bytes: int
    worker_bytes: int
    cache_bytes: int
    """The part of `worker_bytes` that is left for the KV cache. It may be negative."""
    sequences: int = _FEWEST_SEQUENCES
    """How many one worker generates at a time, at most."""
    workers_per_gpu: int = 1


def split_gpu(config: Config, load: Load, gpu_bytes: int | None) -> Split:
    """None stands for CPUs."""
    rollout, engines = config.rollout, config.rollout.workers_per_gpu
    if gpu_bytes is None:
        takes_turns = load.shares_gpus and bool(rollout.sleep)
        return Split(takes_turns, 0, 0, 0, _sequences(config, load.workers), engines or 1)
    is_small = rollout.tensor_parallel == 1 and _engine_bytes(config, load) <= gpu_bytes / 10
    is_busy = _in_flight(config, load.workers) >= _FEWEST_SEQUENCES
    if engines is None and is_small and is_busy and engine_name(config, on_gpu=True) == "vllm":
        two = _split(config, load, gpu_bytes, engines=2)
        if not two.takes_turns and two.cache_bytes > _engine_bytes(config, load) / 4:
            return two
    return _split(config, load, gpu_bytes, engines or 1)


def published_bytes(parameters: int, itemsize: int, ranks: int) -> int:
    """A rank's part of the last version, which it keeps to find the next one's changes."""
    whole = parameters * itemsize
    return min(whole, math.ceil(whole / SHARD_BYTES / ranks) * SHARD_BYTES)


def _split(config: Config, load: Load, gpu_bytes: int, engines: int) -> Split:
    rollout, sequences = config.rollout, _sequences(config, load.workers * engines)
    usable, fixed = _USABLE * gpu_bytes, engines * _engine_bytes(config, load)
    spare = usable - fixed - _trainer_state(config, load, stepping=True)
    length = load.longest_prompt + rollout.max_new_tokens + 16  # blocks are rounded up
    wanted = engines * sequences * length * (load.cached_per_token or math.inf) * _itemsize(config)
    chosen = rollout.gpu_memory and rollout.gpu_memory * gpu_bytes
    # Side by side, the cache gets at most half of what is spare, and activations get the rest.
    beside = chosen or fixed + min(wanted, spare / 2)
    fits = min(spare, 2 * (spare + fixed - beside)) > _LEAST_SPARE * gpu_bytes
    takes_turns = load.shares_gpus and (not fits if rollout.sleep is None else rollout.sleep)
    if not load.shares_gpus:
        trainer, vllm = usable, chosen or _ALONE * gpu_bytes
    elif takes_turns:
        trainer = usable - engines * _WORKING_BYTES / 2
        vllm = chosen or _ALONE * gpu_bytes - _trainer_state(config, load, stepping=False)
    else:
        trainer, vllm = usable - beside, beside
    each, cache = int(vllm / engines), int((vllm - fixed) / engines)
    return Split(takes_turns, int(trainer), each, cache, sequences, engines)


def _in_flight(config: Config, workers: int) -> int:
    prompts = math.ceil(config.trainer.prompts_per_step / workers)
    return (config.rollout.max_staleness + 1) * prompts * config.rollout.group_size


def _sequences(config: Config, workers: int) -> int:
    """The floor is for evaluations."""
    return min(max(_in_flight(config, workers), _FEWEST_SEQUENCES), _MOST_SEQUENCES)


def _itemsize(config: Config) -> int:
    return 4 if compute_dtype(config, on_gpu=True) == "float32" else 2


def _engine_bytes(config: Config, load: Load) -> float:
    """Without its KV cache."""
    return load.parameters * _itemsize(config) / config.rollout.tensor_parallel + _WORKING_BYTES


def _trainer_state(config: Config, load: Load, stepping: bool) -> float:
    """On one GPU, without activations. Between steps ZeRO-2 holds no gradients."""
    stage, ranks, itemsize = config.trainer.zero_stage, load.ranks, _itemsize(config)
    weights = itemsize / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1) if stepping or stage != 2 else 0
    if config.trainer.offload_optimizer:
        return load.parameters * (weights + gradients)
    published = published_bytes(load.parameters, itemsize, ranks)
    return load.parameters * (weights + gradients + 12 / ranks) + published

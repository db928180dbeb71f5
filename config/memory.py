"""How vLLM and the trainer divide a GPU. Each role works it out alone, with the same result."""

import math
from dataclasses import dataclass, replace

from .device import compute_dtype, engine_name
from .schema import Config

SHARD_BYTES = 4 << 30
"""Weights and checkpoints are gathered, compared and written in files of about this size."""
_FEWEST_SEQUENCES, _MOST_SEQUENCES = 256, 1024
_WORKING_BYTES = 4 << 30  # vLLM's activations, CUDA graphs and context
_ALONE, _USABLE = 0.85, 0.94
_LEAST_SPARE = 0.3
_USUAL_HOST_GB = 48
_ADAPTER_SHARE_A_RANK = 0.001  # of the parameters; about right at 1B, and less in larger models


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
    teacher_parameters: int = 0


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
    has_room_for_second: bool = False


def split_gpu(config: Config, load: Load, gpu_bytes: int | None) -> Split:
    """None stands for CPUs."""
    rollout, engines = config.rollout, config.rollout.workers_per_gpu or 1
    sequences = _sequences(config, load.workers * engines)
    if gpu_bytes is None:
        return Split(load.shares_gpus and bool(rollout.sleep), 0, 0, 0, sequences, engines)
    is_small = rollout.tensor_parallel == 1 and _engine_bytes(config, load) <= gpu_bytes / 10
    is_busy = _in_flight(config, load.workers) >= _FEWEST_SEQUENCES
    is_open = rollout.workers_per_gpu is None and engine_name(config, on_gpu=True) == "vllm"
    if is_open and is_small and is_busy:
        # Room is kept for a second only if the first, alone, would never miss it.
        two = _split(config, load, gpu_bytes, 2, sequences)
        if not two.takes_turns and two.cache_bytes >= _full_cache(config, load, sequences):
            return replace(two, workers_per_gpu=1, has_room_for_second=True)
    return _split(config, load, gpu_bytes, engines, sequences)


def least_gpu_bytes(config: Config, load: Load) -> dict[str, int]:
    """Each role without what it sizes to the GPU; and the KV cache of one sequence, and of all."""
    one = load.cached_per_token and _full_cache(config, load, 1) / config.rollout.tensor_parallel
    return {
        "trainer": round(_trainer_state(config, load, stepping=True)),
        "rollout": round(_engine_bytes(config, load)),
        "cache_least": round(one or 0),
        "cache_most": round(one or 0) * _sequences(config, load.workers),
    }


def parks_weights(config: Config, parameters: int) -> bool:
    """Does a sleeping vLLM keep its weights in host memory, where they wait for the next delta?
    If not, it reads the last full copy and each delta since whenever it wakes."""
    if config.lora.rank:  # only vLLM itself can load the model under an adapter
        return True
    share = parameters * _itemsize(config) / config.rollout.tensor_parallel
    granted = (config.cluster.memory_gb_per_gpu or _USUAL_HOST_GB) << 30
    # Up to twice its share, since torch rounds pinned buffers up to a power of two.
    is_small = 2 * share * (config.rollout.workers_per_gpu or 1) <= granted / 3
    return is_small and config.trainer.full_weights_every > 1


def trained_share(config: Config) -> float:
    return min(1, config.lora.rank * _ADAPTER_SHARE_A_RANK) if config.lora.rank else 1


def published_bytes(parameters: int, itemsize: int, ranks: int) -> int:
    """A rank's part of the last version, which it keeps to find the next one's changes."""
    whole = parameters * itemsize
    return min(whole, math.ceil(whole / SHARD_BYTES / ranks) * SHARD_BYTES)


def _split(config: Config, load: Load, gpu_bytes: int, engines: int, sequences: int) -> Split:
    rollout = config.rollout
    usable, fixed = _USABLE * gpu_bytes, engines * _engine_bytes(config, load)
    spare = usable - fixed - _trainer_state(config, load, stepping=True)
    wanted = engines * _full_cache(config, load, sequences)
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
    each, cache = round(vllm / engines), round((vllm - fixed) / engines)
    return Split(takes_turns, int(trainer), each, cache, sequences, engines)


def _full_cache(config: Config, load: Load, sequences: int) -> float:
    length = load.longest_prompt + config.rollout.max_new_tokens + 16  # blocks are rounded up
    return sequences * length * (load.cached_per_token or math.inf) * _itemsize(config)


def _in_flight(config: Config, workers: int) -> int:
    prompts = math.ceil(config.trainer.prompts_per_step / max(1, workers))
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
    algorithm, rank = config.algorithm, config.lora.rank
    trained = load.parameters * trained_share(config)
    unsharded = load.parameters * (algorithm.needs_reference and not rank)
    unsharded += 0 if config.distill.nodes else load.teacher_parameters
    offloads, networks = config.trainer.offload_optimizer, 1 + algorithm.has_critic
    each = load.parameters * weights + trained * (gradients + (0 if offloads else 12 / ranks))
    published = 0 if offloads else published_bytes(round(trained), itemsize, ranks)
    return networks * each + unsharded * itemsize + published

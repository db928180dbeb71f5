"""The bytes of what the trainer replays: the sampler's experts, and its top-p and top-k mask."""

import math

from .workload import Workload


def step_bytes(work: Workload) -> int:
    """What one step's samples carry, if all are of the greatest length."""
    samples = work.config.trainer.prompts_per_step * work.config.rollout.group_size
    return samples * work.longest * (_expert_bytes(work) + _mask_bytes(work))


def token_device_bytes(work: Workload) -> int:
    """What a token of a micro-batch takes: its experts in int16, and for each kept token two ids
    in int64 and four numbers in float32."""
    return 2 * _choices(work) + 32 * work.config.rollout.most_kept


def rank_host_bytes(work: Workload) -> float:
    """The first rank holds every step that has arrived, and a copy of one that it sends to the
    others, who receive one more. Host memory is granted by the node, so its ranks share this."""
    neighbours = min(work.placement.ranks, work.placement.gpus_per_node or 1)
    return (work.config.rollout.max_staleness + 3) * step_bytes(work) / neighbours


def worker_host_bytes(work: Workload, sequences: int, cache_bytes: int, gpus: int) -> int:
    """The records of the sequences in flight, and vLLM's store of the experts in its cache."""
    in_flight = sequences * work.longest * (_expert_bytes(work) + _mask_bytes(work))
    attending = {mixer: count for mixer, count in work.mixers.items() if mixer.cached_per_token}
    if not (_expert_bytes(work) and attending and work.engine.batches_continuously):
        return in_flight
    # The store has room for every block of the cache, and a block is of one group of layers.
    itemsize = 1 if work.config.rollout.fp8_cache else work.itemsize
    narrowest = min(m.cached_per_token * itemsize // min(gpus, m.key_heads) for m in attending)
    tokens = cache_bytes // (min(work.mixers.values()) * narrowest)
    with_experts = sum(n for layer, n in work.model.kinds.items() if layer.experts_per_token)
    return in_flight + math.ceil(tokens * _expert_bytes(work) * work.model.layers / with_experts)


def _choices(work: Workload) -> int:
    """The experts that are recorded for each token."""
    if not work.config.rollout.router_replay:
        return 0
    return sum(layer.experts_per_token * count for layer, count in work.model.kinds.items())


def _expert_bytes(work: Workload) -> int:
    return _choices(work) * (1 if work.model.experts <= 256 else 2)


def _mask_bytes(work: Workload) -> int:
    return 4 * work.config.rollout.most_kept

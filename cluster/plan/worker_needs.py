"""The workers that fit in a given room on each GPU, and the bytes that they need.

Throughout, `size` is the number of GPUs that one worker spans, and bytes are those on one GPU.
"""

import math
from collections.abc import Iterator

from ...config import buffers
from ...models.shape import LayerShape, Shape
from ...protocol.run.memory import WorkerPlan
from .fp8 import fp8_savings
from .replay import worker_host_bytes
from .trainer_needs import CONTEXT_BYTES, PROCESS_BYTES
from .workload import Workload

_FEWEST_SEQUENCES, _MOST_SEQUENCES = 256, 1024  # the floor is for evaluations
_DELTA_BYTES = 1 << 29
_SAMPLER_BYTES = 12  # for each sequence and each token of the vocabulary
_REWARD_TOKENS = 16384
_SCAN_COPIES = 3  # a recurrent layer's scan makes further tensors of the size of its inputs


def worker_plans(work: Workload, gpu_bytes: float, room: float, sleeps: bool) -> list[WorkerPlan]:
    """For each number of GPUs that a worker may span, the plan with the largest useful cache."""
    return [plan for size in sizes(work) if (plan := _fill(work, size, gpu_bytes, room, sleeps))]


def leanest_workers(work: Workload, gpu_bytes: float, sleeps: bool) -> WorkerPlan:
    """The plan that needs least: a cache of one sequence, unless the config asks for more."""
    size = max(sizes(work))
    cache = max(one_sequence(work, size), _cache_of_share(work, size, gpu_bytes) or 0)
    return _plan(work, size, cache, sleeps)


def sizes(work: Workload) -> Iterator[int]:
    """How many GPUs a worker may span."""
    gpus = max(sum(map(len, node.workers)) for node in work.placement.nodes)
    if given := work.config.rollout.tensor_parallel:
        yield given
        return
    yield 1
    for size in range(2, gpus + 1) if work.engine.is_tensor_parallel else ():
        if gpus % size == 0 and size.bit_count() == 1 and work.splits_over(size):
            yield size


def model_bytes(work: Workload) -> int:
    """The model's weights in a worker, over all of its GPUs."""
    return work.model.parameters * work.itemsize - fp8_savings(work, work.itemsize)


def one_sequence(work: Workload, size: int) -> int:
    """The least cache with which an engine can work."""
    needs = work.cache_needs(size)
    if work.engine.batches_continuously:
        return needs.least
    samples = max(work.config.rollout.group_size, work.config.eval.samples)
    return samples * needs.longest_sequence  # it decodes a group at a time


def full_cache(work: Workload, plan: WorkerPlan) -> float:
    """The cache that all sequences in flight would fill if they were of the greatest length."""
    size = plan.tensor_parallel
    if not work.engine.batches_continuously:
        return one_sequence(work, size)
    needs = work.cache_needs(size)
    return max(needs.least, _sequences(work, size) * needs.longest_sequence)


def _fill(
    work: Workload, size: int, gpu_bytes: float, room: float, sleeps: bool
) -> WorkerPlan | None:
    """The plan whose cache takes as much of the `room` as is useful, or None if none fits."""
    bare = _plan(work, size, 0, sleeps)
    most = (room - bare.gpu_bytes) / bare.workers_per_gpu
    given = _cache_of_share(work, size, gpu_bytes)
    cache = min(most, full_cache(work, bare)) if given is None else given
    if not one_sequence(work, size) <= cache <= most:
        return None
    return _plan(work, size, int(cache), sleeps)


def _cache_of_share(work: Workload, size: int, gpu_bytes: float) -> int | None:
    """What `rollout.gpu_memory` leaves for the cache. Reward models are outside that share."""
    if (share := work.config.rollout.gpu_memory) is None or math.isinf(gpu_bytes):
        return None
    bare = _plan(work, size, 0, sleeps=False)
    fixed = bare.gpu_bytes - bare.parts.get("reward models", 0)
    return int((share * gpu_bytes - fixed) / bare.workers_per_gpu)


def _plan(work: Workload, size: int, cache: int, sleeps: bool) -> WorkerPlan:
    shape, engines = work.model, work.config.rollout.workers_per_gpu or 1
    sequences, needs = _sequences(work, size), work.cache_needs(size)
    # Tensor parallelism splits only one of an adapter's two factors, and not always the larger.
    adapters = work.weights.served_parameters(shape) * work.itemsize
    weights = model_bytes(work) / size + adapters
    prefill = min(buffers.PREFILL_TOKENS, sequences * work.longest_generated)
    widths = max(_prefill_width(shape, layer, size) for layer in shape.kinds)
    if work.weights.adapts_experts(shape):  # their outputs in float32, and the adapter's change
        chosen = max(layer.experts_per_token for layer in shape.kinds)
        widths += 3 * max(chosen * shape.hidden, shape.widest_mlp / size)
    # Before that, a tower runs. A usual one has 27 layers, and each needs nine times its width.
    widths = max(widths, shape.feature_tokens * shape.layers * shape.hidden / 3)
    mtp, logit_bytes = work.config.mtp, 4 if work.config.trainer.fp32_head else work.itemsize
    # A small batch has a row of logits for each draft too, and the head's own are kept for all.
    rows = max(sequences, min(sequences, mtp.max_sequences) * (1 + mtp.drafts))
    sampler = (rows * _SAMPLER_BYTES + sequences * mtp.drafts * logit_bytes) * shape.vocabulary
    # Under tensor parallelism, vLLM's parent process has a context too.
    runtime = CONTEXT_BYTES * min(size, 2) if work.on_gpu else 0
    reward_models = sum(
        (model.parameters + _REWARD_TOKENS * (model.widest_mlp + 8 * model.hidden)) * 2
        + CONTEXT_BYTES
        for model in work.reward_models
    )
    per_engine = {
        "weights": weights,
        "KV cache": cache,
        "buffers": prefill * widths * work.itemsize + sampler + min(_DELTA_BYTES, weights),
        "reward models": reward_models,
        "runtime": runtime,
    }
    parts = {name: math.ceil(engines * part) for name, part in per_engine.items() if part}
    parks = sleeps and _parks_weights(work, engines * weights)
    # It reads a file of weights at a time. Pinned buffers are rounded up to a power of two.
    host = PROCESS_BYTES + min(weights * size, buffers.SHARD_BYTES) + (2 * weights if parks else 0)
    host += adapters  # vLLM keeps each slot's adapter in pinned memory too
    host += buffers.PIXEL_CACHE_BYTES if shape.feature_tokens else 0
    host += worker_host_bytes(work, sequences, cache, size)
    is_paged = work.on_gpu and work.engine.batches_continuously
    is_counted = is_paged and (work.facts.mixers or work.facts.cached_per_token)
    return WorkerPlan(
        cache_bytes=cache,
        cache_tokens=cache * work.longest_generated // needs.longest_sequence
        if is_counted
        else None,
        sequences=needs.sequences(cache, sequences) if is_paged else sequences,
        tensor_parallel=size,
        sleeps=sleeps,
        parks_weights=parks,
        workers_per_gpu=engines,
        parts=parts,
        resting_bytes=math.ceil(engines * (runtime + reward_models)),
        host_bytes=math.ceil(engines * host),
        nodes=work.placement.worker_span,
    )


def _parks_weights(work: Workload, weights: float) -> bool:
    """Whether a sleeping worker moves its weights to the host, in place of reading them again."""
    if not work.weights.publishes_whole_model:  # no version could restore them
        return True
    granted = (work.config.cluster.memory_gb_per_gpu or 48) << 30
    return 2 * weights <= granted / 3 and work.config.trainer.full_weights_every > 1


def _prefill_width(shape: Shape, layer: LayerShape, size: int) -> float:
    """The elements that a token takes while it passes through a layer."""
    split = layer.mlp_width + layer.attention_width + _SCAN_COPIES * layer.recurrent_width
    return split / size + (4 + layer.experts_per_token) * shape.hidden + 3 * shape.more_embeddings


def _sequences(work: Workload, size: int) -> int:
    """How many a worker should be able to generate at once."""
    config, placement = work.config, work.placement
    gpus = sum(len(worker) for node in placement.nodes for worker in node.workers)
    workers = max(1, gpus // size if gpus else placement.workers)
    workers *= config.rollout.workers_per_gpu or 1
    prompts = math.ceil(config.trainer.prompts_per_step / workers)
    in_flight = (config.rollout.max_staleness + 1) * prompts * config.rollout.group_size
    return min(max(in_flight, _FEWEST_SEQUENCES), _MOST_SEQUENCES)

"""The bytes that one trainer rank needs under given settings.

The figures follow what torch, transformers and DeepSpeed allocate. `benchmarks/memory.py` compares
them with the peaks on a GPU; run it after a change to the trainer, or to those libraries' versions.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from ...config import buffers
from ...models.shape import LayerShape, Shape
from ...protocol.run.memory import TrainerPlan
from .fp8 import fp8_savings
from .replay import rank_host_bytes, token_device_bytes
from .workload import Workload

CONTEXT_BYTES = 3 << 29
"""What a process holds on a GPU outside torch's allocator: CUDA's context, kernels and graphs."""
PROCESS_BYTES = 4 << 30
"""Host memory for Python, torch and the rest, before any model is loaded."""
NCCL_BYTES = 1 << 30  # for each group of ranks
FRAGMENTATION = 0.04
_COMPARISON_BYTES = 16  # for each element of a span in which the publisher looks for changes
_SPAN_ELEMENTS = 1 << 27
_EMBEDDING_BYTES = 14  # an embedding for each layer is normalized in float32, and has a gradient


@dataclass(frozen=True)
class ZeroSizes:
    """The bytes that ZeRO holds on one rank for what trains, whatever the kind of policy."""

    stage: int
    offloads: bool
    ranks: int
    itemsize: int
    trained: float
    """The parameters that train in each of the `networks`."""
    largest: int
    """The elements of the largest tensor among them."""
    networks: int = 1

    @property
    def shard(self) -> float:
        """The parameters whose optimizer state a rank has, the critic's among them."""
        return self.networks * self.trained / self.ranks

    @property
    def optimizer(self) -> float:
        """Of one network. Offloaded, it keeps only a buffer through which gradients leave."""
        return self.largest * self.itemsize if self.offloads else 12 * self.trained / self.ranks

    def gradients(self, held: float) -> float:
        """They add up in float32, and below ZeRO-3 on the GPU, wherever the optimizer is. `held` is
        how many of a network's trained parameters the rank computes with."""
        if self.stage == 3 and self.offloads:
            return 0
        unsharded = self.networks * held if self.stage == 1 else 0
        # In float32, DeepSpeed holds a micro-batch's gradients beside their sum.
        copies = 2 if self.stage < 3 and self.itemsize == 4 else 1
        return 4 * (copies * self.shard + unsharded)

    def gathered(self, parameters: int, at_once: int) -> float:
        """What ZeRO-3 holds whole of a model's `parameters`, of which a pass needs `at_once`."""
        if self.stage < 3 or self.ranks == 1:
            return 0
        return min(parameters, buffers.LIVE_ELEMENTS + at_once) * self.itemsize

    @property
    def bucket(self) -> float:
        """The gradients on their way to be summed, the copy of them that is sent, and with several
        ranks the next bucket, which fills meanwhile."""
        copies = 2 if self.ranks == 1 else 3
        return min(buffers.BUCKET_ELEMENTS, self.networks * self.trained) * copies * self.itemsize

    @property
    def at_end_of_update(self) -> float:
        """ZeRO-3 copies a sub-group's gradients, and so do the other stages in float32, all at
        once. An offloaded optimizer has a few chunks of its state on the GPU."""
        if self.stage == 3:
            most = buffers.SUB_GROUP_ELEMENTS + self.largest
            copied = 0 if self.offloads else min(self.shard, most)
        else:
            copied = self.shard if self.itemsize == 4 else 0
        chunks = 16 * buffers.OFFLOAD_CHUNK_ELEMENTS * buffers.OFFLOAD_STREAMS
        return 4 * copied + (chunks if self.offloads else 0) + self.bucket

    @property
    def on_host(self) -> float:
        """An offloaded optimizer's. Master weights, gradients and the new weights are pinned, which
        rounds each buffer up to a power of two. Then there are the two moments."""
        return (8 + self.itemsize) * 2 ** math.ceil(math.log2(max(1, self.shard))) + 8 * self.shard


def trainer_plan(
    work: Workload,
    stage: int,
    recomputes: bool | float,
    offloads: bool,
    tokens: int,
    within_node: bool = False,
) -> TrainerPlan:
    """The memory of a rank at ZeRO `stage`, with micro-batches of `tokens`.

    `recomputes` is `trainer.activation_checkpointing`; `offloads` puts the optimizer on the host;
    `within_node` is `trainer.shard_within_node`. The degrees are those of `work`.
    """
    # In float32, ZeRO-3 keeps master weights apart from the model's only if they are offloaded.
    offloads = offloads or (stage == 3 and work.itemsize > work.stored_itemsize)
    ranks, largest = work.placement.ranks, work.weights.largest_tensor(work.held)
    zero = ZeroSizes(stage, offloads, ranks, work.itemsize, work.trained, largest, work.networks)
    resting = _resting(work, zero)
    if within_node:
        network = work.model.parameters * work.itemsize + _adapter_bytes(work)
        resting["weights"] += work.networks * network / work.placement.node_ranks
    held = max(work.smallest_micro_batch, min(tokens, work.largest_micro_batch))
    update = {
        "gradients": zero.gradients(work.weights.parameters(work.held)),
        "activations": _activations(work, recomputes, held),
        "logits": _logits(work, recomputes, held),
    }
    kept_gradients = 0 if stage == 2 else update["gradients"]  # only ZeRO-2 frees them
    peak = max(
        update["gradients"] + update["activations"] + _in_backward(work, zero, recomputes, held),
        update["gradients"] + zero.at_end_of_update + _gathered(work, zero),
        kept_gradients + _while_publishing(work, stage),
        kept_gradients + _while_saving(work),
    )
    slack = FRAGMENTATION * (sum(resting.values()) + peak)
    parts = resting | update | {"buffers": peak - sum(update.values()) + slack}
    if work.on_gpu:
        parts["runtime"] = CONTEXT_BYTES + NCCL_BYTES * _communicators(work)
    kept = sum(resting.values()) + kept_gradients
    return TrainerPlan(
        stage,
        recomputes,
        offloads,
        tokens,
        {name: math.ceil(size) for name, size in parts.items() if size},
        math.ceil((1 + FRAGMENTATION) * kept + parts.get("runtime", 0)),
        math.ceil(_host_bytes(work, zero)),
        within_node,
        *work.degrees,
    )


def compiles(work: Workload) -> bool:
    """Whether the trainer will compile its layers, which changes what they keep."""
    wanted = work.config.trainer.compile
    return (work.on_gpu if wanted is None else wanted) and work.model.packs


def teacher_node_bytes(work: Workload) -> int:
    """The memory on each GPU of a teacher's node, over which the teachers' layers are spread."""
    weights = sum(teacher.parameters for teacher in work.teachers) * work.itemsize
    budget = work.config.trainer.micro_batch_tokens or buffers.USUAL_TOKENS
    tokens = max(work.smallest_micro_batch, budget)
    logits = tokens * work.model.vocabulary * work.itemsize
    return math.ceil(weights / max(1, work.placement.gpus_per_node)) + 2 * logits + CONTEXT_BYTES


def _communicators(work: Workload) -> int:
    """Each degree has a group. One that cuts weights also has a group for their replicas."""
    sequence, tensor, experts = work.degrees
    pieces = {tensor, experts} - {1}
    sizes = {sequence, work.degrees.row, work.placement.ranks} | pieces
    return len(sizes - {1}) + sum(size < work.placement.ranks for size in pieces)


def _adapter_bytes(work: Workload) -> int:
    return work.weights.added_parameters(work.model) * work.itemsize


def _resting(work: Workload, zero: ZeroSizes) -> dict[str, float]:
    """What a rank holds between updates, by part."""
    config, ranks, stage = work.config, zero.ranks, zero.stage

    def held(shape: Shape) -> float:
        elements = shape.parameters / ranks if stage == 3 else shape.held(work.degrees).parameters
        return elements * work.itemsize

    weights = held(work.model) + _adapter_bytes(work) / (ranks if stage == 3 else 1)
    first_adapter = work.networks * work.weights.reference_parameters(work.model)
    reference = held(work.model) if work.weights.needs_reference_copy else 0
    teachers = () if config.distill.nodes else work.teachers
    return {
        "weights": weights,
        "optimizer": zero.optimizer,
        "critic": weights + zero.optimizer if config.algorithm.has_critic else 0,
        "reference": reference + first_adapter * work.itemsize,
        "teachers": sum(map(held, teachers)),
        "published": 0 if zero.offloads else _published(work),
    }


def _published(work: Workload) -> float:
    """The rank's files of the last version, which it keeps to find the next one's changes.

    They count twice, since a full copy that is being written holds on to its version.
    """
    files, ranks = _files(work, work.stored_itemsize), work.placement.ranks
    of_rank = max(sum(files[rank::ranks]) for rank in range(min(ranks, len(files))))
    if work.config.rollout.fp8_weights:  # all that is not rounded may fall to this rank
        size = work.stored_itemsize
        unrounded = work.model.parameters - fp8_savings(work, 2)
        of_rank = min(of_rank, of_rank / size + unrounded * (size - 1))
    return 0 if work.config.algorithm.is_offline else 2 * of_rank


def _files(work: Workload, itemsize: int) -> tuple[float, ...]:
    """The bytes of the files into which `storage.plan_shards` divides what trains."""
    return _fill_files(work.model.pieces, itemsize * work.trained / work.model.parameters)


@lru_cache
def _fill_files(pieces: tuple[int, ...], itemsize: float) -> tuple[float, ...]:
    files = [0.0]
    for size in (itemsize * piece for piece in pieces):
        if files[-1] and files[-1] + size > buffers.SHARD_BYTES:
            files.append(0.0)
        files[-1] += size
    return tuple(files)


def _has_lean_experts(work: Workload) -> bool:
    """Compiled, and without an adapter, experts keep their inputs but not their outputs."""
    return compiles(work) and work.weights.trains_everything


def _busy(work: Workload, layer: LayerShape) -> float:
    """How many times the mean number of rows the busiest rank gets in this layer."""
    return work.expert_load if layer.experts_per_token else 1.0


def _token_in_layer(work: Workload, layer: LayerShape) -> float:
    """The bytes that a token leaves in one layer for the backward pass."""
    # In 16 bits, for each element of a width. `benchmarks/planning/layers.py` measures them.
    if compiles(work):  # norms and activation functions are computed again
        norm, attention, recurrence, mlp = 4, 3.0 if layer.normalizes_heads else 2.0, 6.5, 2.0
    else:
        norm, attention, recurrence = 9, 6.0 if layer.normalizes_heads else 3.5, 12.0
        mlp = 4.5 if layer.has_expert_biases else 8 / 3
    if not work.has_scan_kernels and work.itemsize == 2:  # plain torch scans in float32
        recurrence += 12
    expert = 2.0 if _has_lean_experts(work) else 4.5
    # Divided, attention keeps its output before and after the exchange, and a block keeps the
    # input of all ranks of its tensor group.
    attention += 1.0 if work.degrees.sequence > 1 else 0
    recurrence += 2.0 if work.degrees.row > 1 else 0
    joined, busy = 4 * work.degrees.tensor if work.degrees.tensor > 1 else 0, _busy(work, layer)
    kept = (
        (norm * layer.norms + joined + busy * expert * layer.experts_per_token) * work.model.hidden
        + attention * layer.attention_width
        + recurrence * layer.recurrent_width
        + busy * mlp * layer.mlp_width
    )
    # In float32 there is no FlashAttention, so each token keeps its row of the mask.
    return kept * work.itemsize / 2 + (4 * work.longest if work.itemsize == 4 else 0)


def _token_in_backward(work: Workload, recomputes: float, layer: LayerShape) -> float:
    """A token's gradients within one layer, and with recomputation its activations too."""
    kept = _token_in_layer(work, layer)
    expert = 6 if _has_lean_experts(work) else 12  # others' outputs are summed in float32
    expert += 4 if work.degrees.experts > 1 else 0  # the rows that are sent, and those that come
    gradients = max(
        0.4 * kept, _busy(work, layer) * expert * layer.experts_per_token * work.model.hidden
    )
    return gradients + (kept if recomputes else 0.1 * kept)


def _activations(work: Workload, recomputes: float, tokens: int) -> float:
    shape = work.model
    recomputed = math.ceil(recomputes * shape.layers)
    # Where layers differ, those that are not recomputed may be the largest.
    sizes = sorted(chain(*([_token_in_layer(work, kind)] * n for kind, n in shape.kinds.items())))
    kept = recomputed * shape.hidden * work.itemsize + sum(sizes[recomputed:])
    kept += token_device_bytes(work)
    return tokens * work.networks * (kept + _EMBEDDING_BYTES * shape.more_embeddings)


def _logits(work: Workload, recomputes: float, tokens: int) -> float:
    """What the head keeps for the backward pass, and its working memory."""
    config, algorithm = work.config, work.config.algorithm
    if algorithm.name == "reward_model":
        return 0
    elements, itemsize = tokens * work.model.vocabulary, work.itemsize
    itemsize = 4 if config.trainer.fp32_head else itemsize
    frugal_chunk = min(elements, buffers.FRUGAL_LOGITS_CHUNK)
    compares = bool(config.distill.teachers) and config.distill.loss == "jsd"
    if algorithm.entropy or algorithm.score_centering or compares or not work.model.packs:
        # All logits at once, then their gradient in chunks, and those chunks joined.
        return 2 * elements * itemsize + max(elements * itemsize, 16 * frugal_chunk)
    # A chunk's gradient is made beside its logits. Uncompiled, so are two copies in float32.
    is_compiled, is_kept = compiles(work), recomputes < 1
    chunk = min(elements, buffers.LOGITS_CHUNK) if is_compiled and is_kept else frugal_chunk
    working = itemsize * (1 if is_kept else 2) + (0 if is_compiled else 8)
    return (elements * itemsize if is_kept else 0) + working * chunk


def _gathered(work: Workload, zero: ZeroSizes) -> float:
    shape = work.held
    return zero.gathered(shape.parameters, shape.largest_tensor + shape.layer_parameters)


def _in_backward(work: Workload, zero: ZeroSizes, recomputes: float, tokens: int) -> float:
    """What comes on top of all activations: first at the head, and then in the last layer."""
    at_head = _logits(work, recomputes, tokens)
    kinds = work.model.kinds
    in_layer = tokens * max(_token_in_backward(work, recomputes, layer) for layer in kinds)
    # A layer's gradients are all handed over at once.
    in_layer += work.held.layer_parameters * work.itemsize * work.trained / work.model.parameters
    # The head's gradient is copied on its way to the sum.
    later = max(in_layer, 4 * zero.largest) + zero.bucket
    return max(at_head, later) + zero.largest * work.itemsize + _gathered(work, zero)


def _while_publishing(work: Workload, stage: int) -> float:
    """A file's new snapshot, any tensors that were gathered for it, and the search for changes."""
    file = max(_files(work, work.stored_itemsize))
    search = _COMPARISON_BYTES * min(work.trained, _SPAN_ELEMENTS)
    return (2 if stage == 3 or work.degrees.cuts_weights else 1) * file + search


def _while_saving(work: Workload) -> float:
    """The largest tensor in float32, and beside it a rank's piece of another rank's."""
    piece = work.weights.largest_tensor(work.held) if work.placement.ranks > 1 else 0
    return 4 * (work.weights.largest_tensor(work.model) + piece)


def _host_bytes(work: Workload, zero: ZeroSizes) -> float:
    """The rank's peak on the host, which comes either as it loads or as it saves."""
    # The weights go straight to the GPU, but DeepSpeed may flatten those that train on the host.
    loaded = work.held.largest_tensor
    loaded += work.weights.parameters(work.held) if zero.stage < 3 else 0
    checkpoint = max(*_files(work, 12), 2 * min(12 * zero.shard, buffers.SHARD_BYTES))
    pictures = buffers.PIXEL_CACHE_BYTES + buffers.FEATURE_CACHE_BYTES
    offloaded = zero.on_host + _published(work) if zero.offloads else 0
    running = offloaded + checkpoint + (pictures if work.model.feature_tokens else 0)
    running += rank_host_bytes(work)
    return PROCESS_BYTES + max(loaded * work.itemsize, running)

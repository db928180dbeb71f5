"""DeepSpeed's ZeRO: its settings, its mesh, and every use of its private parts.

tests/unit/trainers/test_deepspeed_insides.py lists those parts, and fails when one moves.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from deepspeed.runtime.zero import stage3, stage_1_and_2
from deepspeed.utils import groups

from ...config.buffers import BUCKET_ELEMENTS, LIVE_ELEMENTS, SUB_GROUP_ELEMENTS
from ...config.schema import Config, Degrees
from .cuts import Cut, cut_of
from .groups import make_groups, strided_group

# Even with clipping off, a gradient's square must fit Adam's float32. DeepSpeed mostly skips a step
# whose square does not, but under ZeRO-3 on CPUs it takes the norm in float64.
_LARGEST_NORM = 1e18


class ZeroMesh:
    """The `Mesh` in which ZeRO shards each parameter's state over all ranks that hold it, or that
    hold the same piece of it. Under ZeRO-3, it shards the parameter or the piece itself too."""

    def __init__(self, degrees: Degrees) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.groups, self.data_shards = make_groups(degrees), self.size // degrees.row

    def data_shard_of(self, rank: int) -> int:
        return rank // self.groups.row.size

    def sum_over_ranks(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor)

    def collect(self, tensor: torch.Tensor, owner: int) -> torch.Tensor | None:
        with deepspeed.zero.GatheredParameters([tensor]):
            if cut := cut_of(tensor):
                return cut.join(tensor.detach(), owner)
            if owner == self.rank:
                return tensor.detach().clone() if is_sharded(tensor) else tensor.detach()
        return None

    def collect_state(self, parameter: torch.Tensor, part: str, owner: int) -> torch.Tensor | None:
        held = _held_state(parameter, part)
        if cut := cut_of(parameter):
            return cut.join(held, owner)
        return held if owner == self.rank else None

    def whole_master(self, parameter: torch.Tensor) -> torch.Tensor:
        held, cut = _held_state(parameter, "weight"), cut_of(parameter)
        return cut.group.join(held, cut.dim) if cut else held

    def master_share(self, parameter: Any) -> torch.Tensor:
        if is_sharded(parameter):  # the public getter copies one that is offloaded
            return parameter._z3_optimizer._get_fp32_opt_state_partition(parameter, True)[0].data
        mapping = parameter._hp_mapping
        return mapping.get_hp_fragment().data if mapping else torch.empty(0)

    def restore_state(self, parameter: Any, part: str, whole: torch.Tensor) -> None:
        held = cut.piece(whole) if (cut := cut_of(parameter)) else whole
        if not is_sharded(parameter):
            if part == "weight":
                fragments.safe_set_full_fp32_param(parameter, held)
            else:
                fragments.safe_set_full_optimizer_state(parameter, held, part)
            return
        # ZeRO-3's setter of whole tensors fails where the ranks do not divide one evenly.
        size = parameter.ds_tensor.ds_numel
        shard = held.flatten()[parameter.ds_zero_partition_rank * size :][:size]
        shard = torch.nn.functional.pad(shard, (0, size - len(shard)))
        if part == "weight":
            fragments.safe_set_local_fp32_param(parameter, shard)
        else:
            fragments.safe_set_local_optimizer_state(parameter, shard, part)

    def take_master(self, parameter: torch.Tensor) -> None:
        if is_sharded(parameter):
            shard_to_change(parameter).copy_(fragments.safe_get_local_fp32_param(parameter))
        else:
            parameter.data.copy_(_held_state(parameter, "weight"))


def _held_state(parameter: torch.Tensor, part: str) -> torch.Tensor:
    """A part of the state of the parameter, or of this rank's piece of it."""
    if part == "weight":
        return fragments.safe_get_full_fp32_param(parameter)
    return fragments.safe_get_full_optimizer_state(parameter, part)


def on_any_rank(condition: bool) -> bool:
    """Whether it holds on any rank. All ranks call this together."""
    conditions = [False] * dist.get_world_size()
    dist.all_gather_object(conditions, condition)
    return any(conditions)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def sharder(settings: dict[str, Any]) -> Callable[[Any], None] | None:
    """Under ZeRO-3, a function that shards a parameter before there is an engine. All ranks call it
    together, and the first rank's values count."""
    if settings["zero_optimization"]["stage"] < 3:
        return None
    holder: Any = torch.nn.Linear(1, 1, bias=False)
    deepspeed.zero.Init(module=holder, config_dict_or_path=settings)
    return lambda parameter: holder.weight.convert_to_zero_parameters([parameter])


def shard_to_change(parameter: Any) -> torch.Tensor:
    """The part of a parameter that this rank stores under ZeRO-3."""
    parameter.ds_secondary_tensor = None  # the node's copy, which the next gathering makes again
    return parameter.ds_tensor.data


def release_gathered(engine: Any) -> None:
    """ZeRO-3 keeps some weights gathered between passes, which would hide a change to shards."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.empty_partition_cache()


def held_shape(tensor: torch.Tensor) -> torch.Size:
    """The shape in which this rank computes with a tensor."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    return cut.whole_shape(held_shape(tensor)) if (cut := cut_of(tensor)) else held_shape(tensor)


def piece_of(whole: Any, cut: Cut, values: torch.Tensor | None) -> torch.nn.Parameter:
    """Make the parameter that replaces `whole`, from these `values` or else from its own.

    To DeepSpeed, every piece is one of experts. All ranks call this together.
    """
    values = cut.piece(whole.detach()).clone() if values is None else values
    piece: Any = torch.nn.Parameter(values, whole.requires_grad)
    piece.cut, piece.allreduce, name = cut, False, f"pieces_of_{cut.group.size}"
    groups._EXPERT_PARALLEL_GROUP[name] = cut.group.handle
    groups._EXPERT_DATA_PARALLEL_GROUP[name] = cut.replicas.handle
    piece.group_name = piece.ds_zero_partition_group_name = name
    piece.ds_zero_partition_process_group = cut.replicas.handle
    piece.ds_zero_placement_family = "autoep_expert"
    if is_sharded(whole):
        whole.convert_to_zero_parameters([piece])
        whole.ds_tensor.data = torch.empty(0)  # cycles keep the parameter alive for a while
    return piece


def group_settings(parameter: Any) -> dict[str, Any]:
    """What DeepSpeed must be told of the optimizer's group that this parameter is in."""
    return {"moe": True, "name": parameter.group_name} if cut_of(parameter) else {}


def make_engine(module: torch.nn.Module, optimizer: Any, settings: dict[str, Any]) -> Any:
    """Below ZeRO-3, DeepSpeed heeds pieces only in a model with its own layers of experts."""
    has_pieces = any("moe" in group for group in optimizer.param_groups)
    configure = deepspeed.DeepSpeedEngine._configure_optimizer

    def heeding_pieces(engine: Any, *arguments: Any) -> None:
        engine.has_moe_layers = has_pieces and engine.zero_optimization_stage() < 3
        configure(engine, *arguments)

    with patch.object(deepspeed.DeepSpeedEngine, "_configure_optimizer", heeding_pieces):
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]
    engine.optimizer._average_expert_grad_norms = lambda norms: None  # all ranks have the same
    return engine


def start_deepspeed() -> None:
    """Call this once the ranks have met."""
    # Or DeepSpeed tries the compiler on every op, and on CPUs builds one for half a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(dist.get_backend())
    # Its own clone of the world group would have NCCL's timeout of ten minutes instead of ours.
    groups._WORLD_GROUP = dist.group.WORLD
    groups._create_zero_param_parallel_group = _group_node


def _group_node(ranks: int) -> None:
    """DeepSpeed's own function has that timeout too, and fails for a second model."""
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = strided_group(1, ranks).handle


def link_optimizer_state(optimizer: Any) -> None:
    """Make every parameter's moments reachable, below ZeRO-3. DeepSpeed links them once, during
    the first step, when only the first parameter group has any."""
    optimizer._hp_optimizer_states_linked = False
    optimizer._lazy_init_hp_params_optimizer_state()


def shard_frozen(module: torch.nn.Module, settings: dict[str, Any]) -> object:
    """Add the hooks that gather each layer of a module that was loaded with `frozen_settings`.
    Returns an engine, which must be kept alive."""
    return deepspeed.initialize(model=module, config=settings)[0]


def gather_as_one(layer: torch.nn.Module) -> None:
    """Have ZeRO-3 gather all of a layer's weights for its call, and put no hooks inside it.

    It then also sums the layer's gradients in a fixed order, compiled or not.
    """
    fragments.set_z3_leaf_module(layer, True)


def saving_no_weights(layer: torch.nn.Module) -> AbstractContextManager[object]:
    """For a layer's forward pass. A view of a gathered weight that autograd kept would outlive
    ZeRO-3's release. So only its place is kept, and it is read from the next gathering."""
    spans = [(p.data_ptr(), p.data_ptr() + p.nbytes, p) for p in layer.parameters()]

    def pack(tensor: torch.Tensor) -> Any:
        address = tensor.data_ptr()
        for start, end, weight in spans:
            if start <= address < end and tensor.dtype == weight.dtype:
                return weight, tensor.shape, tensor.stride(), (address - start) // weight.itemsize
        return tensor.detach()  # or an output would refer to itself, and never be freed

    def unpack(saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        weight, shape, strides, offset = saved
        return weight.data.as_strided(shape, strides, weight.storage_offset() + offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@contextmanager
def as_in_engine(module: torch.nn.Module) -> Iterator[None]:
    """For calling a module other than through its engine.

    ZeRO-3 gathers a weight when its own module is called. Only within the engine's call does it
    also notice one that another module reads, as a recurrent layer reads its convolution's.
    """
    watched: list[Any] = [m._parameters for m in module.modules()]
    watched = [parameters for parameters in watched if hasattr(parameters, "_in_forward")]
    for parameters in watched:
        parameters._in_forward = True
    yield
    for parameters in watched:
        parameters._in_forward = False


def training_settings(config: Config, dtype: str, rounds_weights: bool) -> dict[str, Any]:
    """DeepSpeed's config. With `rounds_weights`, the model must not be its own master weights."""
    trainer = config.trainer
    zero: dict[str, Any] = {"stage": trainer.zero_stage or 2, "reduce_bucket_size": BUCKET_ELEMENTS}
    if zero["stage"] == 2:  # ZeRO-3 always overlaps, and ZeRO-1 sums only once in an update
        zero["overlap_comm"] = dist.get_backend() == "nccl" and dist.get_world_size() > 1
    if trainer.zero_stage == 3:
        zero["sub_group_size"] = SUB_GROUP_ELEMENTS
        zero["stage3_prefetch_bucket_size"] = LIVE_ELEMENTS  # whole layers, where they fit
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = LIVE_ELEMENTS
        if trainer.shard_within_node:
            zero["zero_hpz_partition_size"] = int(os.environ["LOCAL_WORLD_SIZE"])
    # In float32, ZeRO-3 keeps master weights apart from the model's only if they are offloaded.
    if trainer.offload_optimizer or (rounds_weights and trainer.zero_stage == 3):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return _settings(dtype, zero) | {
        "gradient_clipping": min(trainer.max_grad_norm or _LARGEST_NORM, _LARGEST_NORM),
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # ours needs no compiler on the node
    }


def offloads(settings: dict[str, Any]) -> bool:
    return "offload_optimizer" in settings["zero_optimization"]


def frozen_settings(dtype: str) -> dict[str, Any]:
    """For a sharded model that only runs forward, and so has no use for a layer once it is past."""
    return _settings(dtype, {"stage": 3, "stage3_max_reuse_distance": 0})


def _settings(dtype: str, zero: dict[str, Any]) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # unused: `update` marks the last micro-batch itself
        "bf16": {"enabled": dtype == "bfloat16"},
        "zero_optimization": zero | {"memory_efficient_linear": False},  # see `saving_no_weights`
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at each micro-batch
    }


def streamline(engine: Any, parameters: Iterable[torch.Tensor]) -> None:
    """Spare DeepSpeed its needless passes over the gradients, and fix the order of their sums.
    `parameters` are those that train, about as the backward pass reaches them."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    _clip_within_adam(optimizer)
    if engine.device.type == "cuda":  # a GPU adds in a tree, which needs no copy in float64
        stage3.get_norm_dtype = stage_1_and_2.get_norm_dtype = lambda: torch.float32
    if stage < 3:
        optimizer.check_overflow = lambda **_: None  # it also skips a step whose norm is not finite
        optimizer._add_to_grad_partition_buffer = _add_without_copy
    if stage == 2 and dist.get_world_size() > 1:
        ReductionOrder(optimizer, parameters)
    elif stage == 2 and _sums_in_float32(optimizer) and not optimizer.cpu_offload:
        _bypass_buckets(optimizer)


def _clip_within_adam(optimizer: Any) -> None:
    """torch's fused optimizers divide the gradient by their `grad_scale` as they read it."""

    def set_divisor(gradients: Any, scaled_norm: torch.Tensor) -> None:
        excess = (scaled_norm / optimizer.loss_scale + 1e-6) / optimizer.clip_grad
        optimizer.optimizer.grad_scale = (excess.clamp(min=1) * optimizer.loss_scale).float()

    if optimizer.optimizer.defaults.get("fused"):
        optimizer.unscale_and_clip_grads = set_divisor


def _add_without_copy(total: torch.Tensor | None, gradient: torch.Tensor) -> None:
    if total is not None:
        total.add_(gradient)


def _sums_in_float32(optimizer: Any) -> bool:
    """Whether ZeRO-2 has a flat sum of the gradients apart from them, as it does in bfloat16."""
    return optimizer._use_compact_grad_partition_buffer(0)


def _bypass_buckets(optimizer: Any) -> None:
    """A single rank adds each gradient to the sum, without copying it four times on the way."""

    def add(parameter: torch.Tensor, group: int) -> None:
        optimizer.setup_buckets()  # the end of the backward pass looks into them
        if parameter.grad is not None and (size := parameter.numel()):
            place = group, 0, optimizer.get_param_id(parameter), size
            total = optimizer._get_compact_grad_partition_slice(*place)
            _add_without_copy(total, parameter.grad.flatten())
        parameter.grad = None

    optimizer.process_gradients = add


class ReductionOrder:
    """Makes all ranks sum their gradients in one and the same order under ZeRO-2.

    DeepSpeed fills its buckets in the order in which the backward pass finishes the gradients, and
    sums the ranks' buckets without asking what is in them. That order differs between compiled
    layers and plain ones, and any one rank may fall back to plain ones at any time. So a gradient
    waits here until all before it have come. ZeRO-1 goes through its parameters in order by itself.
    """

    def __init__(self, optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
        """`parameters` should be about as the backward pass reaches them, or many will wait."""
        group_of = {id(p): i for i, group in enumerate(optimizer.bit16_groups) for p in group}
        self._queue = [(parameter, group_of[id(parameter)]) for parameter in parameters]
        self._arrived: set[int] = set()
        self._next, self._optimizer = 0, optimizer
        self._reduce = optimizer.process_gradients
        self._finish = optimizer.overlapping_partition_gradients_reduce_epilogue
        optimizer.process_gradients = self._arrive
        optimizer.overlapping_partition_gradients_reduce_epilogue = self._flush

    def _arrive(self, parameter: torch.Tensor, group: int) -> None:
        if _sums_in_float32(self._optimizer):
            # Made on the stream that overlaps, the sum's memory could never serve another tensor.
            self._optimizer._get_compact_grad_partition_buffer(group)
        self._arrived.add(id(parameter))
        while self._next < len(self._queue) and id(self._queue[self._next][0]) in self._arrived:
            self._reduce(*self._queue[self._next])
            self._next += 1

    def _flush(self) -> None:
        """A parameter that this rank's batch did not use may have a gradient on another rank."""
        for parameter, group in self._queue[self._next :] if self._arrived else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._reduce(parameter, group)
        self._arrived, self._next = set(), 0
        self._finish()

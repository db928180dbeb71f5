"""DeepSpeed's settings, and the two things in it that we mend for several ranks."""

from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups

from ...config.buffers import BUCKET_ELEMENTS, LIVE_ELEMENTS, SUB_GROUP_ELEMENTS
from ...config.schema import Config


def start_deepspeed() -> None:
    """Call this once the ranks have met."""
    # Or DeepSpeed tries the compiler on every op, and on CPUs builds one for half a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(dist.get_backend())
    # Its own clone of the world group would have NCCL's timeout of ten minutes instead of ours.
    groups._WORLD_GROUP = dist.group.WORLD


def training_settings(config: Config, dtype: str, rounds_weights: bool) -> dict[str, Any]:
    trainer = config.trainer
    zero: dict[str, Any] = {"stage": trainer.zero_stage or 2, "reduce_bucket_size": BUCKET_ELEMENTS}
    if trainer.zero_stage == 3:
        zero["sub_group_size"] = SUB_GROUP_ELEMENTS
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = LIVE_ELEMENTS
    # In float32, ZeRO-3 keeps master weights apart from the model's only if they are offloaded.
    if trainer.offload_optimizer or (rounds_weights and trainer.zero_stage == 3):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return _settings(dtype, zero) | {
        "gradient_clipping": trainer.max_grad_norm,
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler on the node
    }


def frozen_settings(dtype: str) -> dict[str, Any]:
    """For a sharded model that only runs forward, and so has no use for a layer once it is past."""
    return _settings(dtype, {"stage": 3, "stage3_max_reuse_distance": 0})


def _settings(dtype: str, zero: dict[str, Any]) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # unused: `update` marks the last micro-batch itself
        "bf16": {"enabled": dtype == "bfloat16"},
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at each micro-batch
    }


class ReductionOrder:
    """Makes all ranks sum their gradients in one and the same order under ZeRO-2.

    DeepSpeed fills its buckets in the order in which the backward pass finishes the gradients, and
    sums the ranks' buckets without asking what is in them. That order differs between compiled
    layers and plain ones, and any one rank may fall back to plain ones at any time. So a gradient
    waits here until all before it have come. ZeRO-1 goes through its parameters in order by itself.
    """

    def __init__(self, optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
        """`parameters` should be about as the backward pass reaches them, or many will wait."""
        group_of = {id(p): index for index, own in enumerate(optimizer.bit16_groups) for p in own}
        self._queue = [(parameter, group_of[id(parameter)]) for parameter in parameters]
        self._arrived: set[int] = set()
        self._next = 0
        self._reduce = optimizer.process_gradients
        self._finish = optimizer.overlapping_partition_gradients_reduce_epilogue
        optimizer.process_gradients = self._arrive
        optimizer.overlapping_partition_gradients_reduce_epilogue = self._flush

    def _arrive(self, parameter: torch.Tensor, group: int) -> None:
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

"""AdamW, with its state on the GPU or in host memory."""

import mmap
import weakref
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import torch
from torch.optim.adamw import adamw

from ...config.buffers import OFFLOAD_CHUNK_ELEMENTS, OFFLOAD_STREAMS

_SETTINGS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")


def make_adamw(
    weight_decay: float, device: torch.device, offloads: bool, groups: Iterable[Any]
) -> torch.optim.Optimizer:
    if offloads:
        return StreamedAdamW(groups, weight_decay, device)
    return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)


class StreamedAdamW(torch.optim.AdamW):
    """Keeps its state in host memory, and computes on the GPU, a chunk at a time.

    A rank has only a few cores, which go through the state more slowly than the bus does. Each
    stream fetches a chunk, updates it and sends it back, so the bus is busy in both directions.
    """

    def __init__(self, groups: Iterable[Any], weight_decay: float, device: torch.device) -> None:
        super().__init__(groups, weight_decay=weight_decay, fused=True)
        self._device, self._accelerator = device, torch.get_device_module(device)
        self._streams = [self._accelerator.Stream() for _ in range(OFFLOAD_STREAMS)]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._accelerator.synchronize()  # the gradients may still be on their way to the host
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, group)

    def _update(self, weights: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weights]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"], state["exp_avg_sq"] = (self._zeros_like(weights) for _ in range(2))
        tensors: Any = weights, weights.grad, state["exp_avg"], state["exp_avg_sq"]
        chunks = zip(*(t.view(-1).split(OFFLOAD_CHUNK_ELEMENTS) for t in tensors), strict=True)
        divisor = float(getattr(self, "grad_scale", 1))
        for stream, chunk in zip(cycle(self._streams), chunks, strict=False):
            with self._accelerator.stream(stream):
                self._update_chunk(chunk, group, float(state["step"]), divisor)
        self._accelerator.synchronize()
        state["step"] += 1

    def _update_chunk(
        self, chunk: tuple[torch.Tensor, ...], group: dict[str, Any], steps: float, divisor: float
    ) -> None:
        weights, gradient, *moments = (t.to(self._device, non_blocking=True) for t in chunk)
        adamw(
            [weights],
            [gradient],
            [moments[0]],
            [moments[1]],
            [],
            [weights.new_full((), steps)],
            grad_scale=weights.new_full((), divisor),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _SETTINGS},
        )
        for on_host, updated in zip((chunk[0], *chunk[2:]), (weights, *moments), strict=True):
            on_host.copy_(updated, non_blocking=True)

    def _zeros_like(self, weights: torch.Tensor) -> torch.Tensor:
        """Pinned in place, since torch's own pinning rounds a size up to a power of two."""
        if self._device.type != "cuda" or not weights.numel():
            return torch.zeros_like(weights)
        pages, runtime = mmap.mmap(-1, weights.nbytes, mmap.MAP_PRIVATE), torch.cuda.cudart()
        zeros = torch.frombuffer(pages, dtype=weights.dtype)
        torch.cuda.check_error(runtime.cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0))
        weakref.finalize(zeros, runtime.cudaHostUnregister, zeros.data_ptr()).atexit = False
        return zeros.view_as(weights)

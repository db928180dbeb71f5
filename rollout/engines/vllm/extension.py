"""The code that runs inside vLLM's workers, of which there is one for each GPU.

Under tensor parallelism they are child processes, and otherwise part of this one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer

from ....config.errors import Fatal
from ....protocol.files import Damaged
from ....protocol.weights.tensors import Tensors
from ....runtime.children import become_child
from ...weights.placement import LoadWatcher, Placement
from ...weights.replica import Replica
from ...weights.scales import Scales
from . import fp8_weights, loader  # noqa: F401 (they register themselves, also in the children)
from .drafting import patch_runner, with_drafter
from .images import with_tower_names
from .lora import patch_layers
from .mends import inspect_models_in_process, schedule_windows_in_kernel

# At import, since that is all of ours that vLLM's children run before they record CUDA graphs.
patch_layers()
patch_runner()
inspect_models_in_process()
schedule_windows_in_kernel()


@dataclass(frozen=True)
class Raised:
    """An error on its way from a replica. vLLM would turn a bare one into a RuntimeError."""

    error: Exception


class WorkerExtension:
    """vLLM mixes this class into each of its workers."""

    model_runner: Any
    vllm_config: Any
    _replica: Replica | None = None

    def call_replica(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Errors come back as values, since raising one would end vLLM's worker."""
        if self._replica is None:
            model = with_drafter(self.model_runner)
            device = next(model.parameters()).device
            if device.type == "cuda":
                from .logprobs import replace_kernel

                replace_kernel(device)
            self._replica = Replica(partial(load_into, model, self.vllm_config), device)
        try:
            return method(self._replica, *arguments)
        except (Damaged, Fatal, OSError) as error:
            return Raised(error)


def leave_signals_to_node_agent(worker: Any) -> None:
    """vLLM's children end at TERM, which Slurm sends to all processes when it preempts."""
    become_child()


@torch.no_grad()
def load_into(model: Any, settings: Any, tensors: Iterator[tuple[str, torch.Tensor]]) -> Placement:
    """A `Loader` for one of vLLM's models. `settings` is its `VllmConfig`."""
    stored_dtype = getattr(torch, settings.additional_config["stored_dtype"])
    scales = Scales(model)
    with LoadWatcher(model, stored_dtype) as watcher:
        watched = watcher.watch(scales.set_aside(tensors))
        loaded = model.load_weights(with_tower_names(model, watched))
    # vLLM reports experts under other names than their parameters', so the watcher counts too.
    unfilled = {name for name, tensor in model.named_parameters() if not watcher.has_filled(tensor)}
    if loaded is not None and (missing := sorted(unfilled - loaded - scales.filled)):
        raise Fatal(f"vLLM did not load {missing}")
    scale_pieces = scales.place(watcher.slices())
    attention = [layer for layer in model.modules() if is_deferred_attention_layer(layer)]

    @torch.no_grad()
    def refresh(converted: Tensors) -> None:
        if converted:  # cloned, since a loader may change what it is given
            clones = ((name, tensor.clone()) for name, tensor in converted.items())
            model.load_weights(with_tower_names(model, clones))
        scales.spread()
        # Attention keeps forms of its own, such as MLA's two halves of `kv_b_proj` and sinks in
        # float32. When asked again it writes them in place, so the CUDA graphs stay valid.
        for layer in attention:
            layer.process_weights_after_loading(settings.model_config.dtype)

    refresh({})
    placement = watcher.placement(refresh)
    return replace(placement, pieces=[*placement.pieces, *scale_pieces])

"""The scales of vLLM's FP8 KV cache, which are found from the first prompts and then watched.

Left alone, vLLM uses scales of 1, and clips whatever is beyond 448 without a word. Its kernels read
the scales from the GPU's memory, so they may be set after the CUDA graphs are recorded. Steps with
a prompt in them call attention from Python, and those are the steps that are seen here.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention

from ....models.tensors.fp8 import LARGEST_CODE

_HEADROOM = 8
_SMALLEST_SCALE = 0.25  # a short first prompt may have far smaller values than later ones
_STEPS_BETWEEN_LOOKS = 50  # a look waits for the GPU in each layer


def watch_cache_scales(worker: Any) -> None:
    """Call this in each of vLLM's workers, once it has started."""
    layers = worker.vllm_config.compilation_config.static_forward_context
    readers = defaultdict(list)
    for name, layer in layers.items():
        if isinstance(layer, Attention):
            readers[layer.kv_sharing_target_layer_name or name].append(layer)
    for name, sharing in readers.items():
        for layer in sharing:
            ScaleWatch(layer, sharing if layer is layers[name] else [])


class ScaleWatch:
    """Puts itself around one attention layer's kernels.

    `readers` are the layers that use the keys and values which this one writes."""

    def __init__(self, layer: Any, readers: list[Any]) -> None:
        self._layer, self._readers, self._steps = layer, readers, 0
        kernels = layer.impl
        self._write, kernels.do_kv_cache_update = kernels.do_kv_cache_update, self.write
        self._attend, kernels.forward = kernels.forward, self.attend
        # It is called after each delta, and the layer's own would set all scales back to 1.
        layer.process_weights_after_loading = kernels.process_weights_after_loading

    def write(self, layer: Any, key: Any, value: Any, cache: Any, slots: torch.Tensor) -> None:
        if self._steps % _STEPS_BETWEEN_LOOKS == 0:
            for kind, tensor in (("k", key), ("v", value)):
                self._fit_cached(kind, _peak(tensor[: len(slots)][slots[: len(tensor)] >= 0]))
        self._write(layer, key, value, cache, slots)

    def attend(self, layer: Any, query: Any, *arguments: Any, **options: Any) -> Any:
        output = self._attend(layer, query, *arguments, **options)
        if (step := arguments[3]) is None:  # vLLM is only warming up
            return output
        if self._steps % _STEPS_BETWEEN_LOOKS == 0 and query.itemsize == 1:
            # Queries come rounded already. Nothing keeps them, so their scale may change freely.
            peak = _peak(query[: step.num_actual_tokens]) * layer._q_scale_float
            _set_scale(layer, "q", _scale_for(peak))
        self._steps += 1
        return output

    def _fit_cached(self, kind: str, peak: float) -> None:
        if not self._steps:
            for reader in self._readers:
                _set_scale(reader, kind, _scale_for(peak))
        elif peak > (limit := LARGEST_CODE * getattr(self._layer, f"_{kind}_scale_float")):
            # A new scale would spoil what is cached. The worker's next start finds new ones.
            raise OverflowError(
                f"the {'keys' if kind == 'k' else 'values'} of {self._layer.layer_name} have grown "
                f"to {peak:g}, and the FP8 cache was scaled for at most {limit:g}. If this happens "
                "again, resume with rollout.fp8_cache=false."
            )


def _peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude. The sampler reports weights that give any other."""
    return tensor.float().abs().nan_to_num(0.0, 0.0).max().item() if tensor.numel() else 0.0


def _scale_for(peak: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(_SMALLEST_SCALE, _HEADROOM * peak / LARGEST_CODE)))


def _set_scale(layer: Any, kind: str, scale: float) -> None:
    getattr(layer, f"_{kind}_scale").fill_(scale)
    setattr(layer, f"_{kind}_scale_float", scale)

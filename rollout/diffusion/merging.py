"""A LoRA adapter folded into a worker's weights, so that sampling with it costs nothing."""

from typing import Any

import torch
from torch import Tensor

from ...config.schema import Lora
from ...models.lora.initial import PREFIX
from ...models.lora.layers import dithered

_FIRST, _SECOND = ".lora_A.weight", ".lora_B.weight"


class MergedAdapter:
    """Each version is added to the model's first weights, which wait in host memory."""

    def __init__(self, model: Any, lora: Lora) -> None:
        self._model, self._lora = model, lora
        self._first: dict[str, Tensor] = {}

    @torch.no_grad()
    def use(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` are those of an adapter's file."""
        stems = sorted(name.removesuffix(_FIRST) for name in tensors if name.endswith(_FIRST))
        for seed, stem in enumerate(stems):
            weight = self._model.get_submodule(stem.removeprefix(PREFIX)).weight
            if stem not in self._first:
                self._first[stem] = weight.to("cpu", copy=True)
            # The trainer computes with factors that are rounded to the model's dtype.
            first, second = (tensors[stem + end].to(weight).float() for end in (_FIRST, _SECOND))
            total = self._first[stem].to(weight.device).float()
            total = torch.addmm(total, second, first, alpha=self._lora.scale)
            weight.copy_(dithered(total, seed) if weight.dtype == torch.bfloat16 else total)

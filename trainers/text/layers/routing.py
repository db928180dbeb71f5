"""A mixture of experts' routers: how evenly they spread tokens, and a loss that evens it out.

Only the places that predict a trained token count, and the loss is computed per sample. So neither
depends on how a batch is packed or split.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from ....config.errors import Fatal
from ....models.families import family_of
from ...parallel.mesh import Mesh
from ..batching import MicroBatch, completions_of
from ..packing import upload


class Routing:
    """Watches the routers through forward hooks. For a dense model it does nothing."""

    def __init__(self, model: Any, weight: float, device: torch.device) -> None:
        self._weight, self._device = weight, device
        family = family_of(model.config)
        routers, self._shares = family.routers(model), family.text.expert_shares
        for layer, router in enumerate(routers):
            router.register_forward_hook(partial(self._watch, layer))
        self.layers = len(routers)
        if weight and not routers:
            name = type(model).__name__
            raise Fatal(f"trainer.router_balance: the routers of {name} are unknown")
        self.places_T = self._samples_T = torch.empty(0)
        """The network sets `places_T` for each micro-batch, as indices of its flattened input."""
        self._samples, self._tokens, self._data_shards = 0, 0, 1
        self._batch_weight = 0.0
        """A filler has weight 0: it counts for nothing, but runs as a real micro-batch does."""
        self._found: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._counts_LE: Any = 0
        self._balance: Any = 0

    def begin_update(self, batches: list[MicroBatch], mesh: Mesh) -> None:
        if self.layers:
            count = sum(len(c.token_ids) for batch in batches for c in completions_of(batch))
            mesh.sum_over_data(tokens := torch.tensor(count, device=self._device))
            self._data_shards = mesh.data_shards
            self._tokens, self._counts_LE, self._balance = max(1, int(tokens)), 0, 0

    def begin_batch(self, batch: MicroBatch, is_real: bool) -> None:
        if self._tokens:
            lengths = [len(c.token_ids) for c in completions_of(batch)]
            samples = np.repeat(np.arange(len(lengths)), lengths)
            self._samples_T = upload([samples], np.int64, self._device)
            self._samples, self._batch_weight = len(lengths), 1.0 if is_real else 0.0

    def end_batch(self) -> None:
        if self._tokens:
            counts, balances = map(torch.stack, zip(*self._found.values(), strict=True))
            self._counts_LE += counts * self._batch_weight
            self._balance += balances.mean() * self._batch_weight

    def end_update(self, mesh: Mesh) -> dict[str, float]:
        """Return the update's metrics, which are the same on every rank."""
        if not self.layers:
            return {}
        self._tokens = 0
        for total in (self._counts_LE, self._balance):
            mesh.sum_over_data(total)
        fair_L = self._counts_LE.mean(1).clamp(min=1e-9)
        return {
            "expert_load_max": float((self._counts_LE.amax(1) / fair_L).mean()),
            "expert_idle_share": float((self._counts_LE == 0).float().mean()),
            "router_balance": float(self._balance),
        }

    def _watch(self, layer: int, router: Any, inputs: Any, outputs: Any) -> Any:
        """Count a layer's picks, for T trained tokens of S samples and E experts."""
        if not self._tokens:
            return None
        logits_NE, scores_NK, chosen_NK = outputs
        shares_TE = self._shares(logits_NE[self.places_T])
        picks_TE = torch.zeros_like(shares_TE).scatter_(1, chosen_NK[self.places_T], 1.0)
        load_SE = picks_TE.new_zeros(self._samples, picks_TE.shape[1])
        load_SE = load_SE.index_add_(0, self._samples_T, picks_TE)
        load_SE = load_SE / load_SE.mean(1, keepdim=True)
        balance = (load_SE[self._samples_T] * shares_TE).sum() / self._tokens
        self._found[layer] = picks_TE.sum(0), balance.detach()
        if not self._weight:
            return None
        # DeepSpeed averages gradients over the shards of the data.
        scale = self._weight * self._batch_weight * self._data_shards / self.layers
        return logits_NE, _WithLoss.apply(scores_NK, scale * balance), chosen_NK


class _WithLoss(torch.autograd.Function):
    """Adds a loss inside a layer, where it survives activation checkpointing."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return upstream, upstream.new_ones((), dtype=torch.float32)

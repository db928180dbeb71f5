"""A mixture of experts' routers: replaying the sampler's choices, measuring how evenly they spread
tokens, and a loss that evens it out.

Only the places that predict a trained token count, and the loss is computed per sample. So neither
depends on how a batch is packed or split. A pass has N input tokens, each of which takes K of E
experts in each of L layers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ....config.errors import Fatal
from ....config.schema import Config
from ....models.families import Family, family_of
from ...parallel.groups import ProcessGroup
from ...parallel.mesh import Mesh
from ..batching import MicroBatch, completions_of
from ..packing import upload
from ..sharing import Places


@dataclass  # not frozen, or torch.compile would compile again for each batch
class _Pass:
    """What a router is told about a micro-batch."""

    counted_N: torch.Tensor
    """1 where the input predicts a trained token, and otherwise 0."""
    samples_N: torch.Tensor
    """The number that `_number_samples` gives such an input's sample, and otherwise 0."""
    group: ProcessGroup
    """The ranks that share the batch."""
    loss_scale: torch.Tensor
    replayed_NK: torch.Tensor | None
    """The sampler's experts, with -1 where the router chooses."""


class Routing:
    """Takes over the routers of one network. For a dense model it does nothing."""

    def __init__(self, model: Any, config: Config, device: torch.device) -> None:
        self._weight, self._device = config.trainer.router_balance, device
        self._replays, family = config.rollout.router_replay, family_of(model.config)
        self._experts_per_token = family.experts_per_token
        routers = family.routers(model)
        self._routers = [_Router(router, family.text, config) for router in routers]
        self.layers = len(routers)
        if (self._weight or self._replays) and not routers:
            key = "trainer.router_balance" if self._weight else "rollout.router_replay"
            raise Fatal(f"{key}: the routers of {type(model).__name__} are unknown")
        self._tokens, self._ranks = 0, 1
        self._batch_weight = 0.0
        """A filler, or a pass outside an update, has weight 0. It runs as a real one does."""
        self._counts_LE: Any = 0
        self._balance: Any = 0

    def prepare(self, batch: MicroBatch, places: Places, width: int | None = None) -> None:
        """Call this before each pass. The batch is one packed row, or padded rows of this `width`.
        `places` are those that predict its completions' tokens."""
        if not self.layers:
            return
        samples_N = upload([_number_samples(batch, places)], np.int64, self._device)
        counted_N, samples_N = (samples_N >= 0).float(), samples_N.clamp(min=0)
        # DeepSpeed averages gradients over the ranks.
        scale = self._weight * self._batch_weight * self._ranks / self.layers
        loss_scale = counted_N.new_full((), scale / max(1, self._tokens))
        replayed: list[Any] = [None] * self.layers
        if self._replays:
            shape = places.length * places.group.size, self.layers, self._experts_per_token
            own_NLK = np.split(_lay_out(batch, width, shape), places.group.size)[places.group.index]
            # Copies, since compiled code is specific to where a view begins.
            replayed = [t.clone() for t in upload([own_NLK], np.int16, self._device).unbind(1)]
        for router, replayed_NK in zip(self._routers, replayed, strict=True):
            router.current = _Pass(counted_N, samples_N, places.group, loss_scale, replayed_NK)

    def prepare_plain(self) -> None:
        """Call this before transformers' own pass, which is to run as it is written."""
        for router in self._routers:
            router.current = None

    def begin_update(self, batches: list[MicroBatch], mesh: Mesh) -> None:
        """Without the loss, an update may come in several parts, each of which begins with this."""
        if self.layers:
            count = sum(len(c.token_ids) for batch in batches for c in completions_of(batch))
            mesh.sum_over_ranks(tokens := torch.tensor(count, device=self._device))
            self._ranks = mesh.size
            self._tokens += int(tokens) // mesh.groups.row.size

    def begin_batch(self, is_real: bool) -> None:
        self._batch_weight = float(is_real)

    def end_batch(self) -> None:
        if self.layers:
            counts, balances = map(torch.stack, zip(*(r.found for r in self._routers), strict=True))
            self._counts_LE += counts * self._batch_weight
            self._balance += balances.mean() * self._batch_weight
        self._batch_weight = 0.0

    def end_update(self, mesh: Mesh) -> dict[str, float]:
        """Return the update's metrics, which are the same on every rank."""
        if not self.layers:
            return {}
        counts_LE, balance = self._counts_LE, self._balance / max(1, self._tokens)
        self._tokens, self._counts_LE, self._balance = 0, 0, 0
        for total in (counts_LE, balance):
            mesh.sum_over_ranks(total)
        fair_L = counts_LE.mean(1).clamp(min=1e-9)
        return {
            "expert_load_max": float((counts_LE.amax(1) / fair_L).mean()),
            "expert_idle_share": float((counts_LE == 0).float().mean()),
            "router_balance": float(balance),
        }


class _Router:
    """Stands in for one router's `forward`.

    It runs inside compiled layers, which all share one graph. So whatever differs between layers
    or batches must reach it as a tensor, and N must be the only size that varies.
    """

    def __init__(self, module: Any, family: Family, config: Config) -> None:
        self._module, self._forward, self._family = module, module.forward, family
        self._has_loss = bool(config.trainer.router_balance)
        self._replays = config.rollout.router_replay
        self.current: _Pass | None = None
        """It stays after the forward pass, for recomputation."""
        self.found: tuple[torch.Tensor, ...] = ()
        """The last pass's count of tokens for each expert, and its balance summed over tokens."""
        module.forward = self.forward

    def forward(self, *inputs: Any, **options: Any) -> Any:
        logits_NE, gates_NK, chosen_NK = self._forward(*inputs, **options)
        if (current := self.current) is None:
            if self._replays:
                self._check_gates(logits_NE, gates_NK, chosen_NK)
            return logits_NE, gates_NK, chosen_NK
        if current.replayed_NK is not None:
            chosen_NK = torch.where(current.replayed_NK < 0, chosen_NK, current.replayed_NK)
            gates_NK = self._family.gates(self._module, logits_NE, chosen_NK).to(gates_NK.dtype)
        shares_NE = self._family.expert_shares(logits_NE if self._has_loss else logits_NE.detach())
        counted_N1 = current.counted_N[:, None]
        picks_NE = torch.zeros_like(shares_NE).scatter(1, chosen_NK, 1.0) * counted_N1
        # Each sample's counts, in a row of its own, and then for each of its tokens.
        shared, (tokens, experts) = current.group.size, picks_NE.shape
        loads = picks_NE.new_zeros(shared + tokens, experts).index_add(
            0, current.samples_N, picks_NE
        )
        if shared > 1:
            loads = torch.cat([current.group.sum(loads[:shared]), loads[shared:]])
        load_NE = loads[current.samples_N]
        excess_NE = load_NE / load_NE.mean(1, keepdim=True).clamp(min=1e-9)
        balance = (excess_NE * counted_N1 * shares_NE).sum()
        self.found = picks_NE.sum(0), balance.detach()
        if self._has_loss:
            gates_NK = _WithLoss.apply(gates_NK, current.loss_scale * balance)
        return logits_NE, gates_NK, chosen_NK

    def _check_gates(
        self, logits_NE: torch.Tensor, gates_NK: torch.Tensor, chosen_NK: torch.Tensor
    ) -> None:
        """A family that is not in the table may weigh its experts in a way of its own."""
        ours_NK = self._family.gates(self._module, logits_NE, chosen_NK)
        if not torch.allclose(
            ours_NK.float(), gates_NK.float(), rtol=0.02, atol=1e-3, equal_nan=True
        ):
            name = type(self._module).__name__
            raise Fatal(f"rollout.router_replay: it is unknown how {name} weighs its experts")


class _WithLoss(torch.autograd.Function):
    """Adds a loss inside a layer, where it survives activation checkpointing."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return upstream, upstream.new_ones((), dtype=torch.float32)


def _number_samples(batch: MicroBatch, places: Places) -> np.ndarray:
    """For each of this rank's inputs, a number for its sample, or -1 if it predicts nothing.

    A sample that several ranks hold gets the index of the first, so they all number it alike. The
    other samples' numbers come after those.
    """
    lengths = np.array([len(completion.token_ids) for completion in completions_of(batch)])
    ends, places_T = lengths.cumsum(), places.everywhere_T
    is_real = (lengths > 0) & (ends <= len(places_T))  # the row may have been filled up
    lengths, ends = lengths[is_real], ends[is_real]
    first_rank, first_place = np.divmod(places_T[ends - lengths], places.length)
    is_shared = places_T[ends - 1] // places.length > first_rank
    numbers = np.where(is_shared, first_rank, places.group.size + first_place)
    samples_N = np.full(places.length, -1)
    samples_N[places_T[places.held] % places.length] = numbers.repeat(lengths)[places.held]
    return samples_N


def _lay_out(batch: MicroBatch, width: int | None, shape: tuple[int, int, int]) -> np.ndarray:
    """The sampler's experts for each input, with -1 in padding and in trees that have none."""
    chosen_NLK, start = np.full(shape, -1, np.int16), 0
    for tree in batch:
        prefix, branches = tree.prompt_experts, [branch.experts for branch in tree.branches()]
        rows: list[list[Any]] = [branches] if width is None else [[each] for each in branches]
        for row in rows:
            if prefix is not None:
                joined_NLK = np.concatenate([prefix, *row])
                chosen_NLK[start : start + len(joined_NLK)] = joined_NLK
            start += width or tree.tokens
    return chosen_NLK

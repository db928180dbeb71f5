"""DiffusionNFT: regression on results that are noised afresh, towards the good and from the bad."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ....data.order import derive_seed
from ....models.diffusion.flow import add_noise
from ....models.trained_weights import LAGGING
from ....protocol.exchange.bulk import StoredArray
from ...kind import ShardedUpdate
from ...metrics.sums import LossSums, summed
from ...parallel.learner import MicroBatch
from ...uniform import UniformKind
from .. import objectives
from .base import RankedGroup, RolloutLearner


@dataclass
class Renoised:
    """One sample's result, at one of the schedule's times. The seed fixes its noise."""

    prompt: dict[str, StoredArray]
    result: StoredArray
    time: float
    seed: int
    advantage: float
    old_velocity: np.ndarray | None = None
    """The lagging copy's, which a rank works out as the update begins."""


class NftLearner(RolloutLearner):
    """The lagging copy is the one that workers get."""

    def plan(self, kind: UniformKind, parts: list[list[RankedGroup]]) -> list[ShardedUpdate]:
        return [kind.shard([r for group in part for r in self._renoised(group)]) for part in parts]

    def _decays(self) -> dict[str, Callable[[int], float]]:
        own = self.config.diffusion
        return super()._decays() | {LAGGING: lambda n: objectives.lag(n, own.lag, own.lag_steps)}

    @torch.no_grad()
    def _begin_part(self, batches: list[MicroBatch]) -> float:
        """All passes of the lagging copy come first, so that it needs no network of its own."""
        with self.computing_with(LAGGING):
            for batch in batches:
                self.tick()
                if not batch:
                    self._idle_pass()
                    continue
                velocities = self._field_of(self.engine, batch)(*self._noised(batch))
                for item, velocity in zip(batch, velocities.cpu().numpy(), strict=True):
                    item.old_velocity = velocity
        return 0.0

    def _method_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        points, times = self._noised(batch)
        if kl_weight := self.config.algorithm.kl:
            with self._at_start() as network:
                reference = self._field_of(network, batch)(points, times)
        new = self._field_of(self.engine, batch)(points, times)
        old, results, advantages = (
            self._stack(batch, name) for name in ("old_velocity", "result", "advantage")
        )
        beta = self.config.diffusion.nft_beta
        losses = objectives.negative_aware(new, old, results, points, times, advantages, beta)
        totals = {"lag_gap": objectives.velocity_gap(new, old)}
        if kl_weight:
            totals["kl"] = objectives.velocity_gap(new, reference)
            losses = losses + kl_weight * totals["kl"]
        return summed(losses, divisor, **totals)

    def _noised(self, batch: list[Renoised]) -> tuple[torch.Tensor, torch.Tensor]:
        """The points, and their times."""
        results, times = self._stack(batch, "result"), self._stack(batch, "time")
        generators = [torch.Generator().manual_seed(item.seed) for item in batch]
        return add_noise(results, objectives.noise_like(results, generators), times), times

    def _renoised(self, group: RankedGroup) -> Iterator[Renoised]:
        drawings, advantages, seed = group
        times = self._sampler.times[: -1 : self.config.diffusion.train_every]
        for place, (sample, advantage) in enumerate(zip(drawings.samples, advantages, strict=True)):
            (result,) = sample.latents
            for time in times:
                noise_seed = derive_seed(seed, place, time)
                yield Renoised(drawings.prompt, result, time, noise_seed, advantage)

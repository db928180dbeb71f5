"""The `PolicyKind` of a diffusion model that learns from what workers have drawn."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from ...config.schema import Config
from ...data.drawings import Drawings
from ...models.images import Picture
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ..kind import ShardedUpdate
from ..metrics.recorder import Recorder
from ..metrics.rewards import RewardMetrics
from ..parallel.ranks import RankGroup
from ..uniform import UniformKind
from .learner import DiffusionLearner
from .updates import advantages_of, plan_updates


class _Drawn(NamedTuple):
    outcomes: list[Outcome]
    groups: list[Drawings]
    """Those of the outcomes that were not dropped."""
    advantages: list[list[float]]


class DiffusionRollouts(UniformKind):
    """Reads and logs a batch. How it is learned from is up to the method."""

    def __init__(
        self, config: Config, ranks: RankGroup[DiffusionLearner], recorder: Recorder
    ) -> None:
        super().__init__(config, ranks, recorder)
        self._rewards = RewardMetrics(config, recorder)

    def check(self, step: int, items: list[Outcome]) -> None:
        self.recorder.health.check_batch(step, items)

    def read(self, items: list[Outcome]) -> _Drawn:
        groups = [Drawings.from_outcome(each) for each in items if each.dropped is None]
        return _Drawn(items, groups, advantages_of(groups, self.config))

    def plan(self, step: int, examples: _Drawn) -> list[ShardedUpdate]:
        return plan_updates(self, step, examples.groups, examples.advantages)

    def record(self, step: int, examples: _Drawn, metrics: Record) -> None:
        outcomes, groups, _ = examples
        ages = [step - 1 - sample.version for group in groups for sample in group.samples]
        row = {
            **self._rewards.of_step([group.scores for group in groups], outcomes),
            "logprob_gap": None,
            **metrics,
            **self.speed(len(ages), metrics),
            "staleness_max": max(ages),
            "staleness_mean": fmean(ages),
            "no_variance_share": fmean(group.is_flat for group in groups),
            "masked_samples": len(groups) * self.config.rollout.group_size - len(ages),
            "dropped_prompts": len(outcomes) - len(groups),
        }
        self.recorder.previews(step, self._logged_samples(step, examples))
        self.recorder.step(step, row)
        self.recorder.health.check_step({"step": step, **row})

    def evaluate(self, step: int, items: Iterable[Outcome]) -> Record | None:
        scored = self._rewards.of_evaluation(step, list(items))
        return scored[0] if scored else None

    def _logged_samples(self, step: int, examples: _Drawn) -> Iterator[tuple[Record, Picture]]:
        for group, advantages in zip(examples.groups, examples.advantages, strict=True):
            for sample, advantage in zip(group.samples, advantages, strict=True):
                scores = {"reward": sample.reward, "rewards": sample.rewards}
                scores |= {"details": sample.details} if sample.details else {}
                marks = {"advantage": advantage, "flat": group.is_flat}
                yield {"step": step, "row": group.row, **scores, **marks}, sample.preview

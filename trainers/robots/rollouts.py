"""The `PolicyKind` of a robot policy that learns from its episodes in a simulator."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from ...config.schema import Config
from ...data.group import FLAT, GroupScores
from ...data.robots.episodes import RobotGroup
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ...tracking.scores import share_with_interval
from ..kind import ShardedUpdate
from ..metrics.recorder import Recorder
from ..metrics.rewards import RewardMetrics
from ..parallel.ranks import RankGroup
from ..uniform import UniformKind
from .updates import plan_updates

_BARREN_STEPS_TO_WARN = 3
_NO_SUCCESS = (
    "No episode succeeded, and success is the only reward. Begin from a policy that sometimes "
    "succeeds (by sft on demonstrations), choose easier tasks, or raise robot.max_steps."
)
_NO_CONTRAST = (
    "No group had both a success and a failure, so each was left out. If the policy has not simply "
    "learnt its tasks, raise rollout.group_size, or let it explore more with robot.noise_level or "
    "rollout.temperature."
)


class _Played(NamedTuple):
    outcomes: list[Outcome]
    groups: list[RobotGroup]
    """Those of the outcomes that were not dropped."""


class RobotRollouts(UniformKind):
    def __init__(self, config: Config, ranks: RankGroup, recorder: Recorder) -> None:
        super().__init__(config, ranks, recorder)
        self._rewards, self._barren_steps = RewardMetrics(config, recorder), 0

    def check(self, step: int, items: list[Outcome]) -> None:
        self.recorder.health.check_batch(step, items)

    def read(self, items: list[Outcome]) -> _Played:
        return _Played(items, [RobotGroup.from_outcome(o) for o in items if o.dropped is None])

    def plan(self, step: int, examples: _Played) -> list[ShardedUpdate]:
        return plan_updates(self, step, examples.groups)

    def record(self, step: int, examples: _Played, metrics: Record) -> None:
        outcomes, groups = examples
        episodes = [episode for group in groups for episode in group.episodes]
        ages = [step - 1 - decision.version for each in episodes for decision in each.decisions]
        # A success rate without the replaced groups would lean towards the middle.
        replaced = [GroupScores.from_outcome(each) for each in outcomes if each.dropped == FLAT]
        row = {
            **self._rewards.of_step([*(group.scores for group in groups), *replaced], outcomes),
            "logprob_gap": None,
            **metrics,
            **self.speed(len(episodes), metrics),
            "decisions": len(ages),
            "episode_steps": fmean(episode.steps for episode in episodes),
            "timed_out_share": fmean(episode.truncated for episode in episodes),
            "staleness_max": max(ages),
            "staleness_mean": fmean(ages),
            "no_variance_share": fmean(group.is_flat for group in groups),
            "masked_samples": len(groups) * self.config.rollout.group_size - len(episodes),
            "dropped_prompts": len(outcomes) - len(groups) - len(replaced),
            "replaced_prompts": len(replaced),
        }
        self.recorder.samples(_logged_episodes(step, groups))
        self.recorder.step(step, row)
        self._check_learning({"step": step, **row})

    def evaluate(self, step: int, items: Iterable[Outcome]) -> Record | None:
        if not (scored := self._rewards.of_evaluation(step, list(items))):
            return None
        metrics, groups = scored
        return metrics | _intervals(groups)

    def _check_learning(self, row: Record) -> None:
        """Rewards are so sparse that a whole run may teach nothing, which must not go unsaid."""
        by_group = self.config.algorithm.baseline in ("group", "leave_one_out")
        barren = _NO_CONTRAST if by_group and row["no_variance_share"] == 1 else None
        barren = barren if row["reward"] else _NO_SUCCESS
        self._barren_steps = count = self._barren_steps + 1 if barren else 0
        if count == min(_BARREN_STEPS_TO_WARN, self.config.trainer.steps):
            steps = f"steps {row['step'] - count + 1} to " * (count > 1) or "step "
            self.recorder.warn(f"{steps}{row['step']} taught nothing. {barren}", barren)
        self.recorder.health.check_step(row, barren)


def _logged_episodes(step: int, groups: list[RobotGroup]) -> Iterator[Record]:
    for group in groups:
        for episode in group.episodes:
            yield {"step": step, "row": group.row, **episode.record, "flat": group.is_flat}


def _intervals(groups: list[GroupScores]) -> Record:
    """The bounds of the success rate, overall and for each task, over the initial states."""
    rates = defaultdict[str, list[float]](list)
    for group in groups:
        for name in ("", *(f"_on/{curve}" for curve in group.curves)):
            rates[name].append(fmean(episode.reward for episode in group.scored))
    return {
        f"eval_reward_{end}{name}": share_with_interval(values)[end]
        for name, values in rates.items()
        for end in ("low", "high")
    }

"""The text kind for online methods: outcomes hold groups of scored completions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...config.schema import Config
from ...data.group import FLAT, Group, Sample, SampleStatus
from ...models.images import image_names
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ..algorithms.updates import Planner
from ..kind import ShardedUpdate
from ..metrics.health import CUT_BY
from ..metrics.recorder import Recorder
from ..metrics.rewards import RewardMetrics
from ..parallel.ranks import RankGroup
from .kind import TextKind


class _Examples(NamedTuple):
    outcomes: list[Outcome]
    groups: list[Group]
    """The groups of the outcomes that were not dropped."""
    of_plan: Record
    """The metrics that planning adds."""

    @property
    def tickets(self) -> list[int]:
        """Those of `groups`."""
        return [outcome.ticket for outcome in self.outcomes if outcome.dropped is None]


class TextRollouts(TextKind):
    """Plans with `Planner`, and reports rewards, lengths and staleness."""

    def __init__(self, config: Config, ranks: RankGroup, recorder: Recorder) -> None:
        super().__init__(config, ranks, recorder)
        self._planner = Planner(config, self.annotate)
        self._rewards = RewardMetrics(config, recorder)
        self._advantages: dict[int, list[float]] = {}
        """By ticket, until its step is recorded. A step may be planned in several parts."""

    def check(self, step: int, items: list[Outcome]) -> None:
        self.recorder.health.check_batch(step, items)

    def read(self, items: list[Outcome]) -> _Examples:
        return _Examples(items, _groups(items, dropped=None), {})

    def plan(self, step: int, examples: _Examples) -> list[ShardedUpdate]:
        updates = self._planner.plan(examples.groups, step)
        self._advantages |= zip(examples.tickets, self._planner.advantages, strict=True)
        if self.config.algorithm.advantage:
            examples.of_plan["extreme_advantages"] = self._planner.extreme_advantages
        return [self.shard(update) for update in updates]

    def record(self, step: int, examples: _Examples, metrics: Record) -> None:
        outcomes, groups, of_plan = examples
        samples = [sample for group in groups for sample in group.scored]
        tokens = sum(len(sample.token_ids) for sample in samples)
        # A reward curve without the replaced groups would lean towards the middle.
        replaced = _groups(outcomes, dropped=FLAT)
        row = {
            **self._rewards.of_step([*groups, *replaced], outcomes),
            **_episode_metrics(samples),
            **_metrics_by_set(groups),
            "logprob_gap": None,  # where no sample was run
            **metrics,
            **of_plan,
            "entropy": -sum(float(np.sum(sample.logprobs)) for sample in samples) / tokens,
            "staleness_max": step - 1 - min(int(sample.versions.min()) for sample in samples),
            "staleness_mean": step - 1 - sum(int(s.versions.sum()) for s in samples) / tokens,
            "tokens_per_second": tokens / metrics["step_seconds"],
            "completion_length": tokens / len(samples),
            "completion_length_max": max(len(sample.token_ids) for sample in samples),
            "truncated_share": fmean(s.status is SampleStatus.TRUNCATED for s in samples),
            "no_variance_share": fmean(group.is_flat for group in groups),
            "masked_samples": sum(len(group.samples) for group in groups) - len(samples),
            "dropped_prompts": len(outcomes) - len(groups) - len(replaced),
            "replaced_prompts": len(replaced),
        }
        advantages = [self._advantages.pop(ticket) for ticket in examples.tickets]
        self.recorder.samples(self._logged_samples(step, groups, advantages))
        self.recorder.step(step, row)
        self.recorder.health.check_step({"step": step, **row})

    def evaluate(self, step: int, items: Iterable[Outcome]) -> Record | None:
        if not (scored := self._rewards.of_evaluation(step, list(items))):
            return None
        metrics, groups = scored
        if not (samples := [sample for group in groups for sample in group.scored]):
            return metrics
        return metrics | {
            "eval_completion_length": fmean(sample.tokens for sample in samples),
            "eval_truncated_share": fmean(sample.truncated for sample in samples),
        }

    def _logged_samples(
        self, step: int, groups: list[Group], advantages: list[list[float]]
    ) -> Iterator[Record]:
        """This is lazy, so that images are kept only for the samples that the log takes."""
        for group, of_group in zip(groups, advantages, strict=True):
            is_flat = group.is_flat
            for sample, advantage in zip(group.scored, of_group, strict=True):
                fields = sample.record | {"advantage": advantage, "flat": is_flat}
                if names := _images_of(sample, group):
                    fields["images"] = names
                for picture in group.pictures:
                    if picture.name in names:
                        self.recorder.image(picture.name, picture.content)
                yield {"step": step, "row": group.row, **fields}


def _groups(outcomes: list[Outcome], dropped: str | None) -> list[Group]:
    return [Group.from_outcome(outcome) for outcome in outcomes if outcome.dropped == dropped]


def _images_of(sample: Sample, group: Group) -> list[str]:
    """An episode sees only some of its group's images."""
    if not sample.episode:
        return [picture.name for picture in group.pictures]
    conversations = [sample.episode.conversation, *sample.episode.side_conversations]
    return list(dict.fromkeys(name for messages in conversations for name in image_names(messages)))


def _metrics_by_set(groups: list[Group]) -> dict[str, float]:
    """Lengths, truncation and turns on each part of the data that has a reward curve."""
    columns = defaultdict[str, list[float]](list)
    for group in groups:
        for curve, sample in product(group.curves, group.scored):
            columns[f"completion_length_on/{curve}"].append(len(sample.token_ids))
            columns[f"truncated_share_on/{curve}"].append(sample.truncated)
            if sample.episode:
                columns[f"turns_on/{curve}"].append(len(sample.turn_rewards))
    return {name: fmean(column) for name, column in columns.items()}


def _episode_metrics(samples: list[Sample]) -> dict[str, float]:
    """Means over the episodes. The plain completions of a mixture do not count."""
    if not (episodes := [sample.episode for sample in samples if sample.episode]):
        return {}
    messages = [message for episode in episodes for message in episode.conversation]
    limits = Counter(episode.cut_by for episode in episodes if episode.cut_by)
    return {
        **{CUT_BY + limit: count / len(episodes) for limit, count in limits.items()},
        "turns": fmean(len(episode.turn_rewards) for episode in episodes),
        "tool_calls": sum(len(m.get("tool_calls", ())) for m in messages) / len(episodes),
        "mistakes": fmean(episode.mistakes for episode in episodes),
    }

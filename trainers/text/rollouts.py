"""The text kind for online methods: outcomes hold groups of scored completions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...config.schema import Config
from ...data.group import FLAT, Failures, Group, GroupScores, Sample, SampleStatus
from ...models.images import image_names
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ...tracking.passing import deciding_rewards, passes
from ...tracking.scores import pass_at_k
from ..algorithms.updates import Planner
from ..kind import ShardedUpdate
from ..metrics.health import CUT_BY
from ..metrics.recorder import Recorder
from ..parallel.ranks import RankGroup
from .kind import TextKind

_MOST_CURVES = 256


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
        self._curves = defaultdict[str, set[str]](set)
        """By reward, the fields that have a curve."""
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
            **self._mean_rewards("reward", [*groups, *replaced]),
            **_pass_rates("pass_at", [*groups, *replaced], self.config),
            **_failure_counts(outcomes),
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
        outcomes = list(items)
        if not self.recorder.health.check_evaluation(step, outcomes):
            return None
        if dropped := [outcome.dropped for outcome in outcomes if outcome.dropped is not None]:
            warning = f"evaluation leaves out {len(dropped)} prompts: {dropped[0]}"
            self.recorder.warn(warning, "evaluation")
        groups = [GroupScores.from_outcome(each) for each in outcomes if each.dropped is None]
        by_row = {group.row: fmean(sample.reward for sample in group.scored) for group in groups}
        self.recorder.prompt_rewards(step, by_row)
        metrics = self._mean_rewards("eval_reward", groups) | {"eval_dropped_prompts": len(dropped)}
        if not (samples := [sample for group in groups for sample in group.scored]):
            return metrics
        return metrics | {
            "eval_reward": fmean(by_row.values()),  # a prompt that lost a sample counts in full
            **_pass_rates("eval_pass_at", groups, self.config.evaluation),
            "eval_completion_length": fmean(sample.tokens for sample in samples),
            "eval_truncated_share": fmean(sample.truncated for sample in samples),
        }

    def _mean_rewards(self, prefix: str, groups: Sequence[Group | GroupScores]) -> Record:
        """Average the total reward, each of its parts, and the total on each part of the data."""
        columns: dict[str, list[float]] = {prefix: []}
        for group in groups:
            for sample in group.scored:
                details = sample.details.items()
                numbers = {n: v for n, v in details if isinstance(v, float) and self._has_curve(n)}
                values = {f"{prefix}/{name}": v for name, v in (sample.rewards | numbers).items()}
                totals = [prefix, *(f"{prefix}_on/{curve}" for curve in group.curves)]
                for name, value in (values | dict.fromkeys(totals, sample.reward)).items():
                    columns.setdefault(name, []).extend([] if value is None else [value])
        return {name: fmean(column) if column else None for name, column in columns.items()}

    def _has_curve(self, field: str) -> bool:
        """A reward may make up new names without end, so only its first ones get curves."""
        reward = field.partition("/")[0]
        if len(known := self._curves[reward]) < _MOST_CURVES:
            known.add(field)
        elif field not in known:
            self.recorder.warn(
                f"the reward {reward} reports numbers under more names than the limit of "
                f"{_MOST_CURVES} curves. The others, such as {field!r}, are only in the samples.",
                f"curves {reward}",
            )
        return field in known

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


def _pass_rates(prefix: str, groups: Sequence[Group | GroupScores], config: Config) -> Record:
    """Estimate pass@k for each power of two up to the groups' size."""
    deciding, size = deciding_rewards(config), config.samples_per_prompt
    counts = [sum(passes(deciding, s.rewards, s.details) for s in g.scored) for g in groups]
    ks = [1 << power for power in range(size.bit_length())]
    return {f"{prefix}_{k}": fmean(pass_at_k(size, count, k) for count in counts) for k in ks}


def _failure_counts(outcomes: list[Outcome]) -> dict[str, int]:
    counts = Counter[str]()
    for outcome in outcomes:
        counts.update(Failures.of(outcome).counts)
    return {f"failures/{name}": count for name, count in counts.items()}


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

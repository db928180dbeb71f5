"""The metrics that follow from rewards alone, and so are the same for every kind of policy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from ...config.schema import Config
from ...data.group import Failures, Group, GroupScores
from ...protocol.exchange.tickets import Outcome
from ...tracking.log import Record
from ...tracking.passing import deciding_rewards, passes
from ...tracking.scores import pass_at_k
from .recorder import Recorder

_MOST_CURVES = 256


class RewardMetrics:
    """Mean rewards, pass rates and counts of failures, for steps and for evaluations."""

    def __init__(self, config: Config, recorder: Recorder) -> None:
        self.config, self.recorder = config, recorder
        self._curves = defaultdict[str, set[str]](set)
        """By reward, the fields that have a curve."""

    def of_step(self, groups: Sequence[Group | GroupScores], outcomes: list[Outcome]) -> Record:
        rates = _pass_rates("pass_at", groups, self.config)
        return self._mean_rewards("reward", groups) | rates | _failure_counts(outcomes)

    def of_evaluation(
        self, step: int, outcomes: list[Outcome]
    ) -> tuple[Record, list[GroupScores]] | None:
        """Log each prompt's reward. Returns the metrics and the groups, if they can be trusted."""
        if not self.recorder.health.check_evaluation(step, outcomes):
            return None
        if dropped := [outcome.dropped for outcome in outcomes if outcome.dropped is not None]:
            warning = f"evaluation leaves out {len(dropped)} prompts: {dropped[0]}"
            self.recorder.warn(warning, "evaluation")
        groups = [GroupScores.from_outcome(each) for each in outcomes if each.dropped is None]
        by_row = {group.row: fmean(sample.reward for sample in group.scored) for group in groups}
        self.recorder.prompt_rewards(step, by_row)
        shown = [(_first_sample(step, each), each.preview) for each in groups if each.preview]
        self.recorder.evaluation_previews(shown)
        metrics = self._mean_rewards("eval_reward", groups) | {"eval_dropped_prompts": len(dropped)}
        if groups:
            metrics["eval_reward"] = fmean(by_row.values())  # one that lost a sample counts in full
            metrics |= _pass_rates("eval_pass_at", groups, self.config.evaluation)
        return metrics, groups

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


def _first_sample(step: int, group: GroupScores) -> Record:
    reward, rewards, details, *_ = group.scored[0]
    record = {"step": step, "row": group.row, "reward": reward, "rewards": rewards}
    return record | {"details": details} if details else record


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

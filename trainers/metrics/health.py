"""Noticing a run that goes on without learning, or that learns the wrong thing."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable

from ...config.kinds import foreign_keys
from ...config.limits import REWARD_RANGE
from ...config.schema import POLICY_LOSSES, Config
from ...data.group import FLAT, Failures, ToolUse
from ...protocol.exchange.tickets import Outcome
from ...tracking.failures import RARE_SHARE, FailureWatch
from ...tracking.log import Record
from ...tracking.passing import has_checker

_STEPS_TO_WARN, _STEPS_WITH_GAP = 10, 10
_MOST_SKIPS, _RECENT_STEPS = 10, 100
_SOLVED_SHARE = 0.9
_CALLS_OF_UNPROVEN_TOOL, _CALLS_OF_PROVEN_TOOL = 32, 1024
CUT_BY = "truncated_by/"
"""With a config key after it, this names the share of a step's episodes that the key cut off."""


class Health:
    """Warns, and sets `verdict` when the run must stop. It never raises, since it may be called in
    the middle of an update: the loop acts on the verdict where it can save a checkpoint."""

    def __init__(
        self, config: Config, warn: Callable[[str, str], None], past: Iterable[Record]
    ) -> None:
        """`past` has the metrics of the run's earlier steps."""
        self.verdict: str | None = None
        self._config, self._warn = config, warn
        self._failures = FailureWatch(config, config.rollout.group_size)
        self._steps_to_warn = min(_STEPS_TO_WARN, config.trainer.steps)
        self._compares = config.rollout.group_size > 1 and not config.distill.teachers
        self._first_reward: float | None = None
        self._best_reward = -math.inf
        for row in past:
            self._note_reward(row)
        self._in_a_row, self._raised_in_a_row = Counter[str](), Counter[str]()
        self._proven_tools: set[str] = set()
        self._skips = deque[int](maxlen=_RECENT_STEPS)

    def check_batch(self, step: int, outcomes: list[Outcome]) -> None:
        """Look for failing rewards and tools, before the batch is trained on."""
        for outcome in outcomes:
            failures = Failures.of(outcome)
            for name, error in failures.errors.items():
                self._warn(f"step {step}: {error}", f"samples {name}")
            if outcome.dropped not in (None, FLAT) and not failures.errors:
                self._warn(f"step {step}: {outcome.dropped}", "dropped")
            self._failures.add(failures)
        self._conclude(self._failures.verdict())
        self._check_tools(ToolUse.total(ToolUse.of(outcome) for outcome in outcomes))

    def check_evaluation(self, step: int, outcomes: list[Outcome]) -> bool:
        """Return whether the evaluation's mean can be trusted."""
        watch = FailureWatch(self._config.evaluation, self._config.eval.samples)
        watch.declines_completions = self._failures.declines_completions
        for outcome in outcomes:
            watch.add(Failures.of(outcome))
        # A mean over other prompts than before could not be compared with the earlier ones.
        lost = [outcome.dropped for outcome in outcomes if outcome.dropped and not outcome.info]
        verdict = watch.verdict()
        if len(lost) > RARE_SHARE * len(outcomes):
            verdict = f"the workers could not answer {len(lost)} prompts: {lost[0]}"
        if verdict:
            self._conclude(f"in the evaluation of step {step}, {verdict}")
        return not verdict

    def check_step(self, row: Record, barren: str | None = None) -> None:
        """Look in an online step's metrics for signs that nothing sound is being learnt. A kind
        that knows why the step taught nothing gives the reason as `barren`, and warns of it."""
        self._note_reward(row)
        warnings = {
            "no_variance_share": "most prompts' samples all got the same reward, which teaches "
            "nothing. The task is learnt, too hard, or wrongly scored.",
            "truncated_share": "most completions were cut off. "
            f"Raise {_limits_hit(row, self._config)}.",
        }
        tells_of_flat = self._compares and not barren
        for metric, text in warnings.items():
            is_bad = row.get(metric, 0) > 0.5 and (tells_of_flat or metric != "no_variance_share")
            if self._streak(metric, is_bad) == self._steps_to_warn:
                self._warn(f"for {self._steps_to_warn} steps, {text}", metric)
        if count := row.get("extreme_advantages"):
            self._warn(
                f"step {row['step']}: {count} samples got an advantage of 0, because what "
                f"algorithm.advantage gives must be {REWARD_RANGE}",
                "advantages",
            )
        self._check_gap(row)
        self._check_gradient(row, barren)

    def check_skips(self, row: Record) -> None:
        self._skips.append(row["skipped"])
        if not row["skipped"]:
            return
        # Such as `teacher_kl` or `loss/value`, which show where it began.
        names = [name for name, v in row.items() if isinstance(v, float) and not math.isfinite(v)]
        others = f" (nor is {', '.join(names)})" if names else ""
        self._warn(f"step {row['step']} was skipped: its gradient is not finite{others}", "skipped")
        if sum(self._skips) >= _MOST_SKIPS:
            steps = f"{_MOST_SKIPS} of the last {len(self._skips)} steps"
            self._conclude(f"the gradient was not finite in {steps}{others}")

    def _check_tools(self, uses: dict[str, ToolUse]) -> None:
        """A tool's KeyError counts as the model's mistake, which is wrong if it never works."""
        for name, use in uses.items():
            if use.returned:
                self._proven_tools.add(name)
                self._raised_in_a_row[name] = 0
            if use.returned or not use.raised:
                continue
            self._raised_in_a_row[name] += use.raised
            count, is_proven = self._raised_in_a_row[name], name in self._proven_tools
            problem = (
                f"the tool {name} raised in each of its last {count} calls, and the model was "
                "penalised for it. Mend the tool. If the arguments are at fault, have it "
                f"`raise ValueError` itself. At last, {use.error}"
            )
            if count >= (_CALLS_OF_PROVEN_TOOL if is_proven else _CALLS_OF_UNPROVEN_TOOL):
                self._conclude(problem)
            elif not is_proven:
                self._warn(problem, f"tool {name}")

    def _check_gap(self, row: Record) -> None:
        limit, gap = self._config.trainer.max_logprob_gap, row["logprob_gap"]
        if limit is None or gap is None:
            return
        steps = self._streak("logprob_gap", gap > limit)
        if steps and row["staleness_max"] == 0:
            cause = "with the very same weights. They do not compute the same model: " + (
                "to tell whether rounding is the cause, try trainer.dtype=float32."
                if "rollout.engine" in foreign_keys(self._config)
                else "the engine may not support this family, its images or its dtype (to tell, "
                "try rollout.engine=transformers), or an agent asks for large penalties."
            )
        elif steps >= _STEPS_WITH_GAP:
            cause = (
                f"for {steps} steps. The policy probably moves too far while its samples are made: "
                "lower trainer.lr or rollout.max_staleness."
            )
        else:
            return
        self._conclude(
            f"at step {row['step']}, the sampler's and the trainer's log-probs differ by {gap:.2f} "
            f"a token (logprob_gap, above trainer.max_logprob_gap={limit:g}), {cause}"
        )

    def _check_gradient(self, row: Record, barren: str | None) -> None:
        algorithm, limit = self._config.algorithm, self._config.trainer.max_flat_steps
        by_group = algorithm.baseline in ("group", "leave_one_out") and not algorithm.advantage
        # A KL term or an entropy bonus still has a gradient then, but the task has none.
        is_flat = row["no_variance_share"] == 1 and self._compares and by_group
        is_flat &= algorithm.loss in POLICY_LOSSES and not algorithm.extra_losses
        is_stuck = bool(is_flat or barren or row["grad_norm"] == 0) and not self._is_solved(row)
        if limit is None or self._streak("gradient", is_stuck) < limit:
            return
        if barren:
            cause = barren
        elif row.get("truncated_share", 0) > 0.9:
            cause = f"Nearly all completions were cut off: raise {_limits_hit(row, self._config)}."
        elif row.get("extreme_advantages"):
            cause = f"What algorithm.advantage gives must be {REWARD_RANGE}."
        elif row["no_variance_share"] < 1:
            cause = "The rewards differ, so the loss, its correction or a mask drops them all."
        elif row.get("entropy", math.inf) < 0.01:
            cause = "A prompt's completions are all alike: go back with `resume --from-step`."
        else:
            cause = "The reward may be wrong (try `dispatch_job score`), or the task too hard."
        self._conclude(
            f"{limit} steps in a row had no gradient from the rewards (trainer.max_flat_steps), "
            f"though the task is unsolved: the reward is {row['reward']:.3g}. {cause}"
        )

    def _is_solved(self, row: Record) -> bool:
        """A user's reward may have any scale, so it is enough to have risen to its best."""
        if row["pass_at_1"] >= _SOLVED_SHARE:
            return True
        has_risen = self._first_reward != row["reward"] == self._best_reward
        return has_risen and not has_checker(self._config)

    def _note_reward(self, row: Record) -> None:
        if (reward := row.get("reward")) is not None:
            self._first_reward = reward if self._first_reward is None else self._first_reward
            self._best_reward = max(self._best_reward, reward)

    def _streak(self, name: str, holds: bool) -> int:
        """Return for how many calls in a row the named condition has held."""
        self._in_a_row[name] = self._in_a_row[name] + 1 if holds else 0
        return self._in_a_row[name]

    def _conclude(self, verdict: str | None) -> None:
        self.verdict = self.verdict or verdict


def _limits_hit(row: Record, config: Config) -> str:
    """Name the keys that cut a step's samples off. A plain completion has only one such limit."""
    shares = {name.removeprefix(CUT_BY): v for name, v in row.items() if name.startswith(CUT_BY)}
    ranked = sorted(shares, key=lambda key: -shares[key])
    named = [f"{key} (which {shares[key]:.0%} of the episodes reached)" for key in ranked]
    if config.environments or not named:
        plain = (key for key, view in config.for_sets().items() if not view.environment.is_on)
        named += [key for key in dict.fromkeys(map(config.length_key, plain)) if key not in shares]
    return " or ".join(named) or "rollout.max_new_tokens"

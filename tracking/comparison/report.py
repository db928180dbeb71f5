"""Chooses the runs and the step to compare, and notes what the reader must know about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...config.errors import BadInput
from ...protocol.run.directory import Run
from ...protocol.run.submission import Submission
from .. import history
from ..log import Record
from .differences import differences
from .evaluations import EvaluationLog
from .settings import differing, digest, settings_of

_SCORING_KEYS = ("rewards.", "environment.", "eval.", "code of ")
_UNRECORDED = (
    "each prompt's reward is not on record, so it cannot be paired. An earlier slurmrl evaluated "
    "it, or its evaluations.jsonl is lost"
)


@dataclass
class ComparedRun:
    """One run, and what the comparison has decided about it."""

    run: Run
    submission: Submission
    """The newest."""
    state: str
    log: EvaluationLog = field(init=False)
    settings: Record = field(default_factory=dict)
    group: int = 0
    eval_step: int | None = None
    rewards: dict[str, float] | None = None
    """By prompt. It is None for a run that is in no interval."""
    differences: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.log = EvaluationLog(self.run)

    @property
    def evaluation(self) -> Record:
        return {} if self.eval_step is None else self.log.by_step[self.eval_step]


def report(runs: Sequence[ComparedRun], step: int | None = None) -> list[Record]:
    """An object for each run, as docs/comparing.md describes it."""
    if step is not None and not any(step in each.log.by_step for each in runs):
        steps = sorted({evaluated for each in runs for evaluated in each.log.by_step})
        raise BadInput(f"--step: no run has an evaluation of step {step}. They have: {steps}")
    _group(runs)
    for each in runs:
        each.eval_step = step if step in each.log.by_step else None
        if step is None:
            each.eval_step = max(each.log.by_step, default=None)
    usable = _one_for_each_seed([each for each in runs if _is_usable(each, step)])
    if step is None:
        usable = _align_steps(usable)
    for each in usable:
        each.rewards = None if each.eval_step is None else each.log.rewards(each.eval_step)
        if each.rewards is None:  # an old run that was resumed has them only for its later steps
            each.notes.append(f"Not counted: {_UNRECORDED}.")
    _compare([each for each in usable if each.rewards is not None])
    return [_describe(each) for each in runs]


def _group(runs: Sequence[ComparedRun]) -> None:
    every = [
        settings_of(each.run, each.submission)
        | {"evaluation rows": digest(sorted(each.log.prompts)) if each.log.prompts else None}
        for each in runs
    ]
    distinct = []
    for each, settings in zip(runs, differing(every), strict=True):
        if settings not in distinct:
            distinct.append(settings)
        each.settings, each.group = settings, distinct.index(settings) + 1


def _is_usable(each: ComparedRun, step: int | None) -> bool:
    if not each.log.prompts:
        reason = "it has no evaluation data. Set data.eval or data.eval_fraction in a new run"
    elif step is not None and each.eval_step is None:
        reason = f"it has no evaluation of step {step}"
    elif step is None and not each.eval_step:
        reason = "it has no evaluation after training began"
    elif "eval_reward" not in each.evaluation:
        reason = "a method without rollouts records only its mean loss"
    elif each.log.rewards(each.evaluation["step"]) is None:
        reason = _UNRECORDED
    else:
        return True
    each.notes.append(f"Not counted: {reason}.")
    return False


def _one_for_each_seed(runs: list[ComparedRun]) -> list[ComparedRun]:
    """Two runs of one seed may agree exactly, and would then hide how much seeds vary."""
    kept: dict[tuple[int, int], ComparedRun] = {}
    for each in sorted(runs, key=lambda each: -(each.eval_step or 0)):
        if (twin := kept.setdefault((each.group, each.submission.config.seed), each)) is not each:
            each.notes.append(f"Not counted: it has the settings and the seed of {twin.run.root}.")
    return [each for each in runs if kept[each.group, each.submission.config.seed] is each]


def _align_steps(runs: list[ComparedRun]) -> list[ComparedRun]:
    """Finished runs count at their ends. Otherwise all go back to the last step that they share."""
    if all(each.eval_step == each.submission.config.trainer.steps for each in runs):
        for each in runs if len({each.eval_step for each in runs}) > 1 else ():
            each.notes.append("The runs end at different steps. For one step, give --step.")
        return runs
    if not (common := max(set.intersection(*(set(each.log.by_step) for each in runs)), default=0)):
        for each in runs:
            each.notes.append(
                "Not counted: not all runs have finished, and they share no evaluated step after "
                "0. Give --step, or leave the unfinished ones out."
            )
        return []
    for each in runs:
        if each.eval_step != common:
            each.notes.append(
                f"Taken at step {common}, the last that all runs have evaluated, since not all "
                "have finished. For a later one, give --step, or leave the unfinished ones out."
            )
        each.eval_step = common
    return runs


def _compare(runs: list[ComparedRun]) -> None:
    if not runs:
        return
    base = min(runs, key=lambda each: each.group)
    groups: dict[int, list[dict[str, float]]] = {}
    for each in runs:
        groups.setdefault(each.group, []).append(each.rewards or {})
    found = differences(groups, base.group, base.log.sets)
    for each in runs:
        if each.group != base.group:
            each.differences = found[each.group]
            each.notes += _caveats(each, base)


def _caveats(each: ComparedRun, base: ComparedRun) -> list[str]:
    if not each.differences:
        return [f"It cannot be paired with group {base.group}: they share no scored prompt."]
    notes, overall = [], each.differences[0]
    if overall["prompts"] < (total := len({*each.log.prompts, *base.log.prompts})):
        notes.append(
            f"Only {overall['prompts']} of {total} prompts are paired. The others are not in both "
            "groups, or got no reward in some run."
        )
    if overall["low"] is not None and not overall["covers_seeds"]:
        notes.append(
            "With one seed a group, the interval covers only the prompts' noise. Another seed "
            "alone may differ by more: run --sweep seed=0,1,2 to judge the settings."
        )
    elif overall["low"] is not None and min(overall["seeds"]) == 1:
        notes.append("One side has a single seed, which is taken to vary as the other side's do.")
    scoring = (key for key in each.settings if key.startswith(_SCORING_KEYS))
    if changed := [key for key in scoring if each.settings[key] != base.settings[key]]:
        notes.append(
            f"It may be scored otherwise than group {base.group} ({changed[0]} differs), so a "
            "difference need not be the model's."
        )
    return notes


def _describe(each: ComparedRun) -> Record:
    config, prefix = each.submission.config, "eval_reward_on/"
    last = next(iter(history.newest(each.run, "loss", 1)), {})
    by_set = {n.removeprefix(prefix): v for n, v in each.evaluation.items() if n.startswith(prefix)}
    return {
        "run_dir": str(each.run.root),
        "name": config.name,
        "seed": config.seed,
        "group": each.group,
        "settings": each.settings,
        "state": each.state,
        "step": last.get("step", 0),
        "steps": config.trainer.steps,
        "reward": last.get("reward"),
        "eval_step": each.eval_step,
        "eval_reward": each.evaluation.get("eval_reward"),
        "eval_reward_on": by_set,
        "eval_loss": each.evaluation.get("eval_loss"),
        "counted": each.rewards is not None,
        "differences": each.differences,
        "notes": each.notes,
    }

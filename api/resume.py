"""Continuing a run that has ended, perhaps with other settings or from an earlier step."""

from collections.abc import Sequence
from pathlib import Path

from ..cluster.plan.verdict import PLANNED_KEYS
from ..cluster.state import job_state
from ..config.errors import BadInput
from ..config.load import flatten, load_saved
from ..config.references import command_scripts, node_functions, other_models, user_file
from ..config.schema import Config, LaterJob, may_change
from ..data.store import Rows
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.attempt import AttemptRecord
from ..protocol.run.directory import Run
from ..protocol.run.submission import Ending, Submission
from ..protocol.weights.checkpoints import (
    Checkpoints,
    Lineage,
    checkpoints_by_step,
    lineage_of,
    saved_step,
    step_of,
)
from ..protocol.weights.manifest import find_damage
from ..rewards.row_check import RewardCheck
from . import preflight, trials
from .known_runs import remember
from .sources import Code, keep_private
from .submit import check_memory, enqueue, freeze

_SIZES = (
    *PLANNED_KEYS, "cluster.gpu", "cluster.partition", "cluster.constraint", "cluster.placement",
    "cluster.rollout_gpus", "cluster.backend",
)  # fmt: skip


def resume(
    run: Run, overrides: Sequence[str], from_step: int | None, refresh_code: bool
) -> Submission:
    last = run.submissions()[-1]
    state = job_state(last)
    if state.is_alive:
        doubt = f" ({state.reason})" if state.reason else ""
        raise BadInput(f"{run.root} is still {state.state}{doubt}. Stop it, or wait for it to end.")
    config = config_after(last, overrides)
    _check_changes(run, last.config, config)
    config = preflight.count_steps(config, run.facts)
    rewind = None if from_step is None else _find_checkpoint(run, from_step)
    step = saved_step(run) if from_step is None else from_step
    if config.trainer.steps < step:
        raise BadInput(f"trainer.steps={config.trainer.steps}, but the run is at step {step}")
    if state.state == "completed" and from_step is None and config.trainer.steps == step:
        raise BadInput(f"the run has completed its {step} steps. Raise trainer.steps to go on.")
    config, plan = preflight.settle(config, last.config)
    preflight.check_job(config, plan)
    _check_code(run, last, config, refresh_code)
    code = Code.find(config, run) if refresh_code else None
    template = [Path(config.cluster.template)] if config.cluster.template else []
    keep_private(run.root, [*(code.sources() if code else ()), *template])

    with as_private_as(run.root):
        submission = run.new_submission()
        try:
            copies = code.freeze(run.code(submission), run) if code else last.origin.code
            freeze(run, submission, config, plan, copies)
            if state.state != "failed" and not _changes_memory(last.config, config):
                for shortage in last.shortages():
                    submission.record_shortage(shortage)
            check_memory(run, submission, plan)
            if rewind is None:
                enqueue(submission)
        except BaseException:
            files.remove(submission.folder)
            files.remove(run.code(submission))
            raise
        run.show(submission)
        if rewind:
            _rewind(run, submission, *rewind)
    remember(run)
    return submission


def config_after(submission: Submission, overrides: Sequence[str]) -> Config:
    """For a later job of the run, which must not wait for what the first one waited for."""
    once = [name for name in ("dependency", "begin") if submission.config.cluster.sbatch.get(name)]
    dropped = [f"cluster.sbatch.{name}=null" for name in once]
    return load_saved(submission.config_path, [*dropped, *overrides])


def changed_keys(old: Config, new: Config) -> list[str]:
    before, after = flatten(old), flatten(new)
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def _changes_memory(old: Config, new: Config) -> bool:
    """Then what ran out of memory before says little of what will."""
    return any(key.startswith(_SIZES) for key in changed_keys(old, new))


def _check_changes(run: Run, old: Config, new: Config) -> None:
    for key in changed_keys(old, new):
        moves_critic = (
            key == "algorithm.baseline" and old.algorithm.has_critic != new.algorithm.has_critic
        )
        if not may_change(LaterJob.RESUME, key) or moves_critic:
            raise BadInput(f"{key} cannot change in a resume. Start a new run from RUN/export.")
    if old.environment.is_on != new.environment.is_on:
        raise BadInput(
            "an environment cannot come or go in a resume. Start a new run from RUN/export."
        )
    if new.rewards != old.rewards:
        RewardCheck(new).check_prepared(Rows(run.data, split) for split in run.facts.rows)
    preflight.check_context(new, run.facts)


def _check_code(run: Run, last: Submission, config: Config, refresh_code: bool) -> None:
    if refresh_code:
        preflight.check_function_files(config, with_transforms=False)
        unloaded = preflight.check_functions_load(config)
        preflight.warn(unloaded or trials.try_rewards(config, run.data))
        return
    before, after = (
        node_functions(c) | other_models(c) | command_scripts(c) for c in (last.config, config)
    )
    for key, reference in after.items():
        if reference not in before.values():
            file = user_file(reference) or reference
            raise BadInput(f"{key} is new to this run. Add --refresh-code to take it from {file}.")


def _find_checkpoint(run: Run, step: int) -> tuple[Lineage, str]:
    names = checkpoints_by_step(run)
    if step not in names:
        kept = ", ".join(map(str, names)) or "none"
        raise BadInput(f"--from-step {step}: there is no such checkpoint. The run keeps: {kept}.")
    if damage := find_damage(run.checkpoints / names[step]):
        raise BadInput(f"--from-step {step}: {damage}")
    return lineage_of(run, names[step]), names[step]


def _rewind(run: Run, submission: Submission, lineage: Lineage, name: str) -> None:
    """An attempt without a trainer, which only says where the next one continues."""
    note = f"rewound from step {saved_step(run)} to {step_of(name)}"
    attempt = run.new_attempt(AttemptRecord(submission.number, "rewind", step_of(name), note=note))
    assert attempt is not None
    Checkpoints(run, attempt, submission.config.checkpoint).continue_from(lineage, name)
    try:
        enqueue(submission)
    except BadInput as error:
        submission.end(Ending("failed", str(error)))
        raise BadInput(f"{error}\nThe run is {note}; resume it again.") from None

"""Continuing a run that has ended, perhaps with other settings or from an earlier step."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..cluster.plan.verdict import PLANNED_KEYS
from ..cluster.state import job_state, last_submission
from ..config.errors import BadInput
from ..config.references import command_scripts, node_functions, other_models, user_file
from ..config.schema import Config, LaterJob, may_change
from ..data.store import Rows
from ..models.checks import check_context
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.attempt import AttemptRecord
from ..protocol.run.directory import Run
from ..protocol.run.submission import Ending, Submission
from ..protocol.weights import checkpoints
from ..protocol.weights.manifest import find_damage, find_loss
from ..rewards.row_check import RewardCheck
from .kinds import login_kind
from .login_node import checks, jobs, repair, site, trials, warn
from .login_node.known_runs import remember
from .login_node.new_data import change_data
from .login_node.sources import UserCode, keep_private
from .study import provenance

# After a change to one of these keys, what ran out of memory before says little of what will.
_MEMORY_KEYS = (
    *PLANNED_KEYS, "cluster.gpu", "cluster.partition", "cluster.constraint", "cluster.placement",
    "cluster.rollout_gpus", "cluster.backend",
)  # fmt: skip
_AS_A_STAGE = "Start a new run from its weights, with model.path=RUN."


def resume(
    run: Run,
    overrides: Sequence[str] = (),
    from_step: int | None = None,
    refresh_code: bool = False,
    refresh_data: bool = False,
    job: LaterJob = LaterJob.RESUME,
) -> Submission:
    """Submit the run again, from its newest checkpoint or from that of `from_step`.

    It keeps the user's code as it was frozen, unless `refresh_code`, and likewise its data sets,
    unless `refresh_data`. As with `submit`, a local run runs while a `RunningJob` is polled.
    `job` says which keys may change. A fork also takes the files of new functions unasked.
    """
    if not run.facts.trains:
        raise BadInput(f"{run.root} only evaluates a model. To train it, start a new run.")
    repair.restore_records(run)
    # The number comes first. If another resume gets in from here on, it takes that number.
    submission, last = run.next_submission(), last_submission(run)
    if (status := job_state(last)).is_alive:
        why = f" ({status.reason})" if status.reason else ""
        advice = "Stop it, or wait for it to end" if status.is_known else "`stop --now` gives it up"
        raise BadInput(f"{run.root} is still {status.state}{why}. {advice}.")
    config = jobs.config_after(last, overrides)
    repair.ensure_inputs(run, with_code=not refresh_code)
    check_keys(last.config, config, job)
    _check_environments(last.config, config)
    rewind = None if from_step is None else _find_checkpoint(run, from_step)
    if not refresh_code and LaterJob.FORK not in job:
        _refuse_new_code(last.config, config)
    takes_code = refresh_code or bool(_new_code(last.config, config))
    copies = {} if refresh_code else _copies_that_stay(last, config)
    if takes_code:
        checks.check_function_files(run.with_copies(config, copies), with_transforms=False)

    with ExitStack() as undo:
        run, config = change_data(run, config, undo, copies, refresh_data)
        has_new_data = run.data.name != last.origin.data
        if config.all_rewards != last.config.all_rewards and not has_new_data:
            RewardCheck(config).check_prepared(Rows(run.data, split) for split in run.facts.rows)
        check_context(config, run.facts)
        config = jobs.count_steps(config, run.facts)
        _check_steps(run, config, from_step, status.state == "completed")
        config, plan = site.settle(config, last.config)
        warn(site.check_job(config, plan))
        warn(site.check_tracking(config))
        if takes_code and not has_new_data:
            runnable = run.with_copies(config, copies)
            warn(trials.load_functions(runnable) or trials.try_rewards(runnable, run.data))
        code = UserCode.find(config, run, frozen=copies) if takes_code else None
        template = [Path(config.cluster.template)] if config.cluster.template else []
        keep_private(run.root, [*(code.sources() if code else ()), *template])

        changed = jobs.changed_keys(last.config, config)
        if not has_new_data and any(key.startswith(f"{config.model.kind}.") for key in changed):
            warn(login_kind(config).check_kept_rows(run.with_copies(config, copies), run))
        changes_memory = has_new_data or any(key.startswith(_MEMORY_KEYS) for key in changed)
        with as_private_as(run.root):
            if code:
                undo.callback(files.remove, folder := run.new_code_folder(submission))
                copies |= code.freeze(folder, run)
            with jobs.publishing(run, submission, config, plan, copies) as draft:
                provenance.record(run, draft, config)
                if status.state != "failed" and not changes_memory:
                    for shortage in last.shortages():
                        draft.record_shortage(shortage)
                jobs.plan_memory(run, draft, plan)
            undo.callback(submission.withdraw)
            if rewind is None:
                jobs.enqueue(submission)
            undo.pop_all()
            run.show(submission)
            if rewind:  # it cannot be undone, so it comes after all that can
                _rewind(run, submission, *rewind)
    remember(run)
    return submission


def _check_steps(run: Run, config: Config, from_step: int | None, has_completed: bool) -> None:
    """Refuse a resume that has no step to make, or no checkpoint to make it from."""
    step = checkpoints.saved_step(run) if from_step is None else from_step
    if config.trainer.steps < step:
        raise BadInput(f"trainer.steps={config.trainer.steps}, but the run is at step {step}")
    if from_step is None:
        if has_completed and config.trainer.steps == step and repair.has_results(run):
            raise BadInput(f"the run has completed its {step} steps. Raise trainer.steps to go on.")
        if lineage := checkpoints.find_lineage(run):
            checkpoints.newest_whole(run, lineage, find_loss)  # or the job would queue in vain


def check_keys(old: Config, new: Config, job: LaterJob) -> None:
    """Refuse overrides that the run's checkpoints would not suit."""
    moves_critic = old.algorithm.has_critic != new.algorithm.has_critic
    for key in jobs.changed_keys(old, new):
        if not may_change(job, key) or (key == "algorithm.baseline" and moves_critic):
            what = "a fork" if LaterJob.FORK in job else "a resume"
            raise BadInput(f"{key} cannot change in {what}. {_AS_A_STAGE}")


def _check_environments(old: Config, new: Config) -> None:
    """The rows of a data set that stays were prepared for its environment, or for none."""
    for key, source in old.data.sources.items():
        if key not in new.data.sources or new.data.sources[key].path != source.path:
            continue
        before, after = (config.for_set(key).environment for config in (old, new))
        if (before.is_on, before.max_tokens) != (after.is_on, after.max_tokens):
            raise BadInput(f"an environment cannot come or go in a resume. {_AS_A_STAGE}")


def _new_code(old: Config, new: Config) -> dict[str, str]:
    """By key, the functions, scripts and models that only the new config names."""
    before, after = (node_functions(c) | other_models(c) | command_scripts(c) for c in (old, new))
    return {key: reference for key, reference in after.items() if reference not in before.values()}


def _copies_that_stay(last: Submission, config: Config) -> dict[str, str]:
    """A file with a function that is new to the run is taken again, and the others stay frozen."""
    taken = {user_file(each) or each for each in _new_code(last.config, config).values()}
    return {original: copy for original, copy in last.origin.code.items() if original not in taken}


def _refuse_new_code(old: Config, new: Config) -> None:
    for key, reference in _new_code(old, new).items():
        file = user_file(reference) or reference
        raise BadInput(f"{key} is new to this run. Add --refresh-code to take it from {file}.")


def _find_checkpoint(run: Run, step: int) -> tuple[checkpoints.Lineage, str]:
    """Return the history that leads to a step's checkpoint, and its name, if it is whole."""
    names = checkpoints.checkpoints_by_step(run)
    if step not in names:
        kept = ", ".join(map(str, names)) or "none"
        raise BadInput(f"--from-step {step}: there is no such checkpoint. The run keeps: {kept}.")
    if damage := find_damage(run.checkpoints / names[step]):
        raise BadInput(f"--from-step {step}: {damage}")
    return checkpoints.lineage_of(run, names[step]), names[step]


def _rewind(run: Run, submission: Submission, lineage: checkpoints.Lineage, name: str) -> None:
    """Record an attempt without a trainer, which says where the next continues. Then queue."""
    step = checkpoints.step_of(name)
    note = f"rewound from step {checkpoints.saved_step(run)} to {step}"
    attempt = run.new_attempt(AttemptRecord(submission.number, "rewind", step, note=note))
    assert attempt is not None
    checkpoints.Checkpoints(run, attempt, submission.config.checkpoint).continue_from(lineage, name)
    try:
        jobs.enqueue(submission)
    except BadInput as error:
        submission.end(Ending("failed", str(error)))
        raise BadInput(f"{error}\nThe run is {note}; resume it again.") from None

"""Branching a run at one of its steps: a copy up to there, and a resume that may change more."""

from collections.abc import Sequence
from pathlib import Path

from ...cluster.state import last_submission
from ...config.errors import BadInput
from ...config.presets import other_preset
from ...config.reading.interpolation import escape
from ...config.schema import Config, LaterJob
from ...protocol.run.directory import Run
from ...protocol.run.stages import require_weights
from ...protocol.run.submission import Submission
from ...protocol.weights.checkpoints import CheckpointGone
from ...tracking.comparison.settings import config_settings
from ...tracking.forking import ForkPoint
from ..login_node import checks, jobs, warn
from ..login_node.side_jobs import choose_checkpoints
from ..login_node.sources import note_slow_copy
from ..new_run import creating
from ..resume import check_keys, resume

_JOB = LaterJob.RESUME | LaterJob.FORK
_TRIES = 5


def fork(
    parent: Run,
    run_dir: Path,
    overrides: Sequence[str] = (),
    step: int | None = None,
    refresh_code: bool = False,
    refresh_data: bool = False,
) -> tuple[Run, Submission]:
    """Start a run in `run_dir` from the parent's checkpoint of `step`, by default its newest.

    Step 0 needs no checkpoint, and repeats the parent from its frozen inputs. The parent is only
    read, and may be running. As with `submit`, an error leaves nothing behind, and a local run
    runs while a `RunningJob` is polled. The last two arguments are `resume`'s.
    """
    run = Run(run_dir)
    checks.check_run_dir(run)
    if run.root.resolve().is_relative_to(parent.root.resolve()):
        raise BadInput(f"{run.root} is within the run that it forks. Choose another folder.")
    require_weights(parent)
    for _ in range(_TRIES):
        checkpoint = _choose(parent, step)
        try:
            point = ForkPoint(parent, checkpoint)
            saved = point.submission.config
            given = [*_names(run, saved), *other_preset(saved, overrides), *overrides]
            config = jobs.config_after(point.submission, given)
            _check(point, config)  # now, since copying to another filesystem takes long
            doubts = _doubts(point, config)
            with creating(run, [parent.root]):
                note_slow_copy("parent", point.large_files(), run)
                point.copy_to(run)
                submission = resume(run, given, None, refresh_code, refresh_data, _JOB)
        except CheckpointGone as error:
            if _choose(parent, step) == checkpoint:
                raise BadInput(f"cannot fork {parent.root}: {error}") from None
        else:
            warn(doubts)
            return run, submission
    raise BadInput(
        f"{parent.root} prunes its checkpoints faster than they can be copied. Fork onto its "
        "filesystem, or name a --step that checkpoint.keep_every_steps keeps."
    )


def _choose(parent: Run, step: int | None) -> str | None:
    (name,) = choose_checkpoints(parent, "last" if step is None else str(step), "--step").values()
    return name


def _names(run: Run, saved: Config) -> list[str]:
    """A fork is called as its folder, and a tracker shows it beside its parent."""
    names = {"name": run.root.name, "tracking.experiment": saved.tracking.experiment or saved.name}
    return [f"{key}={escape(name)}" for key, name in names.items()]


def _check(point: ForkPoint, config: Config) -> None:
    old, new = point.submission.config.algorithm, config.algorithm
    # DDRL's rows are stored with their examples, and those of other methods with rollouts without.
    if old.name != new.name and (old.is_offline or new.is_offline or new.name == "ddrl"):
        raise BadInput(
            f"a fork cannot go from {old.name} to {new.name}. Start a new run with "
            f"model.path={point.run.root}."
        )
    check_keys(point.submission.config, config, _JOB)
    if config.trainer.epochs is None and config.trainer.steps <= point.step:
        raise BadInput(
            f"trainer.steps={config.trainer.steps} leaves nothing to train after step "
            f"{point.step}. Raise it, or choose an earlier --step."
        )


def _doubts(point: ForkPoint, config: Config) -> list[str]:
    """Return a warning for what the fork inherits, or does not, against what one may expect."""
    saved, last, doubts = point.submission.config, last_submission(point.run), []
    later = set(jobs.changed_keys(saved, last.config)) - set(jobs.changed_keys(saved, config))
    changed = sorted(later & {"seed", *config_settings(last.config)})
    for part in ("code", "data"):
        if getattr(last.origin, part) != getattr(point.submission.origin, part):
            changed.append(f"its {part}")
    if changed:
        doubts.append(
            f"the parent later changed {', '.join(changed)}. The fork begins as the parent went "
            f"on from step {point.step}."
        )
    if config.checkpoint.hook and config.checkpoint.hook == saved.checkpoint.hook:
        doubts.append(
            "the fork has its parent's checkpoint.hook, which must not overwrite what the parent "
            "has sent. checkpoint.hook=null turns it off."
        )
    return doubts

"""What all jobs of a run share, the first and the later ones: their configs, and being queued."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction

from ...cluster.backends import backend_for
from ...cluster.hardware import expected_hardware
from ...cluster.needs import job_needs
from ...cluster.plan.placement import Plan
from ...cluster.stages import check_can_wait
from ...cluster.state import dequeue
from ...config.errors import BadInput
from ...config.load import flatten, load_saved
from ...config.schema import Config
from ...protocol import files
from ...protocol.run.directory import Facts, Run
from ...protocol.run.stages import ParentWeights
from ...protocol.run.submission import Origin, Submission, this_process
from . import log


class Overtaken(BadInput):
    """Another command has published a job in the place that this one was writing for."""


def config_after(submission: Submission, overrides: Sequence[str]) -> Config:
    """Load the config for a later job, which must not wait for what the first one waited for."""
    once = [name for name in ("dependency", "begin") if submission.config.cluster.sbatch.get(name)]
    dropped = [f"cluster.sbatch.{name}=null" for name in once]
    return load_saved(submission.config_path, [*dropped, *overrides])


def changed_keys(old: Config, new: Config) -> list[str]:
    before, after = flatten(old), flatten(new)
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def count_steps(config: Config, facts: Facts) -> Config:
    """Return the config with `trainer.epochs` turned into `trainer.steps`."""
    trainer = config.trainer
    if trainer.epochs is None:
        return config
    prompts = Fraction(str(trainer.epochs)) * facts.rows["train"]
    steps = {"trainer.steps": math.ceil(prompts / trainer.prompts_per_step)}
    config = config.with_values(steps | {"trainer.epochs": None})
    return config.with_derived(steps) if "trainer.steps" in config.derived else config


@contextmanager
def publishing(
    run: Run,
    submission: Submission,
    config: Config,
    plan: Plan,
    code: dict[str, str],
    extra: int | None = None,
) -> Iterator[Submission]:
    """Draft a submission's main job, or an `extra` node's, and publish it after the block.

    `code` gives the frozen copy of each of the user's files, as `UserCode.freeze` returns them.
    """
    job, config = submission.job(extra), config.with_values({"run_dir": str(run.root)})
    if awaited := extra is None and ParentWeights.to_come(config, run):
        check_can_wait(config, awaited)
        log.info(f"The run waits for {awaited.run.root}.")
    draft = job.draft()
    try:
        if awaited:
            draft.mark("waits", "parent")
            if awaited.step is None:
                draft.mark("waits", "completion")
        script = backend_for(config).stage(config, plan, run, submission, extra, draft.folder)
        place = str(job.folder), draft.folder.name
        origin = Origin(*this_process(), os.getcwd(), code, *place, *run.data_record)
        draft.freeze(config, origin, script)
        yield draft
        if not job.publish(draft):
            raise Overtaken(f"another command has just resumed {run.root}")
    finally:
        files.remove(draft.folder)


def plan_memory(run: Run, job: Submission, plan: Plan) -> None:
    """Record the memory plan of a later job that is frozen, or refuse it if none fits."""
    if ParentWeights.awaited_by(run):
        return  # its nodes plan once they have the weights
    needs = job_needs(run.with_frozen_code(job), run.facts, plan, run.model)
    hardware = expected_hardware(job.config, plan)
    if memory := needs.judge(hardware, job.shortages(), is_new_run=False).enforce():
        job.record_memory_plan(memory)


def enqueue(job: Submission) -> None:
    """Hand a published job to its back end. If that fails, no job is left in the queue."""
    backend = backend_for(job.config)
    try:
        backend.submit(job)
        if job.stop_request() or job.ending():  # from a command that found no job to cancel yet
            dequeue(job)
    except BaseException:
        # Slurm may have taken it before a timeout or Ctrl-C. One that stays ends as it starts.
        with suppress(BadInput, OSError):
            if found := backend.find(job):
                backend.cancel(found)
        raise

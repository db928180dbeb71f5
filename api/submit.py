"""Creating a run: check, freeze, and hand it to a backend."""

import os
import tempfile
from pathlib import Path

from ..cluster.backends import backend_for
from ..cluster.backends.slurm.script import render
from ..cluster.hardware import expected_hardware
from ..cluster.plan.placement import Plan
from ..cluster.plan.verdict import judge
from ..cluster.plan.workload import Workload
from ..config.errors import BadInput
from ..config.schema import Config
from ..data.store import Summary
from ..models.checks import describe_as_scorer
from ..models.files import freeze_model
from ..protocol import files
from ..protocol.run.access import as_private_as, find_barriers
from ..protocol.run.directory import Run
from ..protocol.run.submission import Origin, Submission, this_process
from . import preflight, trials
from .known_runs import remember
from .sources import Code, data_sources, keep_private, model_sources


def dry_run(config: Config) -> str:
    config, plan = preflight.settle(config)
    run = Run(Path(config.run_dir or ""))
    preflight.check_run_dir(run)
    preflight.check_files(config)
    return render(config, plan, run, run.submission(1))


def create_run(config: Config, config_file: Path | None = None) -> tuple[Run, Submission]:
    """A Slurm run is queued when this returns. A local one is left for the caller to run."""
    config, plan = preflight.settle(config)
    run = Run(Path(config.run_dir or ""))
    dry_run(config)
    preflight.check_job(config, plan)
    preflight.warn(unloaded := preflight.check_functions_load(config))
    with tempfile.TemporaryDirectory() as prepared:
        model, facts, _, config = preflight.prepare_model_and_data(config, Path(prepared))
        preflight.warn(Summary.read(Path(prepared)).warnings)
        config = preflight.count_steps(config, facts)
        work = Workload.read(config, facts, plan, model)
        memory = judge(work, expected_hardware(config, plan)).enforce()
        preflight.warn(trials.weigh_disk(work, trials.bytes_in(Path(prepared)), run.root))
        if not unloaded:
            preflight.warn(trials.try_rewards(config, Path(prepared)))
        code, data = Code.find(config, run), list(data_sources(config, Path(prepared), run))
        sources = [*data, *code.sources(), *model_sources(config.model.path, model)]
        sources += map(Path, filter(None, [config_file, config.cluster.template]))
        created = _create_folder(run, sources)
        if config.tracking.send_samples is None and find_barriers(run.root, data):
            # We cannot tell who reads the server.
            config = config.with_values({"tracking.send_samples": False})
        try:
            with as_private_as(run.root):
                files.copy_contents(Path(prepared), run.data)
                freeze_model(model, run.model)
                if config.algorithm.name == "reward_model":
                    describe_as_scorer(run.model, facts.stop_token_ids)
                run.seal(facts)
                submission = run.new_submission()
                freeze(run, submission, config, plan, code.freeze(run.code(submission), run))
                if memory:
                    submission.record_memory_plan(memory)
                enqueue(submission)
        except BaseException:
            _undo(run, created)
            raise
    run.show(submission)
    remember(run)
    return run, submission


def freeze(
    run: Run,
    submission: Submission,
    config: Config,
    plan: Plan,
    code: dict[str, str],
    extra: int | None = None,
) -> None:
    script = backend_for(config).stage(config, plan, run, submission, extra)
    submission.job(extra).freeze(config, Origin(*this_process(), os.getcwd(), code), script)


def check_memory(run: Run, job: Submission, plan: Plan) -> None:
    """For a later job of a run, once it is frozen: refuse it if it cannot fit."""
    work = Workload.read(run.with_frozen_code(job), run.facts, plan, run.model)
    hardware = expected_hardware(job.config, plan)
    if memory := judge(work, hardware, job.shortages(), is_new_run=False).enforce():
        job.record_memory_plan(memory)


def enqueue(job: Submission) -> None:
    backend_for(job.config).submit(job)


def _create_folder(run: Run, sources: list[Path]) -> list[Path]:
    """It is closed before anything is in it. Returns the folders that are new."""
    created = [folder for folder in (run.root, *run.root.parents) if not folder.exists()]
    try:
        run.root.mkdir(parents=True, exist_ok=True)
        keep_private(run.root, sources)
        with as_private_as(run.root):
            run.create()
    except OSError as error:
        raise BadInput(f"run_dir: cannot create {run.root}: {error.strerror}") from None
    return created


def _undo(run: Run, created: list[Path]) -> None:
    """The folder was empty or missing before, so all in it is ours."""
    for path in run.root.iterdir():
        files.remove(path)
    for folder in created:
        if not any(folder.iterdir()):
            folder.rmdir()

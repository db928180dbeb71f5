"""Starting a new run: check it, freeze it into its directory, and hand it to a back end."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..cluster.backends import backend_for
from ..cluster.backends.slurm.script import render
from ..cluster.plan.placement import Plan
from ..config.errors import BadInput
from ..config.schema import Config
from ..protocol import files
from ..protocol.run.access import as_private_as, find_barriers
from ..protocol.run.directory import Run
from ..protocol.run.memory import MemoryPlan
from ..protocol.run.submission import Submission
from .login_node import checks, jobs, site, warn
from .login_node.draft import Draft, draft_run
from .login_node.known_runs import remember
from .login_node.sources import (
    UserCode,
    adapter_sources,
    data_sources,
    freeze_rows,
    freeze_run_model,
    keep_private,
    model_sources,
)
from .study import provenance


def submit(config: Config, config_file: Path | None = None) -> tuple[Run, Submission]:
    """Create a run, or raise BadInput and leave nothing behind.

    A Slurm run is queued when this returns. A local one runs while a `RunningJob` is polled.
    The run directory is as private as all that it is made from, `config_file` included.
    """
    dry_run(config)
    config, plan = site.settle(config)
    run = Run(Path(config.run_dir or ""))
    warn(site.check_job(config, plan))
    warn(site.check_tracking(config))
    with draft_run(config, plan) as (draft, warnings):
        warn(warnings)
        memory = draft.verdict.enforce()
        warn(draft.check_disk(run.root))
        with freezing(run, draft, plan, config_file, memory) as submission:
            jobs.enqueue(submission)
    run.show(submission)
    remember(run)
    return run, submission


def dry_run(config: Config) -> str:
    """Make the quick checks and return the batch script. Nothing is created or downloaded."""
    config, plan = site.settle(config)
    run = Run(Path(config.run_dir or ""))
    checks.check_run_dir(run)
    checks.check_files(config)
    return render(config, plan, run, run.submission(1))


def would_queue(config: Config) -> bool:
    """Whether `submit` would hand the run to a scheduler, and not leave it to the caller."""
    return not backend_for(config).runs_here


@contextmanager
def freezing(
    run: Run, draft: Draft, plan: Plan, config_file: Path | None, memory: MemoryPlan | None = None
) -> Iterator[Submission]:
    """Create the run with its first submission, and remove it again if the block fails."""
    config, prepared = draft.config, draft.prepared
    code, data = UserCode.find(config, run), list(data_sources(config, prepared.rows, run))
    original = prepared.original or prepared.model
    sources = [*data, *code.sources(), *model_sources(config.model.path, original)]
    sources += adapter_sources(config.lora.path, prepared.adapter)
    sources += map(Path, filter(None, [config_file, config.cluster.template]))
    with creating(run, sources):
        if config.tracking.send_samples is None and find_barriers(run.root, data):
            # The data is private, and we cannot tell who reads the server.
            config = config.with_values({"tracking.send_samples": False})
        rows = freeze_rows(prepared.rows, run.data, run)
        model = freeze_run_model(run, config, prepared, draft.parent)
        run.seal(prepared.facts, model, rows)
        if draft.parent:
            draft.parent.record_in(run)
        submission = run.submission(1)
        copies = code.freeze(run.code(submission), run)
        with jobs.publishing(run, submission, config, plan, copies) as job:
            provenance.record(run, job, config, config_file)
            if memory:
                job.record_memory_plan(memory)
        yield submission


@contextmanager
def creating(run: Run, sources: list[Path]) -> Iterator[None]:
    """Create a run directory that is as private as `sources`, and remove it if the block fails."""
    created = _create_folder(run, sources)
    try:
        with as_private_as(run.root):
            yield
    except BaseException:
        _undo(run, created)
        raise


def _create_folder(run: Run, sources: list[Path]) -> list[Path]:
    """Make the run directory, private before anything is in it. Returns the new folders."""
    checks.check_run_dir(run)  # again, since preparing the data can take long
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
    # `attempts` keeps other commands out, so it goes last.
    for path in sorted(run.root.iterdir(), key=lambda path: path.name == "attempts"):
        files.remove(path)
    for folder in created:
        with suppress(OSError):  # it holds another run by now
            folder.rmdir()

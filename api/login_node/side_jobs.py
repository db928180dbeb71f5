"""What `evaluate` and `export` share: a job with a task for each of some checkpoints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ...cluster.backends import backend_for
from ...cluster.backends.base import JobStatus, TaskSet
from ...cluster.hardware import expected_hardware
from ...cluster.needs import job_needs
from ...cluster.plan.memory import Hardware
from ...cluster.plan.placement import make_extra_plan, make_plan
from ...cluster.side_jobs.job import SideJob, for_side_job
from ...cluster.state import last_submission
from ...config import schema
from ...config.errors import BadInput
from ...config.kinds import foreign_keys
from ...config.load import load_saved
from ...config.schema import Config, LaterJob
from ...protocol import files
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from ...protocol.run.inventory import refusal
from ...protocol.run.parts import is_weights
from ...protocol.run.side import Kind, SideFolder
from ...protocol.run.stages import require_weights
from ...protocol.weights import checkpoints
from ...protocol.weights.manifest import find_loss
from ..kinds import login_kind
from . import jobs, log, repair, site, warn

# One engine has the GPU to itself, and no checkpoint is saved.
_ALONE = (
    "rollout.workers_per_gpu=1", "rollout.gpu_memory=null", "checkpoint.hook=null",
    "checkpoint.keep_best=false",
)  # fmt: skip


def configure(run: Run, job: LaterJob, overrides: Sequence[str]) -> tuple[Config, set[str]]:
    """Return the side job's config, and the keys that the user gave."""
    require_weights(run)
    last = last_submission(run)
    # Planning a worker reads the model. An export finds out later whether it needs the tensors.
    repair.ensure_model(run, unless=lambda path: job is LaterJob.EXPORT and is_weights(path))
    usual = load_saved(last.config_path, for_side_job(_ALONE), trains=False)
    config = load_saved(last.config_path, for_side_job([*_ALONE, *overrides]), trains=False)
    changed = jobs.changed_keys(usual, config)
    for key in changed:
        if not schema.may_change(job, key):
            foreign = tuple(f"{each}." for each in foreign_keys(config))
            free = ", ".join(
                k for k in schema.changeable_keys(job) if not f"{k}.".startswith(foreign)
            )
            raise BadInput(f"{key} has no meaning here. These do: {free}.")
    given = {*changed, *(override.partition("=")[0] for override in overrides)}
    config = site.settle_backend(config, last.config)
    if make_plan(last.config).worker_span > 1 and "rollout.tensor_parallel" not in given:
        config = config.with_values({"rollout.tensor_parallel": None})  # a side job has one node
    if "cluster.gpus_per_node" not in given:
        needs_gpus = job is LaterJob.EVAL and make_plan(last.config).gpus_per_node > 0
        gpus = _gpus_of_a_worker(run, config) if needs_gpus else 0
        config = config.with_values({"cluster.gpus_per_node": gpus})
    if not config.cluster.gpus_per_node and "rollout.tensor_parallel" not in given:
        config = config.with_values(
            {"rollout.tensor_parallel": 1, "rollout.expert_parallel": False}
        )
    backend = backend_for(config)
    backend.gpus_per_node(config, nodes=1)  # it refuses more than there are
    warn(backend.check(config))
    unused = sorted(given & {"cluster.partition", "cluster.account", "cluster.time"})
    if unused and backend.runs_here:
        log.warning(f"a local job ignores {', '.join(unused)}. Add cluster.backend=slurm.")
    return config, given


def for_generating(config: Config) -> Config:
    """Drop all that concerns training. Any adapter is merged as the weights are read."""
    return replace(login_kind(config).without_method(config), lora=schema.Lora())


def _gpus_of_a_worker(run: Run, config: Config) -> int:
    """The fewest on which the model fits. GPUs of unknown size are taken to be like the run's."""
    if config.rollout.tensor_parallel:
        return config.rollout.tensor_parallel
    ran_with = run.memory_plan(run.submissions()[-1])
    like_the_runs = Hardware(ran_with.gpu_bytes if ran_with else None)
    for gpus in (1, 2, 4, 8):
        trial = for_generating(config).with_values({"cluster.gpus_per_node": gpus})
        trial = trial.with_values({"rewards": [], "eval.rewards": []}).evaluation
        placement = make_extra_plan(trial)
        hardware = expected_hardware(trial, placement) or like_the_runs
        if job_needs(trial, run.facts, placement, run.model).plans(hardware):
            return gpus
    return 1  # the verdict will say what is wrong


def choose_checkpoints(run: Run, steps: str, flag: str) -> dict[int, str | None]:
    """Name the checkpoint of each step in a list such as `0,40,last`, which `flag` gave.

    Step 0 has None, since it is the model that the run began with.
    """
    kept = checkpoints.checkpoints_by_step(run)
    chosen: dict[int, str | None] = {}
    for word in map(str.strip, steps.split(",")):
        if word in ("all", "last"):
            if not (lineage := checkpoints.find_lineage(run)) or not lineage.checkpoints:
                raise BadInput(f"the run has no checkpoint yet. {flag} 0 is its first model.")
            *older, newest = lineage.checkpoints
            names = [*(name for name in older if name in kept.values()), newest]
            chosen |= {checkpoints.step_of(n): n for n in (names if word == "all" else names[-1:])}
        elif word.isdecimal() and int(word) in (0, *kept):
            chosen[int(word)] = kept.get(int(word))
        elif word in checkpoints.sealed_checkpoints(run):
            chosen[checkpoints.step_of(word)] = word
        else:
            listed = ", ".join(map(str, [0, *kept]))
            raise BadInput(f"{flag}: there is no checkpoint {word!r}. The run keeps: {listed}.")
    return dict(sorted(chosen.items()))


def hold_checkpoints(side: SideFolder, steps: str, flag: str) -> None:
    """Link the chosen checkpoints into the job's folder, where pruning does not reach them."""
    tried = None
    # A live run may prune one between the choice and the links, and then the next choice differs.
    # The same choice twice means that a checkpoint is damaged.
    while (names := list(choose_checkpoints(side.run, steps, flag).values())) != tried:
        if side.hold(names):
            return
        tried = names
    losses = (find_loss(side.run.checkpoints / name) for name in names if name)
    raise refusal(side.run.root, [*filter(None, losses)])


@contextmanager
def new_folder(run: Run, kind: Kind, elsewhere: Path | None = None) -> Iterator[SideFolder]:
    """Create a side job's folder. It is removed again if the block fails before the launch.

    It goes into the folder `elsewhere`, if there is one, when the run's own disk has no room.
    """
    for earlier in (*SideFolder.all(run, "evals"), *SideFolder.all(run, "exports")):
        if earlier.job.is_holding():
            with suppress(files.Damaged):  # then it is not known to have ended
                task_statuses(earlier)  # it releases what killed tasks still hold
    with as_private_as(run.root):
        elsewhere = elsewhere if elsewhere and not run.has_room() else None
        try:
            side = SideFolder.create(run, kind, elsewhere)
        except OSError as error:
            raise BadInput(f"cannot write to {elsewhere or run.root}: {error.strerror}") from None
        try:
            yield side
        except BaseException:
            if not side.job.launch():
                files.remove(side.folder)
            else:  # Ctrl-C on the local back end. What is scored already stays.
                for index in range(len(side.steps)):
                    side.job.release(index)
            raise


def launch(side: SideFolder, config: Config, task: str, shared: list[Path], *more: object) -> None:
    """Run `cluster/side_jobs/TASK_task.py` for each held checkpoint, with `more` arguments.

    `shared` are the folders that a container must see.
    """
    side.freeze(config)
    steps, label = ", ".join(map(str, side.steps)), "Steps" if len(side.steps) > 1 else "Step"
    log.info(f"{label} {steps}. Logs: {side.job.log('*')}")
    cwd = Path(side.run.submissions()[-1].origin.cwd)  # where the rewards are used to working
    module = f"cluster.side_jobs.{task}_task"
    arguments = [[side.folder, index, *more] for index in range(len(side.steps))]
    tasks = TaskSet(f"{config.name}-{task}", side.folder, module, arguments, cwd, shared)
    backend_for(config).run_tasks(config, tasks)


def task_statuses(side: SideFolder, wait: bool = False) -> list[JobStatus]:
    """Return how each task stands, with `wait` once all have ended.

    It releases the checkpoints of those that have ended, which a killed task cannot do itself.
    """
    job = SideJob(side.folder)
    tasks = job.wait(_log_progress) if wait and job.job_id else job.wait() if wait else job.tasks()
    for index, task in enumerate(tasks):
        if not task.is_alive:
            side.job.release(index)
    return tasks


def _log_progress(tasks: list[JobStatus]) -> None:
    counts = Counter(f"{t.state} ({t.reason})" if t.reason else t.state for t in tasks)
    log.info(", ".join(f"{count} {state}" for state, count in counts.items()))

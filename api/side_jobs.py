"""Starting `eval` and `export`: check, freeze, hold the checkpoints, and hand over."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cluster.backends import backend_for
from ..cluster.backends.base import TaskSet
from ..cluster.containers.entry import shared_folders
from ..cluster.hardware import expected_hardware
from ..cluster.plan.memory import Hardware, plans
from ..cluster.plan.placement import make_extra_plan, make_plan
from ..cluster.plan.verdict import judge
from ..cluster.plan.workload import Workload
from ..cluster.side_jobs.job import SideJob, for_side_job
from ..config.errors import BadInput, Fatal
from ..config.load import load_saved
from ..config.references import frozen_references
from ..config.schema import (
    Algorithm,
    Config,
    Critic,
    Distill,
    Environment,
    LaterJob,
    Lora,
    Reward,
    changeable_keys,
    may_change,
)
from ..data.preparation.splits import HELD_OUT
from ..data.store import Rows, Summary
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Facts, Run
from ..protocol.run.side import Kind, Order, SideFolder
from ..protocol.weights.checkpoints import (
    checkpoints_by_step,
    find_lineage,
    sealed_checkpoints,
    step_of,
)
from ..rewards.row_check import RewardCheck
from ..tracking.passing import deciding_rewards
from . import preflight
from .resume import changed_keys
from .sources import Code, data_sources, keep_private

# One engine has the GPU to itself, and no checkpoint is saved.
_ALONE = (
    "rollout.workers_per_gpu=1", "rollout.gpu_memory=null", "checkpoint.hook=null",
    "checkpoint.keep_best=false",
)  # fmt: skip
_STAGING = ".slurmrl-export-"

Announce = Callable[[SideFolder], None]
"""Called once all is checked, just before the job is submitted or runs."""


def start_evaluation(
    run: Run,
    overrides: Sequence[str],
    steps: str,
    samples: int,
    ks: list[int],
    threshold: float | None,
    announce: Announce,
) -> SideFolder:
    config, given = _configure(run, "evals", overrides)
    if config.algorithm.name == "reward_model":
        raise BadInput("a reward model generates nothing. Its eval_accuracy is in `metrics`.")
    if not config.has_rewards:
        raise BadInput("the run has no rewards. Name some, as in 'rewards=[math]'")
    was_offline = config.algorithm.is_offline
    if was_offline:  # as prompts, other rows would be held out than in its training
        config = config.with_values({"data.eval_fraction": 0.0})
    # It only generates, and any adapter is merged as the weights are read.
    config = replace(config, algorithm=Algorithm(), critic=Critic(), distill=Distill(), lora=Lora())
    group_size = max(2, config.rollout.group_size)
    config = config.with_values({"trainer.lr_scales": {}, "rollout.group_size": group_size})
    if not config.data.evaluates:
        raise BadInput("the run has no data.eval. Name the prompts: data.eval=FILE")
    if samples == 1 and "rollout.temperature" in given:
        raise BadInput("a single sample is greedy. For rollout.temperature, add --samples N.")
    _choose(run, steps, "--steps")
    known = set(map(_origin, run.submissions()[-1].config.rewards))
    new_rewards = [reward for reward in config.rewards if _origin(reward) not in known]
    # The run's own environment is frozen with it.
    new = replace(config, rewards=new_rewards, environment=Environment())
    preflight.check_function_files(new, with_transforms=False)
    preflight.warn(preflight.check_functions_load(new))
    preflight.warn(preflight.check_engine(config, make_extra_plan(config)))
    code = Code.find(new, run)
    with _new_folder(run, "evals") as side, ExitStack() as stack:
        keep_private(side.folder, code.sources())
        facts = run.facts
        if was_offline or any(key.startswith("data") for key in given):
            if config.data.eval and any(key.startswith("data.eval") for key in given):
                config = config.with_values({"data.eval_fraction": 0.0})
            facts = _prepare(config, side)
        elif any(key.startswith("rewards") for key in given):
            RewardCheck(config).check_prepared([Rows(run.data, "eval")], all_used=False)
        stack.enter_context(as_private_as(side.folder))
        preflight.check_context(config, facts)
        temperature = config.rollout.temperature if samples > 1 else 0.0
        sizes = (facts.rows["eval"], facts.longest_prompt, samples)
        paths = [source.path for source in config.data.eval]
        data = ", ".join(paths + [HELD_OUT] * bool(config.data.eval_fraction))
        passing = (1.0, deciding_rewards(config)) if threshold is None else (threshold, None)
        side.record_order(Order(data, *sizes, temperature, ks, *passing))
        shared = shared_folders(config, run)
        config = _use_copies(config, new, code.freeze(side.code, run), run)
        placement = make_extra_plan(config)
        work = Workload.read(config, facts, placement, run.model)
        judge(work, expected_hardware(config, placement), is_new_run=False).enforce()
        _start(side, config, "eval", _hold(side, steps, "--steps"), [], shared, announce)
    return side


def start_export(
    run: Run, overrides: Sequence[str], step: str, out: Path, merge: bool, announce: Announce
) -> SideFolder:
    config, _ = _configure(run, "exports", overrides)
    if len(_choose(run, step, "--step")) > 1:
        raise BadInput(f"--step takes one step, not {step!r}")
    own = (run.model, run.data, run.weights, run.checkpoints, run.requests, run.export)
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in own):
        raise BadInput(f"{out} belongs to the run itself. Choose another folder.")
    if os.path.lexists(out) and (not out.is_dir() or files.list_names(out)):
        raise BadInput(f"{out} exists, and is not an empty folder")
    created = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    earlier = list(out.glob(f"{_STAGING}*"))
    staging = out / f"{_STAGING}{secrets.token_hex(4)}"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from None
    try:
        keep_private(out, [run.root])
        with _new_folder(run, "exports") as side, as_private_as(out):
            held, shared = _hold(side, step, "--step"), [run.root, out]
            _start(side, config, "export", held, [staging, merge], shared, announce)
    except BaseException:
        files.remove(staging)
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise
    for folder in earlier:
        files.remove(folder)
    return side


def release_checkpoints(run: Run) -> None:
    """Those of tasks that were cancelled or killed. The others release their own."""
    for side in (*SideFolder.all(run, "evals"), *SideFolder.all(run, "exports")):
        if side.job.is_holding():
            for index, task in enumerate(SideJob(side.folder).tasks()):
                if not task.is_alive:
                    side.job.release(index)


def _configure(run: Run, kind: Kind, overrides: Sequence[str]) -> tuple[Config, set[str]]:
    """The job's config, and the keys that the user gave."""
    last = run.submissions()[-1]
    usual = load_saved(last.config_path, for_side_job(_ALONE))
    config = load_saved(last.config_path, for_side_job([*_ALONE, *overrides]))
    changed = changed_keys(usual, config)
    job = LaterJob.EVAL if kind == "evals" else LaterJob.EXPORT
    for key in changed:
        if not may_change(job, key):
            free = ", ".join(changeable_keys(job))
            raise BadInput(f"{key} has no meaning here. These do: {free}.")
    given = {*changed, *(override.partition("=")[0] for override in overrides)}
    config = preflight.settle_site(config, last.config)
    if "cluster.gpus_per_node" not in given:
        needs_gpus = kind == "evals" and make_plan(last.config).gpus_per_node > 0
        gpus = _gpus_of_a_worker(run, config) if needs_gpus else 0
        config = config.with_values({"cluster.gpus_per_node": gpus})
    cluster = config.cluster
    if not cluster.gpus_per_node and "rollout.tensor_parallel" not in given:
        config = config.with_values({"rollout.tensor_parallel": 1})
    backend = backend_for(config)
    backend.gpus_per_node(config, nodes=1)  # it refuses more than there are
    preflight.warn(backend.check(config))
    unused = sorted(given & {"cluster.partition", "cluster.account", "cluster.time"})
    if unused and backend.runs_here:
        preflight.warn([f"a local job ignores {', '.join(unused)}. Add cluster.backend=slurm."])
    return config, given


def _gpus_of_a_worker(run: Run, config: Config) -> int:
    """The fewest on which the model fits. GPUs of unknown size are taken to be like the run's."""
    if config.rollout.tensor_parallel:
        return config.rollout.tensor_parallel
    trial = replace(config, rewards=[], distill=Distill(), lora=Lora(), algorithm=Algorithm())
    ran_with = run.memory_plan(run.submissions()[-1])
    like_the_runs = Hardware(ran_with.gpu_bytes if ran_with else None)
    for gpus in (1, 2, 4, 8):
        trial = trial.with_values({"cluster.gpus_per_node": gpus})
        placement = make_extra_plan(trial)
        hardware = expected_hardware(trial, placement) or like_the_runs
        if plans(Workload.read(trial, run.facts, placement, run.model), hardware):
            return gpus
    return 1  # the verdict will say what is wrong


def _choose(run: Run, steps: str, flag: str) -> dict[int, str | None]:
    """Each step's checkpoint. Step 0 has none: it is the model that the run began with."""
    kept = checkpoints_by_step(run)
    chosen: dict[int, str | None] = {}
    for word in map(str.strip, steps.split(",")):
        if word in ("all", "last"):
            if not (lineage := find_lineage(run)) or not kept:
                raise BadInput(f"the run has no checkpoint yet. {flag} 0 is its first model.")
            names = [name for name in lineage.checkpoints if name in kept.values()]
            chosen |= {step_of(name): name for name in (names if word == "all" else names[-1:])}
        elif word.isdecimal() and int(word) in (0, *kept):
            chosen[int(word)] = kept.get(int(word))
        elif word in sealed_checkpoints(run):
            chosen[step_of(word)] = word
        else:
            listed = ", ".join(map(str, [0, *kept]))
            raise BadInput(f"{flag}: there is no checkpoint {word!r}. The run keeps: {listed}.")
    return dict(sorted(chosen.items()))


def _hold(side: SideFolder, steps: str, flag: str) -> int:
    """Returns how many. A live run may prune one between the choice and the links."""
    for _ in range(5):
        chosen = _choose(side.run, steps, flag)
        if side.hold(list(chosen.values())):
            return len(chosen)
    raise Fatal("the run prunes its checkpoints faster than they can be held")


@contextmanager
def _new_folder(run: Run, kind: Kind) -> Iterator[SideFolder]:
    release_checkpoints(run)
    try:
        with as_private_as(run.root):
            side = SideFolder.create(run, kind)
    except OSError as error:
        raise BadInput(f"cannot write to {run.root}: {error.strerror}") from None
    try:
        with as_private_as(run.root):
            yield side
    except BaseException:
        if not side.job.launch():
            files.remove(side.folder)
        else:  # Ctrl-C on the local backend. What is scored already stays.
            for index in range(len(side.steps)):
                side.job.release(index)
        raise


def _start(
    side: SideFolder,
    config: Config,
    command: str,
    tasks: int,
    more: list[Any],
    shared: list[Path],
    announce: Announce,
) -> None:
    side.freeze(config)
    announce(side)
    cwd = Path(side.run.submissions()[-1].origin.cwd)  # where the rewards are used to working
    name, module = f"{config.name}-{command}", f"cluster.side_jobs.{command}_task"
    arguments = [[side.folder, index, *more] for index in range(tasks)]
    backend_for(config).run_tasks(
        config, TaskSet(name, side.folder, module, arguments, cwd, shared)
    )


def _origin(reward: Reward) -> str:
    return reward.args.get("path", "") if reward.fn == "reward_model" else reward.fn


def _use_copies(config: Config, new: Config, copies: dict[str, str], run: Run) -> Config:
    """Point `config` at frozen code: what `new` has at its `copies`, and the rest at the run's."""
    fresh, kept = frozen_references(new).values(), run.submissions()[-1].origin.code
    for key, reference in frozen_references(config).items():
        copy = run.frozen(reference, copies if reference in fresh else kept)
        config = config.with_values({key: copy})
    return config


def _prepare(config: Config, side: SideFolder) -> Facts:
    needed = config if config.data.eval_fraction else config.with_values({"data.train": []})
    with tempfile.TemporaryDirectory() as prepared:
        facts = preflight.prepare_model_and_data(needed, Path(prepared), side.run)[1]
        keep_private(side.folder, data_sources(needed, Path(prepared), side.run))
        with as_private_as(side.folder):
            files.copy_contents(Path(prepared), side.data)
    preflight.warn(Summary.read(side.data).warnings)
    return facts

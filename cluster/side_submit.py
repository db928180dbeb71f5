"""Starting `eval` and `export`: check, freeze, hold the checkpoints, and hand over."""

import copy
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..config.errors import BadInput, Fatal
from ..config.load import load_saved
from ..config.references import command_scripts, episode_functions, replace_value, user_file
from ..config.schema import Algorithm, Config, Critic, Distill, Environment, Lora, Reward
from ..data.model_files import freeze_model, locate_model
from ..data.splits import HELD_OUT
from ..data.store import Rows, Summary
from ..protocol import files
from ..protocol.checkpoints import find_lineage, step_of
from ..protocol.manifest import is_sealed
from ..protocol.run import Facts, Run
from ..protocol.side import Kind, Order, SideFolder
from ..rewards.fit import Fit
from ..rewards.user_code import freeze_file
from ..tracking.passing import deciding_rewards
from . import preflight, side_jobs
from .container import check_container, check_runtime
from .environment import visible_gpus
from .plan.hardware import expected_hardware
from .plan.memory import Hardware, plans
from .plan.placement import make_extra_plan, make_plan
from .plan.verdict import judge
from .plan.workload import Workload
from .resume import changed_keys
from .script import shared_folders

_FREE: dict[Kind, tuple[str, ...]] = {
    "exports": ("cluster", "name"),
    "evals": (
        "cluster", "name", "seed", "rewards", "data.eval.", "data.prompt_", "data.answer_key",
        "data.transform", "data.system_prompt", "data.chat_template", "data.max_prompt_tokens",
        "data.overlong", "rollout.engine", "rollout.tensor_parallel", "rollout.gpu_memory",
        "rollout.max_new_tokens", "rollout.temperature", "trainer.dtype", "trainer.fp32_head",
        "eval.pass_by", "environment.on_failure",
    ),
}  # fmt: skip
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
        config.data.eval_fraction = 0.0
    # It only generates, and any adapter is merged as the weights are read.
    config.algorithm, config.critic, config.distill = Algorithm(), Critic(), Distill()
    config.lora, config.trainer.lr_scales = Lora(), {}
    config.rollout.group_size = max(2, config.rollout.group_size)
    if not config.data.evaluates:
        raise BadInput("the run has no data.eval. Name the prompts: data.eval=FILE")
    if samples == 1 and "rollout.temperature" in given:
        raise BadInput("a single sample is greedy. For rollout.temperature, add --samples N.")
    _choose(run, steps, "--steps")
    known = _frozen_by_original(run)
    new = copy.deepcopy(config)
    new.rewards = [reward for reward in config.rewards if _origin(reward) not in known]
    if not any(key.startswith("environment") for key in given):
        new.environment = Environment()  # the run's own is frozen with it
    preflight.check_function_files(new, with_transforms=False)
    preflight.warn(preflight.check_functions_load(new))
    preflight.warn(preflight.check_engine(config, make_extra_plan(config)))
    with _new_folder(run, "evals") as side:
        facts = run.facts
        if was_offline or any(key.startswith("data") for key in given):
            facts = _prepare(config, side, any(key.startswith("data.eval") for key in given))
        elif any(key.startswith("rewards") for key in given):
            Fit(config).check_prepared([Rows(run.data, "eval")], all_used=False)
        preflight.check_context(config, facts)
        temperature = config.rollout.temperature if samples > 1 else 0.0
        sizes = (facts.rows["eval"], facts.longest_prompt, samples)
        paths = [source.path for source in config.data.eval]
        data = ", ".join(paths + [HELD_OUT] * bool(config.data.eval_fraction))
        passing = (1.0, deciding_rewards(config)) if threshold is None else (threshold, None)
        side.record_order(Order(data, *sizes, temperature, ks, *passing))
        shared = shared_folders(config, run)
        _freeze_rewards(config, side)
        _freeze_environment(config, side)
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
        with _new_folder(run, "exports") as side:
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
            for index, task in enumerate(side_jobs.SideJob(side.folder).tasks()):
                if task.is_over:
                    side.job.release(index)


def _configure(run: Run, kind: Kind, overrides: Sequence[str]) -> tuple[Config, set[str]]:
    """The job's config, and the keys that the user gave."""
    last = run.submissions()[-1]
    usual = load_saved(last.config_path, side_jobs.for_side_job(_ALONE))
    config = load_saved(last.config_path, side_jobs.for_side_job([*_ALONE, *overrides]))
    changed = changed_keys(usual, config)
    for key in changed:
        if not key.startswith(_FREE[kind]):
            free = ", ".join(name + "*" * name.endswith((".", "_")) for name in _FREE[kind])
            raise BadInput(f"{key} has no meaning here. These do: {free}.")
    given = {*changed, *(override.partition("=")[0] for override in overrides)}
    preflight.settle_site(config)
    cluster = config.cluster
    if "cluster.gpus_per_node" not in given:
        needs_gpus = kind == "evals" and make_plan(last.config).gpus_per_node > 0
        cluster.gpus_per_node = _gpus_of_a_worker(run, config) if needs_gpus else 0
    if not cluster.gpus_per_node and "rollout.tensor_parallel" not in given:
        config.rollout.tensor_parallel = 1
    if cluster.backend == "slurm":
        check_container(cluster.container)
        check_runtime(cluster.container)
        return config, given
    if (cluster.gpus_per_node or 0) > (available := len(visible_gpus())):
        raise BadInput(
            f"this needs {cluster.gpus_per_node} GPUs, but this machine shows {available}. "
            "Use cluster.backend=slurm, or cluster.gpus_per_node=0 for CPUs."
        )
    if cluster.container.image or cluster.setup:
        preflight.warn(["a local job uses neither cluster.container nor cluster.setup"])
    if unused := sorted(given & {"cluster.partition", "cluster.account", "cluster.time"}):
        preflight.warn([f"a local job ignores {', '.join(unused)}. Add cluster.backend=slurm."])
    return config, given


def _gpus_of_a_worker(run: Run, config: Config) -> int:
    """The fewest on which the model fits. GPUs of unknown size are taken to be like the run's."""
    if config.rollout.tensor_parallel:
        return config.rollout.tensor_parallel
    trial = copy.deepcopy(config)
    trial.rewards, trial.distill, trial.lora = [], Distill(), Lora()
    trial.algorithm, ran_with = Algorithm(), run.memory_plan(run.submissions()[-1])
    like_the_runs = Hardware(ran_with.gpu_bytes if ran_with else None)
    for gpus in (1, 2, 4, 8):
        trial.cluster.gpus_per_node = gpus
        placement = make_extra_plan(trial)
        hardware = expected_hardware(trial, placement) or like_the_runs
        if plans(Workload.read(trial, run.facts, placement, run.model), hardware):
            return gpus
    return 1  # the verdict will say what is wrong


def _choose(run: Run, steps: str, flag: str) -> dict[int, str | None]:
    """Each step's checkpoint. Step 0 has none: it is the model that the run began with."""
    lineage = find_lineage(run)
    names = lineage.checkpoints if lineage else []
    kept = {step_of(name): name for name in names if is_sealed(run.checkpoints / name)}
    chosen: set[int] = set()
    for word in map(str.strip, steps.split(",")):
        if word in ("all", "last"):
            if not kept:
                raise BadInput(f"the run has no checkpoint yet. {flag} 0 is its first model.")
            chosen |= set(kept) if word == "all" else {max(kept)}
        elif word.isdecimal() and int(word) in (0, *kept):
            chosen.add(int(word))
        else:
            listed = ", ".join(map(str, [0, *kept]))
            raise BadInput(f"{flag}: there is no checkpoint {word!r}. The run keeps: {listed}.")
    return {step: kept.get(step) for step in sorted(chosen)}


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
        side = SideFolder.create(run, kind)
    except OSError as error:
        raise BadInput(f"cannot write to {run.root}: {error.strerror}") from None
    try:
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
    side_jobs.start(
        config,
        side.folder,
        f"cluster.{command}_task",
        [[side.folder, index, *more] for index in range(tasks)],
        name=f"{config.name}-{command}",
        gpus=config.cluster.gpus_per_node or 0,
        shared=shared,
        cwd=cwd,
    )


def _origin(reward: Reward) -> str:
    return reward.args.get("path", "") if reward.fn == "reward_model" else reward.fn


def _frozen_by_original(run: Run) -> dict[str, str]:
    last = run.submissions()[-1]
    pairs = zip(last.config.rewards, run.with_frozen_code(last).rewards, strict=True)
    return {_origin(original): _origin(kept) for original, kept in pairs}


def _freeze_rewards(config: Config, side: SideFolder) -> None:
    """The run's own come from its frozen copies, and others are frozen now."""
    frozen = _frozen_by_original(side.run)
    for index, reward in enumerate(config.rewards):
        origin, target = _origin(reward), side.code / str(index)
        if reward.fn == "reward_model":
            if origin not in frozen:
                freeze_model(locate_model(origin, f"rewards.{index}.args.path"), target)
            reward.args["path"] = frozen.get(origin, str(target))
        elif origin in frozen:
            reward.fn = frozen[origin]
        elif file := user_file(origin):
            reward.fn = f"{freeze_file(Path(file), target)}{origin.removeprefix(file)}"


def _freeze_environment(config: Config, side: SideFolder) -> None:
    copies = side.run.submissions()[-1].origin.code
    for key, reference in (episode_functions(config) | command_scripts(config)).items():
        if file := reference if reference.endswith(".py") else user_file(reference):
            is_known = file in copies
            kept = (
                side.run.root / copies[file]
                if is_known
                else freeze_file(Path(file), side.code / key)
            )
            replace_value(config, key, f"{kept}{reference.removeprefix(file)}")


def _prepare(config: Config, side: SideFolder, has_own_sets: bool) -> Facts:
    if has_own_sets and config.data.eval:
        config.data.eval_fraction = 0.0
    needed = copy.deepcopy(config)
    needed.data.train = needed.data.train if needed.data.eval_fraction else []
    side.data.mkdir()
    facts = preflight.prepare_model_and_data(needed, side.data, side.run)[1]
    preflight.warn(Summary.read(side.data).warnings)
    return facts

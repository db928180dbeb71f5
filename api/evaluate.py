"""Scoring a run's checkpoints on held-out prompts, in a side job."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..cluster.containers.entry import shared_folders
from ..cluster.hardware import expected_hardware
from ..cluster.needs import job_needs
from ..cluster.plan.placement import make_extra_plan
from ..cluster.side_jobs.job import SideJob
from ..config.checks.combinations import check_evaluation
from ..config.errors import BadInput
from ..config.kinds import KINDS
from ..config.limits import SAMPLES_PER_PROMPT
from ..config.references import frozen_references
from ..config.schema import Config, Environment, LaterJob, Reward
from ..data.preparation.splits import HELD_OUT
from ..data.store import Rows, Summary
from ..models.checks import check_context
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Facts, Run
from ..protocol.run.side import Order, SideFolder
from ..rewards.row_check import RewardCheck
from ..tracking.passing import deciding_rewards
from .kinds import login_kind
from .login_node import checks, repair, side_jobs, site, trials, warn
from .login_node.preparation import Trial, prepare_in_child
from .login_node.sources import UserCode, data_sources, freeze_rows, keep_private
from .results import check_split

_SAMPLING = ("temperature", "top_p", "top_k")


def evaluate(
    run: Run,
    overrides: Sequence[str] = (),
    steps: str = "all",
    samples: int | None = None,
    ks: Sequence[int] = (),
    threshold: float | None = None,
    split: str = "eval",
) -> SideFolder:
    """Start an evaluation, for `report` to read. On the local back end, this waits for its end.

    Each prompt gets `samples` completions: by default `eval.samples`, or the largest k of pass@k if
    that is more. With a `threshold`, a sample passes by its summed reward. The split `train` has
    the prompts that the run trains on.
    """
    check_request(samples, ks, threshold, split)
    repair.restore_records(run)
    run = run.as_of_now()
    if steps in ("all", "last") and not run.facts.trains:
        steps = "0"
    overrides = [*overrides, f"eval.samples={samples}"] if samples else overrides
    config, given = side_jobs.configure(run, LaterJob.EVAL, overrides)
    config = _with_samples_for(ks, config, given)
    refuse_replaced(config, given)
    _refuse_if_greedy(config, given)
    needs_new_rows = config.algorithm.is_offline or any(key.startswith("data") for key in given)
    if needs_new_rows and split == "train":
        raise BadInput(
            "--split train takes an RL run's prompts as they were prepared. To read them "
            "otherwise, name them: data.eval=FILE"
        )
    config = for_evaluating(config, given, split)
    side_jobs.choose_checkpoints(run, steps, "--steps")  # to refuse a mistake before slow work
    repair.ensure_code(run)
    repair.ensure_data(run)
    new, plan = _only_new_code(run, config), make_extra_plan(config)
    checks.check_function_files(new, with_transforms=False)
    not_loaded = trials.load_functions(new)
    warn([*not_loaded, *site.check_engine(config, plan)])
    code = UserCode.find(new, run)
    # The run's own classes may be gone from where the config has them, or have changed.
    can_load = all(
        env.builtin or not env.fn or key in new.environments
        for key, env in config.environments.items()
    )
    trial = Trial.ROWS if can_load and not not_loaded else Trial.NONE

    with side_jobs.new_folder(run, "evals") as side:
        keep_private(side.folder, code.sources())
        facts = _prepare_rows(config.evaluation, side, trial) if needs_new_rows else run.facts
        facts = facts.of_split(config, split)
        # Submission has checked the rows, unless they meet other rewards now.
        has_new_rewards = any(key.startswith(("rewards", "eval.rewards")) for key in given)
        if (has_new_rewards and not needs_new_rows) or (split == "train" and config.eval.rewards):
            RewardCheck(config.evaluation).check_prepared([Rows(run.data, split)], all_used=False)
        if has_new_rewards and not not_loaded:
            first = Rows(side.data if needs_new_rows else run.data, split)[0]
            warn(trials.try_rewards_on(new.evaluation, first))
        if not needs_new_rows and any(key.startswith(config.model.kind) for key in given):
            warn(login_kind(config).check_kept_rows(run.with_last_copies(config), run))
        check_context(config.evaluation, facts)
        with as_private_as(side.folder):
            order = _order(config.evaluation, facts, ks, threshold, split)
            side.record_order(replace(order, run_data=run.data.name))
            shared = shared_folders(config, run)
            config = _use_copies(config, new, code.freeze(side.code, run), run)
            needs = job_needs(config.evaluation, facts, plan, run.model)
            needs.judge(expected_hardware(config, plan), is_new_run=False).enforce()
            side_jobs.hold_checkpoints(side, steps, "--steps")
            side_jobs.launch(side, config, "eval", shared)
    return side


def find_evaluation(run: Run, number: int | str = "last") -> SideFolder:
    """Return an earlier evaluation of the run, for `report` to read."""
    found = {str(side.number): side for side in SideFolder.all(run, "evals")}
    if number == "last" and found:
        return [*found.values()][-1]
    if str(number) not in found:
        listed = ", ".join(found) or "none"
        raise BadInput(f"--show: there is no evaluation {number!r}. The run has: {listed}.")
    return found[str(number)]


def report(side: SideFolder, wait: bool = False) -> dict[str, Any]:
    """Return the report of `eval --json`, with `wait` once every checkpoint's task has ended."""
    checkpoints = []
    for step, task in zip(side.steps, side_jobs.task_statuses(side, wait), strict=True):
        scores = side.scores(step) or {}  # a task that is cancelled as it exits has done its work
        state = "completed" if scores else task.state
        reason = task.reason if state in ("pending", "running") else None
        error = task.error if state == "failed" else None
        if state == "completed" and not scores:
            state, error = "failed", f"{side.scores_path(step)} is missing"
        of_task = {"job_id": task.job_id, "reason": reason, "error": error}
        paths = {"samples_file": side.samples(step), "pass_rates_file": side.pass_rates(step)}
        written = {name: str(path) for name, path in paths.items() if scores and files.exists(path)}
        checkpoints.append({"step": step, "state": state, **of_task, **scores, **written})
    states = {checkpoint["state"] for checkpoint in checkpoints}
    if states & {"pending", "running"}:
        state = "pending" if states == {"pending"} else "running"
    else:
        state = "failed" if "failed" in states else "completed"
    order = {n: v for n, v in vars(side.order()).items() if not n.startswith(("longest", "run_"))}
    identity = {"number": side.number, "state": state, "job_id": SideJob(side.folder).job_id}
    places = {"run_dir": str(side.run.root), "folder": str(side.folder)}
    identity["model"] = side.run.facts.model_source
    return {**identity, **places, **order, "checkpoints": checkpoints}


def check_request(
    samples: int | None, ks: Sequence[int], threshold: float | None, split: str
) -> None:
    """Refuse the arguments of `evaluate` that no run could take."""
    if threshold is not None and not math.isfinite(threshold):
        raise BadInput("--threshold must be finite")
    counts = [*ks, 1 if samples is None else samples]
    if max(counts) > SAMPLES_PER_PROMPT or min(counts) < 1:
        raise BadInput(f"--samples and --k must be at most {SAMPLES_PER_PROMPT:,}, and at least 1")
    check_split(split)


def _with_samples_for(ks: Sequence[int], config: Config, given: set[str]) -> Config:
    """Raise `eval.samples` to the largest k, unless the user has just set it."""
    if (k := max(ks, default=1)) <= (samples := config.eval.samples):
        return config
    if "eval.samples" in given:
        raise BadInput(f"pass@{k} needs at least {k} samples, not --samples {samples}")
    check_evaluation(config := config.with_values({"eval.samples": k}))
    return config


def refuse_replaced(config: Config, given: set[str]) -> None:
    """Refuse an override that would change nothing, since the user would believe that it had."""
    for name in ("rewards", *(f"rollout.{name}" for name in (*_SAMPLING, "max_new_tokens"))):
        own = f"eval.{name.removeprefix('rollout.')}"
        if config.value(own) not in (None, []) and any(key.startswith(name) for key in given):
            raise BadInput(f"{own} replaces {name} in an evaluation. Set {own} instead.")


def _refuse_if_greedy(config: Config, given: set[str]) -> None:
    keys = {f"{section}.{name}" for section in ("rollout", "eval") for name in _SAMPLING}
    for key in () if config.evaluation.rollout.temperature else sorted(keys & given):
        if config.value(key):
            advice = "add --samples N or set eval.temperature"
            raise BadInput(f"a single sample is greedy. For {key}, {advice}.")


def for_evaluating(config: Config, given: set[str], split: str) -> Config:
    """Turn a training config into one that only generates and scores, or refuse it."""
    if config.algorithm.name == "reward_model":
        raise BadInput("a reward model generates nothing. Its eval_accuracy is in `metrics`.")
    if not config.evaluation.has_rewards:
        key, example = KINDS[config.model.kind].scored_by
        raise BadInput(f"there are no rewards. Name their source, as in '{key}={example}'")
    # Prompts that the user names replace the held-out rows. An offline run's cannot be used:
    # read as prompts, its data would hold out other rows than it did in training.
    names_prompts = config.data.eval and any(key.startswith("data.eval") for key in given)
    if names_prompts or config.algorithm.is_offline:
        config = config.with_values({"data.eval_fraction": 0.0})
    if split == "eval" and not config.data.evaluates:
        rows = KINDS[config.model.kind].some_rows
        raise BadInput(f"there is no data.eval. Name the rows: data.eval={rows}, or --split train")
    if split == "train" and not config.data.train:
        raise BadInput("--split train needs the data.train of a method with rollouts")
    values = {"trainer.lr_scales": {}, "rollout.group_size": max(2, config.rollout.group_size)}
    return side_jobs.for_generating(config).with_values(values)


def _only_new_code(run: Run, config: Config) -> Config:
    """Drop the rewards, the environments and the simulator that the run has frozen already."""

    def origin(reward: Reward) -> str:
        return reward.args.get("path", "") if reward.fn == "reward_model" else reward.fn

    last = run.submissions()[-1].config
    known = set(map(origin, last.all_rewards.values()))
    rewards = {
        key: [reward for reward in each.rewards if origin(reward) not in known]
        for key, each in config.reward_lists.items()
    }
    old = [
        key
        for key, environment in config.environments.items()
        if not key.startswith("data.eval.") or environment in last.environments.values()
    ]
    if config.robot.simulator == last.robot.simulator:
        config = config.with_values({"robot.simulator": None})
    return config.with_values(rewards | dict.fromkeys(old, Environment()))


def _use_copies(config: Config, new: Config, copies: dict[str, str], run: Run) -> Config:
    """Point `config` at frozen code: what `new` has at its `copies`, and the rest at the run's."""
    fresh, kept = frozen_references(new).values(), run.submissions()[-1].origin.code
    for key, reference in frozen_references(config).items():
        copy = run.frozen(reference, copies if reference in fresh else kept)
        config = config.with_values({key: copy})
    return config


def _prepare_rows(config: Config, side: SideFolder, trial: Trial = Trial.NONE) -> Facts:
    """Prepare the evaluation's prompts into its folder."""
    with prepare_in_child(config, side.run, trial) as prepared:
        if not config.data.eval_fraction:  # else the held-out rows come from the training data
            config = config.with_values({"data.train": []})
        keep_private(side.folder, data_sources(config, prepared.rows, side.run))
        with as_private_as(side.folder):
            freeze_rows(prepared.rows, side.data, side.run)
    warn(Summary.read(side.data).warnings)
    return prepared.facts


def _order(
    config: Config, facts: Facts, ks: Sequence[int], threshold: float | None, split: str
) -> Order:
    sources = config.value(f"data.{split}")
    names = [source.path or source.name or ", ".join(source.tasks) for source in sources]
    if split == "eval" and config.data.eval_fraction:
        names.append(HELD_OUT)
    return Order(
        data=", ".join(names),
        prompts=facts.rows[split],
        longest_prompt=facts.longest_prompt,
        samples=config.eval.samples,
        ks=sorted(set(ks or (1, config.eval.samples))),
        threshold=1.0 if threshold is None else threshold,
        pass_by=deciding_rewards(config) if threshold is None else None,
        longest_prompts=facts.longest_prompts,
        split=split,
        **login_kind(config).evaluation_settings(config),
    )

"""Scoring a run's checkpoints on held-out prompts, in a side job."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..cluster.containers.entry import shared_folders
from ..cluster.hardware import expected_hardware
from ..cluster.plan.placement import make_extra_plan
from ..cluster.plan.verdict import judge
from ..cluster.plan.workload import Workload
from ..cluster.side_jobs.job import SideJob
from ..config.errors import BadInput
from ..config.limits import SAMPLES_PER_PROMPT
from ..config.references import frozen_references
from ..config.schema import Config, Environment, LaterJob, Reward
from ..data.preparation.splits import HELD_OUT
from ..data.store import Rows, Summary
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Facts, Run
from ..protocol.run.side import Order, SideFolder
from ..rewards.row_check import RewardCheck
from ..tracking.passing import deciding_rewards
from .login_node import checks, jobs, repair, side_jobs, site, trials, warn
from .login_node.preparation import Trial, prepare_in_child
from .login_node.sources import UserCode, data_sources, keep_private


def evaluate(
    run: Run,
    overrides: Sequence[str] = (),
    steps: str = "all",
    samples: int | None = None,
    ks: Sequence[int] = (),
    threshold: float | None = None,
) -> SideFolder:
    """Start an evaluation, for `report` to read. On the local back end, this waits for its end.

    Each prompt gets `samples` completions, by default the largest k of pass@k. A single one is
    greedy. With a `threshold`, a sample passes by its summed reward.
    """
    if threshold is not None and not math.isfinite(threshold):
        raise BadInput("--threshold must be finite")
    samples = samples or max(ks, default=1)
    if samples > SAMPLES_PER_PROMPT:
        raise BadInput(f"--samples and --k must be at most {SAMPLES_PER_PROMPT:,}")
    ks = sorted(set(ks or (1, samples)))
    if samples < ks[-1]:
        raise BadInput(f"pass@{ks[-1]} needs at least {ks[-1]} samples, not --samples {samples}")
    config, given = side_jobs.configure(run, LaterJob.EVAL, overrides)
    needs_new_rows = config.algorithm.is_offline or any(key.startswith("data") for key in given)
    config = _for_evaluating(config, given)
    for key in ("rollout.temperature", "rollout.top_p", "rollout.top_k"):
        if samples == 1 and key in given:
            raise BadInput(f"a single sample is greedy. For {key}, add --samples N.")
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
        facts = _prepare_rows(config, side, trial) if needs_new_rows else run.facts
        if not needs_new_rows and any(key.startswith("rewards") for key in given):
            RewardCheck(config).check_prepared([Rows(run.data, "eval")], all_used=False)
        jobs.check_context(config, facts)
        with as_private_as(side.folder):
            side.record_order(_order(config, facts, samples, ks, threshold))
            shared = shared_folders(config, run)
            config = _use_copies(config, new, code.freeze(side.code, run), run)
            work = Workload.read(config, facts, plan, run.model)
            judge(work, expected_hardware(config, plan), is_new_run=False).enforce()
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
        checkpoints.append({"step": step, "state": state, **of_task, **scores})
    states = {checkpoint["state"] for checkpoint in checkpoints}
    if states & {"pending", "running"}:
        state = "pending" if states == {"pending"} else "running"
    else:
        state = "failed" if "failed" in states else "completed"
    order = {name: value for name, value in vars(side.order()).items() if "longest" not in name}
    identity = {"number": side.number, "state": state, "job_id": SideJob(side.folder).job_id}
    return {**identity, "folder": str(side.folder), **order, "checkpoints": checkpoints}


def _for_evaluating(config: Config, given: set[str]) -> Config:
    """Turn a training config into one that only generates and scores, or refuse it."""
    if config.algorithm.name == "reward_model":
        raise BadInput("a reward model generates nothing. Its eval_accuracy is in `metrics`.")
    if not config.has_rewards:
        raise BadInput("the run has no rewards. Name some, as in 'rewards=[math]'")
    # Prompts that the user names replace the held-out rows. An offline run's cannot be used:
    # read as prompts, its data would hold out other rows than it did in training.
    names_prompts = config.data.eval and any(key.startswith("data.eval") for key in given)
    if names_prompts or config.algorithm.is_offline:
        config = config.with_values({"data.eval_fraction": 0.0})
    if not config.data.evaluates:
        raise BadInput("the run has no data.eval. Name the prompts: data.eval=FILE")
    values = {"trainer.lr_scales": {}, "rollout.group_size": max(2, config.rollout.group_size)}
    return side_jobs.for_generating(config).with_values(values)


def _only_new_code(run: Run, config: Config) -> Config:
    """Drop the rewards and the environments that the run has frozen already."""

    def origin(reward: Reward) -> str:
        return reward.args.get("path", "") if reward.fn == "reward_model" else reward.fn

    last = run.submissions()[-1].config
    known = set(map(origin, last.rewards))
    rewards = [reward for reward in config.rewards if origin(reward) not in known]
    old = [
        key
        for key, environment in config.environments.items()
        if not key.startswith("data.eval.") or environment in last.environments.values()
    ]
    return replace(config, rewards=rewards).with_values(dict.fromkeys(old, Environment()))


def _use_copies(config: Config, new: Config, copies: dict[str, str], run: Run) -> Config:
    """Point `config` at frozen code: what `new` has at its `copies`, and the rest at the run's."""
    fresh, kept = frozen_references(new).values(), run.submissions()[-1].origin.code
    for key, reference in frozen_references(config).items():
        copy = run.frozen(reference, copies if reference in fresh else kept)
        config = config.with_values({key: copy})
    return config


def _prepare_rows(config: Config, side: SideFolder, trial: Trial = Trial.NONE) -> Facts:
    """Tokenize the evaluation's prompts into its folder."""
    with prepare_in_child(config, side.run, trial) as prepared:
        if not config.data.eval_fraction:  # else the held-out rows come from the training data
            config = config.with_values({"data.train": []})
        keep_private(side.folder, data_sources(config, prepared.rows, side.run))
        with as_private_as(side.folder):
            files.copy_contents(prepared.rows, side.data)
    warn(Summary.read(side.data).warnings)
    return prepared.facts


def _order(
    config: Config, facts: Facts, samples: int, ks: list[int], threshold: float | None
) -> Order:
    names = [source.path or source.name or "" for source in config.data.eval]
    data = ", ".join([*names, HELD_OUT] if config.data.eval_fraction else names)
    temperature = config.rollout.temperature if samples > 1 else 0.0
    least, pass_by = (1.0, deciding_rewards(config)) if threshold is None else (threshold, None)
    prompts = facts.rows["eval"], facts.longest_prompt
    order = Order(data, *prompts, samples, temperature, ks, least, pass_by, facts.longest_prompts)
    if samples == 1:
        return order
    return replace(order, top_p=config.rollout.top_p, top_k=config.rollout.most_kept or None)

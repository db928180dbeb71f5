"""Trying all that `submit` would, and asking the queue, without creating a run."""

from pathlib import Path
from typing import Any

from ..cluster.backends import backend_for
from ..config.errors import BadInput
from ..config.schema import Config
from ..protocol.run.directory import Run
from ..rewards.row_check import RewardCheck
from .kinds import login_kind
from .login_node import checks, site, trials
from .login_node.draft import draft_run
from .login_node.preparation import Trial

_ANSWERS_SHOWN = 3


def check(config: Config, play: bool = True) -> dict[str, Any]:
    """Return the report of `check --json`, or raise BadInput. The quickest checks come first.

    A job that does not fit its GPUs raises nothing: see `fits` and `refusal` in the report.
    With `play`, episodes of each environment are played here, with scripted replies.
    """
    config, plan = site.settle(config)
    run, warnings = Run(Path(config.run_dir or "")), []
    try:
        checks.check_run_dir(run)
    except BadInput as error:  # its config is still worth checking
        warnings.append(str(error))
    checks.check_files(config)
    queue, queue_warnings = backend_for(config).rehearse(config, plan, run)
    warnings += [*queue_warnings, *site.check_engine(config, plan), *site.check_tracking(config)]
    with draft_run(config, plan, Trial.EPISODES if play else Trial.ROWS) as (draft, draft_warnings):
        rows, config, facts = draft.prepared.rows, draft.config, draft.prepared.facts
        answers = RewardCheck(config).readings(trials.first_rows(rows, _ANSWERS_SHOWN))
    warnings += draft_warnings
    try:
        warnings += draft.check_disk(run.root)
    except BadInput as error:  # it may be meant for another machine
        warnings.append(f"submission would refuse: {error}")
    return {
        "rows": facts.rows["train"],
        "eval_rows": facts.rows.get("eval", 0),
        "data_sets": [
            report | _settings_of_set(config, key)
            for key, report in zip(config.data.sources, draft.summary.data_sets, strict=True)
        ],
        "episodes": list(draft.prepared.episodes),
        "steps": config.trainer.steps,
        "lr": config.trainer.lr,
        **dict.fromkeys(("max_new_tokens", "evaluation", "diffusion", "robot")),
        **login_kind(config).sampling_report(config, facts),
        "first_prompt": draft.prepared.first_prompt,
        "first_answers": answers,
        "longest_prompt": facts.longest_prompt,
        "parameters": facts.parameters,
        "backend": config.cluster.backend,
        "plan": plan.with_tensor_parallel(draft.verdict.plan.tensor_parallel).describe(),
        **draft.needs.report(draft.hardware, draft.verdict),
        "peak_disk_bytes": draft.peak_disk_bytes,
        "queue": queue,
        "warnings": warnings,
    }


def _settings_of_set(config: Config, key: str) -> dict[str, Any]:
    """What a data set has apart from the top level, whether by itself or from a training set."""
    view, settings = config.uses_of(key)[0].for_set(key), dict[str, Any]()
    if view.rollout.max_new_tokens != config.rollout.max_new_tokens:
        settings["max_new_tokens"] = view.rollout.max_new_tokens
    if (environment := config.environment_key(key)) != "environment":
        settings["environment"] = environment if view.environment.is_on else None
    return settings

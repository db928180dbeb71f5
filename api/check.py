"""All that submission checks, and more, without creating a run."""

import tempfile
from pathlib import Path
from typing import Any

from ..cluster.backends import backend_for
from ..cluster.hardware import expected_hardware
from ..cluster.plan.disk import peak_disk_bytes
from ..cluster.plan.report import memory_report
from ..cluster.plan.verdict import judge
from ..cluster.plan.workload import Workload
from ..config.errors import BadInput
from ..config.schema import Config
from ..data.store import Summary
from ..protocol.run.directory import Run
from ..rewards.row_check import RewardCheck
from . import preflight, trials

_ANSWERS_SHOWN = 3


def check(config: Config) -> dict[str, Any]:
    """The quickest checks come first."""
    config, plan = preflight.settle(config)
    run, warnings = Run(Path(config.run_dir or "")), []
    try:
        preflight.check_run_dir(run)
    except BadInput as error:  # its config is still worth checking
        warnings.append(str(error))
    preflight.check_files(config)
    queue, unasked = backend_for(config).rehearse(config, plan, run)
    unloaded = preflight.check_functions_load(config)
    warnings += [*unasked, *preflight.check_engine(config, plan), *unloaded]
    with tempfile.TemporaryDirectory() as prepared:
        model, facts, prompt, config = preflight.prepare_model_and_data(config, Path(prepared))
        data_bytes = trials.bytes_in(Path(prepared))
        summary = Summary.read(Path(prepared))
        answers = RewardCheck(config).readings(trials.first_rows(Path(prepared), _ANSWERS_SHOWN))
        config = preflight.count_steps(config, facts)
        warnings += summary.warnings
        if not unloaded:
            warnings += trials.try_rewards(config, Path(prepared))
    work, hardware = Workload.read(config, facts, plan, model), expected_hardware(config, plan)
    verdict, disk = judge(work, hardware), peak_disk_bytes(work, data_bytes)
    try:
        warnings += trials.weigh_disk(work, data_bytes, run.root)
    except BadInput as error:  # it may be meant for another machine
        warnings.append(f"submission would refuse: {error}")
    return {
        "rows": facts.rows["train"],
        "eval_rows": facts.rows.get("eval", 0),
        "data_sets": summary.data_sets,
        "steps": config.trainer.steps,
        "lr": config.trainer.lr,
        "max_new_tokens": None if config.algorithm.is_offline else config.rollout.max_new_tokens,
        "first_prompt": prompt,
        "first_answers": answers,
        "longest_prompt": facts.longest_prompt,
        "parameters": facts.parameters,
        "backend": config.cluster.backend,
        "plan": plan.with_tensor_parallel(verdict.plan.tensor_parallel).describe(),
        **memory_report(work, hardware, verdict),
        "peak_disk_bytes": disk,
        "queue": queue,
        "warnings": warnings,
    }

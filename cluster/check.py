"""All that submission checks, and more, without creating a run."""

import copy
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.schema import Config
from ..data.store import Row, Rows, Summary
from ..protocol.run import Run
from ..rewards.batch import Batch
from ..rewards.fit import Fit
from ..rewards.pool import RewardPool
from . import preflight, site, slurm
from .container import check_runtime
from .environment import visible_gpus
from .plan.disk import peak_disk_bytes
from .plan.hardware import expected_hardware
from .plan.placement import node_count
from .plan.report import memory_report
from .plan.verdict import judge
from .plan.workload import Workload
from .script import render

_ANSWERS_SHOWN = 3
_SERVER_SECONDS = 10.0
_LACKS_COLUMN = re.compile(
    r"^(TypeError: .* missing \d+ required|KeyError: |the row has no )", re.MULTILINE
)


def check(config: Config) -> dict[str, Any]:
    """The quickest checks come first."""
    if config.cluster.backend == "auto" and _needs_a_cluster(config):
        config.cluster.backend = "slurm"
    run, plan, warnings = Run(Path(config.run_dir or "")), preflight.settle(config), []
    try:
        preflight.check_run_dir(run)
    except BadInput as error:  # its config is still worth checking
        warnings.append(str(error))
    preflight.check_files(config)
    queue = None
    if config.cluster.backend == "slurm":
        script = render(config, plan, run, run.submission(1))
        if shutil.which("sbatch"):
            check_runtime(config.cluster.container)
            try:
                queue = site.try_script(script)
            except slurm.NoAnswer as error:
                warnings.append(str(error))
        else:
            warnings.append("there is no sbatch here, so Slurm was not asked")
    unloaded = preflight.check_functions_load(config)
    warnings += [*preflight.check_engine(config, plan), *unloaded]
    with tempfile.TemporaryDirectory() as prepared:
        model, facts, first_prompt = preflight.prepare_model_and_data(config, Path(prepared))
        data_bytes = sum(path.stat().st_size for path in Path(prepared).iterdir())
        summary = Summary.read(Path(prepared))
        answers = Fit(config).readings(_first_rows(Path(prepared), summary, _ANSWERS_SHOWN))
        preflight.count_steps(config, facts)
        warnings += summary.warnings
        if not unloaded and not config.algorithm.is_offline:
            warnings += _try_rewards(config, _first_rows(Path(prepared), summary))
    work, hardware = Workload.read(config, facts, plan, model), expected_hardware(config, plan)
    verdict, disk = judge(work, hardware), peak_disk_bytes(work, data_bytes)
    folder = next(each for each in (run.root, *run.root.parents) if each.exists())
    if disk > (free := shutil.disk_usage(folder).free):
        warnings.append(
            f"the run may need {disk / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f}"
        )
    return {
        "rows": facts.rows["train"],
        "eval_rows": facts.rows.get("eval", 0),
        "data_sets": summary.data_sets,
        "steps": config.trainer.steps,
        "first_prompt": first_prompt,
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


def _needs_a_cluster(config: Config) -> bool:
    """A config for more GPUs than this machine has can still be checked on it."""
    cluster = config.cluster
    gpus = 1 if cluster.gpu_memory_gb or cluster.gpu_type else 0
    gpus = gpus if cluster.gpus_per_node is None else cluster.gpus_per_node
    return node_count(config) * gpus > len(visible_gpus())


def _first_rows(prepared: Path, summary: Summary, count: int = 1) -> Iterator[Row]:
    for split in ("train", "eval"):
        rows, first = Rows(prepared, split), 0
        for each in summary.data_sets:
            if each["split"] == split:
                yield from (rows[first + i] for i in range(min(count, each["rows"])))
                first += each["rows"]


def _try_rewards(config: Config, rows: Iterable[Row]) -> list[str]:
    """A column that only a user's function asks for shows no sooner than this."""
    quick = copy.deepcopy(config)
    quick.rewards = [reward for reward in quick.rewards if reward.fn != "reward_model"]
    for reward in quick.rewards:
        if reward.fn in ("judge", "remote"):  # the server may only be up once the job runs
            reward.timeout_seconds = min(reward.timeout_seconds, _SERVER_SECONDS)
    pool, size, warnings = RewardPool(quick, 1), config.rollout.group_size, []
    try:
        for row in rows:
            scores = pool.submit(Batch(row, ["1"] * size, [row.token_ids[-1:]] * size)).result()
            if not any(scores.failed.values()):
                continue
            text = f"with a made-up completion for data set {row.data_set}, {scores.error}"
            if _LACKS_COLUMN.search(text):
                raise BadInput(f"{text}\nThe row's columns are: {', '.join(row.columns)}")
            warnings.append(text)  # it may need what only a node has
    finally:
        pool.close()
    return warnings

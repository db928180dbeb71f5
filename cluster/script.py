"""Rendering a plan as a batch script."""

import math
import re
import shlex
from pathlib import Path

import jinja2

from ..config.durations import format_duration, parse_duration
from ..config.errors import BadInput
from ..config.schema import Config
from ..protocol.node import python_command
from ..protocol.run import Run
from ..protocol.submission import Submission
from .plan import Plan

MAX_STILLBORN = 3
"""How many jobs may fail to start their agents at all."""
_WARNING_SECONDS = 120
_SIGNAL_COMES_EARLY_SECONDS = 60


def agent_command(run: Run, submission: Submission, extra: int | None = None) -> list[str]:
    command = python_command("cluster.keeper", run.root, "--submission", submission.number)
    return command if extra is None else [*command, "--extra", str(extra)]


def render(
    config: Config, plan: Plan, run: Run, submission: Submission, extra: int | None = None
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("slurmrl.templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quote": lambda value: shlex.quote(str(value)), "quote_all": shlex.join}
    folder = (submission if extra is None else submission.extra(extra)).folder
    directives = _directives(config, plan, folder)
    cpus = directives.get("cpus-per-task")
    # Some versions of srun do not inherit the job's --cpus-per-task.
    srun_options = [f"--cpus-per-task={cpus}"] if cpus else []
    return templates.get_template(f"{plan.placement}.sbatch.j2").render(
        plan=plan,
        folder=folder,
        directives=[
            f"--{name}" if value == "true" else f"--{name}={_quote(value)}"
            for name, value in directives.items()
        ],
        asks_by_gres="gres" in directives,
        env=config.cluster.env,
        srun_options=srun_options + ["--no-kill"] * ("no-kill" in directives),
        agent=agent_command(run, submission, extra),
        max_stillborn=MAX_STILLBORN,
    )


def _directives(config: Config, plan: Plan, folder: Path) -> dict[str, str]:
    cluster = config.cluster
    if "\\" in str(folder):
        raise BadInput("run_dir: Slurm cannot write a log to a path with a backslash")
    limit = parse_duration(cluster.time) if cluster.time else None
    memory = _scaled(cluster.memory_gb_per_gpu, plan)
    warning = min(_WARNING_SECONDS, limit // 10) if limit else _WARNING_SECONDS
    # A short job would get the warning at its start. It still knows its end.
    warns = limit is None or limit > 4 * _SIGNAL_COMES_EARLY_SECONDS
    values = {
        "job-name": f"{config.name}-rollout" if plan.placement == "extra" else config.name,
        "partition": cluster.partition,
        "account": cluster.account,
        "nodes": len(plan.nodes),
        "ntasks-per-node": 1,
        "gres": plan.gpus_per_node and f"gpu:{plan.gpus_per_node}",
        "cpus-per-task": _scaled(cluster.cpus_per_gpu, plan),
        "mem": memory and f"{memory}G",
        "time": format_duration(60 * math.ceil(limit / 60))
        if limit
        else cluster.time and "UNLIMITED",
        "signal": warns and f"B:USR1@{warning}",
        "output": f"{str(folder).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "requeue": "true",
        "no-kill": plan.placement == "separate" and "true",
        **{name: value != "false" and value for name, value in cluster.sbatch.items()},
    }
    return {name: str(value) for name, value in values.items() if value}


def _scaled(per_gpu: int | None, plan: Plan) -> int | None:
    return per_gpu and per_gpu * max(1, plan.gpus_per_node)


def _quote(value: str) -> str:
    """For an #SBATCH line, which sbatch splits by rules of its own."""
    if re.fullmatch(r"[\w%@:,./+=-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'

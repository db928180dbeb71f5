"""What a job asks of sbatch and srun. The value "true" stands for a flag without a value."""

import math
import re
from pathlib import Path

from ....config.durations import format_duration, parse_duration
from ....config.errors import BadInput
from ....config.schema import Config
from ....protocol.run.side import JobFolder
from ...plan.placement import Plan
from ..base import TaskSet

_WARNING_SECONDS = 120
_SIGNAL_COMES_EARLY_SECONDS = 60


def run_directives(config: Config, plan: Plan, folder: Path) -> dict[str, str]:
    """Return the directives of a run's job, or an extra node's, which logs into `folder`."""
    limit = parse_duration(config.cluster.time) if config.cluster.time else None
    warning = min(_WARNING_SECONDS, limit // 10) if limit else _WARNING_SECONDS
    # A short job would get the warning at its start. It still knows its end.
    warns = limit is None or limit > 4 * _SIGNAL_COMES_EARLY_SECONDS
    values = {
        "job-name": f"{config.name}-rollout" if plan.placement == "extra" else config.name,
        **_resources(config, len(plan.nodes), plan.gpus_per_node),
        "signal": warns and f"B:USR1@{warning}",
        "output": f"{_log_folder(folder)}/slurm-%j.log",
        "open-mode": "append",
        "requeue": "true",
        "no-kill": plan.placement == "separate" and "true",
    }
    return _with_overrides(config, values)


def task_directives(config: Config, tasks: TaskSet) -> dict[str, str]:
    """Return the directives of a side job. submitit adds those of the array."""
    nodes = len(tasks.arguments) if tasks.together else 1
    is_array = len(tasks.arguments) > nodes
    values = {
        "job-name": tasks.name,
        **_resources(config, nodes, config.cluster.gpus_per_node or 0),
        "output": JobFolder(_log_folder(tasks.folder)).slurm_log("%a" if is_array else 0),
        "requeue": "no-requeue" not in config.cluster.sbatch and "true",
    }
    # `for_side_job` sets these two to null, which here means the default and not "leave it out".
    defaults = {name: str(values[name]) for name in ("job-name", "output")}
    return {**defaults, **_with_overrides(config, values), "nodes": str(nodes)}


def srun_command(directives: dict[str, str]) -> list[str]:
    """Return the srun that starts one task on each node, none of which ends with another."""
    command = ["srun", "--ntasks-per-node=1", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
    if cpus := directives.get("cpus-per-task"):  # some versions of srun do not inherit it
        command.append(f"--cpus-per-task={cpus}")
    return [*command, "--no-kill"] if "no-kill" in directives else command


def quote_directive(value: str) -> str:
    """Quote a value for an #SBATCH line, which sbatch does not split as a shell would."""
    if re.fullmatch(r"[\w%@:,./+=-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _log_folder(folder: Path) -> Path:
    """Escape a folder for `--output`, in which a % starts a pattern."""
    if "\\" in str(folder):
        raise BadInput(f"Slurm cannot write a log to a path with a backslash, as in {folder}")
    return Path(str(folder).replace("%", "%%"))


def _resources(config: Config, nodes: int, gpus: int) -> dict[str, object]:
    cluster, share = config.cluster, max(1, gpus)
    limit = parse_duration(cluster.time) if cluster.time else None
    wanted = f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else gpus
    return {
        "nodes": nodes,
        "ntasks-per-node": 1,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "reservation": cluster.reservation,
        "constraint": cluster.constraint,
        "exclusive": cluster.exclusive and "true",
        "gres": gpus and cluster.gpu_request == "gres" and f"gpu:{wanted}",
        "gpus-per-node": gpus and cluster.gpu_request == "gpus-per-node" and wanted,
        "cpus-per-task": cluster.cpus_per_gpu and cluster.cpus_per_gpu * share,
        "mem": cluster.memory_gb_per_gpu and f"{cluster.memory_gb_per_gpu * share}G",
        "time": format_duration(60 * math.ceil(limit / 60))
        if limit
        else cluster.time and "UNLIMITED",
        "mail-user": cluster.mail_user,
        "mail-type": cluster.mail_type or (cluster.mail_user and "END,FAIL"),
        "export": "ALL",  # some sites default to NONE, and tokens travel in the environment
    }


def _with_overrides(config: Config, values: dict[str, object]) -> dict[str, str]:
    """Apply `cluster.sbatch`, and leave out every directive whose value is empty."""
    given = {name: value != "false" and value for name, value in config.cluster.sbatch.items()}
    if given.get("mem-per-cpu") or given.get("mem-per-gpu"):  # sbatch takes only one of the three
        values = {**values, "mem": None}
    return {name: str(value) for name, value in (values | given).items() if value}

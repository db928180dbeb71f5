"""What a job asks of Slurm. A value of "true" stands for a flag without one."""

import math
import re
from pathlib import Path

from ....config.durations import format_duration, parse_duration
from ....config.errors import BadInput
from ....config.schema import Config
from ...plan.placement import Plan

_WARNING_SECONDS = 120
_SIGNAL_COMES_EARLY_SECONDS = 60


def site_directives(config: Config, gpus: int) -> dict[str, str]:
    """For any job with this many GPUs on each node."""
    return _with_users_own(config, _resources(config, gpus))


def run_directives(config: Config, plan: Plan, folder: Path) -> dict[str, str]:
    if "\\" in str(folder):
        raise BadInput("run_dir: Slurm cannot write a log to a path with a backslash")
    limit = parse_duration(config.cluster.time) if config.cluster.time else None
    warning = min(_WARNING_SECONDS, limit // 10) if limit else _WARNING_SECONDS
    # A short job would get the warning at its start. It still knows its end.
    warns = limit is None or limit > 4 * _SIGNAL_COMES_EARLY_SECONDS
    values = {
        "job-name": f"{config.name}-rollout" if plan.placement == "extra" else config.name,
        "nodes": len(plan.nodes),
        "ntasks-per-node": 1,
        **_resources(config, plan.gpus_per_node),
        "signal": warns and f"B:USR1@{warning}",
        "output": f"{str(folder).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "requeue": "true",
        "no-kill": plan.placement == "separate" and "true",
    }
    return _with_users_own(config, values)


def quote_directive(value: str) -> str:
    """For an #SBATCH line, which sbatch splits by rules of its own."""
    if re.fullmatch(r"[\w%@:,./+=-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _resources(config: Config, gpus: int) -> dict[str, object]:
    cluster, share = config.cluster, max(1, gpus)
    limit = parse_duration(cluster.time) if cluster.time else None
    wanted = f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else gpus
    return {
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


def _with_users_own(config: Config, values: dict[str, object]) -> dict[str, str]:
    own = {name: value != "false" and value for name, value in config.cluster.sbatch.items()}
    if own.get("mem-per-cpu") or own.get("mem-per-gpu"):  # sbatch takes only one of the three
        values = {**values, "mem": None}
    return {name: str(value) for name, value in (values | own).items() if value}

"""Asks Slurm what the cluster has, and whether it would take a job."""

import getpass
import re
import tempfile
from pathlib import Path
from typing import Any

from ....config.durations import parse_duration
from ....config.errors import BadInput
from ...containers.runtimes import installed_runtimes
from ..base import NodeGroup
from . import commands

_KEPT_FOR_THE_SYSTEM = 0.05


def node_groups(clusters: str | None) -> list[NodeGroup]:
    """Return the nodes of the partitions that are up, or none if Slurm does not answer."""
    options = ("-h", "--exact", "-o", "%P|%a|%l|%D|%c|%m|%G", *commands.on_cluster(clusters))
    return parse_sinfo(commands.ask("sinfo", *options))


def parse_sinfo(text: str) -> list[NodeGroup]:
    groups = []
    for line in re.findall(r".*\|.*", text):  # other lines name a cluster
        name, state, time, *numbers, gres = line.split("|")
        count, cpus, memory = (int(number.rstrip("+")) for number in numbers)
        # As in gpu:4, gpu:h100:8(S:0-1) or gpu:a100:2,gpu:1g.10gb:7,scratch:100
        kinds = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=$|,)", re.sub(r"\(.*?\)", "", gres))
        kind, gpus = kinds[0] if kinds else ("", 0)
        if state == "up" and count:
            sizes = (count, cpus, memory, int(gpus), kind or None)
            groups.append(NodeGroup(name.rstrip("*"), name.endswith("*"), time, *sizes))
    return groups


def propose(groups: list[NodeGroup], partition: str | None, gpu_type: str | None) -> dict[str, Any]:
    """Return a profile's `cluster` section that gives each GPU its fair share of a node."""
    wanted = [g for g in groups if not partition or g.partition in partition.split(",")]
    if not wanted:
        raise BadInput(
            f"cluster.partition: there is no partition {partition!r}.{_overview(groups)}"
        )
    best = max(
        wanted,
        key=lambda g: (g.gpus > 0, g.gpu_type == gpu_type, g.is_default, g.count * g.gpus, g.count),
    )
    is_mixed = len({g.gpu_type for g in groups if g.partition == best.partition and g.gpus}) > 1
    cluster: dict[str, Any] = {
        "partition": best.partition,
        "account": _default_account(),
        "time": best.time if best.time[0].isdigit() and parse_duration(best.time) else None,
        "gpu_type": best.gpu_type if is_mixed else None,
        "gpus_per_node": best.gpus,
        "container": next(({"runtime": name} for name in installed_runtimes()), None),
    }
    memory = int((1 - _KEPT_FOR_THE_SYSTEM) * best.memory_mb) // max(1, best.gpus) >> 10
    return {key: value for key, value in cluster.items() if value is not None} | {
        "cpus_per_gpu": max(1, best.cpus // max(1, best.gpus)),
        "memory_gb_per_gpu": memory or None,  # sites that do not count memory say 1 MB
    }


def _overview(groups: list[NodeGroup]) -> str:
    lines = "".join(f"\n  {group.describe()}" for group in groups)
    return f"\nThe cluster has:{lines}" if groups else ""


def try_script(script: str, clusters: str | None) -> tuple[str | None, list[str]]:
    """Return when Slurm would start the job, and warnings. Nothing is queued."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.sbatch")).write_text(script, "utf-8")
        try:
            answer = commands.sbatch("--test-only", path, timeout=30).stderr
        except commands.NoAnswer as error:
            return None, [str(error)]
        except BadInput as refusal:
            asked = re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)
            asked = [each for each in asked if not each.startswith(("--output", "--open-mode"))]
            details = f"\nThe job asks for: {' '.join(asked)}{_overview(node_groups(clusters))}"
            raise BadInput(f"{refusal}{details}") from None
    return re.sub(r"^sbatch: Job \d+ to", "it would", answer.strip().rpartition("\n")[2]), []


def _default_account() -> str | None:
    query = ("show", "user", getpass.getuser(), "format=DefaultAccount")
    return next(iter(commands.ask("sacctmgr", "-nP", *query).split()), None)

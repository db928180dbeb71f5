"""Proposing a profile for this cluster, and trying it with a small job."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..cluster.backends import backend_for
from ..cluster.backends.base import JobStatus, NodeGroup, TaskSet
from ..cluster.side_jobs.job import SideJob, for_side_job
from ..cluster.side_jobs.probe import Findings, findings_path
from ..config.errors import BadInput
from ..config.load import escape, flatten, load_site
from ..config.profiles import SECTIONS
from ..config.schema import Config
from ..protocol import files
from . import preflight

_JOB_MINUTES = 15


@dataclass(frozen=True)
class Proposal:
    groups: list[NodeGroup]
    """Empty without Slurm."""
    profile: str
    """As YAML."""
    config: Config
    """For the small job."""

    @property
    def most_nodes(self) -> int:
        cluster = self.config.cluster
        partitions, gpus = (cluster.partition or "").split(","), cluster.gpus_per_node or 0
        return sum(g.count for g in self.groups if g.partition in partitions and g.gpus >= gpus)


def propose(overrides: Sequence[str], profiles: Sequence[Path]) -> Proposal:
    """What the profiles and overrides say already beats what Slurm suggests."""
    given = preflight.settle_site(load_site(overrides, profiles))
    before, after = flatten(load_site([], profiles)), flatten(load_site(overrides, profiles))
    changed = [key for key in after if key not in before or before[key] != after[key]]
    for key in changed:
        if key.partition(".")[0] not in SECTIONS:
            raise BadInput(f"{key} belongs in a config. A profile has {', '.join(SECTIONS)}.")
    groups, suggested = backend_for(given).survey(given)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        yaml.safe_dump({"cluster": escape(suggested)}, file)
        file.flush()
        layers = [Path(file.name), *profiles]
        values = flatten(load_site(overrides, layers))
        job = for_side_job([*overrides, f"cluster.time={_JOB_MINUTES}"])
        config = load_site(job, layers)
    config = preflight.settle_site(config)
    own = [f"cluster.{name}{'.runtime' * (name == 'container')}" for name in suggested]
    profile = _nested({key: escape(values[key]) for key in [*own, *changed]})
    return Proposal(groups, yaml.safe_dump(profile, sort_keys=False, allow_unicode=True), config)


def with_gpu_memory(proposal: Proposal, findings: list[Findings]) -> str:
    """The proposed profile, with the size of the GPUs that the job found, unless one was given."""
    sizes = [found.gpu_bytes for found in findings if found.gpu_bytes]
    if not sizes or proposal.config.cluster.gpu_memory_gb:
        return proposal.profile
    profile = yaml.safe_load(proposal.profile)
    profile["cluster"]["gpu_memory_gb"] = math.floor(10 * min(sizes) / 2**30) / 10
    return yaml.safe_dump(profile, sort_keys=False, allow_unicode=True)


def try_nodes(
    config: Config, nodes: int, parent: Path, show: Callable[[list[JobStatus]], None]
) -> list[Findings]:
    """Works in a new folder under `parent`, which stays only if there is a problem."""
    backend, gpus = backend_for(config), config.cluster.gpus_per_node or 0
    backend.check(config)
    try:
        folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))
    except OSError as error:
        raise BadInput(f"--folder: cannot write in {parent}: {error.strerror}") from None
    arguments = [[folder, index, nodes, gpus] for index in range(nodes)]
    job = None
    try:
        probe = "cluster.side_jobs.probe"
        backend.run_tasks(
            config, TaskSet("doctor", folder, probe, arguments, Path.cwd(), together=True)
        )
        job = SideJob(folder)
        tasks = job.wait(show=show)
    except BaseException:
        if job:
            job.cancel()
        files.remove(folder)
        raise
    findings = [_findings(folder, index, task) for index, task in enumerate(tasks)]
    for found in findings:
        if (found.file_lag_seconds or 0) > (limit := config.cluster.node_timeout_seconds) / 2:
            found.problems.append(f"files lag too much for cluster.node_timeout_seconds={limit:g}")
    if troubled := next((found for found in reversed(findings) if found.problems), None):
        troubled.problems[-1] += f"\nThe job's logs are in {folder}"
    else:
        files.remove(folder)
    return findings


def _findings(folder: Path, index: int, task: JobStatus) -> Findings:
    found = files.read_record(findings_path(folder, index), Findings) or Findings(f"#{index}", "")
    if task.state == "failed":
        found.problems.append(f"the task failed: {task.error}")
        if not any(name.endswith(".log") for name in files.list_names(folder)):
            found.problems.append(
                f"the job wrote no log, so the nodes may not see {folder.parent}. "
                "Give --folder one that they share, and keep your runs there."
            )
    return found


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return root

"""Proposing a profile for this cluster, and trying it with a small job."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..cluster.backends import backend_for
from ..cluster.backends.base import JobStatus, NodeGroup, TaskSet
from ..cluster.side_jobs.job import SideJob, for_side_job
from ..cluster.side_jobs.probe import Findings, findings_path
from ..config.errors import BadInput
from ..config.limits import NODES
from ..config.load import flatten, load_site
from ..config.profiles import SECTIONS, user_profile
from ..config.reading.interpolation import escape
from ..config.schema import Config
from ..protocol import files
from .login_node import log, site

_JOB_MINUTES = 15


@dataclass(frozen=True)
class Proposal:
    """What the cluster has, and a profile that suits it."""

    groups: list[NodeGroup]
    """The cluster's nodes. There are none without Slurm."""
    profile: str
    """The profile as YAML."""
    config: Config
    """The config of the small job that tries it."""


def propose(overrides: Sequence[str] = (), profiles: Sequence[Path] = ()) -> Proposal:
    """Ask the back end what the cluster has. The profiles and overrides beat what it suggests."""
    given = site.settle_backend(load_site(overrides, profiles))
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
        config = site.settle_backend(load_site(job, layers))
    keys = ["cluster.container.runtime" if n == "container" else f"cluster.{n}" for n in suggested]
    profile = _nested({key: escape(values[key]) for key in [*keys, *changed]})
    return Proposal(groups, yaml.safe_dump(profile, sort_keys=False, allow_unicode=True), config)


def with_gpu_memory(proposal: Proposal, findings: list[Findings]) -> str:
    """The proposed profile, with the size of the GPUs that the job found, unless one was given."""
    sizes = [found.gpu_bytes for found in findings if found.gpu_bytes]
    if not sizes or proposal.config.cluster.gpu_memory_gb:
        return proposal.profile
    profile = yaml.safe_load(proposal.profile)
    profile["cluster"]["gpu_memory_gb"] = math.floor(10 * min(sizes) / 2**30) / 10
    return yaml.safe_dump(profile, sort_keys=False, allow_unicode=True)


def save_profile(text: str) -> None:
    """Save a profile as the user's usual one, which must not exist yet."""
    user_profile().parent.mkdir(parents=True, exist_ok=True)
    with user_profile().open("x", encoding="utf-8") as file:
        file.write(text)


def try_nodes(proposal: Proposal, parent: Path, nodes: int | None = None) -> list[Findings]:
    """Run the probe on `nodes` nodes, by default two if there are, and return what each found.

    It works in a new folder under `parent`, which stays only if there is a problem.
    """
    config, parent = proposal.config, Path(os.path.abspath(parent))
    backend, gpus = backend_for(config), config.cluster.gpus_per_node or 0
    if nodes is None:
        partitions = (config.cluster.partition or "").split(",")
        usable = (g.count for g in proposal.groups if g.partition in partitions and g.gpus >= gpus)
        nodes = max(1, min(2, sum(usable)))
    if nodes > NODES:
        raise BadInput(f"--nodes must be at most {NODES:,}")
    if nodes > 1 and not proposal.groups:
        raise BadInput("--nodes: without Slurm there is only this machine")
    backend.check(config)
    try:
        folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))
    except OSError as error:
        raise BadInput(f"--folder: cannot write in {parent}: {error.strerror}") from None
    arguments = [[folder, index, nodes, gpus] for index in range(nodes)]
    module, job = "cluster.side_jobs.probe", None
    try:
        probes = TaskSet("doctor", folder, module, arguments, Path.cwd(), together=True)
        backend.run_tasks(config, probes)
        job = SideJob(folder)
        tasks = job.wait(_log_progress)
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


def _log_progress(tasks: list[JobStatus]) -> None:
    if (first := tasks[0]).job_id and len({task.state for task in tasks}) == 1:
        reason = f" ({first.reason})" if first.state == "pending" and first.reason else ""
        log.info(f"Job {first.job_id}: {first.state}{reason}")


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
    """Turn dotted keys into nested sections."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return root

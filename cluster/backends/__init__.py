"""Picks the back end that runs a job. No other module looks at a back end's name.

`status` imports this, so a back end imports what only submission needs where it is used.
"""

import shutil
from collections.abc import Collection

from ...config.schema import Config
from ...protocol.run.submission import JobRef
from ..node.environment import visible_gpus
from ..plan.placement import node_count
from .base import Backend, JobStatus
from .local import LocalBackend
from .slurm.backend import SlurmBackend

_BACKENDS: dict[str, Backend] = {"local": LocalBackend(), "slurm": SlurmBackend()}


def backend_for(config: Config) -> Backend:
    """Return the back end that runs this config's jobs."""
    return _BACKENDS[automatic_choice(config) or config.cluster.backend]


def automatic_choice(config: Config) -> str | None:
    """Return the name that `cluster.backend=auto` stands for here, or None if one is named."""
    if config.cluster.backend != "auto":
        return None
    return "slurm" if shutil.which("sbatch") or _needs_a_cluster(config) else "local"


def backend_of(job: JobRef) -> Backend:
    """Return the back end to ask about a job, without the cost of loading the job's config.

    Until Slurm has given it an id, a job is only the command that submits it, as a local one is.
    """
    return _BACKENDS["slurm" if job.job_id else "local"]


def query(jobs: Collection[JobRef]) -> dict[JobRef, JobStatus]:
    """Return the status of every job, asking each back end once."""
    found: dict[JobRef, JobStatus] = {}
    for backend in set(map(backend_of, jobs)):
        found |= backend.query([job for job in jobs if backend_of(job) is backend])
    return found


def cancel(job: JobRef) -> None:
    """Cancel a job with whichever back end has it."""
    backend_of(job).cancel(job)


def _needs_a_cluster(config: Config) -> bool:
    """A job for GPUs must not train on a login node's CPUs because Slurm's module is not loaded."""
    cluster, available = config.cluster, len(visible_gpus())
    if cluster.gpus_per_node is not None:
        return node_count(config) * cluster.gpus_per_node > available
    if cluster.gpu_type or cluster.gpu_memory_gb:
        return node_count(config) > available
    of_slurm = (cluster.partition, cluster.account, cluster.qos, cluster.reservation)
    return not available and any([*of_slurm, cluster.constraint, cluster.sbatch])

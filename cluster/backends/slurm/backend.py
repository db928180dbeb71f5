"""The Slurm back end. A run is a batch script that requeues itself, and a side job an array."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....config.errors import BadInput
from ....config.schema import Config, Container
from ....protocol.run.directory import Run
from ....protocol.run.submission import JobRef, Submission
from ...containers.entry import create_kernel_folder, freeze_package
from ...containers.runtimes import check_container, check_runtime
from ...node.environment import visible_gpus
from ...plan.placement import Plan
from ..base import Backend, JobStatus, NodeGroup, TaskSet
from . import commands, site, states


class SlurmBackend(Backend):
    """Reaches Slurm through its commands, so it needs neither a REST daemon nor accounting."""

    runs_here = False

    def survey(self, config: Config) -> tuple[list[NodeGroup], dict[str, Any]]:
        if not (groups := site.node_groups(_clusters(config))):
            raise BadInput("Slurm does not answer: `sinfo` lists no partition that is up")
        return groups, site.propose(groups, config.cluster.partition, config.cluster.gpu_type)

    def host_bytes(self, config: Config, plan: Plan) -> int | None:
        is_overridden = any(name.startswith("mem") for name in config.cluster.sbatch)
        return None if is_overridden else self.memory_limit(config)

    def memory_limit(self, config: Config) -> int | None:
        gibibytes = config.cluster.memory_gb_per_gpu
        return None if gibibytes is None else gibibytes << 30

    def container(self, config: Config) -> Container | None:
        return config.cluster.container if config.cluster.container.image else None

    def check(self, config: Config) -> list[str]:
        if not shutil.which("sbatch"):
            raise BadInput(
                "this job is for Slurm, but there is no sbatch here. Load Slurm's module, or run "
                f"on this machine ({len(visible_gpus())} GPUs) with cluster.backend=local."
            )
        check_container(config.cluster.container)
        check_runtime(config.cluster.container)
        return []

    def rehearse(self, config: Config, plan: Plan, run: Run) -> tuple[str | None, list[str]]:
        from .script import render

        script = render(config, plan, run, run.submission(1))
        if not shutil.which("sbatch"):
            return None, ["there is no sbatch here, so Slurm was not asked"]
        check_runtime(config.cluster.container)
        return site.try_script(script, _clusters(config))

    def stage(
        self,
        config: Config,
        plan: Plan,
        run: Run,
        submission: Submission,
        extra: int | None,
        draft: Path,
    ) -> str:
        from .script import render

        script = render(config, plan, run, submission, extra, token=draft.name)
        freeze_package(draft)
        create_kernel_folder(config)
        return script

    def submit(self, job: Submission) -> None:
        answer = commands.sbatch("--parsable", job.script_path).stdout  # JOB or JOB;CLUSTER
        job_id, _, cluster = answer.split()[-1].partition(";")
        job.record_job(job_id, cluster)

    def find(self, job: Submission) -> JobRef | None:
        known = job.job_ref()
        found = states.find(known.folder, _clusters(job.config))
        return found and replace(known, job_id=found[0], cluster=found[1])

    def run_tasks(self, config: Config, tasks: TaskSet) -> None:
        from .tasks import submit_tasks

        submit_tasks(config, tasks)

    def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
        found: dict[JobRef, JobStatus] = {}
        for cluster in {job.cluster for job in jobs}:
            found |= states.query([job for job in jobs if job.cluster == cluster], cluster)
        return found

    def explain_end(self, submission: Submission, status: JobStatus) -> JobStatus:
        return states.explain_end(submission, status)

    def cancel(self, job: JobRef) -> None:
        assert job.job_id
        commands.call("scancel", *commands.on_cluster(job.cluster), job.job_id)


def _clusters(config: Config) -> str | None:
    return config.cluster.sbatch.get("clusters")

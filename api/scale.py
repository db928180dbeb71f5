"""Extra rollout nodes, each in a Slurm job of its own."""

from collections.abc import Sequence

from ..cluster.plan.placement import make_extra_plan, make_plan
from ..cluster.state import cancel_extras, job_state, live_extras
from ..config.errors import BadInput
from ..config.schema import LaterJob, may_change
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Run
from . import preflight
from .resume import changed_keys, config_after
from .submit import check_memory, enqueue, freeze


def scale(run: Run, nodes: int, overrides: Sequence[str]) -> list[str]:
    """Set the number of extra nodes, and return the ids of the jobs that this added."""
    submission = run.submissions()[-1]
    config = config_after(submission, overrides)
    if config.algorithm.is_offline:
        raise BadInput(f"{config.algorithm.name} has no rollouts to add nodes for")
    for key in changed_keys(submission.config, config):
        if not may_change(LaterJob.SCALE, key):
            raise BadInput(f"{key} must be the same on all rollout nodes")
    cancel_extras(submission, keep=nodes)
    missing = nodes - len(live_extras(submission))
    if missing <= 0:
        return []
    if (state := job_state(submission).state) not in ("pending", "running"):
        raise BadInput(f"the run is {state}. Resume it first.")
    config = config.with_values({"cluster.backend": "slurm"})
    if config.cluster.gpus_per_node is None:
        gpus = make_plan(submission.config).gpus_per_node
        config = config.with_values({"cluster.gpus_per_node": gpus})
    config = preflight.settle_site(config, submission.config)
    plan = make_extra_plan(config)
    preflight.check_job(config, plan)
    added = []
    for _ in range(missing):
        index = max(submission.extras(), default=0) + 1
        extra = submission.extra(index)
        with as_private_as(run.root):
            extra.folder.mkdir(parents=True)
            try:
                freeze(run, submission, config, plan, submission.origin.code, index)
                check_memory(run, extra, plan)
                enqueue(extra)
            except BaseException:
                files.remove(extra.folder)
                raise
        added += extra.job_ids()
    return added

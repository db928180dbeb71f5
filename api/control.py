"""Acting on a run that has been submitted: staying with it, stopping it and adding nodes."""

import time
from collections.abc import Sequence

from ..cluster import nodes as cluster_nodes
from ..cluster import state
from ..cluster.backends.base import JobStatus
from ..cluster.plan.placement import make_extra_plan, make_plan
from ..cluster.stages import local_job
from ..config.errors import BadInput, Fatal
from ..config.limits import NODES
from ..config.schema import LaterJob, may_change
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from .login_node import jobs, site, warn

_SQUEUE_SECONDS = 10.0


class RunningJob:
    """Tells when a submission has ended. A local one starts, and restarts, only when polled,
    unless this object `only_watches` what another runs."""

    def __init__(self, run: Run, submission: Submission, only_watches: bool = False) -> None:
        self._submission, self._next_query = submission, 0.0
        self._local = None if only_watches or submission.job_ids() else local_job(run, submission)

    def poll(self) -> JobStatus | None:
        """Return how the job ended, or None while it lives. It is cheap enough to call often."""
        if not files.exists(folder := self._submission.folder):
            raise Fatal(f"{folder} has been moved or deleted. Resume the run where it is now.")
        if self._local:
            return None if self._local.is_alive() else state.job_state(self._submission)
        if time.monotonic() < self._next_query and not self._submission.ending():
            return None
        self._next_query = time.monotonic() + _SQUEUE_SECONDS
        status = state.job_state(self._submission)
        return None if status.is_alive else status


def describe_plan(run: Run, submission: Submission) -> tuple[str, dict[str, str]]:
    """Return the submission's placement in words, and each role's memory plan if it is known."""
    placement = cluster_nodes.placement(run, submission)
    return placement.describe(), cluster_nodes.describe_memory(run, submission)


def stop(run: Run, now: bool = False) -> str:
    """Ask a run to stop, after a save unless `now`. Returns the state in which it was found."""
    submission = state.last_submission(run)
    if (found := state.job_state(submission)).state in ("pending", "running"):
        state.request_stop(submission, now)
    elif found.is_alive:  # an earlier `stop` did not get through to Slurm
        state.dequeue(submission, even_if_suspended=True)
    return found.state


def scale(run: Run, nodes: int, overrides: Sequence[str] = ()) -> list[str]:
    """Set the number of extra rollout nodes, each a Slurm job. Returns the ids of the new jobs."""
    if nodes > NODES:
        raise BadInput(f"--nodes must be at most {NODES:,}")
    submission = state.last_submission(run)
    config = jobs.config_after(submission, overrides)
    if config.algorithm.is_offline:
        raise BadInput(f"{config.algorithm.name} has no rollouts to add nodes for")
    for key in jobs.changed_keys(submission.config, config):
        if not may_change(LaterJob.SCALE, key):
            raise BadInput(f"{key} must be the same on all rollout nodes")
    state.cancel_extras(submission, keep=nodes)
    if not (indexes := _missing_extras(submission, nodes)):
        return []
    if (job := submission.job_ref()).place == "moved":
        raise BadInput(f"the run was moved, but its job looks in {job.folder}. Resume it first.")
    if (found := state.job_state(submission).state) not in ("pending", "running"):
        raise BadInput(f"the run is {found}. Resume it first.")

    if (gpus := config.cluster.gpus_per_node) is None:
        gpus = make_plan(submission.config).gpus_per_node
    config = config.with_values({"cluster.backend": "slurm", "cluster.gpus_per_node": gpus})
    config = site.settle_backend(config, submission.config)
    plan, added = make_extra_plan(config), []
    warn(site.check_job(config, plan))
    while indexes:
        extra, code = submission.extra(index := indexes.pop(0)), submission.origin.code
        with as_private_as(run.root):
            try:
                with jobs.publishing(run, submission, config, plan, code, index) as draft:
                    jobs.plan_memory(run, draft, plan)
            except jobs.Overtaken:  # by another `scale`, whose nodes count too
                indexes = _missing_extras(submission, nodes, after=index)
                continue
            try:
                jobs.enqueue(extra)
            except BaseException:
                extra.withdraw()
                raise
        added += extra.job_ids()
    return added


def _missing_extras(submission: Submission, nodes: int, after: int = 0) -> list[int]:
    """Return the numbers for the extra nodes that are lacking."""
    first = max([after, *submission.extras()]) + 1
    live = [index for index in state.live_extras(submission) if index < first]
    return list(range(first, first + nodes - len(live)))

"""Whether a stage can wait for its parent's weights, and the waiting of a local one.

On Slurm, the batch script does the waiting. Either way, the first node then takes the weights.
"""

from ..config.errors import BadInput
from ..config.schema import Config
from ..protocol.clock import awake_time
from ..protocol.run.directory import Run
from ..protocol.run.stages import ParentWeights
from ..protocol.run.submission import Submission, this_process
from ..protocol.weights import checkpoints
from .backends import backend_for
from .backends.local import LocalJob
from .state import awaited_parent, job_state, last_submission

_POLL_SECONDS, _SQUEUE_SECONDS = 0.3, 10.0


def check_can_wait(config: Config, weights: ParentWeights) -> None:
    """Refuse a job that would wait in vain for weights that are not saved."""
    parent, step = weights.run, weights.step
    if weights.is_gone():
        raise BadInput(f"model.path: {parent.root} has been moved or deleted")
    last = last_submission(parent)
    status, saved = job_state(last), checkpoints.saved_step(parent)
    steps, every = last.config.trainer.steps, last.config.checkpoint.keep_every_steps
    kept = ", ".join(map(str, checkpoints.checkpoints_by_step(parent))) or "none"
    others = f"name a checkpoint, as in RUN@STEP. It keeps: {kept}"
    if status.state == "completed" or (step is not None and not saved < step <= steps):
        problem = f"has no checkpoint of step {weights.known_step()}. It keeps: {kept}"
    elif status.state not in ("pending", "running"):
        problem = f"has {status.state} before its end. Resume it first, or {others}"
    elif step not in (None, steps) and not (step and every and step % every == 0):
        problem = f"will not keep step {step}, which checkpoint.keep_every_steps does not cover"
    elif backend_for(config).runs_here:
        return
    elif not status.job_id:
        problem = "is no Slurm job, so Slurm cannot wait for it. Submit this run once it has ended"
    elif last.config.cluster.sbatch.get("clusters") != config.cluster.sbatch.get("clusters"):
        problem = "is on another cluster, and Slurm cannot wait for a job there"
    else:
        return
    raise BadInput(f"model.path: {parent.root} {problem}.")


class LocalStage(LocalJob):
    """A local job that starts only once its parent has ended, since they may need the same GPUs.

    A parent that this process has submitted runs only while it is polled, so this polls it too.
    """

    def __init__(self, run: Run, submission: Submission) -> None:
        super().__init__(run, submission)
        self._parents_jobs: dict[int, LocalJob] = {}
        """By the number of the parent's submission."""
        self._next_poll = 0.0

    def is_alive(self) -> bool:
        return (not self._launches and self._is_waiting()) or super().is_alive()

    def _is_waiting(self) -> bool:
        if self._submission.stop_request() or self._submission.ending():
            return False
        if awake_time() < self._next_poll:
            return True
        if (weights := awaited_parent(self._submission)) is None or weights.is_gone():
            return False
        last = last_submission(weights.run)
        self._next_poll = awake_time() + (_SQUEUE_SECONDS if last.job_ids() else _POLL_SECONDS)
        origin = last.origin
        if (origin.host, origin.pid) == this_process()[:2] and not last.job_ids():
            return self._parents_jobs.setdefault(
                last.number, local_job(weights.run, last)
            ).is_alive()
        return job_state(last).is_alive


def local_job(run: Run, submission: Submission) -> LocalJob:
    """Return what runs a local submission while it is polled."""
    return (LocalStage if submission.marked("waits") else LocalJob)(run, submission)

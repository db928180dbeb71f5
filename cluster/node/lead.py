"""What the first node's agent does besides: begin attempts, and decide how the launch ends."""

import logging
import socket
import subprocess
import time

from ...protocol.exchange.heartbeats import HeartbeatMonitor, node_name
from ...protocol.run.attempt import Attempt, AttemptRecord, Failure
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan
from ...protocol.run.submission import Ending, Submission
from ...protocol.weights.checkpoints import saved_step
from ...runtime.children import python_command
from ..backends import backend_for
from ..plan.placement import Plan
from .memory import NodeMemory
from .restarts import most_telling, reason_to_give_up

log = logging.getLogger("slurmrl")
_CAUSE_SECONDS = 5.0
_LAST_SYNC_SECONDS = 30.0


class Over(Exception):
    """The launch ends. Without an ending, the run goes on in another."""

    def __init__(self, ending: Ending | None = None) -> None:
        self.ending = ending


class Lead:
    def __init__(
        self, run: Run, submission: Submission, launch: str, plan: Plan, memory: NodeMemory
    ) -> None:
        self.run, self.submission, self.launch = run, submission, launch
        self._memory = memory
        self._memory_plan: MemoryPlan | None = None
        self.cluster = submission.config.cluster
        self.attempt: Attempt | None = None
        self._others = [node_name(index) for index in range(1, plan.trainer_nodes)]
        self._roll = HeartbeatMonitor(self.cluster.node_timeout_seconds)
        self._next_roll_call = 0.0
        self._everyone = HeartbeatMonitor(self.cluster.node_timeout_seconds)
        self._next_census = 0.0
        self._failing_since: float | None = None
        self._tracker: subprocess.Popen[bytes] | None = None
        if submission.config.tracking.uri:
            command = python_command("tracking.mlflow.tracker", run.root, submission.number, launch)
            self._tracker = subprocess.Popen(command)

    def tick(self, result: str | None, own_failure: Failure | None, is_serving: bool) -> None:
        """`result` and `own_failure` are those of this node's ranks in the current attempt."""
        request, leaving = self.submission.stop_request(), self._is_leaving()
        if result == "completed":
            raise Over(Ending("completed"))
        # A trainer that has not yet published anything has nothing to save.
        if request == "abort" or (request and (result or not is_serving)):
            raise Over(Ending("stopped"))
        if result or (leaving and not is_serving):
            raise Over
        if self.attempt is None:
            self._begin_attempt()
        elif failure := self._failure(self.attempt, own_failure):
            log.warning("attempt %d: %s", self.attempt.number, failure.message)
            if failure.kind == "fatal":
                raise Over(Ending("failed", failure.message))
            self.attempt.record_failure(failure)
            if failure.kind == "memory" and self._memory_plan:
                self._memory.trainer_ran_out(self._memory_plan, self.attempt.number)
            if request or leaving:
                raise Over(Ending("stopped") if request else None)
            self._begin_attempt()

    def finish(self, ending: Ending | None) -> None:
        if self.attempt is None or not self.run.is_superseded(self.attempt):
            self.run.release_space()
            if ending:
                self.submission.end(ending)
        self.submission.mark("over", self.launch)
        if self._tracker and ending:  # otherwise the next launch catches up
            try:
                self._tracker.wait(_LAST_SYNC_SECONDS)
            except subprocess.TimeoutExpired:
                log.warning("MLflow is behind. Use `dispatch_job dashboard RUN --push`")

    def silent_nodes(self) -> list[str]:
        """Only for `status`, so it seldom looks."""
        if self.attempt and time.monotonic() > self._next_census:
            self._next_census = time.monotonic() + self.cluster.node_timeout_seconds / 4
            self._everyone.poll(self.attempt)
        return sorted(self._everyone.latest.keys() - self._everyone.live().keys() - {node_name(0)})

    def _is_leaving(self) -> bool:
        return self.launch in self.submission.marked("leave")

    def _failure(self, attempt: Attempt, own: Failure | None) -> Failure | None:
        if self._others and time.monotonic() > self._next_roll_call:
            self._next_roll_call = time.monotonic() + 0.5
            self._roll.poll(attempt, self._others)
        for node in self._others:
            if self._roll.is_lost(node, self.cluster.start_timeout_seconds):
                attempt.record_failure(Failure(f"the trainer's {node} went silent", "killed"))
                raise Over  # only a new allocation can replace it
        reports = [each for each in self._roll.latest.values() if each.attempt == attempt.number]
        failure = most_telling([own, *(heartbeat.trainer_failure for heartbeat in reports)])
        if failure and failure.kind == "peer":  # give the real cause time to come in
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since < _CAUSE_SECONDS:
                return None
        return failure

    def _begin_attempt(self) -> None:
        step, since_progress = saved_step(self.run), list[Failure | None]()
        for attempt in reversed(self.run.attempts()):
            if record := attempt.record():
                if (record.submission, record.step) != (self.submission.number, step):
                    break
                if not record.note:  # a rewind is no start of the trainer
                    since_progress.insert(0, attempt.failure())
        if reason := reason_to_give_up(since_progress, self.cluster.max_restarts):
            raise Over(Ending("failed", reason))
        self.run.reserve_space()
        plan = self._memory_plan = self._memory.for_attempt()
        number, rendezvous = self.submission.number, self._rendezvous()
        record = AttemptRecord(number, self.launch, step, rendezvous, memory=plan)
        if (begun := self.run.new_attempt(record, after=self.attempt)) is None:
            raise Over
        self.attempt, self._failing_since = begun, None
        log.info("attempt %d begins from step %d", begun.number, step)

    def _rendezvous(self) -> str | None:
        if not self._others:
            return None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))  # only to be told a free port
            runs_here = backend_for(self.submission.config).runs_here
            host = "127.0.0.1" if runs_here else socket.gethostname()
            return f"{host}:{probe.getsockname()[1]}"

"""The first node's further duties: it begins each attempt, and decides how the launch ends."""

import logging
import socket
import subprocess
from contextlib import suppress

from ...protocol import files
from ...protocol.clock import awake_time, wait_until
from ...protocol.exchange.heartbeats import HeartbeatMonitor, node_name
from ...protocol.run.attempt import Attempt, AttemptRecord, Failure
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan
from ...protocol.run.submission import Ending, Submission
from ...protocol.weights.checkpoints import saved_step
from ...runtime.children import python_command, start_child, user_environment
from ...runtime.ports import free_port
from ...tracking.mirrors.destinations import destinations_of
from ..backends import backend_for
from ..plan.placement import Plan
from .memory import NodeMemory
from .parent_weights import Handover
from .restarts import likeliest_cause, reason_to_give_up

log = logging.getLogger("slurmrl")
_WAIT_FOR_CAUSE_SECONDS = 5.0
_LAST_SYNC_SECONDS = 30.0


class LaunchOver(Exception):
    """Ends this node's part in the launch. Without an ending, the run goes on in a new launch."""

    def __init__(self, ending: Ending | None = None) -> None:
        self.ending = ending


class Lead:
    """Restarts the trainer after a failure, and writes the submission's ending."""

    def __init__(
        self, run: Run, submission: Submission, launch: str, plan: Plan, memory: NodeMemory
    ) -> None:
        self.run, self.submission, self.launch = run, submission, launch
        self._memory, self._handover = memory, Handover(run, submission)
        self._memory_plan: MemoryPlan | None = None
        self.cluster = submission.config.cluster
        self.attempt: Attempt | None = None
        self._other_trainer_nodes = [node_name(index) for index in range(1, plan.trainer_nodes)]
        self._trainer_monitor = HeartbeatMonitor(self.cluster.node_timeout_seconds)
        self._next_trainer_poll = 0.0
        self._node_monitor = HeartbeatMonitor(self.cluster.node_timeout_seconds)
        self._next_node_poll = 0.0
        self._failing_since: float | None = None
        # A process each, so that a server that hangs holds up no other copy.
        tracker = python_command("tracking.mirrors.tracker", run.root, submission.number, launch)
        self._trackers = {
            each.title: start_child([*tracker, each.name], user_environment(submission.config))
            for each in destinations_of(submission.config)
        }

    def tick(self, result: str | None, local_failure: Failure | None, has_begun: bool) -> None:
        """Begin an attempt if one is needed, or raise `LaunchOver`.

        `result` and `local_failure` are those of this node's ranks in the current attempt.
        """
        request = self.submission.stop_request()
        leaving = self.launch in self.submission.marked("leave")
        if result == "completed":
            raise LaunchOver(Ending("completed"))
        # A trainer that has not yet begun its first step has nothing to save.
        if request == "abort" or (request and (result or not has_begun)):
            raise LaunchOver(Ending("stopped"))
        if result or (leaving and not has_begun):
            raise LaunchOver
        if self.attempt is None:
            if self._handover.is_done():
                self._begin_attempt()
        elif failure := self._failure(self.attempt, local_failure):
            log.warning("attempt %d: %s", self.attempt.number, failure.message)
            if failure.kind == "fatal":
                raise LaunchOver(Ending("failed", failure.message))
            self.attempt.record_failure(failure)
            if failure.kind == "memory" and self._memory_plan:
                self._memory.ran_out("trainer", self._memory_plan, self.attempt.number)
            if request or leaving:
                raise LaunchOver(Ending("stopped") if request else None)
            self._begin_attempt()

    def finish(self, ending: Ending | None) -> None:
        """Record the ending unless another launch has taken over, and tell the other nodes."""
        if self.attempt is None or not self.run.is_superseded(self.attempt):
            if not self.run.was_resumed_after(self.submission):
                self.run.release_space()
            if ending:
                self.submission.end(ending)
        self.submission.mark("over", self.launch)
        if self.attempt:  # a stopped run must not hold on to videos and latents
            files.remove(self.attempt.scoring)
            files.remove(self.attempt.rollouts)
        if not ending:
            return  # the next launch's trackers catch up
        deadline = awake_time() + _LAST_SYNC_SECONDS
        for title, tracker in self._trackers.items():
            with suppress(subprocess.TimeoutExpired):
                wait_until(deadline, tracker.wait)
            if tracker.poll() != 0:
                log.warning("%s is behind. Use `dispatch_job dashboard RUN --push`", title)

    def silent_nodes(self) -> list[str]:
        """Return the nodes whose heartbeats have stopped. Only `status` uses it, so it may lag."""
        if self.attempt and awake_time() > self._next_node_poll:
            self._next_node_poll = awake_time() + self.cluster.node_timeout_seconds / 4
            self._node_monitor.poll(self.attempt)
        silent = self._node_monitor.latest.keys() - self._node_monitor.live().keys()
        return sorted(silent - {node_name(0)})

    def _failure(self, attempt: Attempt, local: Failure | None) -> Failure | None:
        """Return why the attempt has failed on any of the trainer's nodes, if it has."""
        if self._other_trainer_nodes and awake_time() > self._next_trainer_poll:
            self._next_trainer_poll = awake_time() + 0.5
            self._trainer_monitor.poll(attempt, self._other_trainer_nodes)
        for node in self._other_trainer_nodes:
            if self._trainer_monitor.is_lost(node, self.cluster.start_timeout_seconds):
                attempt.record_failure(Failure(f"the trainer's {node} went silent", "killed"))
                raise LaunchOver  # only a new allocation can replace it
        beats = self._trainer_monitor.latest.values()
        remote = [beat.trainer_failure for beat in beats if beat.attempt == attempt.number]
        failure = likeliest_cause([local, *remote])
        if failure and failure.kind == "peer":  # give the real cause time to come in
            self._failing_since = self._failing_since or awake_time()
            if awake_time() - self._failing_since < _WAIT_FOR_CAUSE_SECONDS:
                return None
        return failure

    def _failures_since(self, step: int) -> list[Failure | None]:
        """Return how each of this submission's attempts from that step ended, oldest first."""
        failures: list[Failure | None] = []
        for attempt in reversed(self.run.attempts()):
            if record := attempt.record():
                if (record.submission, record.step) != (self.submission.number, step):
                    break
                if not record.note:  # a rewind is no start of the trainer
                    failures.insert(0, attempt.failure())
        return failures

    def _begin_attempt(self) -> None:
        # A job that was taken for dead must not supersede the one that `resume` put in its place.
        if (ending := self.submission.ending()) or self.run.was_resumed_after(self.submission):
            raise LaunchOver(ending or Ending("stopped"))
        step = saved_step(self.run)
        if reason := reason_to_give_up(self._failures_since(step), self.cluster.max_restarts):
            raise LaunchOver(Ending("failed", reason))
        self.run.reserve_space()
        plan = self._memory_plan = self._memory.for_attempt()
        number, rendezvous = self.submission.number, self._rendezvous()
        record = AttemptRecord(number, self.launch, step, rendezvous, memory=plan)
        if (begun := self.run.new_attempt(record, after=self.attempt)) is None:
            raise LaunchOver  # another launch has taken over
        self.attempt, self._failing_since = begun, None
        log.info("attempt %d begins from step %d", begun.number, step)

    def _rendezvous(self) -> str | None:
        """Return the address at which the ranks meet, if they are on several nodes."""
        if not self._other_trainer_nodes:
            return None
        runs_here = backend_for(self.submission.config).runs_here
        return f"{'127.0.0.1' if runs_here else socket.gethostname()}:{free_port()}"

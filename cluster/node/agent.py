"""The one agent of each node: it follows the newest attempt, and keeps its processes running."""

import logging
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ...protocol import files
from ...protocol.exchange import mailbox
from ...protocol.exchange.heartbeats import (
    Heartbeat,
    HeartbeatMonitor,
    beat,
    node_name,
    record_host,
)
from ...protocol.exchange.tickets import Pointer
from ...protocol.run.attempt import Attempt, AttemptRecord, Failure
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan
from ...protocol.run.submission import Ending
from ...runtime.children import become_child
from ...runtime.process import describe
from ..backends import backend_for
from ..plan.placement import make_extra_plan, make_plan
from .child import Child, stop_all
from .environment import NodeEnvironment
from .keeper import parse_arguments
from .lead import Lead, Over
from .memory import NodeMemory
from .roles import Ranks, Workers

log = logging.getLogger("slurmrl")
_LOOK_AROUND_SECONDS = 1.0


class Agent:
    def __init__(self, scratch: Path, arguments: list[str]) -> None:
        self.scratch, self.options = scratch, parse_arguments(arguments)
        self.run, self.launch = Run(self.options.run), self.options.launch
        self.submission = self.run.submission(self.options.submission)
        self.is_extra = self.options.extra is not None
        self.job = self.submission.extra(self.options.extra) if self.is_extra else self.submission
        self.cluster = self.job.config.cluster
        self.backend = backend_for(self.job.config)
        self.main_plan = make_plan(self.submission.config)
        self.plan = make_extra_plan(self.job.config) if self.is_extra else self.main_plan
        own, index = self.plan.nodes[self.options.node], self.options.node
        self.name = node_name(self.options.extra if self.is_extra else index, self.is_extra)
        names = [f"trainer-{self.name}-{i}" for i in range(own.ranks)]
        self.ranks = Ranks(names, scratch, self.cluster, self.start_rank)
        self.memory = NodeMemory(self.run, self.job, self.plan, self.name)
        self.worker_plan: MemoryPlan | None = None
        self.workers = Workers(
            [], scratch, self.cluster, self.start_worker, self.run, on_shortage=self.go_leaner
        )
        names = [f"teacher-{self.name}-0"] * own.teaches
        self.teachers = Workers(
            names, scratch, self.cluster, self.start_teacher, self.run, "trainers.teacher_node"
        )
        self.lead: Lead | None = None
        if index == 0 and not self.is_extra:
            self.lead = Lead(self.run, self.submission, self.launch, self.plan, self.memory)
        self.following: tuple[Attempt, AttemptRecord] | None = None
        self.pointer: Pointer | None = None
        self.roll = HeartbeatMonitor(
            self.cluster.extra_idle_minutes * 60
            if self.is_extra
            else self.cluster.node_timeout_seconds
        )
        self.last_beat: tuple[Heartbeat | None, float] = (None, 0.0)
        self.terminated = False
        self._next_look = 0.0

    @cached_property
    def environment(self) -> NodeEnvironment:
        return NodeEnvironment(self.plan, self.options.node, self.scratch, os.environ)

    def serve(self) -> None:
        """An exception that escapes makes the keeper start another agent."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        with suppress(OSError):
            os.chdir(self.submission.origin.cwd)  # rewards may open files by relative paths
        try:
            while True:
                self.tick()
                time.sleep(self.plan.poll_seconds)
        except Over as over:
            ending = over.ending
        except Exception as error:
            failure = describe(error)
            if failure.kind != "fatal" and not isinstance(error, files.Damaged):
                if self.lead and self.lead.attempt:
                    self.lead.attempt.record_failure(failure)
                raise
            message = str(error) if isinstance(error, files.Damaged) else failure.message
            ending = Ending("failed", message)
            self.ranks.failure = self.workers.failure = Failure(message, "fatal")
        stop_all([*self.ranks.children, *self.teachers.children])
        with suppress(OSError):
            self.workers.stop()
            self.send_heartbeat()
        if self.lead:
            self.lead.finish(ending)
        elif self.is_extra and ending:
            self.job.end(ending)

    def tick(self) -> None:
        if self.lead:
            self.lead.tick(self.ranks.result, self.ranks.failure, self.pointer is not None)
            self.follow(self.lead.attempt)
        if self.terminated or time.monotonic() > self._next_look:
            pause = max(_LOOK_AROUND_SECONDS, 4 * self.plan.poll_seconds)
            self._next_look = time.monotonic() + pause
            self.look_around()
        if self.following:
            self.mirror_pointer(self.following[0])
            self.ranks.tend()
            self.workers.tend()
            self.teachers.tend()
            self.send_heartbeat()

    def look_around(self) -> None:
        """Notice a new attempt, and every reason to end."""
        if self.terminated:  # preempted, perhaps with a grace time in which the trainer can save
            self.terminated = False
            if not self.ranks.children:
                raise Over
            self.job.mark("leave", self.launch)
        if self.submission.ending() or self.launch in self.job.marked("over"):
            raise Over(Ending("completed") if self.is_extra else None)
        self.follow(self.run.attempt(self.run.highest_attempt()))
        if self.is_extra:
            if self.launch in self.job.marked("leave") or self.job.ending():
                raise Over
            if self.workers.failure and not self.workers.count:
                raise Over(Ending("failed", self.workers.failure.message))
        if not self.lead:
            if self.following:
                self.roll.poll(self.following[0], [node_name(0)])
            if self.roll.is_lost(
                node_name(0), 0 if self.is_extra else self.cluster.start_timeout_seconds
            ):
                log.warning("%s leaves: the trainer's first node is silent", self.name)
                raise Over(Ending("stopped", "the trainer stayed away") if self.is_extra else None)

    def follow(self, attempt: Attempt | None) -> None:
        if attempt is None or (self.following and attempt.number <= self.following[0].number):
            return
        if (record := attempt.record()) is None:
            return
        ours = record.submission == self.submission.number
        if not (ours and (self.is_extra or record.launch == self.launch)):
            if self.following or record.submission > self.submission.number:
                log.warning("%s leaves: attempt %d has taken over", self.name, attempt.number)
                raise Over(Ending("stopped") if self.is_extra else None)
            return
        self.following, self.pointer = (attempt, record), None
        if self.lead or self.is_extra:
            self.job.mark("began", self.launch)
        record_host(attempt, self.name, os.uname().nodename)
        mailbox.mirror_pointer(self.scratch, None)
        if self.plan.nodes[self.options.node].workers:
            self.plan_workers()  # first, since the ranks may need the memory that they give up
        self.ranks.restart(attempt)

    @property
    def attempt_plan(self) -> MemoryPlan:
        assert self.following
        # A release of format 1, which recorded no plan, may be running the job that we joined.
        return self.following[1].memory or MemoryPlan(None, None, None)

    def plan_workers(self) -> None:
        """Workers stay up from one attempt to the next, unless their memory plan changes."""
        plan, before = self.memory.for_workers(self.attempt_plan), self.worker_plan
        self.worker_plan = plan
        if plan is None:
            self.workers.replace([])
            self.workers.failure = Failure(self.memory.why_no_workers(), "memory")
        elif before is None or before.worker != plan.worker:
            own = self.plan.with_tensor_parallel(plan.tensor_parallel).nodes[self.options.node]
            self.workers.replace([f"rollout-{self.name}-{i}" for i in range(len(own.workers))])

    def go_leaner(self, failure: Failure) -> Failure | None:
        """After a worker ran out of memory. With no plan left, the others stay as they are."""
        assert self.following and self.worker_plan
        self.memory.worker_ran_out(self.worker_plan, self.following[0].number)
        if self.memory.for_workers(self.attempt_plan) is None:
            return Failure(f"{failure.message}\n{self.memory.why_no_workers()}", "memory")
        self.plan_workers()
        return None

    def mirror_pointer(self, attempt: Attempt) -> None:
        with suppress(files.Damaged):  # the trainer writes it again before long
            pointer = attempt.pointer()
            if pointer and (self.pointer is None or pointer.sequence > self.pointer.sequence):
                self.pointer = pointer
                mailbox.mirror_pointer(self.scratch, pointer)

    def send_heartbeat(self) -> None:
        if not self.following:
            return
        attempt, weights = self.following[0], self.pointer.weights if self.pointer else ""
        heartbeat = Heartbeat(
            os.uname().nodename,
            attempt.number,
            self.workers.count,
            self.workers.holding,
            weights if self.workers.are_asleep(weights) else None,
            self.ranks.failure,
            self.workers.failure or self.teachers.failure,
            ready=self.workers.ready,
            is_training=self.ranks.is_training,
            silent=self.lead.silent_nodes() if self.lead else [],
            outage=self.workers.outage,
        )
        last, when = self.last_beat
        urgent = last is None or replace(heartbeat, holding=[]) != replace(last, holding=[])
        if urgent or time.monotonic() - when > min(5.0, self.cluster.node_timeout_seconds / 8):
            beat(attempt, self.name, replace(heartbeat, beat=time.monotonic_ns()))
            self.last_beat = (heartbeat, time.monotonic())

    def start_rank(self, child: Child, index: int) -> None:
        spans_hosts = not self.backend.runs_here and self.plan.trainer_nodes > 1
        self.start(child, self.environment.for_rank(index, spans_hosts), self.attempt_plan)

    def start_worker(self, child: Child, index: int) -> None:
        assert self.worker_plan
        environment = self.environment.for_worker(
            index, self.worker_plan.tensor_parallel, self.job.config
        )
        self.start(child, environment, self.worker_plan)

    def start_teacher(self, child: Child, index: int) -> None:
        self.start(child, self.environment.for_teacher(), self.attempt_plan)

    def start(self, child: Child, environment: dict[str, str], memory: MemoryPlan) -> None:
        assert self.following
        (attempt, record), earlier = self.following, child.mailbox.assignment()
        assignment = mailbox.Assignment(
            name=child.name,
            scratch=str(self.scratch),
            run_dir=str(self.run.root),
            submission=self.submission.number,
            extra=self.options.extra,
            launch=self.launch,
            attempt=attempt.number,
            starts=earlier.starts + 1 if earlier else 0,
            rendezvous=record.rendezvous,
            on_gpu=self.environment.on_gpu,
            memory=memory,
            ranks=self.main_plan.ranks,
            workers=self.main_plan.with_tensor_parallel(self.attempt_plan.tensor_parallel).workers,
            worker_nodes=[node_name(i) for i, n in enumerate(self.main_plan.nodes) if n.workers],
            poll_seconds=self.plan.poll_seconds,
            job_end=self.options.job_end,
            memory_limit=self.backend.memory_limit(self.job.config),
            teacher_nodes=[node_name(i) for i, n in enumerate(self.main_plan.nodes) if n.teaches],
        )
        child.start(assignment, environment, attempt.logs)


if __name__ == "__main__":
    become_child()
    Agent(Path(sys.argv[1]), sys.argv[2:]).serve()

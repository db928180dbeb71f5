"""The node agent, which follows the run's newest attempt and keeps its node's processes running.

It alone polls the shared pointer and writes the node's heartbeat, however many processes it has.
"""

import logging
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.exchange import heartbeats, mailbox
from ...protocol.exchange.heartbeats import Heartbeat, HeartbeatMonitor, node_name
from ...protocol.exchange.meetings import Meetings
from ...protocol.exchange.tickets import Pointer
from ...protocol.provenance import record_packages
from ...protocol.run.attempt import Attempt, AttemptRecord, Failure
from ...protocol.run.directory import Run
from ...protocol.run.memory import MemoryPlan
from ...protocol.run.submission import Ending
from ...runtime.children import on_parent_death, start_logging
from ...runtime.process import describe
from ..backends import backend_for
from ..plan.placement import Plan, make_extra_plan, make_plan
from .child import Child, stop_all
from .environment import NodeEnvironment, computes_on_gpu
from .keeper import parse_arguments
from .lead import LaunchOver, Lead
from .memory import NodeMemory
from .roles import Ranks, Workers, services_of

log = logging.getLogger("slurmrl")
_RUN_CHECK_SECONDS = 1.0
_FIRST_NODE = node_name(0)


class _Followed(NamedTuple):
    attempt: Attempt
    record: AttemptRecord


class NodeAgent:
    """Supervises one node of the run's main job, or the only node of an extra rollout job."""

    def __init__(self, scratch: Path, arguments: list[str]) -> None:
        self.scratch, self.options = scratch, parse_arguments(arguments)
        self.run, self.launch = Run(self.options.run), self.options.launch
        self.submission = self.run.submission(self.options.submission)
        self.job, index = self.submission.job(self.options.extra), self.options.node
        self.cluster, self.backend = self.job.config.cluster, backend_for(self.job.config)
        self.main_plan = make_plan(self.submission.config)
        self.is_extra = self.options.extra is not None
        if self.is_extra:
            self.plan = make_extra_plan(self.job.config)
            self.name = node_name(self.options.extra, extra=True)
            self.monitor = HeartbeatMonitor(self.cluster.extra_idle_minutes * 60)
        else:
            self.plan, self.name = self.main_plan, node_name(index)
            self.monitor = HeartbeatMonitor(self.cluster.node_timeout_seconds)
        self.node = self.plan.nodes[index]
        self.memory = NodeMemory(self.run, self.job, self.plan, self.name)

        ranks = [f"trainer-{self.name}-{i}" for i in range(self.node.ranks)]
        self.ranks = Ranks(ranks, scratch, self.cluster)
        meetings = Meetings(self.submission.folder, self.launch)
        # How many workers there are depends on the memory plan, which comes with an attempt.
        self.workers = Workers("worker", [], scratch, self.cluster, self.run, meetings)
        self._planned_services, self.services = services_of(self.plan, index), dict[str, Workers]()
        for role, planned in self._planned_services.items():
            names = [f"{role}-{self.name}-{i}" for i in range(len(planned))]
            self.services[role] = Workers(role, names, scratch, self.cluster, self.run)
        self.roles: dict[str, Ranks | Workers] = {"trainer": self.ranks, "rollout": self.workers}
        self.roles |= self.services
        self.lead: Lead | None = None
        if self.name == _FIRST_NODE:
            self.lead = Lead(self.run, self.submission, self.launch, self.plan, self.memory)

        self.following: _Followed | None = None
        self.worker_plan: MemoryPlan | None = None
        self.pointer: Pointer | None = None
        self._last_heartbeat: Heartbeat | None = None
        self._last_heartbeat_time = self._next_run_check = 0.0
        self._got_sigterm = False

    @cached_property
    def environment(self) -> NodeEnvironment:
        """It is made on first use, so that a node with too few GPUs fails the run with a reason."""
        return NodeEnvironment(self.plan, self.options.node, self.scratch, os.environ)

    def serve(self) -> None:
        """Run until the launch is over. After an exception, the keeper starts another agent."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        with suppress(OSError):
            os.chdir(self.submission.origin.cwd)  # rewards may open files by relative paths
        record_packages(self.submission)
        self._open_caches()
        try:
            while True:
                self.tick()
                time.sleep(self.plan.poll_seconds)
        except LaunchOver as over:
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
        stop_all(
            [c for role in self.roles.values() if role is not self.workers for c in role.children]
        )
        with suppress(OSError):
            self.workers.stop()
            self._send_heartbeat()
        # Only the first node decides how the run ends, and an extra node how its own job does.
        if not files.exists(self.job.folder):
            log.warning("%s leaves: %s has been moved or deleted", self.name, self.run.root)
        elif self.lead:
            self.lead.finish(ending)
        elif self.is_extra and ending:
            self.job.end(ending)
        for role in self.roles.values():
            role.cache.close()

    def tick(self) -> None:
        """Do one round of supervision. Raises `LaunchOver` when this node should end."""
        if self.lead:
            has_begun = self.pointer is not None and self.ranks.is_training
            self.lead.tick(self.ranks.result, self.ranks.failure, has_begun)
            self._follow(self.lead.attempt)
        if self._got_sigterm or awake_time() > self._next_run_check:
            pause = max(_RUN_CHECK_SECONDS, 4 * self.plan.poll_seconds)
            self._next_run_check = awake_time() + pause
            self._check_run()
        if self.following:
            self._mirror_pointer(self.following.attempt)
            self.ranks.check()
            self._supervise_workers()
            self._supervise_services()
            self._send_heartbeat()

    def _open_caches(self) -> None:
        """The first node of each role archives its compiled kernels, since all have the same."""
        on_gpu = computes_on_gpu(self.plan, os.environ)
        for role in self.node.roles:
            saves = _nodes_with(role, self.plan)[0] == node_name(self.options.node)
            self.roles[role].cache.open(self.job.config, self.run.model, on_gpu, saves)

    def _on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True

    def _check_run(self) -> None:
        """Look in the run directory for a new attempt, and for every reason to end."""
        if self._got_sigterm:  # preempted, perhaps with a grace time in which the trainer can save
            self._got_sigterm = False
            if not self.ranks.children:
                raise LaunchOver
            self.job.mark("leave", self.launch)
        if self.submission.ending() or self.launch in self.job.marked("over"):
            raise LaunchOver(Ending("completed") if self.is_extra else None)
        highest = self.run.highest_attempt(polling=True)
        if self.following and highest < self.following.attempt.number:
            if not files.exists(self.following.attempt.folder):  # another run may take the path
                raise LaunchOver
        else:
            self._follow(self.run.attempt(highest))
        if self.is_extra:
            if self.launch in self.job.marked("leave") or self.job.ending():
                raise LaunchOver
            if self.workers.failure and not self.workers.count:
                raise LaunchOver(Ending("failed", self.workers.failure.message))
        if not self.lead and self._is_first_node_lost():
            log.warning("%s leaves: the trainer's first node is silent", self.name)
            ending = Ending("stopped", "the trainer stayed away")
            raise LaunchOver(ending if self.is_extra else None)

    def _is_first_node_lost(self) -> bool:
        if self.following:
            self.monitor.poll(self.following.attempt, [_FIRST_NODE])
        startup_seconds = 0 if self.is_extra else self.cluster.start_timeout_seconds
        return self.monitor.is_lost(_FIRST_NODE, startup_seconds)

    def _follow(self, attempt: Attempt | None) -> None:
        """Move on to `attempt` if it is new and belongs to this launch, and restart the ranks."""
        if attempt is None or (self.following and attempt.number <= self.following.attempt.number):
            return
        if (record := attempt.record(polling=True)) is None:
            return
        # An extra node outlives the main job's requeues, so it follows every launch.
        is_same_launch = self.is_extra or record.launch == self.launch
        if record.submission != self.submission.number or not is_same_launch:
            if self.following or record.submission > self.submission.number:
                log.warning("%s leaves: attempt %d has taken over", self.name, attempt.number)
                raise LaunchOver(Ending("stopped") if self.is_extra else None)
            return
        self.following, self.pointer = _Followed(attempt, record), None
        if self.lead or self.is_extra:
            self.job.mark("began", self.launch)
        heartbeats.record_host(attempt, self.name, os.uname().nodename)
        mailbox.mirror_pointer(self.scratch, None)
        if self.node.workers:
            self._plan_workers()  # first, since the ranks may need the memory that they give up
        spans_hosts = not self.backend.runs_here and self.plan.trainer_nodes > 1
        for index, rank in enumerate(self.ranks.reset_for(attempt)):
            self._start(rank, self.environment.for_rank(index, spans_hosts), self._attempt_plan)

    @property
    def _attempt_plan(self) -> MemoryPlan:
        assert self.following
        # A release of format 1, which recorded no plan, may be running the job that we joined.
        return self.following.record.memory or MemoryPlan(None, None, None)

    def _plan_workers(self) -> None:
        """Choose the workers' memory plan. They stay up between attempts unless it changes."""
        plan, before = self.memory.for_workers(self._attempt_plan), self.worker_plan
        self.worker_plan = plan
        if plan is None:
            self.workers.replace([])
            self.workers.failure = Failure(self.memory.why_no_workers(), "memory")
        elif before is None or before.worker != plan.worker:
            node = self.plan.with_tensor_parallel(plan.tensor_parallel).nodes[self.options.node]
            firsts = [f"rollout-{self.name}-{i}" for i in range(len(node.workers))]
            further = range(2, plan.worker.workers_per_gpu + 1) if plan.worker else ()
            self.workers.replace(firsts + [f"{name}.{n}" for n in further for name in firsts])

    def _supervise_workers(self) -> None:
        if out_of_memory := self.workers.check():
            self._use_less_memory(*out_of_memory)
        for index, worker in self.workers.to_start():
            assert self.worker_plan
            size = self.worker_plan.tensor_parallel
            environment = self.environment.for_worker(index, size, self.job.config)
            self._start(worker, environment, self.worker_plan)

    def _use_less_memory(self, worker: Child, failure: Failure) -> None:
        """Move all workers to a leaner plan, or if none is left, give up the one that ran out."""
        assert self.following and self.worker_plan
        self.memory.ran_out("rollout", self.worker_plan, self.following.attempt.number)
        if self.memory.for_workers(self._attempt_plan) is None:
            message = f"{failure.message}\n{self.memory.why_no_workers()}"
            self.workers.give_up(worker, Failure(message, "memory"))
        else:
            self._plan_workers()

    def _supervise_services(self) -> None:
        for role, processes in self.services.items():
            if out_of_memory := processes.check():
                processes.give_up(*out_of_memory)  # it has no leaner plan
            for index, child in processes.to_start():
                gpus, reward = self._planned_services[role][index]
                self._start(
                    child, self.environment.for_service(role, gpus), self._attempt_plan, reward
                )

    def _mirror_pointer(self, attempt: Attempt) -> None:
        """Copy the trainer's pointer to the node's disk, where the workers read it."""
        with suppress(files.Damaged):  # the trainer writes it again before long
            pointer = attempt.pointer()
            if pointer and (self.pointer is None or pointer.sequence > self.pointer.sequence):
                self.pointer = pointer
                if self.following and pointer.version > self.following.record.step:
                    self.ranks.cache.note_progress()  # only the first rank reports its steps
                mailbox.mirror_pointer(self.scratch, pointer)

    def _send_heartbeat(self) -> None:
        """Write at once when there is news, and otherwise often enough to count as alive."""
        if not self.following:
            return
        attempt, weights = self.following.attempt, self.pointer.weights if self.pointer else ""
        failures = (role.failure for role in (self.workers, *self.services.values()))
        heartbeat = Heartbeat(
            os.uname().nodename,
            attempt.number,
            0 if self.node.assists else self.workers.count,
            self.workers.holding,
            weights if self.workers.are_asleep(weights) else None,
            self.ranks.failure,
            next(filter(None, failures), None),
            ready=self.workers.ready,
            is_training=self.ranks.is_training,
            silent=self.lead.silent_nodes() if self.lead else [],
            outage=self.workers.outage,
        )
        last, age = self._last_heartbeat, awake_time() - self._last_heartbeat_time
        # The blocks held change all the time, and are not urgent.
        is_news = last is None or replace(heartbeat, holding=[]) != replace(last, holding=[])
        if is_news or age > min(5.0, self.cluster.node_timeout_seconds / 8):
            heartbeats.beat(attempt, self.name, replace(heartbeat, beat=time.monotonic_ns()))
            self._last_heartbeat, self._last_heartbeat_time = heartbeat, awake_time()

    def _start(
        self, child: Child, environment: dict[str, str], memory: MemoryPlan, reward: str = ""
    ) -> None:
        assert self.following
        (attempt, record), earlier = self.following, child.mailbox.assignment()
        plan = self.main_plan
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
            ranks=plan.ranks,
            workers=plan.with_tensor_parallel(self._attempt_plan.tensor_parallel).workers,
            worker_nodes=_nodes_with("rollout", plan),
            poll_seconds=self.plan.poll_seconds,
            memory_limit=self.backend.memory_limit(self.job.config),
            teacher_nodes=_nodes_with("teacher", plan),
            node=self.name,
            reward_nodes=_nodes_with("reward", plan),
            reward=reward,
        )
        child.start(assignment, environment, attempt.logs)


def _nodes_with(role: str, plan: Plan) -> list[str]:
    return [node_name(index) for index, node in enumerate(plan.nodes) if role in node.roles]


if __name__ == "__main__":
    on_parent_death(signal.SIGKILL)  # and until `serve` handles TERM, that ends the agent
    start_logging()
    NodeAgent(Path(sys.argv[1]), sys.argv[2:]).serve()

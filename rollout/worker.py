"""The worker loop: claim tickets, hold the right weights, generate, score, deliver."""

import logging
import time

from ..models.trained_weights import trained_weights
from ..protocol import files
from ..protocol.exchange import outcomes
from ..protocol.exchange.tickets import Block, Pointer
from ..protocol.files import Damaged
from ..protocol.weights.versions import parse_name
from ..runtime.process import Process
from ..tracking.trace import traced
from .engines.base import Engine
from .headroom import Headroom
from .jobs import Job, Tasks
from .usage import Usage
from .weights.adapter_follower import AdapterFollower
from .weights.follower import Follower

log = logging.getLogger("slurmrl")
_LOOK_SECONDS = 0.02
_STAGING_LOOK_SECONDS = 0.005
_TRACE_SECONDS = 0.3


class Worker:
    def __init__(
        self,
        process: Process,
        engine: Engine,
        tasks: Tasks,
        sleeps: bool,
        headroom: Headroom | None = None,
    ) -> None:
        self.process, self.engine, self.tasks, self.sleeps = process, engine, tasks, sleeps
        self.usage, self.headroom = Usage(), headroom
        is_first = process.assignment.name == f"rollout-{process.assignment.worker_nodes[0]}-0"
        self.steps_to_trace = set(process.config.tracking.profile_steps if is_first else ())
        is_whole = trained_weights(process.config).publishes_whole_model
        follower = Follower if is_whole else AdapterFollower
        self.weights = follower(process, engine, self.usage)
        self.claimer = outcomes.Claimer(
            process.assignment.name, 2 * process.assignment.poll_seconds
        )
        self.attempt: int | None = None
        self.rejected: str | None = None
        self.waiting: list[Block] = []
        """Claimed, and waiting for their weights."""
        self.jobs: list[Job] = []

    def run(self) -> None:
        while True:
            self.look_around()
            seconds = _STAGING_LOOK_SECONDS if self.weights.is_staging else _LOOK_SECONDS
            was_busy = self.engine.is_busy()  # not while every episode waits for its tools
            if can_generate := bool(self.generating() and self.weights.held):
                self.generate(seconds)
            else:
                time.sleep(seconds)
            self.usage.account(was_idle=not (can_generate and was_busy))

    def generate(self, seconds: float) -> None:
        assert self.attempt and self.weights.held
        step = parse_name(self.weights.held)[1]
        is_traced = step in self.steps_to_trace
        self.steps_to_trace.discard(step)
        with traced(self.process.run.attempt(self.attempt), "rollout", step, is_traced):
            until = time.monotonic() + (_TRACE_SECONDS if is_traced else seconds)
            while self.generating() and time.monotonic() < until:
                for (job, ticket), completions in self.engine.step():
                    self.tasks.score(job, ticket, completions)
        # Not at first, while the trainer still compiles and leaves the GPU idle.
        if self.headroom and self.process.status.delivered > 2 and self.headroom.is_found():
            self.process.report(workers_per_gpu=2)

    def generating(self) -> list[Block]:
        return [job.block for job in self.jobs if job.is_generating]

    def look_around(self) -> None:
        pointer = self.process.pointer()
        if (attempt := pointer.attempt if pointer else None) != self.attempt:
            self.abandon()
            self.attempt = attempt
        self.deliver()
        must_rest = self.sleeps and (pointer is None or pointer.turn == "trainer")
        if must_rest and not self.waiting and not self.generating():
            if not self.engine.sleep():
                self.weights.forget()
            self.process.report(asleep=pointer and pointer.weights)
        elif pointer:
            self.engine.wake()
            if not must_rest:
                self.claim(pointer)
            self.follow(pointer)
            self.start_what_can()
        self.report()

    def abandon(self) -> None:
        """A new attempt wants nothing from the old one."""
        if self.jobs or self.waiting:
            log.info("attempt %s is over; its requests are abandoned", self.attempt)
        for job in self.jobs:
            job.cancel()
        self.engine.abort()
        self.weights.forget()
        self.waiting, self.jobs, self.rejected = [], [], None

    def claim(self, pointer: Pointer) -> None:
        """Up to its share of the window, lest it hoard what other workers could start on."""
        tickets = sum(block.count for block in self.generating() if block.kind == "train")
        most = pointer.share * (self.process.config.rollout.max_staleness + 1)
        has_room = not self.waiting and tickets < most and self.engine.has_room()
        attempt = self.process.run.attempt(pointer.attempt)
        self.waiting += self.claimer.claim(attempt, pointer, has_room)
        self.report()

    def wanted_weights(self, pointer: Pointer) -> str:
        """The newest, even with requests in flight, unless an evaluation pins others."""
        generating = self.generating()
        for block in (*generating, *self.waiting):
            if block.pinned:
                # Training tickets must first run out, if those weights are too old for them.
                too_old = any(each.version > block.version for each in generating)
                return (self.weights.held or pointer.weights) if too_old else block.pinned
        return pointer.weights

    def follow(self, pointer: Pointer) -> None:
        if (wanted := self.wanted_weights(pointer)) == self.rejected:
            return
        try:
            self.weights.approach(wanted, if_missing=lambda: self.drop_stale_evaluations(pointer))
        except Damaged as error:  # the trainer will start again, with full weights
            assert self.attempt
            outcomes.reject_weights(self.process.run.attempt(self.attempt), str(error))
            self.rejected = wanted

    def drop_stale_evaluations(self, pointer: Pointer) -> None:
        """While we were slow, others may have done our block, and its weights are then deleted."""
        if not any(block.pinned for block in self.waiting):
            return
        listed = files.list_names(self.process.run.weights)
        if pointer.weights not in listed:
            return  # the listing is behind, and says nothing of what is gone
        for block in [each for each in self.waiting if each.pinned not in (None, *listed)]:
            attempt = self.process.run.attempt(block.attempt)
            outcomes.publish_failure(attempt, block.name, "its weights were deleted")
            self.waiting.remove(block)

    def start_what_can(self) -> None:
        for block in [block for block in self.waiting if self.can_start(block)]:
            self.waiting.remove(block)
            self.jobs.append(job := Job(block))
            for request in self.tasks.requests(job):
                self.engine.add(request)

    def can_start(self, block: Block) -> bool:
        held = self.weights.held
        if held is None or block.pinned:
            return block.pinned is not None and block.pinned == held
        holds_up_evaluation = any(each.pinned not in (None, held) for each in self.waiting)
        return parse_name(held)[1] >= block.version and not holds_up_evaluation

    def deliver(self) -> None:
        for job in [job for job in self.jobs if job.is_scored]:
            results = job.outcomes()
            usable = [outcome for outcome in results if outcome.dropped is None]
            if usable and job.block.kind == "train":
                usable[0].usage = self.usage.take()
            outcomes.publish(self.process.run.attempt(job.block.attempt), job.block, results)
            self.jobs.remove(job)
            self.process.report(delivered=self.process.status.delivered + 1)

    def report(self) -> None:
        holding = [block.name for block in (*self.waiting, *(job.block for job in self.jobs))]
        outage = self.tasks.outage
        self.process.report(holding=holding, is_loading=False, is_ready=True, outage=outage)

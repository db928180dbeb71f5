"""The worker's loop: deliver, claim, follow the weights, start blocks, generate.

One thread does all of this in turn, so the weights change only between two steps of the engine.
What a ticket stands for is the `Producer`'s business.
"""

import logging
import time

from ..models.trained_weights import trained_weights
from ..protocol import files
from ..protocol.clock import awake_time
from ..protocol.exchange import outcomes
from ..protocol.exchange.tickets import Block, Pointer
from ..protocol.files import Damaged
from ..protocol.weights.versions import is_only_evaluated, parse_name
from ..runtime.process import Process
from ..tracking.trace import traced
from .engines.base import Engine
from .producer import Producer
from .usage import Usage
from .weights.adapter_follower import AdapterFollower
from .weights.delta_follower import DeltaFollower

log = logging.getLogger("slurmrl")
# How long the worker generates before it reads the pointer again: usually, while a delta is
# about to be ready, and under the profiler.
_SLICE_SECONDS, _STAGING_SLICE_SECONDS, _TRACED_SLICE_SECONDS = 0.02, 0.005, 0.3


class Worker:
    """Serves the tickets that the trainer's pointer offers, until its process is killed."""

    def __init__(self, process: Process, engine: Engine, producer: Producer, sleeps: bool) -> None:
        """A worker that `sleeps` frees its GPU whenever it is the trainer's turn."""
        self.process, self.engine, self.producer, self.sleeps = process, engine, producer, sleeps
        self.usage = Usage()
        assignment = process.assignment
        is_first = assignment.name == f"rollout-{assignment.worker_nodes[0]}-0"
        self.steps_to_trace = set(process.config.tracking.profile_steps if is_first else ())
        is_whole = trained_weights(process.config).publishes_whole_model
        follower = DeltaFollower if is_whole else AdapterFollower
        self.weights = follower(process, engine, self.usage)
        self.claimer = outcomes.Claimer(assignment.name, 2 * assignment.poll_seconds)
        self.attempt: int | None = None
        self.rejected: str | None = None
        """The version that this worker found damaged, and does not try again in this attempt."""
        self.waiting: list[Block] = []
        """The blocks that are claimed, and wait for their weights."""

    def run(self) -> None:
        while True:
            self.exchange()
            seconds = _STAGING_SLICE_SECONDS if self.weights.is_staging else _SLICE_SECONDS
            if self.producer.generating and self.weights.held:
                was_idle = not self.engine.is_busy()  # as when every episode waits for its tools
                self.generate(seconds)
            else:
                was_idle = True
                time.sleep(seconds)
            self.usage.account(was_idle)

    def exchange(self) -> None:
        """The half of a step that deals with the run directory."""
        pointer = self.process.pointer()
        if (attempt := pointer.attempt if pointer else None) != self.attempt:
            self.begin_attempt(attempt)
        self.deliver()
        is_trainers_turn = self.sleeps and (pointer is None or pointer.turn == "trainer")
        if is_trainers_turn and not self.waiting and not self.producer.generating:
            if not self.engine.sleep():
                self.weights.forget()
            self.process.report(asleep=pointer and pointer.weights)
        elif pointer:
            self.engine.wake()
            if not is_trainers_turn:
                self.claim(pointer)
            self.follow_weights(pointer)
            self.start_blocks()
        self.report()

    def generate(self, seconds: float) -> None:
        """The other half of a step: it runs the engine for a slice of time."""
        assert self.attempt and self.weights.held
        step = parse_name(self.weights.held)[1]
        is_traced = step in self.steps_to_trace
        self.steps_to_trace.discard(step)
        with traced(self.process.run.attempt(self.attempt), "rollout", step, is_traced):
            until = awake_time() + (_TRACED_SLICE_SECONDS if is_traced else seconds)
            while self.producer.generating and awake_time() < until:
                self.producer.step()

    def begin_attempt(self, attempt: int | None) -> None:
        """Drops all work and weights, since a restarted trainer wants none of the old ones."""
        if self.producer.blocks or self.waiting:
            log.info("attempt %s is over; its requests are abandoned", self.attempt)
        self.producer.abort()
        self.weights.forget()
        self.attempt, self.waiting, self.rejected = attempt, [], None

    def deliver(self) -> None:
        """Writes the outcomes of every scored block into the run directory."""
        for block in filter(self.producer.is_scored, self.producer.blocks):
            results = self.producer.take_outcomes(block)
            usable = [outcome for outcome in results if outcome.dropped is None]
            if usable and block.kind == "train":
                usable[0].usage = self.usage.take() | self.engine.take_usage()
            outcomes.publish(self.process.run.attempt(block.attempt), block, results)
            self.process.report(delivered=self.process.status.delivered + 1)

    def claim(self, pointer: Pointer) -> None:
        """Claims at most its share of the staleness window, and leaves the rest to the others."""
        tickets = sum(block.count for block in self.producer.generating if block.kind == "train")
        most = pointer.share * (self.process.config.rollout.max_staleness + 1)
        has_room = not self.waiting and tickets < most and self.producer.has_room()
        attempt = self.process.run.attempt(pointer.attempt)
        self.waiting += self.claimer.claim(attempt, pointer, has_room)
        self.report()

    def follow_weights(self, pointer: Pointer) -> None:
        """Moves the engine's weights towards the version that is wanted."""
        if (wanted := self.wanted_weights(pointer)) == self.rejected:
            return
        try:
            if not self.weights.approach(wanted):
                self.give_back_stale_evaluations(pointer)
        except Damaged as error:  # the trainer will start again, with full weights
            outcomes.reject_weights(self.process.run.attempt(pointer.attempt), str(error))
            self.rejected = wanted

    def wanted_weights(self, pointer: Pointer) -> str:
        """The newest version, even with requests in flight, unless an evaluation pins another."""
        generating = self.producer.generating
        for block in (*generating, *self.waiting):
            if block.pinned:
                # Training tickets must first run out, if those weights may not serve them.
                must_wait = any(not _may_serve(block.pinned, other) for other in generating)
                return (self.weights.held or pointer.weights) if must_wait else block.pinned
        return pointer.weights

    def give_back_stale_evaluations(self, pointer: Pointer) -> None:
        """If this worker was slow, others have done its block, whose weights are then deleted."""
        if not any(block.pinned for block in self.waiting):
            return
        listed = files.list_names(self.process.run.weights)
        if pointer.weights not in listed:
            return  # the listing is behind, and says nothing of what is gone
        for block in [block for block in self.waiting if block.pinned not in (None, *listed)]:
            attempt = self.process.run.attempt(block.attempt)
            outcomes.publish_failure(attempt, block.name, "its weights were deleted")
            self.waiting.remove(block)

    def start_blocks(self) -> None:
        """Hands the producer every waiting block that the engine's weights may serve."""
        for block in [block for block in self.waiting if self.can_start(block)]:
            self.waiting.remove(block)
            self.producer.start(block)

    def can_start(self, block: Block) -> bool:
        if (held := self.weights.held) is None:
            return False
        holds_up_evaluation = any(other.pinned not in (None, held) for other in self.waiting)
        return _may_serve(held, block) and bool(block.pinned or not holds_up_evaluation)

    def report(self) -> None:
        """Tells the node's agent which blocks to give back if this worker dies."""
        holding = [block.name for block in (*self.waiting, *self.producer.blocks)]
        outage = self.producer.outage
        self.process.report(holding=holding, is_loading=False, is_ready=True, outage=outage)


def _may_serve(weights: str, block: Block) -> bool:
    if block.pinned:
        return weights == block.pinned
    return parse_name(weights)[1] >= block.version and not is_only_evaluated(weights)

"""All of the first rank's waiting, and the chores that it does meanwhile."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from ..config.errors import Fatal, WorkersNeedRoom
from ..data.group import FLAT
from ..protocol.exchange.board import HEARTBEAT_POLL_SECONDS, Board, Consumed
from ..protocol.exchange.outcomes import WeightsRejected
from ..protocol.exchange.teaching import Requests
from ..runtime.process import Process
from .evaluation import Evaluations
from .parallel.team import Team
from .state.publisher import Publisher
from .state.saver import Saver

log = logging.getLogger("slurmrl")
_EXIT_SECONDS = 10.0
_MAX_PENDING_EVALUATIONS = 2


class Interrupted(Exception):
    def __init__(self, result: str, reason: str) -> None:
        log.info("saving and ending: %s", reason)
        self.result = result


class Waiter:
    def __init__(
        self,
        process: Process,
        team: Team,
        board: Board,
        evaluations: Evaluations,
        publisher: Publisher,
        saver: Saver,
    ) -> None:
        self.process, self.team, self.board, self.evaluations = process, team, board, evaluations
        self.publisher, self.saver, self.recorder = publisher, saver, evaluations.recorder
        self.assignment, self.cluster = process.assignment, process.config.cluster
        self.takes_turns = self.assignment.memory.takes_turns
        self._patience = self.cluster.patience_seconds
        self._outage: str | None = None
        self.teaching = Requests(board.attempt, self.assignment.teacher_nodes)
        self._longest_step = 0.0
        self._next_roll_call = 0.0

    def expect(self, step_seconds: float) -> None:
        self._longest_step = max(self._longest_step, step_seconds)

    def workers(self) -> int:
        live = sum(heartbeat.workers for heartbeat in self.board.roll.live().values())
        return max(live, self.assignment.workers)

    def for_batch(self, prompts: int) -> Consumed:
        """Consumes tickets last of all, so that an interruption never loses any."""

        def is_ready() -> bool:
            self._check_drops(prompts)
            backlog = len(self.evaluations.pending) >= _MAX_PENDING_EVALUATIONS
            batch = self.board.next_batch(prompts)
            return not backlog and batch is not None and self.teaching.has_answered(batch)

        if self.takes_turns:  # a version that is served hands the GPUs back to the workers
            self.finish("the weights", self.publisher.is_idle)
        self.until("rollouts", is_ready)
        if self.takes_turns:
            self.board.set_turn("trainer")
            self.until("the workers to sleep", self._are_asleep)
        return self.board.take(prompts)

    def release_gpus(self) -> None:
        if self.takes_turns:
            self.team.all(_empty_cache)

    def until(self, what: str, is_done: Callable[[], bool]) -> None:
        """A wait that ends early at a stop or a time limit."""
        while True:
            self._check_interruptions()
            if self._do_chores():
                self._check_workers()
            self.saver.hook.advance()
            self.recorder.stop_if_broken()
            if is_done():
                return
            if time.monotonic() - self.board.last_delivery > self._patience:
                if self._outage:
                    raise Fatal(f"after {self._patience:g} s, {self._outage}")
                open_blocks = self.board.describe_open()
                raise TimeoutError(
                    f"waited {self._patience:g} s for {what}. Still open: {open_blocks}"
                )
            self.team.keep_alive()
            self._pause()

    def finish(self, what: str, is_done: Callable[[], bool]) -> None:
        """A wait for the trainer's own work, which nothing interrupts."""
        deadline = time.monotonic() + self._patience
        while not is_done():
            self._advance_writes()
            if is_done():
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {self._patience:g} s for {what}")
            self.team.keep_alive()
            self._pause()

    @contextmanager
    def tending(self) -> Iterator[None]:
        """Have a thread do the chores while this one computes, and touches none of their state."""
        is_over = threading.Event()

        def tend() -> None:
            with suppress(WeightsRejected):  # `until` will find it again, once the step is whole
                while not is_over.is_set():
                    self._do_chores()
                    self._pause()

        with ThreadPoolExecutor(1) as thread:
            chores = thread.submit(tend)
            try:
                yield
            finally:
                is_over.set()
                self.team.writer.has_finished.set()
        chores.result()

    def _do_chores(self) -> bool:
        """Returns whether the roll was called."""
        self._advance_writes()
        if calls_roll := time.monotonic() >= self._next_roll_call:
            self._next_roll_call = time.monotonic() + HEARTBEAT_POLL_SECONDS
            self.board.reopen_abandoned()
        self.board.collect()
        self.teaching.advance(self.board.unconsumed)
        self.evaluations.collect()
        return calls_roll

    def _advance_writes(self) -> None:
        self.saver.advance(self.evaluations.protected_steps)
        self.publisher.advance()

    def _pause(self) -> None:
        self.team.writer.has_finished.wait(self.assignment.poll_seconds)
        self.team.writer.has_finished.clear()

    def _are_asleep(self) -> bool:
        self.board.reopen_abandoned()
        latest, weights = self.board.roll.latest, self.publisher.served[-1]
        return all(
            n in latest and latest[n].asleep == weights for n in self.assignment.worker_nodes
        )

    def _check_interruptions(self) -> None:
        submission, job_end = self.process.submission, self.assignment.job_end
        # `stop --now` ("abort") must not begin a save. The node's agent ends this process instead.
        if submission.stop_request() == "stop":
            raise Interrupted("stopped", "a stop was requested")
        if self.assignment.launch in submission.marked("leave"):
            raise Interrupted("left", "the job was told to end")
        # Early enough for one more step and a save, with room.
        save_seconds = self.saver.expected_seconds(self.publisher.full.seconds)
        margin = 1.5 * self._longest_step + 2 * save_seconds * bool(self._longest_step)
        if job_end is not None and time.time() + margin + _EXIT_SECONDS > job_end:
            raise Interrupted("left", "the job's time limit is near")

    def _check_workers(self) -> None:
        roll, nodes = self.board.roll, self.assignment.worker_nodes
        live = roll.live()
        self._outage = next(filter(None, (each.outage for each in live.values())), None)
        if self._outage:
            self.recorder.warn(self._outage, "outage")
        for node in self.assignment.teacher_nodes:
            if node in live and (failure := live[node].worker_failure):
                raise Fatal(f"the teacher on {node} failed. {failure.message}")
            if roll.is_lost(node, self.cluster.start_timeout_seconds):
                raise Interrupted("left", f"the teacher's {node} is lost")
        for node in nodes if self.assignment.memory.shares_gpus else ():
            if node in live and (failure := live[node].worker_failure) and failure.kind == "memory":
                raise WorkersNeedRoom(failure.message)
        if not nodes or any(heartbeat.workers for heartbeat in live.values()):
            return
        if all(n in live or roll.is_lost(n, self.cluster.start_timeout_seconds) for n in nodes):
            for heartbeat in live.values():
                if heartbeat.worker_failure:
                    raise Fatal(f"no rollout worker is left. {heartbeat.worker_failure.message}")
            raise Interrupted("left", "all rollout nodes are lost")

    def _check_drops(self, prompts: int) -> None:
        outcomes = self.board.unconsumed()
        reasons = [each.dropped for each in outcomes if each.dropped not in (None, FLAT)]
        if len(reasons) > max(32, 4 * (len(outcomes) - len(reasons)), 2 * prompts):
            raise Fatal(f"{len(reasons)} of the last {len(outcomes)} prompts failed: {reasons[-1]}")


def _empty_cache(team: Team) -> None:
    torch.cuda.empty_cache()

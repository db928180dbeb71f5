"""All of the first rank's waiting: each wait has a deadline, and ends at a stop or a time limit."""

import logging
import time
from collections.abc import Callable

import torch

from ..config.device import gpu_bytes
from ..config.errors import Fatal
from ..config.memory import takes_turns
from ..protocol.board import Board, Consumed
from ..protocol.node import Process
from .evaluation import Evaluations
from .learner import Learner
from .team import Team

log = logging.getLogger("slurmrl")
_ROLL_CALL_SECONDS = 1.0
_EXIT_SECONDS = 10.0
_MAX_PENDING_EVALUATIONS = 2


class Interrupted(Exception):
    def __init__(self, result: str, reason: str) -> None:
        log.info("saving and ending: %s", reason)
        self.result = result


class Waiter:
    def __init__(
        self, process: Process, team: Team, board: Board, evaluations: Evaluations
    ) -> None:
        self.process, self.team, self.board, self.evaluations = process, team, board, evaluations
        self.assignment, self.cluster = process.assignment, process.config.cluster
        memory, parameters = gpu_bytes(team.learner.device), process.run.facts.parameters
        self.takes_turns = self.assignment.shares_gpus and takes_turns(
            process.config, parameters, team.size, memory
        )
        self._longest_step = 0.0
        self._margin = _EXIT_SECONDS
        self._next_roll_call = 0.0

    def expect(self, step_seconds: float, save_seconds: float) -> None:
        """Leave early enough before the time limit for one more step and a save, with room."""
        self._longest_step = max(self._longest_step, step_seconds)
        self._margin = 1.5 * self._longest_step + 2 * save_seconds + _EXIT_SECONDS

    def workers(self) -> int:
        live = sum(heartbeat.workers for heartbeat in self.board.roll.live().values())
        return max(live, self.assignment.workers)

    def for_batch(self, prompts: int, weights: str) -> Consumed:
        """Consumes tickets last of all, so that an interruption never loses any."""

        def is_ready() -> bool:
            self._check_drops(prompts)
            backlog = len(self.evaluations.pending) >= _MAX_PENDING_EVALUATIONS
            return not backlog and self.board.is_ready(prompts)

        self.until("rollouts", is_ready)
        if self.takes_turns:
            self.board.set_turn("trainer")
            self.until("the workers to sleep", lambda: self._are_asleep(weights))
        return self.board.take(prompts)

    def release_gpus(self) -> None:
        if self.takes_turns:
            self.team.all(_empty_cache)

    def until(self, what: str, is_done: Callable[[], bool]) -> None:
        # Longer than a hung worker takes to be noticed, restarted and to deliver.
        patience = 4 * self.cluster.start_timeout_seconds
        while True:
            self._check_interruptions()
            if time.monotonic() >= self._next_roll_call:
                self._call_roll()
            self.board.collect()
            self.evaluations.collect()
            if is_done():
                return
            if time.monotonic() - self.board.last_delivery > patience:
                open_blocks = self.board.describe_open()
                raise TimeoutError(f"waited {patience:g} s for {what}. Still open: {open_blocks}")
            self.team.keep_alive()
            time.sleep(self.assignment.poll_seconds)

    def _are_asleep(self, weights: str) -> bool:
        self._call_roll()
        latest = self.board.roll.latest
        return all(
            n in latest and latest[n].asleep == weights for n in self.assignment.worker_nodes
        )

    def _check_interruptions(self) -> None:
        submission, job_end = self.process.submission, self.assignment.job_end
        if submission.stop_request():
            raise Interrupted("stopped", "a stop was requested")
        if self.assignment.launch in submission.marked("leave"):
            raise Interrupted("left", "the job was told to end")
        if job_end is not None and time.time() + self._margin > job_end:
            raise Interrupted("left", "the job's time limit is near")

    def _call_roll(self) -> None:
        self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        self.board.reopen_abandoned()
        roll, nodes = self.board.roll, self.assignment.worker_nodes
        live = roll.live()
        if any(heartbeat.workers for heartbeat in live.values()):
            return
        if all(n in live or roll.is_lost(n, self.cluster.start_timeout_seconds) for n in nodes):
            for heartbeat in live.values():
                if heartbeat.worker_failure:
                    raise Fatal(f"no rollout worker is left. {heartbeat.worker_failure.message}")
            raise Interrupted("left", "all rollout nodes are lost")

    def _check_drops(self, prompts: int) -> None:
        outcomes = self.board.unconsumed()
        reasons = [outcome.dropped for outcome in outcomes if outcome.dropped is not None]
        if len(reasons) > max(32, 4 * (len(outcomes) - len(reasons)), 2 * prompts):
            raise Fatal(f"{len(reasons)} of the last {len(outcomes)} prompts failed: {reasons[-1]}")


def _empty_cache(learner: Learner) -> None:
    torch.cuda.empty_cache()

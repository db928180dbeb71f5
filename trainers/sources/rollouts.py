"""Batches for online methods: each version opens tickets, and workers deliver their outcomes."""

import math

from ...config.checks.combinations import need_for_whole_batch
from ...config.errors import Fatal, WorkersNeedRoom
from ...config.schema import Config
from ...data.curriculum import Curriculum
from ...data.group import FLAT, reward_spread
from ...protocol.clock import awake_time
from ...protocol.exchange.board import HEARTBEAT_POLL_SECONDS, Board
from ...protocol.exchange.mailbox import Assignment
from ...protocol.exchange.teaching import TeacherRequests
from ...protocol.exchange.tickets import Outcome
from ...protocol.run.memory import MemoryPlan
from ...runtime.process import Process
from ..evaluation import Evaluations, PendingEvaluation
from ..interruptions import Interrupted
from ..metrics.speed import worker_metrics
from ..state.publisher import Version
from .base import BatchSource, StepBatch

_MAX_PENDING_EVALUATIONS = 2
# For early backward passes, a block holds prompts whose samples may come to this many tokens. Usual
# lengths then fill a micro-batch, and samples that are short enough to end together stay together.
_BLOCK_TOKENS = 65536
_EPISODE_TOKENS = 8192  # an episode without a limit counts as this long
_MOST_BLOCKS = 256  # of one step, unless there are more workers. The pointer lists them all.


class RolloutSource(BatchSource):
    """Evaluations run on the workers too, beside training, each on the weights of one step."""

    needs_weights = True

    def __init__(
        self,
        process: Process,
        step: int,
        ticket: int,
        curriculum: Curriculum,
        evaluations: Evaluations,
    ) -> None:
        self._config, self._assignment = process.config, process.assignment
        self._evaluations, self._recorder = evaluations, evaluations.recorder
        self._curriculum, self._next_step = curriculum, step + 1
        self._prompts = self._config.trainer.prompts_per_step
        attempt = process.run.attempt(self._assignment.attempt)
        timeout = self._config.cluster.node_timeout_seconds
        is_early = _begins_early(self._config, self._assignment)
        otherwise = _early_block(self._config) if is_early else self._prompts
        block = self._block(self._prompts, self._config.rollout.group_size, otherwise)
        poll_seconds = self._assignment.poll_seconds
        self.board = Board(attempt, ticket, self._draw, timeout, poll_seconds, largest_block=block)
        self._smallest_part = (
            block * self._assignment.ranks // self._config.trainer.degrees.row
            if is_early
            else math.inf
        )
        self._handed_out: set[int] = set()
        self._ends: dict[int, int] = {}
        """The ticket after each step's last, until that step's weights are served."""
        self._teachers = TeacherRequests(attempt, self._assignment.teacher_nodes)
        self._served: Version | None = None
        self._is_evaluating = False
        self._next_heartbeat_poll = 0.0

    def waiting_for(self, step: int) -> str | None:
        self._check_drops()
        tickets = self.board.next_batch(self._prompts)
        has_backlog = len(self._evaluations.pending) >= _MAX_PENDING_EVALUATIONS
        if has_backlog or tickets is None or not self._teachers.have_answered(tickets):
            return "rollouts"
        if not self._assignment.memory.takes_turns:
            return None
        # Serving a version hands the GPUs back to the workers, so it must not come mid-update.
        if self._served is None or self._served.step < step - 1:
            return "the weights"
        self.board.set_turn("trainer")
        return None if self._are_asleep(self._served.name) else "the workers to sleep"

    def has_part(self) -> bool:
        return self._smallest_part < self._prompts and len(self._part()) >= self._smallest_part

    def take_part(self) -> list[Outcome]:
        part = self._part()
        self._handed_out.update(outcome.ticket for outcome in part)
        return part

    def take(self, step: int) -> StepBatch:
        tickets, outcomes = self.board.take(self._prompts)
        self._next_step, self._ends[step] = step + 1, tickets.stop
        usable = [outcome for outcome in outcomes if outcome.dropped is None]
        staleness = max(step - 1 - (outcome.oldest_version or 0) for outcome in usable)
        if staleness > self._config.rollout.max_staleness:
            raise RuntimeError(f"tickets {tickets} came {staleness} versions late")
        dropped = {o.ticket: o.dropped.splitlines()[-1][:200] for o in outcomes if o.dropped}
        early, self._handed_out = self._handed_out, set()
        metrics = {"dropped": dropped, "early_share": len(early) / len(usable)}
        last_part = [o for o in usable if o.ticket not in early] if early else None
        spreads = [reward_spread(outcome) for outcome in outcomes]
        return StepBatch(tickets, outcomes, spreads, metrics | worker_metrics(usable), last_part)

    def serve(self, version: Version) -> None:
        # An attempt's first version opens the whole window of tickets, and each later one moves it
        # on by a step. No ticket is opened for a step beyond the last.
        window = self._config.rollout.max_staleness + 1
        beyond_the_end = max(0, version.step + window - self._config.trainer.steps)
        new_steps = max(0, (1 if self._served else window) - beyond_the_end)
        self._served = version
        if self._evaluations.is_due(version.step):
            self._evaluations.pending.append(PendingEvaluation(version.step, version.evaluated))
        self._open_evaluation()
        share, trained = self._per_worker(self._prompts), self._ends.pop(version.step, 0)
        self.board.serve(version.step, version.name, new_steps * self._prompts, share, trained)

    def poll(self) -> None:
        if self._served is None:
            return  # the board would announce a pointer without weights
        if awake_time() >= self._next_heartbeat_poll:
            self._next_heartbeat_poll = awake_time() + HEARTBEAT_POLL_SECONDS
            self.board.reopen_abandoned()
        self.board.collect()
        self._teachers.advance(self.board.unconsumed)
        outcomes, pending = self.board.take_evaluation(), self._evaluations.pending
        # One that cannot be trusted stays pending, so a resume with a mended reward repeats it.
        if outcomes is not None and self._evaluations.score(pending[0].step, outcomes):
            pending.pop(0)
            self._is_evaluating = False
            self._open_evaluation()

    def check_workers(self) -> None:
        heartbeats, nodes = self.board.heartbeats, self._assignment.worker_nodes
        live, startup = heartbeats.live(), self._config.cluster.start_timeout_seconds
        failures = {node: last.worker_failure for node, last in live.items() if last.worker_failure}
        if outage := self._outage():
            self._recorder.warn(outage, "outage")
        for node in self._assignment.teacher_nodes:
            if node in failures:
                raise Fatal(f"the teacher on {node} failed. {failures[node].message}")
            if heartbeats.is_lost(node, startup):
                raise Interrupted("left", f"the teacher's {node} is lost")
        if scoring := self._assignment.reward_nodes:
            for node in failures.keys() & scoring:
                raise Fatal(f"the reward service on {node} failed. {failures[node].message}")
            if all(heartbeats.is_lost(node, startup) for node in scoring):
                raise Interrupted("left", "all reward nodes are lost")
        for node, failure in failures.items():
            if self._assignment.memory.shares_gpus and node in nodes and failure.kind == "memory":
                raise WorkersNeedRoom(failure.message)
        lost = {node for node in nodes if heartbeats.is_lost(node, startup)}
        if (plan := self._assignment.memory.worker) and plan.nodes > 1:  # it needs all its nodes
            spans = (set(nodes[first:][: plan.nodes]) for first in range(0, len(nodes), plan.nodes))
            lost = {node for span in spans if span & {*lost, *failures} for node in span}
        if not nodes or any(last.workers for node, last in live.items() if node not in lost):
            return
        if all(node in live or node in lost for node in nodes):
            if failures:
                raise Fatal(f"no rollout worker is left. {next(iter(failures.values())).message}")
            raise Interrupted("left", "all rollout nodes are lost")

    def check_progress(self, what: str, since: float) -> None:
        patience = _patience(self._config, self._assignment.memory)
        if awake_time() - max(since, self.board.last_delivery) <= patience:
            return
        if outage := self._outage():
            raise Fatal(f"after {patience:g} s, {outage}")
        open_blocks = self.board.describe_open()
        raise TimeoutError(f"waited {patience:g} s for {what}. Still open: {open_blocks}")

    def _draw(self, ahead: int) -> int:
        return self._curriculum.draw(self._next_step + ahead // self._prompts)

    def _part(self) -> list[Outcome]:
        ready = self._teachers.answered(self.board.arrived(self._prompts))
        return [outcome for outcome in ready if outcome.ticket not in self._handed_out]

    def _open_evaluation(self) -> None:
        if self._evaluations.pending and not self._is_evaluating:
            (step, weights), rows = self._evaluations.pending[0], self._evaluations.rows
            of_step = max(self._per_worker(self._prompts) * self._config.rollout.group_size, 64)
            each = self._config.eval.samples
            share = min(self._per_worker(rows), self._block(rows, each, of_step // each))
            self.board.open_evaluation(step, weights, rows, share)
            self._is_evaluating = True

    def _block(self, rows: int, samples: int, otherwise: int) -> int:
        """The most of these rows that a worker delivers together: one batch, if it has batches.

        Only a delivery shows that workers get on, and one video may take a quarter of an hour."""
        wanted = self._assignment.memory.block_rows(samples) or otherwise
        return max(wanted, math.ceil(rows / _MOST_BLOCKS))

    def _per_worker(self, tickets: int) -> int:
        live = sum(heartbeat.workers for heartbeat in self.board.heartbeats.live().values())
        return math.ceil(tickets / max(live, self._assignment.workers))

    def _outage(self) -> str | None:
        """Say which reward waits for its service, if any does."""
        live = self.board.heartbeats.live().values()
        return next((heartbeat.outage for heartbeat in live if heartbeat.outage), None)

    def _are_asleep(self, weights: str) -> bool:
        self.board.reopen_abandoned()  # which reads the heartbeats
        latest, nodes = self.board.heartbeats.latest, self._assignment.worker_nodes
        return all(node in latest and latest[node].asleep == weights for node in nodes)

    def _check_drops(self) -> None:
        """Dropped tickets are replaced, so without this a broken reward would wait for ever."""
        outcomes = self.board.unconsumed()
        reasons = [outcome.dropped for outcome in outcomes if outcome.dropped not in (None, FLAT)]
        if len(reasons) > max(32, 4 * (len(outcomes) - len(reasons)), 2 * self._prompts):
            raise Fatal(f"{len(reasons)} of the last {len(outcomes)} prompts failed: {reasons[-1]}")


def _begins_early(config: Config, assignment: Assignment) -> bool:
    """The order of arrival then decides how the gradient is rounded. So it is not the default on
    CPUs, where a run can be repeated bit for bit."""
    wanted = config.trainer.early_backward
    is_possible = not assignment.memory.takes_turns and not need_for_whole_batch(config)
    return is_possible and (assignment.on_gpu if wanted is None else wanted)


def _patience(config: Config, memory: MemoryPlan) -> float:
    """The seconds to wait for a delivery. A group of large videos takes many batches, and hours."""
    samples = max(config.rollout.group_size, config.eval.samples)
    return memory.block_batches(samples) * config.cluster.patience_seconds


def _early_block(config: Config) -> int:
    longest = max(
        view.environment.max_tokens or _EPISODE_TOKENS
        if view.environment.is_on
        else view.rollout.max_new_tokens
        for view in config.for_sets().values()
    )
    return _BLOCK_TOKENS // (config.rollout.group_size * longest)

"""The training loop, as the first rank runs it."""

import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..config.errors import Fatal, OutOfMemory, WorkersNeedRoom
from ..data.group import Group
from ..protocol.exchange.board import Board
from ..protocol.exchange.outcomes import WeightsRejected
from ..runtime.process import Process
from ..tracking.log import Record
from ..tracking.trace import traced
from .algorithms.schedule import learning_rate
from .algorithms.updates import Planner, Update
from .evaluation import Evaluations
from .metrics.recorder import Recorder
from .metrics.speed import Stopwatch, speed_metrics
from .metrics.sums import Sums, merge
from .parallel.team import Team
from .state.publisher import Publisher, Version
from .state.saver import Saver
from .text.batching import MicroBatch, Tree, annotate, deal
from .waiting import Interrupted, Waiter

log = logging.getLogger("slurmrl")


class _AllSkipped(torch.OutOfMemoryError):
    """One rank ran out, and all have come back from the update without making it."""


class Training:
    def __init__(self, process: Process, team: Team) -> None:
        self.process, self.team, self.config = process, team, process.config
        self.attempt = process.run.attempt(process.assignment.attempt)
        self.recorder = Recorder(process.run, self.attempt, self.config)
        self.saver = Saver(process, team, self.recorder)
        self.publisher = Publisher(process, team)
        state = self.saver.restore()
        self.step: int = state.get("step", 0)
        timeout, poll = self.config.cluster.node_timeout_seconds, process.assignment.poll_seconds
        self.next_ticket: int = state.get("next_ticket", 0)
        """The first that `self.step` has not trained on. The board's is past the batch in hand."""
        self.board = Board(self.attempt, self.next_ticket, timeout, poll)
        self.evaluations = Evaluations(process, self.board, self.recorder)
        self.evaluations.continue_from(state.get("evaluating"), self.step)
        self.waiter = Waiter(
            process, team, self.board, self.evaluations, self.publisher, self.saver
        )
        self.planner = Planner(self.config, self.annotate)
        self.watch = Stopwatch()

    def run(self) -> str:
        """Returns `completed`, `stopped`, or `left` if another job has to go on."""
        hook = self.saver.hook
        try:
            self.publish_first()
            while self.step < self.config.trainer.steps:
                self.train_step()
                if self.saver.is_due(self.step):
                    self.start_saving()
                if hook.advance() > 1:  # or checkpoints would pile up behind it
                    self.waiter.until("checkpoint.hook", lambda: hook.advance() <= 1)
                hook.check()
                self.watch.lap("checkpoint")
            self.save()
            self.waiter.until("checkpoint.hook", hook.is_idle)
            self.waiter.until("the last evaluation", self.evaluations.is_idle)
            self.export()
            return "completed"
        except Interrupted as interruption:
            self.save()
            if interruption.result == "stopped":
                self.waiter.finish("checkpoint.hook", lambda: hook.advance() == 0)
            return interruption.result
        except (WeightsRejected, Fatal, OutOfMemory, WorkersNeedRoom):
            self.save()  # the fault lies elsewhere; what we hold is sound
            raise

    def train_step(self) -> None:
        trainer, learner = self.config.trainer, self.team.learner
        self.process.report(step=self.step + 1, is_loading=False)
        consumed = self.waiter.for_batch(trainer.prompts_per_step)
        staleness = max(self.step - (o.oldest_version or 0) for o in consumed.outcomes)
        if staleness > self.config.rollout.max_staleness:
            raise RuntimeError(f"tickets {consumed.tickets} came {staleness} versions late")
        self.watch.lap("wait")

        self.recorder.health.check_batch(self.step + 1, consumed.taken)
        self.recorder.stop_if_broken()
        groups = [Group.from_outcome(outcome) for outcome in consumed.outcomes]
        step, lr = self.step + 1, learning_rate(trainer, self.step + 1)

        def record(version: Version) -> None:
            speed = speed_metrics(seconds, sums, consumed, version, learner.device)
            self.recorder.step(step, consumed, groups, {**metrics, "lr": lr, **speed})

        with traced(self.attempt, "trainer", step, step in self.config.tracking.profile_steps):
            with self.waiter.tending(), self.keeping_last_step():
                metrics, sums = self.learn(self.planner.plan(groups, step), lr)
            self.step, self.next_ticket = step, self.board.next_ticket
            self.watch.lap("update")
            log.info("updated to version %d", step)
            self.publish(1, record)
        self.watch.lap("publish")
        seconds = self.watch.take()
        self.waiter.expect(seconds["update"] + seconds["publish"])

    def learn(self, updates: list[Update], lr: float) -> tuple[Record, list[list[Sums]]]:
        """Returns the step's metrics, and each update's sums by rank."""
        only_critic, sums = self.step < self.config.critic.warmup_steps, []
        for update in updates:
            orders = [
                (own, update.divisor, lr, only_critic) for own in deal(update.trees, *self.dealing)
            ]
            sums.append(self.team.each(_update, orders))
            if any(own.get("ran_out") for own in sums[-1]):
                raise _AllSkipped("a rank ran out of GPU memory in its forward pass")
        return merge(sums), sums

    @contextmanager
    def keeping_last_step(self) -> Iterator[None]:
        """Running out of memory in here is an `OutOfMemory` if the ranks can still save the last
        step: no weight has changed since, and no rank waits for another in a collective."""
        learner = self.team.learner
        learner.has_changed = False
        try:
            yield
        except torch.OutOfMemoryError as error:
            if learner.has_changed or not (self.team.size == 1 or isinstance(error, _AllSkipped)):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            raise OutOfMemory(str(error)) from error

    def annotate(self, trees: list[Tree], names: list[str]) -> None:
        def run(dealt: list[list[MicroBatch]]) -> list[Any]:
            return self.team.each(_annotate, [(own, names) for own in dealt])

        annotate(trees, self.dealing, run)

    @property
    def dealing(self) -> tuple[int, int, bool]:
        return self.team.size, self.team.learner.token_budget, self.team.learner.packs

    def publish_first(self) -> None:
        self.publish(self.config.rollout.max_staleness + 1, lambda version: None)
        self.waiter.finish("the weights", self.publisher.is_idle)

    def publish(self, steps_opened: int, then: Callable[[Version], None]) -> None:
        """Begin to write this step's weights. Once they are whole, more tickets open."""
        trainer, rollout, step = self.config.trainer, self.config.rollout, self.step
        beyond_the_end = max(0, step + rollout.max_staleness + 1 - trainer.steps)
        tickets = max(0, steps_opened - beyond_the_end) * trainer.prompts_per_step

        def serve(version: Version) -> None:
            workers = self.waiter.workers()
            share = math.ceil(trainer.prompts_per_step / workers)
            self.evaluations.offer(step, version.name, workers, share * rollout.group_size)
            self.board.serve(step, version.name, tickets, share)
            self.publisher.retire([*self.publisher.served, *self.evaluations.pinned()])
            then(version)

        ended = time.monotonic()
        self.waiter.finish("the weights", self.publisher.is_idle)
        self.publisher.start(step, ended, serve)
        self.waiter.release_gpus()

    def start_saving(self) -> None:
        """Only once the step is served, and so is in the log, and its evaluation known."""
        self.waiter.finish("the weights", self.publisher.is_idle)
        self.waiter.finish("the last checkpoint", self.saver.is_idle)
        state = {"next_ticket": self.next_ticket, "evaluating": [*self.evaluations.pending]}
        self.saver.start(self.step, state)

    def save(self) -> None:
        self.start_saving()
        self.waiter.finish("the checkpoint", self.saver.is_idle)

    def export(self) -> None:
        newest = self.publisher.served[-1]
        self.saver.export(newest, self.evaluations.protected_steps())
        self.publisher.retire([newest])


def _update(team: Team, *arguments: Any) -> Sums:
    return team.learner.update(*arguments)


def _annotate(team: Team, batches: list[MicroBatch], names: list[str]) -> list[Any]:
    return [team.learner.annotate(batch, names) for batch in batches]

"""The training loop, which the first rank runs. `Training.train_step` is the place to start.

Weights and checkpoints are written in the background while the next step goes on. What follows
when a write ends is all in `Training.handle_events`.
"""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ..config.errors import Fatal, OutOfMemory, WorkersNeedRoom
from ..data.curriculum import Curriculum, state_in_format_1
from ..data.store import Summary
from ..protocol.clock import awake_time
from ..protocol.exchange.outcomes import WeightsRejected
from ..protocol.run.submission import FIRST_DATA
from ..runtime.process import Process
from ..tracking.ledger import Ledger
from ..tracking.log import Record
from ..tracking.trace import traced
from .algorithms.schedule import learning_rate
from .evaluation import Evaluations
from .interruptions import Interrupted, Interruptions
from .kind import PolicyKind, ShardedUpdate
from .metrics.recorder import Recorder
from .metrics.speed import Stopwatch, speed_metrics, with_version_metrics
from .metrics.sums import UpdateResult, update_metrics
from .parallel.ranks import RankGroup
from .sources.base import BatchSource
from .state.publisher import Publisher
from .state.saver import Saver

log = logging.getLogger("slurmrl")


class _UpdateAbandoned(torch.OutOfMemoryError):
    """One rank ran out of memory, and all have come back from the update without making it."""

    def __str__(self) -> str:
        return "a rank ran out of GPU memory in its forward pass"


class Training:
    """One attempt at a run, from its newest whole checkpoint on. Call `start`, and then `run`."""

    def __init__(
        self,
        process: Process,
        ranks: RankGroup,
        source: type[BatchSource],
        kind: type[PolicyKind],
        event_thread: Executor | None = None,
    ) -> None:
        self.process, self.ranks, self.config = process, ranks, process.config
        self.attempt = process.run.attempt(process.assignment.attempt)
        self.recorder = Recorder(process.run, self.attempt, self.config)
        self.publisher = Publisher(process, ranks)
        self.saver = Saver(process, ranks, self.recorder, self.publisher)
        state = self.saver.restore()
        self.step: int = state.get("step", 0)
        self.next_ticket: int = state.get("next_ticket", 0)
        """The first that has not been trained on. The source is already past the batch in hand."""
        self.ledger = Ledger.of(state)
        self.kind = kind(self.config, ranks, self.recorder)
        self.evaluations = Evaluations(process, self.kind, self.recorder)
        self.evaluations.continue_from(state, self.step)
        self.curriculum = _curriculum(process, state)
        self.source = source(
            process, self.step, self.next_ticket, self.curriculum, self.evaluations
        )
        self.interruptions, self.stopwatch = Interruptions(process), Stopwatch()
        self._event_thread = event_thread or ThreadPoolExecutor(1)
        self._awaiting_version: tuple[Any, Record] | None = None
        """The newest step's examples and metrics, while its weights are not yet whole. It is logged
        only then, because its metrics include their size and how long they took."""
        self._is_mid_step = False
        """From a step's first update until it is recorded, the weights, the position in the data
        and the log disagree, so nothing may be saved."""

    def start(self) -> None:
        """Evaluate and publish the weights that this attempt begins with, and warm the ranks up.
        Workers that need not wait for the trainer's GPUs begin while it still compiles."""
        serves_first = self.source.needs_weights and not self.process.assignment.memory.takes_turns
        if not serves_first:
            self.saver.warm_up()
            self.stopwatch = Stopwatch()  # or this would count as the evaluation's time
        self.evaluate()
        if self.source.needs_weights:
            self.publish()
            if serves_first:
                with self.handling_events_meanwhile():
                    self.saver.warm_up()
            self.finish("the weights", self.publisher.is_idle)

    def run(self) -> str:
        """Train to the end. Returns `completed`, `stopped`, or `left` if another job must go on."""
        hook = self.saver.hook
        try:
            while self.step < self.config.trainer.steps:
                self.train_step()
            self.save()
            self.wait(lambda: None if hook.is_idle() else "checkpoint.hook")
            self.wait(lambda: "the last evaluation" if self.evaluations.pending else None)
            self.export()
            return "completed"
        except Interrupted as interruption:
            self.save()
            if interruption.result == "stopped":
                self.finish("checkpoint.hook", lambda: hook.advance() == 0)
            return interruption.result
        except (WeightsRejected, Fatal, OutOfMemory, WorkersNeedRoom):
            if not self._is_mid_step:  # the fault lies elsewhere, and the state in hand is sound
                self.save()
            raise

    def train_step(self) -> None:
        step, hook = self.step + 1, self.saver.hook
        lr = learning_rate(self.config.trainer, step)
        self.process.report(step=step, is_loading=False)

        # Wait. Tickets are taken only afterwards, so that an interruption never loses any.
        while part := self.wait_for_part(step):
            self.begin_update(step, part)
        batch = self.source.take(step)
        self.kind.check(step, batch.items)
        self.recorder.stop_if_broken()
        examples = self.kind.read(batch.items)
        remaining = examples if batch.last_part is None else self.kind.read(batch.last_part)

        with traced(self.attempt, "trainer", step, step in self.config.tracking.profile_steps):
            # Plan and update, while the last step's weights are served and rollouts come in.
            with self.handling_events_meanwhile(), self.keeping_last_step():
                updates = self.kind.plan(step, remaining)
                results = [self.update(update, lr) for update in updates]
                if self.ranks.learner.averages:
                    self.ranks.call_all(_move_averages, step)
                applied = sum(not shards[0].skipped for shards in results)
                self.ledger = self.ledger.after(batch.tickets, applied)
            self.step, self.next_ticket = step, batch.tickets.stop
            drawn = self.curriculum.consume(batch.spreads)
            self.stopwatch.lap("update")
            log.info("updated to version %d", step)

            # Publish. This copies the weights, and leaves writing them to the background.
            if self.source.needs_weights:
                self.publish()
        self.stopwatch.lap("publish")

        # Record.
        seconds = self.stopwatch.take()
        self.interruptions.note_step(seconds["update"] + seconds["publish"])
        metrics = update_metrics(results) | {"lr": lr} | batch.metrics | drawn
        metrics |= speed_metrics(seconds, results, self.ranks.mesh.size, self.ranks.learner.device)
        metrics["tickets"] = [batch.tickets.start, batch.tickets.stop]
        if self.publisher.is_idle():
            self.kind.record(step, examples, metrics)
        else:
            self._awaiting_version = examples, metrics
        self._is_mid_step = False
        self.evaluate()

        # Save.
        if self.saver.is_due(step):
            self.start_saving()
        if hook.advance() > 1:  # or checkpoints would pile up behind it
            self.wait(lambda: "checkpoint.hook" if hook.advance() > 1 else None)
        hook.check()
        self.stopwatch.lap("checkpoint")

    def handle_events(self) -> None:
        """Act on the writes that have ended. Every wait calls this, and so does the event thread
        during an update, but never both at once."""
        if self.saver.poll():
            self.saver.commit(self.evaluations.protected_steps())
        if version := self.publisher.poll():
            self.source.serve(version)
            self.publisher.retire([*self.publisher.served, *self.evaluations.pinned()])
            if self._awaiting_version:
                (examples, metrics), self._awaiting_version = self._awaiting_version, None
                self.kind.record(version.step, examples, with_version_metrics(metrics, version))

    def wait_for_part(self, step: int) -> list[Any]:
        """Return some of the step's items, or none once the whole batch is there."""
        self.wait(lambda: None if self.source.has_part() else self.source.waiting_for(step))
        self.stopwatch.lap("wait")
        return self.source.take_part() if self.source.waiting_for(step) else []

    def begin_update(self, step: int, items: list[Any]) -> None:
        """Add some items' gradient to the step's. No weight changes, so a stop may still come."""
        with self.handling_events_meanwhile(), self.keeping_last_step():
            (part,) = self.kind.plan(step, self.kind.read(items))
            self._is_mid_step = True
            arguments = [(shard, part.divisor, part.weight) for shard in part.shards]
            if not all(self.ranks.call_by_shard(_accumulate, arguments)):
                raise _UpdateAbandoned
            self._is_mid_step = False
        self.stopwatch.lap("update")

    def update(self, update: ShardedUpdate, lr: float) -> list[UpdateResult]:
        """Make one optimizer step on all ranks. Returns a result for each shard of the data."""
        only_critic = self.step < self.config.critic.warmup_steps
        arguments = [(s, update.divisor, lr, only_critic, update.weight) for s in update.shards]
        self._is_mid_step = True
        results = self.ranks.call_by_shard(_update, arguments)
        if any(result.ran_out_of_memory for result in results):
            raise _UpdateAbandoned
        return results

    def publish(self) -> None:
        """Begin to write this step's weights, once those of the step before are whole."""
        update_ended = awake_time()
        self.finish("the weights", self.publisher.is_idle)
        self.publisher.start(self.step, update_ended, self.evaluations.is_due(self.step))

    def evaluate(self) -> None:
        self.source.evaluate(self.step)
        self.interruptions.note_evaluation(self.stopwatch.lap("checkpoint"))

    def start_saving(self) -> None:
        """Begin a checkpoint. The step's weights must be served first: only then is the step in
        the log, and its evaluation among those that the checkpoint lists."""
        self.finish("the weights", self.publisher.is_idle)
        self.finish("the last checkpoint", self.saver.is_idle)
        position = {"next_ticket": self.next_ticket, "ledger": vars(self.ledger)}
        position["curriculum"] = self.curriculum.state()
        self.saver.start(self.step, position | self.evaluations.state())

    def save(self) -> None:
        self.start_saving()
        self.finish("the checkpoint", self.saver.is_idle)

    def export(self) -> None:
        """Write the final model from the last version, which no worker may have needed."""
        if not self.publisher.served:
            self.publish()
            self.finish("the weights", self.publisher.is_idle)
        newest = self.publisher.served[-1]
        self.saver.export(newest, self.evaluations.protected_steps())
        self.publisher.retire([newest])

    def wait(self, waiting_for: Callable[[], str | None]) -> None:
        """Wait for other processes, for as long as `waiting_for` names something. A stop or the
        job's time limit ends the wait with `Interrupted`."""
        began = awake_time()
        while True:
            self.interruptions.check(self.saver.expected_seconds())
            self.handle_events()
            self.source.poll()
            self.source.check_workers()
            self.saver.hook.advance()
            self.recorder.stop_if_broken()
            if not (what := waiting_for()):
                return
            self.source.check_progress(what, began)
            self.ranks.keep_alive()
            self._pause()

    def finish(self, what: str, is_done: Callable[[], bool]) -> None:
        """Wait for the trainer's own writes. Nothing interrupts this, since a stop needs them."""
        patience = self.config.cluster.patience_seconds
        deadline = awake_time() + patience
        while not is_done():
            self.handle_events()
            if is_done():
                return
            if awake_time() > deadline:
                raise TimeoutError(f"waited {patience:g} s for {what}")
            self.ranks.keep_alive()
            self._pause()

    @contextmanager
    def handling_events_meanwhile(self) -> Iterator[None]:
        """Leave events and the source to the event thread. The body must touch neither the source
        nor the publisher, the saver, the evaluations or the recorder."""
        is_over = threading.Event()

        def handle_until_over() -> None:
            with suppress(WeightsRejected):  # the next wait finds it again, once the step is whole
                while not is_over.is_set():
                    self.handle_events()
                    self.source.poll()
                    self._pause()

        handling = self._event_thread.submit(handle_until_over)
        try:
            yield
        finally:
            is_over.set()
            self.ranks.writer.has_finished.set()  # ends its pause
            handling.result()  # its error goes first, since the body's may lead to a save

    @contextmanager
    def keeping_last_step(self) -> Iterator[None]:
        """Let the last step be saved after an error, if no weight has changed since and no rank
        waits for another in a collective. Running out of memory then becomes `OutOfMemory`."""
        learner = self.ranks.learner
        learner.has_changed = False
        try:
            yield
        except (torch.OutOfMemoryError, Fatal) as error:
            are_all_back = self.ranks.mesh.size == 1 or isinstance(error, _UpdateAbandoned)
            if learner.has_changed or not are_all_back:
                raise
            self._is_mid_step = False
            if isinstance(error, Fatal):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            raise OutOfMemory(str(error)) from error

    def _pause(self) -> None:
        """Sleep until the next poll is due, or until a write ends."""
        self.ranks.writer.has_finished.wait(self.process.assignment.poll_seconds)
        self.ranks.writer.has_finished.clear()


def _curriculum(process: Process, state: dict[str, Any]) -> Curriculum:
    saved = state.get("curriculum", {})
    if state.get("next_ticket") and not saved:
        saved = state_in_format_1(Summary.read(process.run.root / FIRST_DATA), state["next_ticket"])
    return Curriculum(process.config, Summary.read(process.run.data), saved)


def _update(ranks: RankGroup, *arguments: Any) -> UpdateResult:
    return ranks.learner.update(*arguments)


def _move_averages(ranks: RankGroup, step: int) -> None:
    for average in ranks.learner.averages.values():
        average.follow(step)


def _accumulate(ranks: RankGroup, *arguments: Any) -> bool:
    return ranks.learner.accumulate(*arguments)

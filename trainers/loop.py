"""The training loop, as the first rank runs it."""

import math
import time

from ..config.errors import Fatal
from ..data.group import Group
from ..protocol import weights
from ..protocol.board import Board
from ..protocol.manifest import Manifest
from ..protocol.node import Process
from ..protocol.outcomes import WeightsRejected
from .batching import deal, to_sequences
from .evaluation import Evaluations
from .learner import Learner
from .recorder import Recorder
from .saver import Saver
from .schedule import learning_rate
from .team import Team
from .waiting import Interrupted, Waiter

_MAX_SKIPS_IN_A_ROW = 10


class Training:
    def __init__(self, process: Process, team: Team) -> None:
        self.process, self.team, self.config = process, team, process.config
        self.attempt = process.run.attempt(process.assignment.attempt)
        self.recorder = Recorder(self.attempt, self.config)
        self.saver = Saver(process, team, self.recorder)
        state = self.saver.restore()
        self.step: int = state.get("step", 0)
        timeout = self.config.cluster.node_timeout_seconds
        self.board = Board(self.attempt, state.get("next_ticket", 0), timeout)
        self.evaluations = Evaluations(process, self.board, self.recorder)
        self.evaluations.continue_from(state.get("evaluating"), self.step)
        self.waiter = Waiter(process, team, self.board, self.evaluations)
        self.served: list[str] = []
        self.skips_in_a_row = 0

    def run(self) -> str:
        """Returns `completed`, `stopped`, or `left` if another job has to go on."""
        hook = self.saver.hook
        try:
            self.publish()
            while self.step < self.config.trainer.steps:
                self.train_step()
                if self.saver.is_due(self.step):
                    self.save()
                if hook.advance() > 1:  # or checkpoints would pile up behind it
                    self.waiter.until("checkpoint.hook", lambda: hook.advance() <= 1)
            self.save()
            self.waiter.until("checkpoint.hook", lambda: hook.advance() == 0)
            self.waiter.until("the last evaluation", self.evaluations.is_idle)
            self.saver.export(self.served[-1], self.evaluations.protected_steps())
            return "completed"
        except Interrupted as interruption:
            self.save()
            while interruption.result == "stopped" and hook.advance():
                self.team.keep_alive()
                time.sleep(self.process.assignment.poll_seconds)
            return interruption.result
        except (WeightsRejected, Fatal):
            self.save()  # the fault lies elsewhere; what we hold is sound
            raise

    def train_step(self) -> None:
        trainer, started = self.config.trainer, time.monotonic()
        self.process.report(step=self.step + 1, is_loading=False)
        consumed = self.waiter.for_batch(trainer.prompts_per_step, self.served[-1])
        staleness = max(self.step - (o.oldest_version or 0) for o in consumed.outcomes)
        if staleness > self.config.rollout.max_staleness:
            raise RuntimeError(f"tickets {consumed.tickets} came {staleness} versions late")
        groups = [Group.from_outcome(outcome) for outcome in consumed.outcomes]
        sequences, tokens = to_sequences(groups)
        batches = deal(sequences, self.team.size, trainer.micro_batch_tokens)
        lr, waited = learning_rate(trainer, self.step + 1), time.monotonic()

        sums = self.team.each(Learner.update, [(own, tokens, lr) for own in batches])
        self.step += 1
        trained = time.monotonic()
        size = self.publish().size
        ended = time.monotonic()

        self.waiter.expect(ended - waited, self.saver.expected_seconds(ended - trained))
        progress = {
            "lr": lr,
            "staleness_max": staleness,
            "weights_bytes": size,
            "step_seconds": ended - started,
            "wait_seconds": waited - started,
            "update_seconds": trained - waited,
            "publish_seconds": ended - trained,
        }
        self.recorder.step(self.step, consumed, groups, sums, progress)
        self.skips_in_a_row = self.skips_in_a_row + 1 if sums[0]["skipped"] else 0
        if self.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise Fatal(f"the gradient was not finite in {self.skips_in_a_row} steps in a row")

    def publish(self) -> Manifest:
        """Write this step's weights, and open the tickets that they may serve."""
        trainer, name = self.config.trainer, weights.version_name(self.attempt, self.step)
        manifest = self.saver.write_weights(name)
        self.waiter.release_gpus()
        steps_ahead = min(self.config.rollout.max_staleness + 1, trainer.steps - self.step)
        workers = self.waiter.workers()
        share = math.ceil(trainer.prompts_per_step / workers)
        self.evaluations.offer(self.step, name, workers, share * self.config.rollout.group_size)
        self.board.serve(self.step, name, steps_ahead * trainer.prompts_per_step, share)
        self.served = [*self.served[-1:], name]  # a worker may still be reading the one before
        self.saver.retire_weights(name, [*self.served, *self.evaluations.pinned()])
        return manifest

    def save(self) -> None:
        state = {"next_ticket": self.board.next_ticket, "evaluating": self.evaluations.pending}
        self.saver.save(self.step, state, self.evaluations.protected_steps())

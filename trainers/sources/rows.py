"""Batches for offline methods, such as SFT and DPO: a ticket stands for a row as it is."""

from ...data.curriculum import Curriculum
from ...data.store import Rows
from ...protocol.exchange.tickets import Pointer
from ...runtime.process import Process
from ..evaluation import Evaluations
from .base import BatchSource, StepBatch


class RowSource(BatchSource):
    """It never waits. Evaluations run on the trainer's ranks, between two steps."""

    needs_weights = False

    def __init__(
        self,
        process: Process,
        step: int,
        ticket: int,
        curriculum: Curriculum,
        evaluations: Evaluations,
    ) -> None:
        self._config, self._next_ticket, self._evaluations = process.config, ticket, evaluations
        self._curriculum = curriculum
        self._train, self._eval = Rows(process.run.data, "train"), Rows(process.run.data, "eval")
        # No worker reads this pointer, but it tells the agents that there is something to save.
        attempt = process.run.attempt(process.assignment.attempt)
        attempt.announce(Pointer(attempt.number, 1, step, "", "rollout", 1, []))

    def take(self, step: int) -> StepBatch:
        first = self._next_ticket
        self._next_ticket += self._config.trainer.prompts_per_step
        tickets = range(first, self._next_ticket)
        rows = [self._train.with_pictures(self._curriculum.draw(step)) for _ in tickets]
        return StepBatch(tickets, rows, [None] * len(rows), {})

    def evaluate(self, step: int) -> None:
        if self._evaluations.is_due(step):
            self._evaluations.score(step, map(self._eval.with_pictures, range(len(self._eval))))

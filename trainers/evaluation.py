"""Evaluations, which run beside training, one at a time, each on the weights of one step."""

import math
from typing import Any

from ..data.group import Group
from ..protocol.exchange.board import Board
from ..protocol.weights.versions import Catalog
from ..runtime.process import Process
from ..tracking import history
from .metrics.recorder import Recorder


class Evaluations:
    def __init__(self, process: Process, board: Board, recorder: Recorder) -> None:
        self.run, self.config = process.run, process.config
        self.board, self.recorder = board, recorder
        self.rows = self.run.facts.rows.get("eval", 0)
        logged = history.metrics(self.run)
        self.scores = {row["step"]: row["eval_reward"] for row in logged if "eval_reward" in row}
        self.scores |= {row["step"]: -row["eval_loss"] for row in logged if row.get("eval_loss")}
        self.pending: list[dict[str, Any]] = []
        """Steps and their weights, oldest first. The first is the one that workers have."""
        self._opened = False
        self._share = 1

    def continue_from(self, pending: list[dict[str, Any]] | None, step: int) -> None:
        for each in pending or []:
            if each["step"] in self.scores or each["step"] == step:
                continue  # done meanwhile, or about to be offered with new weights
            if damage := Catalog(self.run.weights).find_damage(each["weights"]):
                self.recorder.warn(f"the evaluation of step {each['step']} is lost: {damage}")
            else:
                self.pending.append(each)

    def is_due(self, step: int) -> bool:
        is_marked = step % self.config.eval.every_steps == 0 or step == self.config.trainer.steps
        return is_marked and step not in self.scores

    def offer(self, step: int, weights: str, workers: int, most: int) -> None:
        if self.rows and self.is_due(step):
            self.pending.append({"step": step, "weights": weights})
        self._share = min(math.ceil(self.rows / workers), max(most, 64))
        self._open_next()

    def collect(self) -> None:
        if (outcomes := self.board.take_evaluation()) is not None:
            step = self.pending[0]["step"]
            if not self.recorder.health.check_evaluation(step, outcomes):
                return  # it stays pending, so a resume with a mended reward takes it up again
            self.pending.pop(0)
            groups = [Group.from_outcome(each) for each in outcomes if each.dropped is None]
            dropped = [each.dropped for each in outcomes if each.dropped is not None]
            self.scores[step] = self.recorder.evaluation(step, groups, dropped)
            self._opened = False
            self._open_next()

    def is_idle(self) -> bool:
        return not self.pending

    def pinned(self) -> list[str]:
        return [each["weights"] for each in self.pending]

    def protected_steps(self) -> list[int]:
        """Under `checkpoint.keep_best`: the best step, and those that may yet be."""
        if not self.config.checkpoint.keep_best:
            return []
        scored = {step: score for step, score in self.scores.items() if step and score is not None}
        best = [max(scored, key=lambda step: (scored[step], -step))] if scored else []
        return best + [each["step"] for each in self.pending]

    def _open_next(self) -> None:
        if self.pending and not self._opened:
            first = self.pending[0]
            self.board.open_evaluation(first["step"], first["weights"], self.rows, self._share)
            self._opened = True

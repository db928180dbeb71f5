"""Which steps are evaluated, and how they scored. The source supplies each evaluation's items."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..protocol.weights.versions import Catalog
from ..runtime.process import Process
from ..tracking import history
from ..tracking.comparison.evaluations import evaluates_as_now
from ..tracking.log import Record
from .kind import PolicyKind
from .metrics.recorder import Recorder


class PendingEvaluation(NamedTuple):
    """An evaluation that the workers have yet to finish. A checkpoint lists these."""

    step: int
    weights: str


class Evaluations:
    """The scores of the run so far, and the evaluations that are under way."""

    def __init__(self, process: Process, kind: PolicyKind, recorder: Recorder) -> None:
        self._run, self._config = process.run, process.config
        self._kind, self.recorder = kind, recorder
        self.rows = self._run.facts.rows.get("eval", 0)
        self.pending: list[PendingEvaluation] = []
        """Oldest first. Workers are given one at a time."""
        self._scores: dict[int, float | None] = {}
        self._inherited: dict[int, float | None] = {}
        """The steps that the checkpoint protected. They stay so even if the log is lost."""
        self._outdated: set[int] = set()
        """The steps that were scored on other rows or with other settings. The best of them stays,
        and has no rival."""
        is_comparable = evaluates_as_now(self._run)
        for record in history.surviving(self._run, "metrics"):
            if is_comparable(record.get("attempt", 0)):
                self._note_score(record["step"], record)
            elif "eval_reward" in record or "eval_loss" in record:
                self._outdated.add(record["step"])

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds for `continue_from`."""
        scores = self._inherited | self._scores
        return {
            "evaluating": [evaluation._asdict() for evaluation in self.pending],
            "protected": [[step, scores.get(step)] for step in self.protected_steps()],
        }

    def continue_from(self, state: dict[str, Any], step: int) -> None:
        """Take up the evaluations that were under way when the checkpoint of `step` was saved."""
        protected = dict(state.get("protected", ()))
        self._inherited = protected | dict.fromkeys(self._outdated & protected.keys())
        for evaluation in (PendingEvaluation(**fields) for fields in state.get("evaluating", ())):
            if self._is_scored(evaluation.step) or evaluation.step == step:
                continue  # done meanwhile, or about to be offered with new weights
            catalog, is_fp8 = Catalog(self._run.weights), self._config.rollout.fp8_weights
            damage = catalog.find_damage(evaluation.weights)
            if not damage and catalog.is_fp8(evaluation.weights) != is_fp8:
                damage = "rollout.fp8_weights has changed since its weights were published"
            if damage:
                self.recorder.warn(f"the evaluation of step {evaluation.step} is lost: {damage}")
            else:
                self.pending.append(evaluation)

    def is_due(self, step: int) -> bool:
        is_marked = step % self._config.eval.every_steps == 0 or step == self._config.trainer.steps
        return self.rows > 0 and is_marked and not self._is_scored(step)

    def score(self, step: int, items: Iterable[Any]) -> bool:
        """Work out and log an evaluation's metrics. Returns False if they cannot be trusted."""
        if (metrics := self._kind.evaluate(step, items)) is None:
            return False
        self.recorder.evaluation(step, metrics)
        self._note_score(step, metrics)
        return True

    def pinned(self) -> list[str]:
        """The versions that must stay on disk until they have been evaluated."""
        return [evaluation.weights for evaluation in self.pending]

    def protected_steps(self) -> list[int]:
        """The checkpoints that `checkpoint.keep_best` keeps: the best, and any that may yet be.

        A resume that turns the key off adds no candidates, and takes back no promise.
        """
        steps = set(self._inherited)
        if self._config.checkpoint.keep_best:
            steps |= {*self._scores, *(evaluation.step for evaluation in self.pending)} - {0}
        scores = self._inherited | self._scores
        scored = {step: score for step in steps if (score := scores.get(step)) is not None}
        best = [max(scored, key=lambda step: (scored[step], -step))] if scored else []
        return best + sorted(steps - scored.keys() - self._scores.keys())

    def _is_scored(self, step: int) -> bool:
        return step in self._scores or step in self._outdated

    def _note_score(self, step: int, metrics: Record) -> None:
        if "eval_reward" in metrics:
            self._scores[step] = metrics["eval_reward"]
        elif metrics.get("eval_loss") is not None:
            self._scores[step] = -metrics["eval_loss"]

"""Reads a run's surviving evaluations, and the reward of each of their prompts."""

from collections import defaultdict
from statistics import fmean

from ...data.store import Rows
from ...protocol.run.directory import Run
from .. import history
from ..log import Record, Tail
from .settings import digest


class EvaluationLog:
    """A prompt goes by a hash of its row, since two runs may hold it in different places."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.by_step: dict[int, Record] = {}
        """Each evaluation's metrics."""
        for record in history.surviving(run, "metrics"):
            if record.get("eval_reward") is not None or record.get("eval_loss") is not None:
                self.by_step.setdefault(record["step"], record)
        self.prompts: list[str] = []
        """Each row's hash."""
        self.sets: dict[str, set[str]] = {}
        """The prompts of each evaluation set."""
        if run.facts.rows.get("eval"):
            self._read_rows(Rows(run.data, "eval"))

    def rewards(self, step: int) -> dict[str, float] | None:
        """Each scored prompt's reward, or None if they were not recorded.

        Copies of a row are not independent, so they count as one prompt.
        """
        # Only the attempt that logged the metrics: another may have evaluated other weights.
        log = self._run.attempt(self.by_step[step].get("attempt", 0)).evaluations
        found = [r["rewards"] for r in Tail(log).records("step", "rewards") if r["step"] == step]
        if not found:
            return None
        copies = defaultdict[str, list[float]](list)
        for prompt, reward in zip(self.prompts, found[0], strict=False):
            if reward is not None:
                copies[prompt].append(reward)
        return {prompt: fmean(rewards) for prompt, rewards in copies.items()}

    def _read_rows(self, rows: Rows) -> None:
        for row in map(rows.__getitem__, range(len(rows))):
            # The columns come before any template, so that templates can be compared too.
            columns = {name: value for name, value in row.columns.items() if value is not None}
            self.prompts.append(digest([columns or row.prompt, row.answer, list(row.images)]))
        start = 0
        for name, count in rows.summary.eval_sets:
            self.sets.setdefault(name, set()).update(self.prompts[start : start + count])
            start += count

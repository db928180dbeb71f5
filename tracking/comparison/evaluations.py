"""Reads a run's surviving evaluations, and the reward of each of their prompts."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean

from ...config.errors import BadInput
from ...config.schema import Config
from ...data.store import Rows, Summary
from ...protocol.files import Damaged
from ...protocol.run.directory import Run
from .. import history
from ..log import Record, Tail
from .settings import digest

_OF_EPISODES = (
    "simulator", "simulator_args", "observations", "max_steps", "executed_steps", "denoising_steps",
)  # fmt: skip


class EvaluationLog:
    """A prompt goes by a hash of its row, since two runs may hold it in different places."""

    def __init__(self, run: Run) -> None:
        self._run = run = run.as_of_now()
        self.by_step: dict[int, Record] = {}
        """Each evaluation's metrics."""
        for record in history.surviving(run, "metrics"):
            if record.get("eval_reward") is not None or record.get("eval_loss") is not None:
                self.by_step.setdefault(record["step"], record)
        self._prompts_in = cache(_prompts_in)
        self.prompts = self._prompts_in(run.data) if run.facts.rows.get("eval") else []
        """Each row's hash, as the run now has them."""
        self.sets: dict[str, set[str]] = {}
        """The prompts of each evaluation set."""
        start = 0
        for name, count in Summary.read(run.data).eval_sets if self.prompts else ():
            self.sets.setdefault(name, set()).update(self.prompts[start : start + count])
            start += count

    def rewards(self, step: int) -> dict[str, float] | None:
        """Each scored prompt's reward, or None if they were not recorded.

        Copies of a row are not independent, so they count as one prompt.
        """
        # Only the attempt that logged the metrics: another may have evaluated other weights.
        attempt = self._run.attempt(self.by_step[step].get("attempt", 0))
        records = Tail(attempt.evaluations).records("step", "rewards")
        found = [record["rewards"] for record in records if record["step"] == step]
        if not found:
            return None
        copies = defaultdict[str, list[float]](list)
        prompts = self._prompts_in(self._run.data_in(attempt))
        for prompt, reward in zip(prompts, found[0], strict=False):
            if reward is not None:
                copies[prompt].append(reward)
        return {prompt: fmean(rewards) for prompt, rewards in copies.items()}


def evaluates_as_now(run: Run) -> Callable[[int], bool]:
    """Return a function that tells whether an attempt's evaluations measure the same thing as the
    run's next would. A resume may have changed their rows or their settings."""
    submissions, data = run.submissions(), cache(lambda: run.data)

    @cache
    def has_same_settings(number: int) -> bool:
        return _settings(run.submission(number).config) == _settings(submissions[-1].config)

    @cache
    def is_comparable(number: int) -> bool:
        attempt = run.attempt(number)
        with suppress(Damaged, BadInput):  # most runs never change them
            if (record := attempt.record()) and not has_same_settings(record.submission):
                return False
        if (folder := run.data_in(attempt)) == data():
            return True
        try:
            return Summary.read(folder).evaluated() == Summary.read(data()).evaluated()
        except Damaged:
            return False

    return is_comparable


def _settings(config: Config) -> object:
    """All that the expected `eval_reward` depends on, besides the rows and the weights."""
    if config.algorithm.is_offline:
        return None
    own = config.evaluation
    views = [own.for_set(key) for key in config.data.sources if own in config.uses_of(key)]
    return (
        (own.rollout.temperature, own.rollout.top_p, own.rollout.most_kept),
        (own.diffusion.eval_steps, own.diffusion.guidance, own.diffusion.negative_prompt),
        [getattr(own.robot, name) for name in _OF_EPISODES],
        {(view.rollout.max_new_tokens, view.environment.max_tokens) for view in views},
        [(each.fn, each.weight, each.args, each.sources) for each in own.rewards],
    )


def _prompts_in(folder: Path) -> list[str]:
    rows, prompts = Rows(folder, "eval"), []
    for row in map(rows.__getitem__, range(len(rows))):
        # The columns come before any template, so that templates can be compared too.
        columns = {name: value for name, value in row.columns.items() if value is not None}
        prompts.append(digest([columns or row.prompt, row.answer, list(row.images)]))
    return prompts

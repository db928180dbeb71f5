"""The samples of a run's evaluations as a grid: a row for each prompt, and a column for a step."""

from itertools import islice
from typing import NamedTuple

from ...data.store import prompt_text
from ...protocol.run.directory import Run
from .. import history
from ..log import Record

MOST_STEPS, _MOST_PROMPTS = 12, 16


class Gallery(NamedTuple):
    """MLflow shows it too."""

    steps: list[int]
    prompts: list[Record]
    """Each has its `row`, its `prompt`, and under `samples` a record or None for each step."""

    @classmethod
    def read(cls, run: Run) -> "Gallery":
        """The prompts are those of the newest evaluation, since a resume may have changed them."""
        by_step: dict[int, dict[tuple[int, str], Record]] = {}
        for record, row in history.evaluation_samples(run):
            by_step.setdefault(record["step"], {})[row.number, prompt_text(row.prompt)] = record
        steps, prompts = sorted(by_step), []
        for number, prompt in islice(by_step[steps[-1]] if steps else (), _MOST_PROMPTS):
            samples = [by_step[step].get((number, prompt)) for step in steps]
            prompts.append({"row": number, "prompt": prompt, "samples": samples})
        return cls(steps, prompts)

    def thinned(self, most: int = MOST_STEPS) -> "Gallery":
        """Keep the first step, the last, and others that are as evenly spaced as there are."""
        if len(self.steps) <= (most := max(2, most)):
            return self
        first, span = self.steps[0], self.steps[-1] - self.steps[0]
        wanted = (first + span * number / (most - 1) for number in range(most))
        every = range(len(self.steps))
        kept = sorted({min(every, key=lambda i: abs(self.steps[i] - step)) for step in wanted})
        prompts = [each | {"samples": [each["samples"][i] for i in kept]} for each in self.prompts]
        return Gallery([self.steps[i] for i in kept], prompts)

    def images(self) -> list[str]:
        samples = (sample for each in self.prompts for sample in each["samples"] if sample)
        return [name for sample in samples for name in sample["images"]]

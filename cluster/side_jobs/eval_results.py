"""What a task of `eval` leaves: every sample, each prompt's pass rate, and the scores.

Samples are written as they arrive, and the rest is worked out from their file. So no set is too
large for memory, and a task that was preempted goes on where it stopped.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import fmean
from typing import Any

from ...config.errors import Fatal
from ...data.preparation.splits import row_id
from ...data.store import Rows
from ...protocol import files
from ...protocol.run.side import SideFolder
from ...rollout.producer import ScoredGroup
from ...tracking.failures import RECENT_PROMPTS, FailureWatch
from ...tracking.history import with_paths, with_row
from ...tracking.log import Record
from ...tracking.passing import passes, reaches
from ...tracking.scores import share_with_interval, summarize

_OF_TOKENS = ("completion_length", "truncated_share")
"""The figures that only samples with a length have."""


class EvaluationResults:
    """The files of one checkpoint's evaluation."""

    def __init__(self, side: SideFolder, step: int) -> None:
        self._side, self._step, self._order = side, step, side.order()
        self._path, self._rows = side.samples(step), Rows(side.prepared_data(), self._order.split)
        self._error: str | None = None

    def keep_whole_prompts(self) -> int:
        """Cut off what an earlier try left unfinished, and return how many prompts it finished."""
        self._path.touch()
        ends = [end for _, end in self._written()]
        with self._path.open("r+b") as file:
            file.truncate(max(ends, default=0))
        return len(ends)

    def add(self, groups: Iterable[ScoredGroup]) -> None:
        """Write the remaining prompts' samples, and fail once too many lack a reward."""
        watch = FailureWatch(self._side.config.evaluation, self._order.samples)
        images = self._side.images
        with self._path.open("a") as file:
            for count, group in enumerate(groups, 1):
                row = self._rows[group.row]
                place = {
                    "evaluation": self._side.number,
                    "step": self._step,
                    "set_key": row.set_key,
                }
                for picture in group.previews:
                    files.create_folder(images)
                    files.write_atomic(images / picture.name, picture.content, durable=False)
                for record in group.records:
                    print(json.dumps(with_row(place | with_paths(record, images), row)), file=file)
                file.flush()
                watch.add(group.failures)
                self._error = self._error or group.failures.error
                if not count % RECENT_PROMPTS and watch.verdict():
                    break
        if verdict := watch.verdict():
            raise Fatal(verdict)
        files.sync(self._path)

    def conclude(self) -> None:
        """Write the pass rates, and then the scores, which mark the task as done."""
        by_reward, by_set, rates = (defaultdict[str, list[float]](list) for _ in range(3))
        prompts: list[Record] = []
        rewards: list[list[float | None]] = []
        draft = (path := self._side.pass_rates(self._step)).with_suffix(".partial")
        with draft.open("w") as file:
            for index, (samples, _) in enumerate(self._written()):
                row, scored = self._rows[index], [s for s in samples if s["reward"] is not None]
                prompts.append(figures := self._figures(samples, scored))
                print(json.dumps(with_row({"row_id": row_id(row)} | figures, row)), file=file)
                rewards.append([sample["reward"] for sample in samples])
                for name in self._rows.curves(index, row):
                    by_set[name] += (sample["reward"] for sample in scored)
                    rates[name].append(figures["pass_rate"])
                for name, value in (
                    part for sample in scored for part in sample["rewards"].items()
                ):
                    if value is not None:
                        by_reward[name].append(value)
        if len(prompts) != self._order.prompts:
            raise files.Damaged(f"{self._path} is damaged after {len(prompts):,} prompts")
        if not by_reward:
            raise Fatal(f"no sample got a reward: {self._error}")
        files.sync(draft)
        draft.replace(path)
        scores = {
            **summarize(rewards, [each["passes"] for each in prompts], self._order.ks),
            "rewards": {name: fmean(values) for name, values in by_reward.items()},
            "reward_on": {name: fmean(values) for name, values in by_set.items() if values},
            "pass_on": {name: share_with_interval(values) for name, values in rates.items()},
            **{
                name: fmean(each[name] for each in prompts)
                for name in _OF_TOKENS
                if name in prompts[0]
            },
        }
        self._side.record_scores(self._step, scores)

    def _figures(self, samples: list[Record], scored: list[Record]) -> dict[str, Any]:
        count = sum(map(self._passes, scored))
        figures = {
            "pass_rate": count / len(samples),
            "passes": count,
            "samples": len(samples),
            "reward": fmean(sample["reward"] for sample in scored) if scored else None,
        }
        if "completion_length" not in samples[0]:
            return figures
        return figures | {
            "completion_length": fmean(sample["completion_length"] for sample in samples),
            "truncated_share": fmean("truncated" in sample for sample in samples),
        }

    def _passes(self, sample: Record) -> bool:
        if self._order.pass_by is None:
            return reaches(sample["reward"], self._order.threshold)
        return passes(self._order.pass_by, sample["rewards"], sample.get("details", {}))

    def _written(self) -> Iterator[tuple[list[Record], int]]:
        """Yield each prompt's samples and where they end, up to the first that are not whole."""
        with self._path.open("rb") as file:
            while len(lines := list(islice(file, self._order.samples))) == self._order.samples:
                try:
                    samples = [json.loads(line) for line in lines]
                except ValueError:
                    return
                if not lines[-1].endswith(b"\n"):
                    return
                yield samples, file.tell()

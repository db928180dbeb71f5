"""What a step or an evaluation leaves in the metrics, samples and warnings logs."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from ...config.errors import Fatal
from ...config.schema import Config
from ...data.group import FLAT, Failures, Group, Sample
from ...models.images import image_names
from ...protocol import files
from ...protocol.exchange.board import Consumed
from ...protocol.run.attempt import Attempt
from ...protocol.run.directory import Run
from ...tracking import history
from ...tracking.gpu import GpuMeter, gpu_metrics
from ...tracking.log import Record, append
from ...tracking.passing import deciding_rewards, passes
from ...tracking.scores import pass_at_k
from .health import Health

log = logging.getLogger("slurmrl")


class Recorder:
    def __init__(self, run: Run, attempt: Attempt, config: Config) -> None:
        self.attempt, self._images, self._deciding = attempt, run.images, deciding_rewards(config)
        kept = config.tracking.samples
        self._samples_per_step = None if kept == "all" else int(kept)
        self._warned: set[str] = set()
        self.health = Health(config, self.warn, history.metrics(run))
        self._gpus = GpuMeter()  # a rank sees all of its node's training GPUs

    def step(self, step: int, consumed: Consumed, groups: list[Group], progress: Record) -> None:
        samples = [sample for group in groups for sample in group.scored]
        tokens = sum(len(sample.token_ids) for sample in samples)
        # A reward curve without the replaced groups would lean towards the middle.
        replaced = [Group.from_outcome(each) for each in consumed.taken if each.dropped == FLAT]
        row = {
            **self._stamp(step),
            **_mean_rewards("reward", [*groups, *replaced]),
            **_passes([*groups, *replaced], self._deciding),
            **_failures(consumed),
            **_episodes(samples),
            "logprob_gap": None,  # where no sample was run
            **progress,
            "entropy": -sum(float(np.sum(sample.logprobs)) for sample in samples) / tokens,
            "staleness_max": step - 1 - min(int(sample.versions.min()) for sample in samples),
            "staleness_mean": step - 1 - sum(int(s.versions.sum()) for s in samples) / tokens,
            **gpu_metrics("trainer", [self._gpus.take()]),
            "tokens_per_second": tokens / progress["step_seconds"],
            "completion_length": tokens / len(samples),
            "completion_length_max": max(len(sample.token_ids) for sample in samples),
            "truncated_share": fmean(sample.truncated for sample in samples),
            "no_variance_share": fmean(group.is_flat for group in groups),
            "masked_samples": sum(len(group.samples) for group in groups) - len(samples),
            "dropped_prompts": len(consumed.dropped) - len(replaced),
            "replaced_prompts": len(replaced),
            "tickets": [consumed.tickets.start, consumed.tickets.stop],
            "dropped": {t: why.splitlines()[-1][:200] for t, why in consumed.dropped.items()},
        }
        append(self.attempt.samples, islice(self._samples(step, groups), self._samples_per_step))
        self._log_step(row)
        self.health.check_step(row)

    def offline_step(self, step: int, tickets: range, progress: Record) -> None:
        row = {**self._stamp(step), **progress, **gpu_metrics("trainer", [self._gpus.take()])}
        self._log_step(row | {"tickets": [tickets.start, tickets.stop]})

    def offline_evaluation(self, step: int, metrics: Record) -> None:
        named = {f"eval_{name}": value for name, value in metrics.items()}
        append(self.attempt.metrics, [self._stamp(step) | named])
        log.info("evaluation of step %d: loss %.4f", step, metrics["loss"])

    def stop_if_broken(self) -> None:
        if self.health.verdict:
            raise Fatal(self.health.verdict)

    def evaluation(self, step: int, groups: list[Group], dropped: list[str]) -> float | None:
        row = {**self._stamp(step), **_mean_rewards("eval_reward", groups)}
        append(self.attempt.metrics, [row | {"eval_dropped_prompts": len(dropped)}])
        log.info("evaluation of step %d: reward %s", step, row["eval_reward"])
        if dropped:
            self.warn(f"evaluation leaves out {len(dropped)} prompts: {dropped[0]}", "evaluation")
        return row["eval_reward"]

    def warn(self, text: str, topic: str | None = None) -> None:
        """Once per topic and attempt. It shows in `status`, and on the screen of a local run."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            log.warning("warning: %s", text)
            append(self.attempt.warnings, [{"text": text}])

    def flush(self) -> None:
        """A checkpoint must not outlive the record of its steps."""
        for path in (self.attempt.metrics, self.attempt.samples):
            append(path, [])
            files.sync(path)

    def _samples(self, step: int, groups: list[Group]) -> Iterable[dict[str, Any]]:
        for group in groups:
            for sample in group.scored:
                fields: dict[str, Any] = {"reward": sample.reward, "rewards": sample.rewards}
                fields |= {"details": sample.details} if sample.details else {}
                fields |= {"truncated": True} if sample.truncated else {}
                fields |= sample.episode_fields | self._keep_images(group, sample)
                yield {"step": step, "row": group.row, "completion": sample.text, **fields}

    def _keep_images(self, group: Group, sample: Sample) -> dict[str, list[str]]:
        names = [picture.name for picture in group.pictures]
        if episode := sample.episode:
            talks = [episode.conversation, *episode.side_conversations]
            names = list(dict.fromkeys(name for each in talks for name in image_names(each)))
        for picture in group.pictures:
            if picture.name in names and not (self._images / picture.name).exists():
                self._images.mkdir(exist_ok=True)
                files.write_atomic(self._images / picture.name, picture.content, durable=False)
        return {"images": names} if names else {}

    def _log_step(self, row: Record) -> None:
        append(self.attempt.metrics, [row])
        name = "reward" if "reward" in row else "loss"
        log.info("step %d: %s %.3f in %.1f s", row["step"], name, row[name], row["step_seconds"])
        self.health.check_skips(row)

    def _stamp(self, step: int) -> Record:
        return {"step": step, "attempt": self.attempt.number, "time": round(time.time(), 3)}


def _mean_rewards(prefix: str, groups: list[Group]) -> dict[str, float | None]:
    values: dict[str, list[float | None]] = {prefix: []}
    for group in groups:
        for sample in group.scored:
            numbers = {name: v for name, v in sample.details.items() if isinstance(v, float)}
            own = {f"{prefix}/{name}": v for name, v in (sample.rewards | numbers).items()}
            own |= dict.fromkeys(
                [prefix, *(f"{prefix}_on/{c}" for c in group.curves)], sample.reward
            )
            for name, value in own.items():
                values.setdefault(name, []).append(value)
    return {name: _mean(own) for name, own in values.items()}


def _passes(groups: list[Group], deciding: list[str]) -> dict[str, float]:
    """For each power of two up to the group's size."""
    counts = [
        (len(group.samples), sum(passes(deciding, s.rewards, s.details) for s in group.scored))
        for group in groups
    ]
    ks = [1 << power for power in range(min(size for size, _ in counts).bit_length())]
    return {f"pass_at_{k}": fmean(pass_at_k(*each, k) for each in counts) for k in ks}


def _failures(consumed: Consumed) -> dict[str, int]:
    counts = Counter[str]()
    for outcome in consumed.taken:
        counts.update(Failures.of(outcome).counts)
    return {f"failures/{name}": count for name, count in counts.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _episodes(samples: list[Sample]) -> dict[str, float]:
    if not (episodes := [sample.episode for sample in samples if sample.episode]):
        return {}
    messages = [message for each in episodes for message in each.conversation]
    return {
        "turns": fmean(len(each.turn_rewards) for each in episodes),
        "tool_calls": sum(len(each.get("tool_calls", ())) for each in messages) / len(episodes),
        "mistakes": fmean(each.mistakes for each in episodes),
    }

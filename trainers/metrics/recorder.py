"""Writes an attempt's logs of metrics, samples and warnings."""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import islice, starmap

from ...config.errors import Fatal
from ...config.schema import Config
from ...models.images import Picture
from ...protocol import files
from ...protocol.run.attempt import Attempt
from ...protocol.run.directory import Run
from ...tracking import history
from ...tracking.gpu import GpuMeter, gpu_metrics
from ...tracking.log import Record, append
from ...tracking.previews import keeps_step
from .health import Health

log = logging.getLogger("slurmrl")


class Recorder:
    """Only the first rank has one. Its `health` judges the steps as they are logged."""

    def __init__(self, run: Run, attempt: Attempt, config: Config) -> None:
        self.run, self._attempt, self._images, self._config = run, attempt, run.images, config
        kept = config.tracking.samples
        self._samples_per_step = None if kept == "all" else int(kept)
        self._warned: set[str] = set()
        self.health = Health(config, self.warn, history.surviving(run, "metrics"))
        self._gpus = GpuMeter()  # a rank sees all of its node's training GPUs

    def step(self, step: int, metrics: Record) -> None:
        row = self._log_metrics(step, metrics | gpu_metrics("trainer", [self._gpus.take()]))
        name = "reward" if "reward" in row else "loss"
        log.info("step %d: %s %.3f in %.1f s", step, name, row[name], row["step_seconds"])
        self.health.check_skips(row)

    def evaluation(self, step: int, metrics: Record) -> None:
        self._log_metrics(step, metrics)
        name = "reward" if "eval_reward" in metrics else "loss"
        log.info("evaluation of step %d: %s %s", step, name, metrics[f"eval_{name}"])

    def prompt_rewards(self, step: int, by_row: dict[int, float]) -> None:
        """Log an evaluation's reward for each row, or null, so that `compare` can pair them."""
        rows = range(max(by_row, default=-1) + 1)
        rewards = [float(f"{by_row[row]:.7g}") if row in by_row else None for row in rows]
        append(self._attempt.evaluations, [{"step": step, "rewards": rewards}])
        files.sync(self._attempt.evaluations)  # the metrics that follow must not outlive it

    def samples(self, samples: Iterable[Record]) -> None:
        """Log as many of a step's samples as `tracking.samples` asks for."""
        append(self._attempt.samples, islice(samples, self._samples_per_step))

    def previews(self, step: int, samples: Iterable[tuple[Record, Picture]]) -> None:
        """Like `samples`, for those that are pixels. A long run keeps only some steps'."""
        if keeps_step(self._config, step):
            self.samples(starmap(self._with_preview, samples))

    def evaluation_previews(self, samples: Sequence[tuple[Record, Picture]]) -> None:
        if samples:
            append(self._attempt.evaluation_samples, starmap(self._with_preview, samples))

    def image(self, name: str, content: bytes) -> None:
        """Keep an image that a logged sample refers to."""
        if not (self._images / name).exists():
            files.create_folder(self._images)
            files.write_atomic(self._images / name, content, durable=False)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Warn once per topic and attempt, in `status` and on the screen of a local run."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            log.warning("warning: %s", text)
            append(self._attempt.warnings, [{"text": text}])

    def stop_if_broken(self) -> None:
        if self.health.verdict:
            raise Fatal(self.health.verdict)

    def flush(self) -> None:
        """Sync the logs, since a checkpoint must not outlive the record of its steps."""
        for path in (self._attempt.metrics, self._attempt.samples):
            append(path, [])
            files.sync(path)

    def _with_preview(self, record: Record, picture: Picture) -> Record:
        self.image(picture.name, picture.content)
        return record | {"completion": "", "images": [picture.name]}

    def _log_metrics(self, step: int, metrics: Record) -> Record:
        row = {"step": step, "attempt": self._attempt.number, "time": round(time.time(), 3)}
        append(self._attempt.metrics, [row | metrics])
        return row | metrics

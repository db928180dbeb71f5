"""When and how the team's state goes to disk, and comes back."""

import logging
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..protocol import files, manifest, weights
from ..protocol.checkpoints import Checkpoints, find_lineage, newest_whole, step_of
from ..protocol.node import Process
from . import storage
from .hook import Hook
from .learner import Learner
from .recorder import Recorder
from .team import Team

log = logging.getLogger("slurmrl")
_CHECKPOINT_TO_WEIGHTS = 6  # 12 bytes a parameter against 2


class Saver:
    def __init__(self, process: Process, team: Team, recorder: Recorder) -> None:
        self.process, self.team, self.recorder = process, team, recorder
        self.run, self.policy = process.run, process.config.checkpoint
        self.attempt = self.run.attempt(process.assignment.attempt)
        self.checkpoints = Checkpoints(self.run, self.attempt, self.policy)
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._save_seconds: float | None = None
        self.hook = Hook(process.config, recorder.warn)

    def restore(self) -> dict[str, Any]:
        """Load the newest whole checkpoint, and return its state. Empty if there never was one."""
        for earlier in self.run.attempts():
            if earlier.number < self.attempt.number:
                earlier.remove_transients()
        state = {}
        if lineage := find_lineage(self.run, before=self.attempt.number):
            name, problems = newest_whole(self.run, lineage, self._find_damage)
            for problem in problems:
                self.recorder.warn(f"{problem}. Continuing from step {step_of(name)}.")
            folder = self.checkpoints.continue_from(lineage, name)
            self.team.all(storage.read_checkpoint, folder)
            state = manifest.read_manifest(folder).state
            self._saved_step = state["step"]
            log.info("continuing from step %d", self._saved_step)
            self.hook.add(folder)  # the last job may have ended before the hook did
        else:
            self.checkpoints.start_afresh()
        self.checkpoints.remove_unfinished()
        return state

    def is_due(self, step: int) -> bool:
        policy = self.policy
        intervals = [policy.every_steps, policy.keep_every_steps]
        intervals += [self.process.config.eval.every_steps] if policy.keep_best else []
        overdue = time.monotonic() - self._saved_at > 60 * policy.every_minutes
        return overdue or any(interval and step % interval == 0 for interval in intervals)

    def expected_seconds(self, publish_seconds: float) -> float:
        return self._save_seconds or _CHECKPOINT_TO_WEIGHTS * publish_seconds

    def save(self, step: int, state: dict[str, Any], protected: Collection[int]) -> None:
        if step == self._saved_step:
            return
        started, folder = time.monotonic(), self.checkpoints.folder(step)
        self.recorder.flush()
        state = {**state, "step": step, "optimizer_steps": self.team.learner.optimizer_steps()}
        self._write(storage.write_checkpoint, folder, "checkpoint", state)
        self.checkpoints.commit(step, [*protected, *self.hook.steps])
        self._saved_step, self._saved_at = step, time.monotonic()
        self._save_seconds = self._saved_at - started
        log.info("saved %s in %.1f s", folder.name, self._save_seconds)
        self.hook.add(folder)

    def write_weights(self, name: str) -> manifest.Manifest:
        return self._write(storage.write_weights, self.run.weights / name, "full", {})

    def retire_weights(self, newest: str, keep: Collection[str]) -> None:
        weights.show_latest(self.run, self.attempt, self.run.weights / newest)
        weights.remove_unneeded(self.run, self.attempt, self.run.weights, keep)

    def export(self, name: str, protected: Collection[int]) -> None:
        if damage := self._find_damage(self.run.weights / name):
            raise files.Damaged(damage)
        weights.export(self.run, self.attempt, name)
        self.retire_weights(name, [name])
        self.checkpoints.prune(protected)
        self.recorder.flush()

    def _write(
        self, write: Callable[..., storage.Shards], folder: Path, kind: str, state: dict[str, Any]
    ) -> manifest.Manifest:
        folder.mkdir()
        try:
            shards = [item for own in self.team.all(write, folder) for item in own.items()]
            sealed = manifest.Manifest(kind, None, dict(sorted(shards)), state)
            manifest.seal(folder, sealed)
        except Exception:
            manifest.remove_sealed(folder)  # on a full disk, this makes room to say so
            raise
        return sealed

    def _find_damage(self, folder: Path) -> str | None:
        return next(filter(None, self.team.all(_find_damage, folder)), None)


def _find_damage(learner: Learner, folder: Path) -> str | None:
    return manifest.find_damage(folder, dist.get_rank(), dist.get_world_size(), learner.tick)

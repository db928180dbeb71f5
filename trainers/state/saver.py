"""When and how the team's state goes to disk, and comes back."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from ...models.export import write_model, write_version
from ...models.trained_weights import trained_weights
from ...protocol import files
from ...protocol.weights import manifest, versions
from ...protocol.weights.checkpoints import Checkpoints, find_lineage, newest_whole, step_of
from ...runtime.process import Process
from ..metrics.recorder import Recorder
from ..parallel import storage
from ..parallel.team import Team, seal_if_written
from .hook import Hook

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
        self._writing: dict[str, Any] | None = None
        self.hook = Hook(process.config, self.checkpoints, recorder.warn)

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
            self.team.all(_read, folder)
            state = manifest.read_manifest(folder).state
            self._saved_step = state["step"]
            log.info("continuing from step %d", self._saved_step)
            self.hook.continue_from(folder.name)
        else:
            self.checkpoints.start_afresh()
        self.checkpoints.remove_unfinished()
        return state

    def is_due(self, step: int) -> bool:
        policy = self.policy
        intervals = [policy.every_steps, policy.keep_every_steps]
        intervals += [self.process.config.eval.every_steps] if policy.keep_best else []
        overdue = self.is_idle() and time.monotonic() - self._saved_at > 60 * policy.every_minutes
        return overdue or any(interval and step % interval == 0 for interval in intervals)

    def is_idle(self) -> bool:
        return self._writing is None

    def expected_seconds(self, full_weights_seconds: float) -> float:
        """To save now, which must wait for a save that is under way."""
        each = self._save_seconds or _CHECKPOINT_TO_WEIGHTS * full_weights_seconds
        return each if self.is_idle() else 2 * each

    def start(self, step: int, state: dict[str, Any]) -> None:
        """Call this when idle. It returns once the state is copied; `advance` does the rest."""
        if step == self._saved_step:
            return
        self._saved_step, self._saved_at = step, time.monotonic()
        self.recorder.flush()
        self.checkpoints.folder(step).mkdir()
        self.hook.announce(self.checkpoints.folder(step).name)
        self.team.all(_write, self.checkpoints.folder(step))
        steps = self.team.learner.optimizer_steps()
        self._writing = {**state, "step": step, "optimizer_steps": steps}

    def advance(self, protected: Callable[[], Collection[int]]) -> None:
        folder = self.checkpoints.folder(self._saved_step)
        if self._writing and seal_if_written(self.team, folder, "checkpoint", None, self._writing):
            self._writing = None
            self.checkpoints.commit(self._saved_step, protected())
            self._save_seconds = time.monotonic() - self._saved_at
            self._saved_at += self._save_seconds
            log.info("saved %s in %.1f s", folder.name, self._save_seconds)
            self.hook.add(folder.name)

    def export(self, name: str, protected: Collection[int]) -> None:
        if damage := self._find_damage(self.run.weights / name):
            raise files.Damaged(damage)
        config, last = self.process.config, self.run.checkpoints / self.checkpoints.kept[-1]
        if trained_weights(config).exports_last_version(self.run.facts.stored_dtype):
            versions.export(self.run, self.attempt, partial(write_version, self.run, name))
        else:
            versions.export(self.run, self.attempt, partial(write_model, self.run, last))
        self.checkpoints.prune(protected)
        self.recorder.flush()

    def _find_damage(self, folder: Path) -> str | None:
        return next(filter(None, self.team.all(_find_damage, folder)), None)


def _read(team: Team, folder: Path) -> None:
    storage.read_checkpoint(team.learner, folder)


def _write(team: Team, folder: Path) -> None:
    team.writer.write_checkpoint(folder, storage.own_state(team.learner))


def _find_damage(team: Team, folder: Path) -> str | None:
    return manifest.find_damage(folder, team.rank, team.size, team.learner.tick)

"""When and how the ranks' state goes to disk, and comes back."""

import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from ...models.export import write_model, write_version
from ...models.trained_weights import trained_weights
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.weights import manifest, versions
from ...protocol.weights.checkpoints import Checkpoints, find_lineage, newest_whole, step_of
from ...runtime.process import Process
from ..metrics.recorder import Recorder
from ..parallel import restoring, storage
from ..parallel.ranks import RankGroup
from .checking import FolderCheck, take_check
from .hook import Hook
from .publisher import Publisher

log = logging.getLogger("slurmrl")
_CHECKPOINT_BYTES, _AVERAGE_BYTES = 12, 4  # for each parameter


class Saver:
    """Writes one checkpoint at a time: call `start`, `poll` until it is whole, and `commit`."""

    def __init__(
        self, process: Process, ranks: RankGroup, recorder: Recorder, publisher: Publisher
    ) -> None:
        self.process, self.ranks, self.recorder = process, ranks, recorder
        self._publisher = publisher
        self.run, self.policy = process.run, process.config.checkpoint
        self.attempt = self.run.attempt(process.assignment.attempt)
        self.checkpoints = Checkpoints(self.run, self.attempt, self.policy)
        self._continued: Path | None = None
        self._saved_step = 0
        self._saved_at = awake_time()
        self._save_seconds: float | None = None
        self._writing: dict[str, Any] | None = None
        """The state for the manifest of the checkpoint that is under way."""
        self.hook = Hook(process.config, self.checkpoints, recorder.warn)

    def restore(self) -> dict[str, Any]:
        """Load the weights of the newest whole checkpoint, and return its state, which is empty in
        a new run. `warm_up` restores the rest."""
        for earlier in self.run.attempts():
            if earlier.number < self.attempt.number:
                earlier.remove_transients()
        state = {}
        if lineage := find_lineage(self.run, before=self.attempt.number):
            name, problems = newest_whole(self.run, lineage, self._find_damage)
            for problem in problems:
                self.recorder.warn(f"{problem}. Continuing from step {step_of(name)}.")
            self.process.log_stage("checking the checkpoint")
            folder = self._continued = self.checkpoints.continue_from(lineage, name)
            self.ranks.call_all(_restore_weights, folder)
            self.process.log_stage("restoring the weights")
            state = manifest.read_manifest(folder).state
            self._saved_step = state["step"]
            log.info("continuing from step %d", self._saved_step)
            self.hook.continue_from(folder.name)
        else:
            self.ranks.call_all(_require_initial_weights)
            self.checkpoints.start_afresh()
        self.checkpoints.remove_unfinished()
        return state

    def warm_up(self) -> None:
        """Ready the ranks to train. Only this much of the saver may run beside `poll`."""
        self.ranks.call_all(_warm_up)
        self.process.log_stage("compiling and checking the model")
        if self._continued:
            self.ranks.call_all(_restore_moments, self._continued)
            self.process.log_stage("restoring the optimizer")

    def is_due(self, step: int) -> bool:
        policy = self.policy
        intervals = [policy.every_steps, policy.keep_every_steps]
        if policy.keep_best:
            intervals.append(self.process.config.eval.every_steps)
        if any(interval and step % interval == 0 for interval in intervals):
            return True
        # Where no weights are published, only a save tells how early to begin the job's last one.
        is_untimed = self._save_seconds is None and self._publisher.last_full is None
        is_overdue = awake_time() - self._saved_at > 60 * policy.every_minutes
        return self.is_idle() and (is_untimed or is_overdue)

    def is_idle(self) -> bool:
        return self._writing is None

    def expected_seconds(self) -> float:
        """How long a save would take from now, which must wait for one that is under way."""
        full = self._publisher.last_full
        size = _CHECKPOINT_BYTES + _AVERAGE_BYTES * len(self.ranks.learner.averages)
        versions_worth = size / (1 if self.process.config.rollout.fp8_weights else 2)
        seconds = self._save_seconds or (versions_worth * full.seconds if full else 0.0)
        return seconds if self.is_idle() else 2 * seconds

    def start(self, step: int, state: dict[str, Any]) -> None:
        """Copy the ranks' state, and begin to write it. Call this when idle."""
        if step == self._saved_step:
            return
        self._saved_step, self._saved_at = step, awake_time()
        self.recorder.flush()
        self.run.restore_folders()
        files.create_folder(self.checkpoints.folder(step))
        self.hook.announce(self.checkpoints.folder(step).name)
        self.ranks.call_all(_write, self.checkpoints.folder(step))
        steps = self.ranks.learner.optimizer_steps()
        self._writing = {**state, "step": step, "optimizer_steps": steps}
        self._writing |= self.checkpoints.provenance()

    def poll(self) -> bool:
        """Seal the checkpoint if the ranks have written it. Returns whether it did so."""
        folder, state = self.checkpoints.folder(self._saved_step), self._writing
        return bool(state and self.ranks.writer.seal_if_written(folder, "checkpoint", None, state))

    def commit(self, protected: Collection[int]) -> None:
        """Point at the sealed checkpoint, and delete old ones but for the `protected` steps'."""
        self._writing, name = None, self.checkpoints.folder(self._saved_step).name
        self.checkpoints.commit(self._saved_step, protected)
        self._save_seconds = awake_time() - self._saved_at
        self._saved_at += self._save_seconds
        log.info("saved %s in %.1f s", name, self._save_seconds)
        self.hook.add(name)

    def export(self, name: str, protected: Collection[int]) -> None:
        """Write the final model, whose version is `name`."""
        if damage := self._find_damage(self.run.weights / name):
            raise files.Damaged(damage)
        config, last = self.process.config, self.run.checkpoints / self.checkpoints.kept[-1]
        if trained_weights(config).exports_last_version(self.run.facts.stored_dtype):
            versions.export(self.run, self.attempt, partial(write_version, self.run, name, last))
        else:
            versions.export(self.run, self.attempt, partial(write_model, self.run, last))
        self.checkpoints.prune(protected)
        self.recorder.flush()

    def _find_damage(self, folder: Path) -> str | None:
        return next(filter(None, self.ranks.call_all(_find_damage, folder)), None)


def _require_initial_weights(ranks: RankGroup) -> None:
    restoring.require_initial_weights(ranks.learner)


def _restore_weights(ranks: RankGroup, folder: Path) -> None:
    restoring.restore_weights(ranks.learner, folder)


def _warm_up(ranks: RankGroup) -> None:
    ranks.learner.warm_up()


def _restore_moments(ranks: RankGroup, folder: Path) -> None:
    restoring.restore_moments(ranks.learner, folder)


def _write(ranks: RankGroup, folder: Path) -> None:
    ranks.writer.write_checkpoint(folder, storage.state_files(ranks.learner))


def _find_damage(ranks: RankGroup, folder: Path) -> str | None:
    check = take_check(folder) or FolderCheck(folder, ranks.mesh.rank, ranks.mesh.size)
    return check.damage(ranks.learner.tick)

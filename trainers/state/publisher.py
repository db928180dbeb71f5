"""Publishes each step's weights as a delta or in full, with full copies to keep chains short."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from ...models.trained_weights import EMA, LAGGING, trained_weights
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.weights import versions
from ...runtime.process import Process
from ..parallel import storage
from ..parallel.ranks import RankGroup
from .quantizing import quantized


class Version(NamedTuple):
    """The weights of a step, once they are whole on disk."""

    step: int
    name: str
    size: int
    seconds: float
    """The time from the end of the update until they were whole."""
    evaluated: str
    """The weights that an evaluation of this step takes. As a rule they are the same."""


class _Unsealed(NamedTuple):
    step: int
    name: str
    base: str | None
    """The version that it is a delta from, if it is one."""
    has_copy: bool
    update_ended: float
    evaluated: str


class Publisher:
    """Writes one version at a time: call `start`, and then `poll` until it returns the version."""

    def __init__(self, process: Process, ranks: RankGroup) -> None:
        self.run, self.ranks, self.trainer = process.run, ranks, process.config.trainer
        self._takes_turns = process.assignment.memory.takes_turns
        self.attempt = self.run.attempt(process.assignment.attempt)
        self._has_deltas = trained_weights(process.config).publishes_deltas
        self._in_fp8 = process.config.rollout.fp8_weights
        self.catalog = versions.Catalog(self.run.weights)
        self.served: list[str] = []
        """The newest two versions, since a worker may still be reading the one before."""
        self.last_full: Version | None = None
        self._delta_sizes: list[int] = []
        """The sizes of the deltas that follow the newest full version or copy."""
        self._writing: _Unsealed | None = None
        self._copy: Path | None = None
        self._evaluated: Path | None = None

    def is_idle(self) -> bool:
        return self._writing is None

    def start(self, step: int, update_ended: float, is_evaluated: bool) -> None:
        """Copy the weights, and begin to write them. Call this when idle."""
        name = evaluated = versions.version_name(self.attempt.number, step)
        if is_evaluated and step and self.ranks.learner.averages:  # at step 0, all are alike
            self._evaluated = self.run.weights / (evaluated := versions.evaluated_name(name))
            files.create_folder(self._evaluated)
            self.ranks.call_all(_write_evaluated, self._evaluated)
        every = self.trainer.full_weights_every
        # The last version is full, because the export is usually made of its files.
        wants_delta = bool(self.served) and every > 1 and step < self.trainer.steps
        wants_delta = wants_delta and self._has_deltas
        as_delta = all(self.ranks.call_all(_compare, wants_delta, self._in_fp8))
        full_size = self.last_full.size if self.last_full else 0
        is_chain_long = len(self._delta_sizes) + 1 >= every or sum(self._delta_sizes) > full_size
        copy = None
        if as_delta and is_chain_long and self._copy is None:
            copy = self._copy = self.run.weights / versions.copy_name(name)
            files.create_folder(copy)
        files.create_folder(self.run.weights / name)
        self.ranks.call_all(_write, self.run.weights / name, as_delta, copy)
        base = self.served[-1] if as_delta else None
        self._writing = _Unsealed(step, name, base, copy is not None, update_ended, evaluated)
        if self._takes_turns:  # the workers wake up on these GPUs
            self.ranks.call_all(_empty_cache)

    def poll(self) -> Version | None:
        """Seal what the ranks have written. Returns the version, once, when it has become whole."""
        writer = self.ranks.writer
        if self._copy and writer.seal_if_written(self._copy, "full", None, {}):
            self._copy = None
        if self._evaluated and writer.seal_if_written(self._evaluated, "full", None, {}):
            self._evaluated = None
        if self._writing is None or self._evaluated:
            return None
        step, name, base, has_copy, update_ended, evaluated = self._writing
        kind = "delta" if base else "full"
        if not (sealed := writer.seal_if_written(self.run.weights / name, kind, base, {})):
            return None
        version = Version(step, name, sealed.size, awake_time() - update_ended, evaluated)
        self._delta_sizes = [*self._delta_sizes, version.size] if base and not has_copy else []
        self.last_full = self.last_full if base else version
        self.served, self._writing = [*self.served[-1:], name], None
        return version

    def retire(self, wanted: Collection[str]) -> None:
        """Delete all that neither these versions nor the work under way need."""
        versions.show_latest(self.run, self.attempt, self.run.weights / self.served[-1])
        names = [n for n in self.catalog.unneeded(wanted) if self.run.weights / n != self._copy]
        versions.remove_folders(self.run, self.attempt, self.run.weights, names)


def _compare(ranks: RankGroup, wants_delta: bool, in_fp8: bool) -> bool:
    writer, weights = ranks.writer, storage.weight_files(ranks.learner)
    if in_fp8:
        text = ranks.learner.model.config.get_text_config()
        weights = ((end, quantized(own, writer.last_copy(end), text)) for end, own in weights)
    with ranks.learner.computing_with(LAGGING):
        return writer.compare(weights, wants_delta)


def _write_evaluated(ranks: RankGroup, folder: Path) -> None:
    with ranks.learner.computing_with(EMA):
        ranks.writer.write_evaluated(folder, storage.weight_files(ranks.learner))


def _write(ranks: RankGroup, folder: Path, as_delta: bool, copy: Path | None) -> None:
    ranks.writer.write_version(folder, as_delta)
    if copy:
        ranks.writer.write_copy(copy)


def _empty_cache(ranks: RankGroup) -> None:
    torch.cuda.empty_cache()

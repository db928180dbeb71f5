"""Each step's weights, as a delta or in full, and the full copies that keep the chain short."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ...models.trained_weights import trained_weights
from ...protocol.weights import versions
from ...runtime.process import Process
from ..parallel import storage
from ..parallel.team import Team, seal_if_written


@dataclass
class Version:
    name: str
    base: str | None
    started: float
    size: int = 0
    seconds: float = 0.0
    """From the end of the update until it was sealed."""


class Publisher:
    def __init__(self, process: Process, team: Team) -> None:
        self.run, self.team, self.trainer = process.run, team, process.config.trainer
        self.attempt = self.run.attempt(process.assignment.attempt)
        self._has_deltas = trained_weights(process.config).publishes_deltas
        self.catalog = versions.Catalog(self.run.weights)
        self.served: list[str] = []
        """The newest two, since a worker may still be reading the one before."""
        self.full = Version("", None, 0.0)
        self._chain: list[Version] = []
        self._writing: tuple[Version, Callable[[Version], None]] | None = None
        self._copy: Path | None = None

    def is_idle(self) -> bool:
        return self._writing is None

    def start(self, step: int, ended: float, then: Callable[[Version], None]) -> None:
        """Call this when idle. `advance` calls `then`, once the version is whole."""
        every, name = (
            self.trainer.full_weights_every,
            versions.version_name(self.attempt.number, step),
        )
        # The last version is full, because the export is made of its files.
        wants_delta = bool(self.served) and every > 1 and step < self.trainer.steps
        wants_delta = wants_delta and self._has_deltas
        as_delta = all(self.team.all(_compare, wants_delta))
        is_long = len(self._chain) + 1 >= every or sum(v.size for v in self._chain) > self.full.size
        copy = None
        if as_delta and is_long and self._copy is None:
            copy = self._copy = self.run.weights / versions.copy_name(name)
            copy.mkdir()
        version = Version(name, self.served[-1] if as_delta else None, ended)
        self._chain = [*self._chain, version] if as_delta and not copy else []
        (self.run.weights / name).mkdir()
        self.team.all(_write, self.run.weights / name, as_delta, copy)
        self._writing = (version, then)

    def advance(self) -> None:
        if self._copy and seal_if_written(self.team, self._copy, "full", None, {}):
            self._copy = None
        if self._writing:
            version, then = self._writing
            folder, kind = self.run.weights / version.name, "delta" if version.base else "full"
            if sealed := seal_if_written(self.team, folder, kind, version.base, {}):
                version.size, version.seconds = sealed.size, time.monotonic() - version.started
                self.full = self.full if version.base else version
                self.served, self._writing = [*self.served[-1:], version.name], None
                then(version)

    def retire(self, wanted: Collection[str]) -> None:
        """Delete all that neither these versions nor the work under way need."""
        keep = self.catalog.needed_by(wanted) | ({self._copy.name} if self._copy else set())
        versions.show_latest(self.run, self.attempt, self.run.weights / self.served[-1])
        versions.remove_unneeded(self.run, self.attempt, self.run.weights, keep)


def _compare(team: Team, wants_delta: bool) -> bool:
    return team.writer.compare(storage.own_weights(team.learner), wants_delta)


def _write(team: Team, folder: Path, as_delta: bool, copy: Path | None) -> None:
    team.writer.write_version(folder, as_delta)
    if copy:
        team.writer.write_copy(copy)

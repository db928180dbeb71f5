"""Keeping an engine's weights at the version that is wanted, whatever a version holds."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...protocol.clock import awake_time
from ...protocol.weights.versions import parse_name
from ...runtime.process import Process
from ..engines.base import WeightHolder
from ..usage import Usage

log = logging.getLogger("slurmrl")


@dataclass
class _Goal:
    name: str
    since: float
    failing_since: float | None = None


class Follower(ABC):
    """Tracks which version the engine holds, and waits for files that are not visible yet."""

    def __init__(self, process: Process, engine: WeightHolder, usage: Usage) -> None:
        self._process, self._engine, self._usage = process, engine, usage
        self._versions = process.run.weights
        self.held: str | None = None
        """None also while the engine holds a mixture, with which it must not generate."""
        self._patience = process.config.cluster.node_timeout_seconds
        self._next_try = 0.0
        self._goal: _Goal | None = None

    @property
    def is_staging(self) -> bool:
        """Whether a version is being read in the background, so that `approach` is due soon."""
        return False

    def forget(self) -> None:
        """Call this when the engine has lost its weights, or they are of no more use."""
        self.held = self._goal = None

    def approach(self, wanted: str) -> bool:
        """Takes one step towards a version. Call it again and again, until `held` is that one.

        Returns False if this call failed to read a file, which may be deleted already or not
        visible on this node yet. It raises the error once that has gone on for too long."""
        if wanted == self.held:
            self._goal = None
            return True
        if self._goal is None or self._goal.name != wanted:
            self._goal = _Goal(wanted, awake_time())
        if awake_time() < self._next_try:
            return True
        try:
            self._advance(wanted)
        except OSError:
            self._goal.failing_since = self._goal.failing_since or awake_time()
            if awake_time() - self._goal.failing_since > self._patience:
                raise
            self._next_try = awake_time() + self._process.assignment.poll_seconds
            return False
        if self.held == wanted:
            self._usage.keep_longest("load_seconds", awake_time() - self._goal.since)
            self._goal = None
        return True

    @abstractmethod
    def _advance(self, wanted: str) -> None:
        """Does the next piece of work, and calls `_hold` for each version that it reaches."""

    def _hold(self, name: str, paused_since: float) -> None:
        self.held, paused = name, awake_time() - paused_since
        self._engine.set_version(name, parse_name(name)[1])
        self._usage.keep_longest("pause_seconds", paused)
        log.info("serving %s after a pause of %.3f s", name, paused)

"""Keeping an engine's weights at the version that is wanted, with as short a pause as can be."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ...protocol.files import Damaged
from ...protocol.weights.deltas import expected_checksums
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.pieces import checksums
from ...protocol.weights.versions import Catalog, parse_name, version_name
from ...runtime.process import Process
from ..engines.base import Engine
from ..usage import Usage

log = logging.getLogger("slurmrl")


@dataclass
class _Goal:
    name: str
    since: float
    failing_since: float | None = None


class Follower:
    def __init__(self, process: Process, engine: Engine, usage: Usage) -> None:
        self._process, self._engine, self._usage = process, engine, usage
        self._parent = process.run.weights
        self.held: str | None = None
        """None also while the engine holds a mixture, with which it must not generate."""
        self._can_patch = True
        self._patience = process.config.cluster.node_timeout_seconds
        self._staging: str | None = None
        self._staging_since = self._next_try = 0.0
        self._goal: _Goal | None = None

    @property
    def is_staging(self) -> bool:
        return self._staging is not None and self._goal is not None

    def forget(self) -> None:
        self.held = self._staging = self._goal = None

    def approach(self, wanted: str, if_missing: Callable[[], None] = lambda: None) -> None:
        """Call this again and again. It blocks only to apply a delta, or to load full weights."""
        if wanted == self.held:
            self._goal = None
            return
        if self._goal is None or self._goal.name != wanted:
            self._goal = _Goal(wanted, time.monotonic())
        if time.monotonic() < self._next_try:
            return
        try:
            if following := self._next_towards(wanted):
                self._take_delta(following, wanted)
            if self.held != wanted and not self._next_towards(wanted):
                self._rebuild(wanted)
        except OSError:  # not visible here yet, or deleted already: back to the pointer
            self._goal.failing_since = self._goal.failing_since or time.monotonic()
            if time.monotonic() - self._goal.failing_since > self._patience:
                raise
            self._next_try = time.monotonic() + self._process.assignment.poll_seconds
            if_missing()
        if self.held == wanted:
            self._usage.note("load_seconds", time.monotonic() - self._goal.since)
            self._goal = None

    def _next_towards(self, wanted: str) -> str | None:
        if self.held is None or not self._can_patch:
            return None
        (attempt, version), goal = parse_name(self.held), parse_name(wanted)
        is_ahead = attempt == goal[0] and version < goal[1]
        return version_name(attempt, version + 1) if is_ahead else None

    def _take_delta(self, name: str, wanted: str) -> None:
        """Where this delta cannot be had or used, `held` becomes None."""
        if self._staging != name:
            cache = self._process.scratch / "weights"
            self._engine.on_replicas("stage", str(self._parent / name), str(cache))
            self._staging, self._staging_since = name, time.monotonic()
        # A read that takes too long is waited for below, where the agent sees the worker stall.
        is_overdue = time.monotonic() - self._staging_since > self._patience
        if not is_overdue and not all(self._engine.on_replicas("is_staged")):
            return
        self._staging, started = None, time.monotonic()
        try:
            expected = self._engine.on_replicas("staged_checksums")[0]
        except FileNotFoundError:
            if name == wanted:
                raise
            expected = None  # we are so far behind that it was deleted
        self.held = None
        if expected is None:
            return
        if _agree(self._engine.on_replicas("apply"), expected):
            self._hold(name, started)
        else:
            log.warning("the weights differ from %s after its delta; loading them afresh", name)

    def _rebuild(self, name: str) -> None:
        full, *deltas = route = Catalog(self._parent).route(name)
        started, self.held, self._staging = time.monotonic(), None, None
        self._process.report(is_loading=True)
        if self._can_patch:
            sums = self._engine.on_replicas("load", [str(full)])
            self._can_patch = _agree(sums, expected_checksums(read_manifest(full)))
            if not self._can_patch:
                log.warning(
                    "the engine rearranges this model's tensors, so it cannot take deltas in "
                    "place. trainer.full_weights_every=1 may be faster."
                )
            if not self._can_patch and deltas:
                self._engine.on_replicas("load", list(map(str, route)))
        else:
            self._engine.on_replicas("load", list(map(str, route)))
        for delta in deltas if self._can_patch else ():
            self._process.report()
            self._engine.on_replicas("stage", str(delta), None)
            expected = self._engine.on_replicas("staged_checksums")[0]
            if not _agree(self._engine.on_replicas("apply"), expected):
                raise Damaged(f"the deltas up to {delta} do not add up to its checksums")
        self._hold(name, started)

    def _hold(self, name: str, paused_since: float) -> None:
        self.held, paused = name, time.monotonic() - paused_since
        self._engine.set_version(name, parse_name(name)[1])
        self._usage.note("pause_seconds", paused)
        log.info("serving %s after a pause of %.3f s", name, paused)


def _agree(sums_by_device: list[Any], expected: dict[str, str]) -> bool:
    return checksums(chain.from_iterable(sums_by_device)) == expected

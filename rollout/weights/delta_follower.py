"""Following versions of the whole model: in place by deltas where it can, else by loading anew."""

import logging
from itertools import chain
from pathlib import Path

from ...protocol.clock import awake_time
from ...protocol.files import Damaged
from ...protocol.weights.deltas import expected_checksums
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.pieces import checksums
from ...protocol.weights.versions import Catalog, is_only_evaluated, parse_name, version_name
from .follower import Follower
from .replica import PartialSums, Replica

log = logging.getLogger("slurmrl")


class DeltaFollower(Follower):
    """Reads a delta while the engine generates, and pauses it only to apply that.

    After each change it compares the checksums of the engine's memory with the trainer's."""

    _can_patch = True
    """False once a full load has shown that the engine rearranges this model's tensors."""
    _unused = frozenset[str]()
    """The published tensors that none of the engine's devices needs."""
    _staging: str | None = None
    """The version whose delta the replicas are reading."""
    _staging_since = 0.0

    @property
    def is_staging(self) -> bool:
        return self._staging is not None and self._goal is not None

    def forget(self) -> None:
        super().forget()
        self._staging = None

    def _advance(self, wanted: str) -> None:
        if following := self._next_delta(wanted):
            self._take_delta(following, wanted)
        if self.held != wanted and not self._next_delta(wanted):
            self._rebuild(wanted)

    def _next_delta(self, wanted: str) -> str | None:
        """The version after the one held, if deltas can lead from there to `wanted`."""
        if self.held is None or not self._can_patch:
            return None
        if is_only_evaluated(self.held) or is_only_evaluated(wanted):
            return None
        (attempt, version), goal = parse_name(self.held), parse_name(wanted)
        is_ahead = attempt == goal[0] and version < goal[1]
        return version_name(attempt, version + 1) if is_ahead else None

    def _take_delta(self, name: str, wanted: str) -> None:
        """Stages the delta, or applies it once staged. If it is unusable, `held` becomes None."""
        on_replicas = self._engine.on_replicas
        if self._staging != name:
            on_replicas(Replica.stage, self._versions / name, self._process.scratch / "weights")
            self._staging, self._staging_since = name, awake_time()
        # An overdue read is waited for below, where the node's agent sees the worker stall.
        is_overdue = awake_time() - self._staging_since > self._patience
        if not is_overdue and not all(on_replicas(Replica.is_staged)):
            return
        self._staging, started = None, awake_time()
        try:
            expected = on_replicas(Replica.staged_checksums)[0]
        except FileNotFoundError:
            if name == wanted:
                raise
            expected = None  # this worker is so far behind that the delta was deleted
        self.held = None
        if expected is None:
            return
        if self._agree(on_replicas(Replica.apply), expected):
            self._hold(name, started)
        else:
            log.warning("the weights differ from %s after its delta; loading them afresh", name)

    def _rebuild(self, name: str) -> None:
        """Loads the last full copy, and then every delta from there to this version."""
        on_replicas = self._engine.on_replicas
        full, *deltas = route = Catalog(self._versions).route(name)
        started, self.held, self._staging = awake_time(), None, None
        self._process.report(is_loading=True)
        if not self._can_patch:
            on_replicas(Replica.load, route)
        elif self._load_and_check(full):
            for delta in deltas:
                self._process.report()
                on_replicas(Replica.stage, delta, None)
                expected = on_replicas(Replica.staged_checksums)[0]
                if not self._agree(on_replicas(Replica.apply), expected):
                    raise Damaged(f"the deltas up to {delta} do not add up to its checksums")
        else:
            self._can_patch = False
            log.warning(
                "the engine rearranges this model's tensors, so it cannot take deltas in "
                "place. trainer.full_weights_every=1 may be faster."
            )
            if deltas:
                on_replicas(Replica.load, route)
        self._hold(name, started)

    def _load_and_check(self, full: Path) -> bool:
        """Loads a full copy, and returns whether the engine knows where it holds all of it."""
        on_replicas, expected = self._engine.on_replicas, expected_checksums(read_manifest(full))

        def agree(sums: list[PartialSums]) -> bool:
            self._unused = frozenset.intersection(*on_replicas(Replica.unused))
            return self._agree(sums, expected)

        is_parallel = len(on_replicas(Replica.unused)) > 1
        if is_parallel and agree(on_replicas(Replica.load_share, full)):
            return True
        # Only a whole load checks the hashes, which tell a damaged file from a rearranged tensor.
        return agree(on_replicas(Replica.load, [full]))

    def _agree(self, sums_by_device: list[PartialSums], expected: dict[str, str] | None) -> bool:
        if expected is None:
            return False
        used = {name: value for name, value in expected.items() if name not in self._unused}
        return checksums(chain.from_iterable(sums_by_device)) == used

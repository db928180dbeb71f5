"""Where a step's time goes: its phases, and the metrics made of them."""

from collections import defaultdict

import torch

from ...protocol.clock import awake_time
from ...protocol.exchange.tickets import Outcome
from ...tracking.gpu import gpu_metrics
from ...tracking.log import Record
from ..state.publisher import Version
from .flops import peak_flops
from .sums import UpdateResult

_PHASES = ("checkpoint", "wait", "update", "publish")


class Stopwatch:
    """Divides all of the loop's time among the phases of a step."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = awake_time()

    def lap(self, phase: str) -> float:
        """Add the seconds since the last lap to this phase, and return them."""
        before, self._since = self._since, awake_time()
        self._seconds[phase] += self._since - before
        return self._since - before

    def take(self) -> dict[str, float]:
        """Return each phase's seconds, and start again from zero."""
        return {phase: self._seconds.pop(phase, 0.0) for phase in _PHASES}


def speed_metrics(
    seconds: dict[str, float], updates: list[list[UpdateResult]], ranks: int, device: torch.device
) -> Record:
    """The trainer's own speed. `updates` has each update's results, by shard of the data."""
    results, peak = [result for shards in updates for result in shards], peak_flops(device)
    flops_per_rank = sum(result.flops for result in results) / ranks
    return {
        "step_seconds": sum(seconds.values()),
        **{f"{phase}_seconds": seconds[phase] for phase in _PHASES},
        "mfu": peak and flops_per_rank / seconds["update"] / peak,
        "peak_memory_bytes": max(result.peak_bytes for result in results) or None,
    }


def with_version_metrics(metrics: Record, version: Version) -> Record:
    """Add to a step's metrics those that only a step with published weights has."""
    return metrics | {
        "trainer_idle_share": metrics["wait_seconds"] / metrics["step_seconds"],
        "weights_bytes": version.size,
        "sync_write_seconds": version.seconds,
    }


def worker_metrics(outcomes: list[Outcome]) -> Record:
    """How the workers that made these outcomes spent their time."""
    usages = [outcome.usage for outcome in outcomes if outcome.usage]
    watched = sum(usage["seconds"] for usage in usages)
    drafted, accepted = (
        sum(usage.get(name, 0) for usage in usages)
        for name in ("drafted_tokens", "accepted_tokens")
    )
    peak = max((usage.get("peak_bytes", 0) for usage in usages), default=0)
    return {
        "rollout_idle_share": sum(u["idle_seconds"] for u in usages) / watched if watched else None,
        "sync_load_seconds": max((usage["load_seconds"] for usage in usages), default=None),
        "sync_pause_seconds": max((usage["pause_seconds"] for usage in usages), default=None),
        **({"mtp_acceptance": accepted / drafted} if drafted else {}),
        **({"rollout_peak_memory_bytes": peak} if peak else {}),
        **gpu_metrics("rollout", usages),
    }

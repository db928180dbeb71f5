"""Where a step's time goes: its phases, and the metrics made of them."""

import time
from collections import defaultdict

import torch

from ...protocol.exchange.board import Consumed
from ...tracking.gpu import gpu_metrics
from ...tracking.log import Record
from ..state.publisher import Version
from .flops import peak_flops
from .sums import Sums

_PHASES = ("checkpoint", "wait", "update", "publish")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.monotonic()

    def lap(self, phase: str) -> None:
        """The time since the last lap belongs to this phase."""
        now = time.monotonic()
        self._seconds[phase] += now - self._since
        self._since = now

    def take(self) -> dict[str, float]:
        return {phase: self._seconds.pop(phase, 0.0) for phase in _PHASES}


def compute_metrics(
    seconds: dict[str, float], updates: list[list[Sums]], device: torch.device
) -> Record:
    every, peak = [sums for ranks in updates for sums in ranks], peak_flops(device)
    flops = sum(sums["flops"] for sums in every) / len(updates[0])
    return {
        "step_seconds": sum(seconds.values()),
        **{f"{phase}_seconds": seconds[phase] for phase in _PHASES},
        "mfu": peak and flops / seconds["update"] / peak,
        "peak_memory_bytes": max(sums["peak_bytes"] for sums in every) or None,
    }


def speed_metrics(
    seconds: dict[str, float],
    updates: list[list[Sums]],
    consumed: Consumed,
    version: Version,
    device: torch.device,
) -> Record:
    usages = [outcome.usage for outcome in consumed.outcomes if outcome.usage]
    watched = sum(usage["seconds"] for usage in usages)
    return {
        **compute_metrics(seconds, updates, device),
        "trainer_idle_share": seconds["wait"] / sum(seconds.values()),
        "rollout_idle_share": sum(u["idle_seconds"] for u in usages) / watched if watched else None,
        "weights_bytes": version.size,
        "sync_write_seconds": version.seconds,
        "sync_load_seconds": max((usage["load_seconds"] for usage in usages), default=None),
        "sync_pause_seconds": max((usage["pause_seconds"] for usage in usages), default=None),
        **gpu_metrics("rollout", usages),
    }

"""Which role the other waits for, and how the GPUs would better be divided between them."""

from statistics import fmean
from typing import Any

from .log import Record

_RECENT_STEPS = 10
_NOTABLE_GAP = 0.1
_SHARES = ("trainer_idle_share", "rollout_idle_share")


def balance(rows: list[Record], ranks: int, workers: int, gpus_per_worker: int) -> dict[str, Any]:
    """Compare the roles' idle shares over the recent steps. A value is None until it is known.

    Pass 0 for `gpus_per_worker` where no GPUs can move from one role to the other.
    """
    steps = [row for row in rows if None not in map(row.get, _SHARES)]
    # An attempt's first step includes the wait for the workers' start.
    recent = [row for row in steps if row["attempt"] == steps[-1]["attempt"]][1:][-_RECENT_STEPS:]
    found: dict[str, Any] = dict.fromkeys((*_SHARES, "bottleneck", "balanced_gpus"))
    if not recent:
        return found
    seconds = [row["step_seconds"] for row in recent]
    trainer = fmean([row["trainer_idle_share"] for row in recent], seconds)
    rollout = fmean(row["rollout_idle_share"] for row in recent)
    slower = "rollout" if trainer > rollout else "trainer"
    found |= {"trainer_idle_share": trainer, "rollout_idle_share": rollout}
    found["bottleneck"] = slower if abs(trainer - rollout) > _NOTABLE_GAP else "neither"
    if gpus_per_worker:
        gpus = ranks + workers * gpus_per_worker
        training, generating = ranks * (1 - trainer), workers * (1 - rollout)
        # The number of workers with which the slower role is fastest.
        best = min(
            range(1, (gpus - 1) // gpus_per_worker + 1),
            key=lambda count: max(training / (gpus - count * gpus_per_worker), generating / count),
        )
        rollout_gpus = best * gpus_per_worker
        found["balanced_gpus"] = {"trainer": gpus - rollout_gpus, "rollout": rollout_gpus}
    return found

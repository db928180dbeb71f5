"""What the ranks report of an update, and how that becomes a step's metrics.

The field that a number is reported in declares how it is aggregated. Its name plays no part.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ...tracking.log import Record


@dataclass
class LossSums:
    """Sums over micro-batches. They stay tensors until `to_floats`, which waits for the GPU."""

    losses: dict[str, Any] = field(default_factory=dict)
    """The loss and its terms, which are added up over the ranks and averaged over the updates."""
    totals: dict[str, Any] = field(default_factory=dict)
    """These are added up over ranks and updates, and divided by `count`."""
    count: int = 0
    """How many tokens were run, or pairs for a preference loss."""

    def __add__(self, other: "LossSums") -> "LossSums":
        losses, totals = Counter(self.losses), Counter(self.totals)
        losses.update(other.losses)
        totals.update(other.totals)
        return LossSums(losses, totals, self.count + other.count)

    def with_losses_times(self, factor: float) -> "LossSums":
        return replace(self, losses={name: loss * factor for name, loss in self.losses.items()})

    def to_floats(self) -> "LossSums":
        losses = {name: float(value) for name, value in self.losses.items()}
        return LossSums(losses, {name: float(v) for name, v in self.totals.items()}, self.count)


def summed(losses: Any, divisor: int, **totals: Any) -> tuple[Any, LossSums]:
    """What a learner's `_loss` returns, from tensors with a loss and some metrics for each item."""
    loss = losses.sum() / divisor
    sums = {name: values.detach().float().sum() for name, values in totals.items()}
    return loss, LossSums({"loss": loss.detach()}, sums, len(losses))


@dataclass(frozen=True)
class UpdateResult:
    """One rank's account of one optimizer step."""

    sums: LossSums
    grad_norm: float
    skipped: bool = False
    """The gradient was not finite, so no weight changed."""
    ran_out_of_memory: bool = False
    replicated: dict[str, float] = field(default_factory=dict)
    """Metrics that are the same on every rank, and are averaged over the updates."""
    flops: float = 0.0
    peak_bytes: int = 0


def loss_metrics(sums: list[LossSums], loss_divisor: int) -> Record:
    total = sum(sums, LossSums({"loss": 0.0}))
    row = {name: value / loss_divisor for name, value in total.losses.items()}
    return row | {name: value / total.count for name, value in total.totals.items()}


def update_metrics(updates: list[list[UpdateResult]]) -> Record:
    """Aggregate a step's results, which are listed by update and then by shard of the data."""
    row = loss_metrics([result.sums for shards in updates for result in shards], len(updates))
    if squared := row.pop("squared_weight", None):
        row["effective_sample_share"] = row["importance_weight"] ** 2 / squared
    firsts = [shards[0] for shards in updates]
    row |= {name: fmean(r.replicated[name] for r in firsts) for name in firsts[0].replicated}
    norms = [result.grad_norm for result in firsts if not result.skipped]
    row["grad_norm"] = fmean(norms) if norms else None
    return row | {"skipped": int(len(norms) < len(updates))}

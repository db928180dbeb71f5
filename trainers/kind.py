"""The trainer's side of the Kind seam: all that depends on what a policy reads and writes.

The loop passes a batch's items, examples and micro-batches along without looking into them.
Each kind has a folder with its implementations and its `Learner`, and `trainers/main.py` picks.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from ..config.schema import Config
from ..tracking.log import Record
from .metrics.recorder import Recorder
from .parallel.ranks import RankGroup


class ShardedUpdate(NamedTuple):
    """The work of one optimizer step, or of a part of one."""

    shards: list[list[Any]]
    """The micro-batches of each data-parallel shard. All shards have equally many."""
    divisor: int
    """The loss is summed over all micro-batches, and divided by this."""
    weight: int = 1
    """How many things the loss is then a mean of. The parts of a step are averaged by these."""


class PolicyKind(Protocol):
    """Turns a source's items, outcomes or rows, into updates and metrics."""

    def __init__(self, config: Config, ranks: RankGroup, recorder: Recorder) -> None: ...

    def check(self, step: int, items: list[Any]) -> None:
        """Tell the recorder's `health` of a whole batch, before any weight changes by it."""

    def read(self, items: list[Any]) -> Any:
        """Decode a batch, or a part of one, into the examples that `plan` and `record` take."""

    def plan(self, step: int, examples: Any) -> list[ShardedUpdate]:
        """Work out the step's updates. This may run the networks, but changes no weight."""

    def record(self, step: int, examples: Any, metrics: Record) -> None:
        """Log a finished step, with the loop's `metrics` and those of the examples."""

    def evaluate(self, step: int, items: Iterable[Any]) -> Record | None:
        """Return the metrics of an evaluation's items, or None if they cannot be trusted."""

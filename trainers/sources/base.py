"""The Source seam: where the next batch comes from. A source never looks inside one.

Its position is the next ticket and the curriculum's state, which the loop saves with a checkpoint.
"""

from typing import Any, NamedTuple

from ...data.curriculum import Curriculum
from ...runtime.process import Process
from ...tracking.log import Record
from ..evaluation import Evaluations
from ..state.publisher import Version


class StepBatch(NamedTuple):
    """The consecutive tickets that one step consumes."""

    tickets: range
    items: list[Any]
    """The outcome or the row of each ticket."""
    spreads: list[float | None]
    """For the curriculum, the standard deviation of each ticket's rewards, if it has any."""
    metrics: Record
    """What the source adds to the step's metrics."""
    last_part: list[Any] | None = None
    """The items that `take_part` has not handed out, if it has handed out any."""


class BatchSource:
    """Only `take` must be implemented. The other methods do nothing unless a source needs them."""

    needs_weights: bool
    """Whether its batches are sampled from the policy, so that every step must be published."""

    def __init__(
        self,
        process: Process,
        step: int,
        ticket: int,
        curriculum: Curriculum,
        evaluations: Evaluations,
    ) -> None:
        """Continue a run that has made `step` steps, and has consumed all before `ticket`."""

    def waiting_for(self, step: int) -> str | None:
        """Name what must still happen before the batch of `step` can be taken, if anything."""
        return None

    def has_part(self) -> bool:
        """Whether enough of the next batch has come to begin on, while the rest is awaited."""
        return False

    def take_part(self) -> list[Any]:
        """Hand out those items. Their tickets are consumed only with the whole batch."""
        raise NotImplementedError

    def take(self, step: int) -> StepBatch:
        """Consume the tickets of `step`. Call this once `waiting_for` names nothing."""
        raise NotImplementedError

    def evaluate(self, step: int) -> None:
        """Run the step's evaluation, if one is due that needs no published weights."""

    def serve(self, version: Version) -> None:
        """Hand on a version that has just become whole on disk."""

    def poll(self) -> None:
        """Take in what has arrived. During an update, the event thread calls this and `serve`."""

    def check_workers(self) -> None:
        """Raise if the processes that make the batches have failed for good."""

    def check_progress(self, what: str, since: float) -> None:
        """Raise if the wait for `what`, which began at `since`, has had no news for too long."""

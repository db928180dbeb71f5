"""The seam that says which row of one data set comes next. `data.order` picks the variant."""

from typing import Any, NamedTuple

from ...config.schema import Config
from ..order import row_of


class Place(NamedTuple):
    """How far a data set has come. All orders share it, so a resume may change `data.order`."""

    passed: int = 0
    """The rows that have had their turn, in all epochs together."""
    returns: int = 0
    """How many earlier rows may still return before the next has its turn."""


class RowOrder:
    """Only `next` must be implemented. The other methods are for an order that learns."""

    joins_sets = False
    """Whether data sets without weights follow one another, and are not interleaved."""

    def __init__(self, config: Config, rows: int, seed: int, memory: Any) -> None:
        """`memory` is what `memory()` gave for the same rows, or None."""
        self.rows, self.seed = rows, seed

    def next(self, place: Place) -> tuple[int | None, Place]:
        """Return the row at `place`, or None to skip it, and the place that follows.

        It must change nothing, since a restart forgets the tickets that were still open.
        """
        raise NotImplementedError

    def observe(self, row: int, spread: float) -> None:
        """Take in the standard deviation of the rewards that a row's group got."""

    def take_metrics(self) -> dict[str, float]:
        """Describe what was observed since the last call."""
        return {}

    def memory(self) -> Any:
        """What a checkpoint must hold of the observations, as JSON."""
        return None


class Shuffled(RowOrder):
    """Each epoch visits every row once, in a new order."""

    def next(self, place: Place) -> tuple[int, Place]:
        return row_of(place.passed, self.rows, self.seed), Place(place.passed + 1)


class FileOrder(RowOrder):
    """Each epoch visits the rows as they were read."""

    joins_sets = True

    def next(self, place: Place) -> tuple[int, Place]:
        return place.passed % self.rows, Place(place.passed + 1)

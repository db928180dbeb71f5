"""The stored row of a robot policy that acts in a simulator."""

from typing import NamedTuple

from ..store import Row


class TaskStart(NamedTuple):
    """Where all episodes of a group begin. The fields are the row's columns."""

    task: str
    initial_state: int
    """A seed, or an index where the simulator has a list."""
    instruction: str | None = None
    """It replaces the simulator's own for the task."""

    @classmethod
    def of(cls, row: Row) -> "TaskStart":
        columns = row.columns
        return cls(columns["task"], columns["initial_state"], columns.get("instruction"))

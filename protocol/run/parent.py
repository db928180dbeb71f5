"""Where a run came from, if it began as a fork or as a later stage of another run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Parent:
    """A run that another one continues. It may have been moved or deleted since."""

    relation: Literal["fork", "stage"]
    """A fork takes all of the parent's state, and a stage only its weights."""
    run_dir: str
    id: str
    step: int | None
    """None while a stage waits for its parent's last step."""

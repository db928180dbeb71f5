"""How the nodes of one worker find each other, and learn that one of their processes has ended.

The worker's first node announces a meeting at each of its starts. The agent of whichever node then
loses its process calls that meeting off, since the others might wait in a collective for ever.
"""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..run.memory import WorkerPlan


@dataclass(frozen=True)
class Meeting:
    """One start of a worker that spans nodes."""

    host: str
    port: int
    plan: WorkerPlan
    seed: int
    """All nodes must start the engine with the same plan and seed."""
    name: str

    @classmethod
    def from_fields(cls, plan: Any, **fields: Any) -> "Meeting":
        return cls(plan=WorkerPlan(**plan), **fields)


class WorkerNode(NamedTuple):
    """A node's place among those of its worker, and where they meet."""

    meeting: Meeting
    node: int


class Meetings:
    """Those of one launch, in the folder of its submission."""

    def __init__(self, submission: Path, launch: str) -> None:
        self._folder, self._launch = submission / "meetings", launch

    def announce(self, node: str, host: str, port: int, plan: WorkerPlan, seed: int) -> Meeting:
        files.create_folder(self._folder)
        if earlier := self.current(node):
            self.call_off(earlier.name, f"{node} has started again")
        meeting = Meeting(host, port, plan, seed, secrets.token_hex(8))
        files.write_json(self._folder / f"{self._launch}-{node}", meeting, durable=False)
        return meeting

    def current(self, node: str) -> Meeting | None:
        """Return the one that this node last announced, unless it has been called off."""
        path = self._folder / f"{self._launch}-{node}"
        meeting = files.read_record(path, Meeting.from_fields, polling=True)
        return meeting if meeting and self.why_called_off(meeting) is None else None

    def call_off(self, name: str, reason: str) -> None:
        """The first reason is kept, since it caused the others."""
        if not files.exists(path := self._folder / f"off-{name}"):
            files.write_json(path, {"reason": reason}, durable=False)

    def why_called_off(self, meeting: Meeting) -> str | None:
        return files.read_record(self._folder / f"off-{meeting.name}", _reason, polling=True)


def _reason(reason: str) -> str:
    return reason

"""The worker's side of a kind of policy: turning blocks of tickets into outcomes.

The worker's loop knows nothing of prompts, tokens or rewards. To add a kind, implement `Producer`
and list it in `kinds.py`.
"""

from typing import Protocol

from ..protocol.exchange.tickets import Block, Outcome


class Producer(Protocol):
    """Works on several blocks at once. A block is first generated, then scored, then taken."""

    @property
    def blocks(self) -> list[Block]:
        """The blocks that were started and are not taken yet, the oldest first."""

    @property
    def generating(self) -> list[Block]:
        """Those of `blocks` that still need the engine and its weights."""

    @property
    def outage(self) -> str | None:
        """Which reward waits for its service, and why."""

    def has_room(self) -> bool:
        """Whether another block would start to generate soon."""

    def start(self, block: Block) -> None: ...

    def step(self) -> None:
        """Generates for a moment. The engine's weights may change between two steps."""

    def is_scored(self, block: Block) -> bool: ...

    def take_outcomes(self, block: Block) -> list[Outcome]:
        """Removes a scored block, and returns an outcome for each of its tickets."""

    def abort(self) -> None:
        """Forgets every block."""

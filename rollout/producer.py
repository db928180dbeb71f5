"""The worker's side of a kind of policy: turning blocks of tickets into outcomes.

The worker's loop knows nothing of prompts, tokens or rewards. To add a kind, implement
`GroupProducer` and list it in `kinds.py`.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from ..data.group import Failures
from ..models.images import Picture
from ..protocol.exchange.tickets import Block, Outcome
from ..rewards.service.client import ServiceClient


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


class ScoredGroup(Protocol):
    """One prompt's samples, as `eval` and `try` show them to people."""

    @property
    def row(self) -> int: ...

    @property
    def records(self) -> list[dict[str, Any]]:
        """Each sample's fields in a file of samples. `images` has the names of its `previews`."""

    @property
    def previews(self) -> Sequence[Picture]: ...

    @property
    def failures(self) -> Failures: ...


_Group = TypeVar("_Group", bound=ScoredGroup, covariant=True)


class GroupProducer(Producer, Protocol[_Group]):
    """All that a kind's producer does: for the worker, and for the commands without a trainer."""

    def use_service(self, service: ServiceClient) -> None:
        """Sends rewards to the run's reward nodes. Otherwise, as in `eval`, they all run here."""

    def take_groups(self, block: Block) -> Sequence[_Group]:
        """Removes a scored block, and returns its groups in the order of its tickets."""

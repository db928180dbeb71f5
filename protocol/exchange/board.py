"""The trainer's side of the exchange: open tickets, collect outcomes, consume them in order.

Tickets are consumed strictly in order. So slow prompts are never passed over, a ticket opened by
version v is trained on within the window's length, and one number says what has been consumed.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from .. import files
from ..clock import awake_time
from ..run.attempt import Attempt
from . import outcomes
from .heartbeats import HeartbeatMonitor
from .tickets import Block, BlockKind, Outcome, Pointer

MAX_TRIES = 6
HEARTBEAT_POLL_SECONDS = 1.0
_REPEAT_SECONDS = 10.0


class Board:
    """The open blocks and the delivered outcomes of one attempt. It writes the attempt's pointer.

    The window is the number of usable tickets that may be open, or delivered and not consumed.
    """

    def __init__(
        self,
        attempt: Attempt,
        next_ticket: int,
        draw: Callable[[int], int],
        timeout: float,
        poll_seconds: float,
        clock: Callable[[], float] = awake_time,
        largest_block: int = sys.maxsize,
    ) -> None:
        """`draw` gives a new ticket's row, from the number of usable tickets that are ahead of it.

        A worker's share of a step is cut into several blocks if it exceeds `largest_block`.
        """
        self.attempt, self._draw = attempt, draw
        self.next_ticket = next_ticket
        self.heartbeats = HeartbeatMonitor(timeout, clock)
        self.last_delivery = clock()
        self._timeout, self._largest_block = timeout, largest_block
        self._reserved_seconds = HEARTBEAT_POLL_SECONDS / 2 + 3 * poll_seconds
        self._clock = clock
        self._issued = next_ticket
        self._window = 0
        self._eval_tickets = 0
        self._pointer = Pointer(attempt.number, 0, 0, "", "rollout", 1, [])
        self._announced: Pointer | None = None
        self._announced_at = clock()
        self._open: dict[str, Block] = {}
        self._offered: dict[str, float] = {}
        self._turns = itertools.count()
        self._vouched: dict[str, float] = {}
        """When each claimed block was last heard of."""
        self._recently_open: set[str] = set()
        self._done: dict[BlockKind, dict[int, Outcome]] = {"train": {}, "evaluate": {}}

    def serve(self, version: int, weights: str, tickets: int, share: int, trained: int = 0) -> None:
        """Offer new weights, and widen the window by `tickets`. Each worker gets `share`.

        No rank will read the bulk of a ticket before `trained` again."""
        self._pointer = replace(
            self._pointer, version=version, weights=weights, share=share, turn="rollout"
        )
        self._window += tickets
        self.last_delivery = self._clock()
        self._top_up()
        self._announce()
        self._sweep(trained)

    def open_evaluation(self, version: int, weights: str, tickets: int, share: int) -> None:
        """Offer an evaluation's tickets. Workers see them with the next change of the pointer."""
        self._eval_tickets = tickets
        whole = Block(self.attempt.number, "evaluate", 0, tickets, version, pinned=weights)
        self._offer(whole, share)

    def set_turn(self, turn: Literal["rollout", "trainer"]) -> None:
        self._pointer = replace(self._pointer, turn=turn)
        self._announce()

    def collect(self) -> None:
        """Take in what workers have delivered. Failed blocks reopen; drops are replaced."""
        for name, file_name in outcomes.delivered(self.attempt).items():
            if name not in self._open and name != outcomes.REJECTION:
                continue  # already taken in, or an earlier try's
            try:
                delivered = outcomes.read(self.attempt, file_name)
            except outcomes.BlockFailed as failure:
                self._retry(name, str(failure))
                continue
            if delivered is not None:
                done = self._done[self._open.pop(name).kind]
                done.update({outcome.ticket: outcome for outcome in delivered})
                self.last_delivery = self._clock()
        self._top_up()
        self._announce()

    def reopen_abandoned(self) -> None:
        """Reopen claimed blocks that no live node has vouched for within the timeout."""
        now = self._clock()
        held = {name for node in self.heartbeats.poll(self.attempt) for name in node.holding}
        self.collect()
        claimed = [name for name in files.list_names(self.attempt.claims) if name in self._open]
        self._vouched = {n: now if n in held else self._vouched.get(n, now) for n in claimed}
        for name, vouched in self._vouched.items():
            if now - vouched > self._timeout:
                self._retry(name, "its worker went silent")
        unclaimed = self._open.keys() - self._vouched.keys()
        self._offered = {name: when for name, when in self._offered.items() if name in unclaimed}
        for name, offered in self._offered.items():
            if now - offered > self._reserved_seconds:
                self._open[name] = replace(self._open[name], meant_for=None)
        if now - self._announced_at > _REPEAT_SECONDS:
            self._announced = None  # should the file have been damaged, this mends it
        self._top_up()
        self._announce()

    def next_batch(self, count: int) -> range | None:
        """Return the tickets of the next `count` usable outcomes, once they have all come in."""
        done, end = self._done["train"], self.next_ticket
        while count and end in done:
            if done[end].dropped is None:
                count -= 1
            end += 1
        return None if count else range(self.next_ticket, end)

    def arrived(self, count: int) -> list[Outcome]:
        """The usable outcomes that are sure to be in the next batch, whatever the others bring."""
        done = self._done["train"]
        later = map(done.get, itertools.count(self.next_ticket))
        undropped = (outcome for outcome in later if outcome is None or outcome.dropped is None)
        return [outcome for outcome in itertools.islice(undropped, count) if outcome]

    def take(self, count: int) -> tuple[range, list[Outcome]]:
        """Consume the next batch. Its outcomes are in order, with the dropped ones among them."""
        tickets = self.next_batch(count)
        assert tickets is not None
        self.next_ticket = tickets.stop
        self._window -= count
        return tickets, [self._done["train"].pop(ticket) for ticket in tickets]

    def take_evaluation(self) -> list[Outcome] | None:
        """Consume the open evaluation's outcomes, once they have all come in."""
        done = self._done["evaluate"]
        if not done or len(done) < self._eval_tickets:
            return None
        return [done.pop(ticket) for ticket in sorted(done)]

    def unconsumed(self) -> list[Outcome]:
        return list(self._done["train"].values())

    def describe_open(self) -> str:
        return ", ".join(list(self._open)[:4]) + (" and more" if len(self._open) > 4 else "")

    def _top_up(self) -> None:
        """Open new tickets until the window is full. Dropped ones do not count."""
        dropped = sum(outcome.dropped is not None for outcome in self.unconsumed())
        missing = self._window - (self._issued - self.next_ticket - dropped)
        if missing > 0:
            rows = [self._draw(ahead) for ahead in range(self._window - missing, self._window)]
            version = self._pointer.version
            whole = Block(self.attempt.number, "train", self._issued, missing, version, rows=rows)
            self._offer(whole, min(self._pointer.share, self._largest_block))
            self._issued += missing

    def _offer(self, whole: Block, size: int) -> None:
        """Cut a block up, and reserve each part for the next worker. A retry is open to all."""
        ready = [worker for node in self.heartbeats.live().values() for worker in node.ready]
        for first in whole.tickets[::size]:
            worker = ready[next(self._turns) % len(ready)] if ready and not whole.tries else None
            length = min(size, whole.tickets.stop - first)
            rows = whole.rows[first - whole.first : first - whole.first + length]
            block = replace(whole, first=first, count=length, meant_for=worker, rows=rows)
            self._open[block.name], self._offered[block.name] = block, self._clock()

    def _retry(self, name: str, reason: str) -> None:
        block = self._open.pop(name)
        if block.tries + 1 < MAX_TRIES:
            self._offer(replace(block, tries=block.tries + 1), block.count)
            return
        for ticket in block.tickets:
            dropped = f"{MAX_TRIES} tries failed, the last because {reason}"
            self._done[block.kind][ticket] = Outcome(ticket, dropped=dropped)

    def _announce(self) -> None:
        # Evaluation goes first: the sooner it ends, the sooner its weights can be deleted.
        unclaimed = (block for name, block in self._open.items() if name not in self._vouched)
        blocks = sorted(unclaimed, key=lambda block: (block.kind == "train", block.first))
        pointer = replace(self._pointer, blocks=blocks)
        if pointer != self._announced:
            self._pointer = self._announced = replace(pointer, sequence=pointer.sequence + 1)
            self._announced_at = self._clock()
            self.attempt.announce(self._pointer)

    def _sweep(self, trained: int) -> None:
        """Delete finished blocks' files. A claim stays for one more step, or a worker with an old
        pointer would redo the work."""
        keep, self._recently_open = self._recently_open | set(self._open), set(self._open)
        for name in files.list_names(self.attempt.claims):
            if name not in keep:
                files.remove(self.attempt.claims / name)
        outcomes.sweep(self.attempt, self._open, trained)

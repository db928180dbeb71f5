"""The record of what a checkpoint's weights were trained on, by which `verify` proves the promise.

The position in the data and the log say what was taken. Only an update adds to the ledger.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ledger:
    """The batches whose updates were made. It stays a few numbers, however long the run."""

    tickets: list[list[int]]
    """Their tickets in order, as ranges. Adjacent ranges merge, so a sound run has a single one."""
    steps: int
    updates: int
    """The updates that changed the weights. The optimizer counts them too, on its own."""

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Ledger":
        """That of a checkpoint's state. One of format 1 has none, and is taken at its word."""
        if "ledger" in state:
            return cls(**state["ledger"])
        tickets = [[0, state.get("next_ticket", 0)]]
        return cls(tickets, state.get("step", 0), state.get("optimizer_steps", 0))

    def after(self, tickets: range, updates: int) -> "Ledger":
        """The ledger once a batch has been trained on, in so many updates."""
        *earlier, (first, end) = self.tickets
        if tickets.start != end:
            earlier, first = self.tickets, tickets.start
        return Ledger([*earlier, [first, tickets.stop]], self.steps + 1, self.updates + updates)


def find_breaches(state: dict[str, Any]) -> Iterator[str]:
    """Say where a checkpoint's weights are not those of training once on each ticket it took."""
    ledger, end = Ledger.of(state), 0
    for first, next_end in (*ledger.tickets, [state["next_ticket"]] * 2):
        if first > end:
            yield f"tickets {end} to {first - 1} were taken, but never trained on"
        elif first < end:
            yield f"tickets {first} to {end - 1} were handed out again after being trained on"
        end = next_end
    if ledger.steps != state["step"]:
        yield f"it has been trained on {ledger.steps} batches in {state['step']} steps"
    if ledger.updates != (counted := state["optimizer_steps"]):
        yield f"the optimizer has made {counted} updates, and its batches explain {ledger.updates}"

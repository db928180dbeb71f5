"""Between the trainer and teachers on nodes of their own: outcomes go out, and arrays return."""

import itertools
from collections.abc import Callable
from contextlib import suppress

from .. import files
from ..run.attempt import Attempt
from . import outcomes
from .tickets import Outcome


class TeacherRequests:
    """The trainer's side. It asks as soon as an outcome is in, so teachers work meanwhile."""

    def __init__(self, attempt: Attempt, nodes: list[str]) -> None:
        self._folder, self._nodes, self._numbers = attempt.teaching, nodes, itertools.count()
        self._asked: set[int] = set()
        self._open: dict[str, list[Outcome]] = {}
        if nodes:
            files.create_folder(self._folder)

    def advance(self, unconsumed: Callable[[], list[Outcome]]) -> None:
        """Ask about new outcomes, and add the arrays of each reply to the outcomes in place."""
        if not self._nodes:
            return
        usable = [outcome for outcome in unconsumed() if outcome.dropped is None]
        new = [outcome for outcome in usable if outcome.ticket not in self._asked]
        self._asked = {outcome.ticket for outcome in usable}
        for first in range(min(len(new), len(self._nodes))):
            self._ask(new[first :: len(self._nodes)])
        listed = files.list_names(self._folder) if self._open else []
        for name in [name for name in self._open if f"{name}.reply" in listed]:
            if (content := files.read_listed(self._folder / f"{name}.reply")) is not None:
                self._take(name, content)

    def have_answered(self, tickets: range) -> bool:
        return not any(o.ticket in tickets for asked in self._open.values() for o in asked)

    def answered(self, usable: list[Outcome]) -> list[Outcome]:
        """Those of the outcomes that wait for no teacher."""
        waiting = {outcome.ticket for asked in self._open.values() for outcome in asked}
        return [outcome for outcome in usable if outcome.ticket not in waiting]

    def _ask(self, asked: list[Outcome]) -> None:
        number = next(self._numbers)
        name = f"{self._nodes[number % len(self._nodes)]}-{number:09}"
        files.write_atomic(self._folder / f"{name}.request", outcomes.encode(asked), durable=False)
        self._open[name] = asked

    def _take(self, name: str, content: bytes) -> None:
        asked = self._open.pop(name)
        try:
            for outcome, reply in zip(asked, outcomes.decode(content, name), strict=True):
                outcome.arrays |= reply.arrays
        except outcomes.BlockFailed:
            self._ask(asked)
        for kind in ("request", "reply"):  # in this order, or it would be answered again
            files.remove(self._folder / f"{name}.{kind}")


def answer_next(
    attempt: Attempt, node: str, answer: Callable[[list[Outcome]], list[Outcome]]
) -> bool:
    """Answer the oldest request for this node. Returns whether there was one."""
    listed = files.list_names(attempt.teaching)
    for name, _, kind in (file.rpartition(".") for file in listed):
        if kind != "request" or not name.startswith(f"{node}-") or f"{name}.reply" in listed:
            continue
        if (content := files.read_listed(attempt.teaching / f"{name}.request")) is not None:
            try:
                reply = outcomes.encode(answer(outcomes.decode(content, name)))
            except outcomes.BlockFailed:
                reply = b""  # the trainer takes it for damage too, and asks again
            with suppress(FileNotFoundError):  # a later attempt has swept this one away
                files.write_atomic(attempt.teaching / f"{name}.reply", reply, durable=False)
            return True
    return False

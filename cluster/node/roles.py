"""Watches a node's processes. Its ranks fail and restart together, and its workers one by one."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...config.schema import Cluster
from ...protocol.exchange import outcomes
from ...protocol.exchange.mailbox import Status
from ...protocol.exchange.meetings import Meetings
from ...protocol.exchange.tickets import attempt_of
from ...protocol.files import Damaged
from ...protocol.run.attempt import Attempt, Failure
from ...protocol.run.directory import Run
from ..plan.placement import Plan
from .child import Child, stop_all
from .compiler_cache import CompilerCache
from .restarts import likeliest_cause, reason_to_give_up

log = logging.getLogger("slurmrl")
_MODULES = {
    "worker": "rollout.main",
    "teacher": "trainers.teacher_node",
    "reward": "rewards.service.scorer",
}


class Service(NamedTuple):
    """A process that answers the requests of others: a teacher, or a scorer."""

    gpus: Sequence[int]
    reward: str = ""


def services_of(plan: Plan, index: int) -> dict[str, list[Service]]:
    """Those of one node, by role. A new role of this sort also needs its row in `_MODULES`."""
    node = plan.nodes[index]
    return {
        "teacher": [Service(range(plan.gpus_per_node))] if node.teaches else [],
        "reward": [Service(scorer.gpus, scorer.reward) for scorer in node.scorers],
    }


class Ranks:
    """The trainer ranks of one node. When one fails, all stop until the next attempt."""

    def __init__(self, names: list[str], scratch: Path, cluster: Cluster) -> None:
        self.children = [Child("trainers.main", name, scratch, cluster) for name in names]
        self.failure: Failure | None = None
        self.is_training = False
        self.cache = CompilerCache(scratch, "trainer")
        self._attempt: Attempt | None = None

    def reset_for(self, attempt: Attempt) -> list[Child]:
        """Stop the ranks, and return those to start for `attempt`: all of them, or none."""
        stop_all(self.children, with_stacks=True)
        if self._attempt and self.children and (not self.failure or self.failure.kind == "peer"):
            with suppress(Damaged):  # another node may just have met a bad kernel sooner
                if failure := self._attempt.failure():
                    self.cache.note_failure(failure)
        self._attempt = attempt
        self.failure, self.is_training = None, False
        for child in self.children:
            earlier = child.mailbox.assignment()
            if earlier and earlier.attempt == attempt.number:  # a rank cannot join its group twice
                self.failure = Failure(f"the agent of {child.name} was killed", "killed")
                return []
        return self.children

    def check(self) -> None:
        """Update `failure` and `is_training`."""
        if failure := likeliest_cause(child.check() for child in self.children):
            self.failure = failure
            stop_all(self.children, with_stacks=True)
            self.cache.note_failure(failure)
        elif any(child.is_started and not child.status.is_loading for child in self.children):
            self.is_training = True
            self.cache.note_progress()

    @property
    def result(self) -> str | None:
        """How training ended, as the node's first rank reports it."""
        first = self.children[0]
        return first.status.result if first.is_started else None


class Workers:
    """A node's rollout workers, teacher or scorers. Each is restarted until it is given up."""

    def __init__(
        self,
        role: str,
        names: list[str],
        scratch: Path,
        cluster: Cluster,
        run: Run,
        meetings: Meetings | None = None,
    ) -> None:
        self._module, self._scratch, self._cluster = _MODULES[role], scratch, cluster
        self._run, self.cache = run, CompilerCache(scratch, role)
        self._meetings = meetings
        self.children: list[Child] = []
        self.failure: Failure | None = None
        """Why a worker was given up, if one was."""
        self._active: dict[Child, list[Failure]] = {}
        """The workers that are not given up, each with its failures since it last delivered."""
        self._add(names)

    @property
    def count(self) -> int:
        return len(self._active)

    @property
    def ready(self) -> list[str]:
        """The names of the workers that could begin a block at once."""
        return [c.name for c in self._responsive() if c.status.is_ready and not c.status.is_loading]

    @property
    def holding(self) -> list[str]:
        """The blocks being worked on. A stalled worker's are left out, so that they reopen."""
        return [name for child in self._responsive() for name in child.status.holding]

    @property
    def outage(self) -> str | None:
        """Which reward waits for a service that is down, if one does."""
        return next(filter(None, (child.status.outage for child in self._active)), None)

    def are_asleep(self, weights: str) -> bool:
        """Return whether every worker has freed its GPUs after generating with these weights."""
        return all(child.status.asleep == weights for child in self._active)

    def check(self) -> tuple[Child, Failure] | None:
        """Stop the workers that have failed, and return one that ran out of GPU memory, if any.

        A plain restart would not help that one, so the caller must replace it or give it up.
        """
        for child, failures in list(self._active.items()):
            failure = child.check()
            if child.status.delivered and not failure:
                self.cache.note_progress()
            if failure is None:
                continue
            self.cache.note_failure(failure)
            log.warning("%s", failure.message)
            stop_all([child], with_stacks=True)
            self._announce_end(child, failure.message)
            if failure.kind == "memory":
                return child, failure
            self._active[child] = [failure] if child.status.delivered else [*failures, failure]
            if reason := reason_to_give_up(self._active[child], self._cluster.max_restarts):
                self.give_up(child, Failure(reason, "fatal"))
        return None

    def to_start(self) -> list[tuple[int, Child]]:
        """Return the workers that should be running and are not, each with its index."""
        numbered = enumerate(self.children)
        return [
            (i, child) for i, child in numbered if child in self._active and not child.is_started
        ]

    def give_up(self, child: Child, failure: Failure) -> None:
        self.failure = failure
        del self._active[child]

    def stop(self, reason: str = "its node left") -> None:
        """Stop all workers. `reason` tells the trainer why their blocks will not come."""
        stop_all(self.children)
        for child in self._active:
            self._announce_end(child, reason)
        self._active.clear()

    def replace(self, names: list[str]) -> None:
        """Stop all workers, and plan new ones in their place."""
        self.stop("its memory plan changed")
        for child in self.children:  # or a new one would begin with its predecessor's last status
            child.mailbox.report(Status())
        self.children, self.failure = [], None
        self._add(names)

    def _responsive(self) -> list[Child]:
        return [child for child in self._active if not child.is_stalled]

    def _add(self, names: list[str]) -> None:
        for name in names:
            self.children.append(child := Child(self._module, name, self._scratch, self._cluster))
            self._active[child] = []
            self._announce_end(child, "its agent was killed")

    def _announce_end(self, child: Child, reason: str) -> None:
        """Tell the trainer that its blocks will not come, and any other nodes of the worker that
        they must start again, so that neither has to time out."""
        if self._meetings and child.status.meeting:
            self._meetings.call_off(child.status.meeting, reason)
        for name in child.status.holding:
            outcomes.publish_failure(self._run.attempt(attempt_of(name)), name, reason)

"""A node's ranks, which live and die together, and its workers, which do so one by one."""

import logging
from collections.abc import Callable
from pathlib import Path

from ...config.schema import Cluster
from ...protocol.exchange import outcomes
from ...protocol.exchange.mailbox import Status
from ...protocol.exchange.tickets import attempt_of
from ...protocol.run.attempt import Attempt, Failure
from ...protocol.run.directory import Run
from .child import Child, stop_all
from .restarts import most_telling, reason_to_give_up

log = logging.getLogger("slurmrl")

Starter = Callable[[Child, int], None]


class Ranks:
    def __init__(self, names: list[str], scratch: Path, cluster: Cluster, start: Starter) -> None:
        self.children = [Child("trainers.main", name, scratch, cluster) for name in names]
        self.failure: Failure | None = None
        self.is_training = False
        self._start = start

    def restart(self, attempt: Attempt) -> None:
        stop_all(self.children, with_stacks=True)
        self.failure, self.is_training = None, False
        for index, child in enumerate(self.children):
            earlier = child.mailbox.assignment()
            if earlier and earlier.attempt == attempt.number:
                self.failure = Failure(f"the agent of {child.name} was killed", "killed")
                return
            self._start(child, index)

    def tend(self) -> None:
        if failure := most_telling(child.check() for child in self.children):
            self.failure = failure
            stop_all(self.children, with_stacks=True)
        elif any(child.is_started and not child.status.is_loading for child in self.children):
            self.is_training = True

    @property
    def result(self) -> str | None:
        first = self.children[0]
        return first.status.result if first.is_started else None


class Workers:
    def __init__(
        self,
        names: list[str],
        scratch: Path,
        cluster: Cluster,
        start: Starter,
        run: Run,
        module: str = "rollout.main",
        on_shortage: Callable[[Failure], Failure | None] = lambda failure: failure,
    ) -> None:
        """`on_shortage` is told of a worker that ran out of GPU memory. It either replaces all
        workers, or returns why that one is given up."""
        self._module = module
        self.children: list[Child] = []
        self.failure: Failure | None = None
        self._planned, self._scratch, self._cluster = names, scratch, cluster
        self._on_shortage = on_shortage
        self._start, self._run, self._max_restarts = start, run, cluster.max_restarts
        self._failures: dict[Child, list[Failure]] = {}
        """Of the workers that we have not given up on, since each last delivered."""
        self._add(names)

    @property
    def count(self) -> int:
        return len(self._failures)

    @property
    def ready(self) -> list[str]:
        return [c.name for c in self._moving() if c.status.is_ready and not c.status.is_loading]

    @property
    def holding(self) -> list[str]:
        return [name for child in self._moving() for name in child.status.holding]

    @property
    def outage(self) -> str | None:
        return next(filter(None, (child.status.outage for child in self._failures)), None)

    def are_asleep(self, weights: str) -> bool:
        return all(child.status.asleep == weights for child in self._failures)

    def tend(self) -> None:
        present = len(self.children) // max(1, len(self._planned))
        if any(child.status.workers_per_gpu > present for child in self.children):
            self._add([f"{name}.{present + 1}" for name in self._planned])
        for child, failures in list(self._failures.items()):
            if failure := child.check():
                log.warning("%s", failure.message)
                stop_all([child], with_stacks=True)
                self._release(child, failure.message)
                if failure.kind == "memory":
                    if (last_word := self._on_shortage(failure)) is None:
                        return
                    self.failure = last_word
                    del self._failures[child]
                    continue
                failures[:] = [failure] if child.status.delivered else [*failures, failure]
                if reason := reason_to_give_up(failures, self._max_restarts):
                    self.failure = Failure(reason, "fatal")
                    del self._failures[child]
                    continue
            if not child.is_started:
                self._start(child, self.children.index(child))

    def stop(self, reason: str = "its node left") -> None:
        stop_all(self.children)
        for child in self._failures:
            self._release(child, reason)
        self._failures.clear()

    def replace(self, names: list[str]) -> None:
        """`tend` starts the new ones."""
        self.stop("its memory plan changed")
        for child in self.children:  # or a new one would begin with its predecessor's last word
            child.mailbox.report(Status())
        self.children, self.failure, self._planned = [], None, names
        self._add(names)

    def _moving(self) -> list[Child]:
        return [child for child in self._failures if not child.is_stalled]

    def _add(self, names: list[str]) -> None:
        for name in names:
            self.children.append(child := Child(self._module, name, self._scratch, self._cluster))
            self._failures[child] = []
            self._release(child, "its agent was killed")

    def _release(self, child: Child, reason: str) -> None:
        """Say at once that its blocks will not come, so that the trainer need not time out."""
        for name in child.status.holding:
            outcomes.publish_failure(self._run.attempt(attempt_of(name)), name, reason)

"""Who is alive. A node is silent when its file stops changing, by the reader's own clock."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .. import files
from ..clock import awake_time
from ..run.attempt import Attempt, Failure


@dataclass(frozen=True)
class Heartbeat:
    """What a node's agent writes every few seconds. `beat` counts up, so that it always changes."""

    host: str
    attempt: int
    workers: int = 0
    holding: list[str] = field(default_factory=list)
    """The blocks that the node's live workers have claimed."""
    asleep: str | None = None
    """The weights after which all its workers have freed their GPUs."""
    trainer_failure: Failure | None = None
    worker_failure: Failure | None = None
    """Why the node gave up on a worker."""
    beat: int = 0
    ready: list[str] = field(default_factory=list)
    """The workers that have started, and are moving."""
    is_training: bool = False
    """The first node sets this when all ranks have loaded, and have begun to train."""
    silent: list[str] = field(default_factory=list)
    """The nodes that the first no longer hears. A single look at their files could not tell."""
    outage: str | None = None
    """Which of its workers' rewards waits for a service, and why."""

    @classmethod
    def from_fields(cls, **fields: Any) -> "Heartbeat":
        for name in ("trainer_failure", "worker_failure"):
            fields[name] = fields.get(name) and Failure(**fields[name])
        return cls(**fields)


def node_name(index: int, extra: bool = False) -> str:
    return f"{'extra' if extra else 'node'}{index}"


def beat(attempt: Attempt, node: str, heartbeat: Heartbeat) -> None:
    with suppress(FileNotFoundError):  # a later attempt has swept this one away
        files.write_json(attempt.heartbeats / node, heartbeat, durable=False)


def record_host(attempt: Attempt, node: str, host: str) -> None:
    """Note which host a node is, which a requeue changes. This outlives the heartbeats."""
    files.create_folder(attempt.folder / "hosts")
    files.create_marker(attempt.folder / "hosts" / f"{node}@{host}")


def hosts(attempt: Attempt) -> dict[str, str]:
    names = (name.partition("@") for name in files.list_names(attempt.folder / "hosts"))
    return {node: host for node, _, host in names if host}


class HeartbeatMonitor:
    """Keeps each node's latest heartbeat, and the time at which it last changed."""

    def __init__(self, timeout: float, clock: Callable[[], float] = awake_time) -> None:
        self.latest: dict[str, Heartbeat] = {}
        self._timeout = timeout
        self._clock = clock
        self._created = clock()
        self._heard: dict[str, float] = {}

    def poll(self, attempt: Attempt, only: Collection[str] | None = None) -> list[Heartbeat]:
        """Read the heartbeats, and return those that are new."""
        new = []
        for node in files.list_names(attempt.heartbeats):
            path = attempt.heartbeats / node
            if (only is not None and node not in only) or not (content := files.read_listed(path)):
                continue
            with suppress(files.Damaged):  # the next beat replaces it
                heartbeat = files.parse_record(content, Heartbeat.from_fields, path)
                if heartbeat != self.latest.get(node):
                    self.latest[node], self._heard[node] = heartbeat, self._clock()
                    new.append(heartbeat)
        return new

    def is_lost(self, node: str, startup_seconds: float) -> bool:
        """A node that was never heard gets longer: it may be importing a container."""
        if node not in self._heard:
            return self._clock() - self._created > max(startup_seconds, self._timeout)
        return self._clock() - self._heard[node] > self._timeout

    def live(self) -> dict[str, Heartbeat]:
        return {node: last for node, last in self.latest.items() if not self.is_lost(node, 0)}

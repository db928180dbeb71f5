"""A worker's side of the reward service."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...protocol.clock import awake_time
from ...protocol.exchange.scoring import REPLY, WAITING, ScoringFile, ScoringRequests
from ...runtime.process import Process
from ..batch import Batch, Result
from ..process import RewardFailed
from ..server import encode

MOST_WAITING_BYTES = 256 << 20
"""What one worker's requests may take up on the shared disk, unless a single one is larger."""


class ServiceClient:
    """Has batches scored on the reward nodes. It waits however long they take, since a scorer has
    the reward's time limit, and the trainer notices when none is left. Threads may share it."""

    def __init__(self, process: Process) -> None:
        self._process, self._patience = process, process.config.cluster.node_timeout_seconds
        self._requests: ScoringRequests | None = None
        self._room, self._bytes_used = threading.Condition(), 0
        self._is_closed = threading.Event()
        self._unclaimed: set[ScoringFile] = set()

    @property
    def outage(self) -> str | None:
        """A message about a request that no scorer has begun on for long, if there is one."""
        for request in self._unclaimed.copy():
            return f"{request.reward} waits for the reward service, which is loading or too small"
        return None

    def call(self, key: str, batch: Batch) -> Result:
        """Score a batch with the config's reward at `key`, and fail as a `RewardProcess` would."""
        content = encode({"batches": [batch]})
        with self._reserved(sum(map(len, content))):
            while (reply := self._ask(key, batch.size, content)) is None:
                if self._is_closed.wait(self._process.assignment.poll_seconds):
                    raise RewardFailed("the worker has ended")
        if "failure" in reply:
            raise RewardFailed(*reply["failure"])
        return Result.from_fields(**reply)

    def close(self) -> None:
        self._is_closed.set()

    @contextmanager
    def _reserved(self, size: int) -> Iterator[None]:
        def has_room() -> bool:
            return not self._bytes_used or self._bytes_used + size <= MOST_WAITING_BYTES

        with self._room:
            self._room.wait_for(has_room)
            self._bytes_used += size
        try:
            yield
        finally:
            with self._room:
                self._bytes_used -= size
                self._room.notify_all()

    def _current(self) -> ScoringRequests | None:
        """Return the folder of the attempt that the node follows, unless it is between two."""
        process, name = self._process, self._process.assignment.name
        with self._room:
            if (pointer := process.pointer()) is None:
                return None
            folder = process.run.attempt(pointer.attempt).scoring
            if self._requests is None or self._requests.folder != folder:
                self._requests = ScoringRequests(folder, name, process.assignment.poll_seconds)
            return self._requests

    def _ask(self, key: str, samples: int, content: list[memoryview]) -> dict[str, Any] | None:
        """Return the reply, or None if a file was lost or damaged, or the attempt has ended."""
        if (requests := self._current()) is None:
            return None
        request = requests.ask(key, samples, content)
        asked = last_seen = awake_time()
        try:
            while not self._is_closed.wait(self._process.assignment.poll_seconds):
                if REPLY in (states := requests.states(request)):
                    reply = requests.reply(request)
                    return json.loads(reply) if reply else None
                if states:
                    last_seen = awake_time()
                if awake_time() - last_seen > self._patience or self._current() is not requests:
                    break
                if WAITING in states and awake_time() - asked > self._patience:
                    self._unclaimed.add(request)
        finally:
            self._unclaimed.discard(request)
            requests.forget(request)
        return None

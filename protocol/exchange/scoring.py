"""Between workers and the scorers of the reward service: one file a request, and one a reply.

A request is named `REWARD+TIME+WORKER+SAMPLES+STATE`. Its state is `request` while it waits. A
scorer claims it by renaming the state to its own name, and ends with a file in the state `reply`.
Scoring twice does no harm, so whoever doubts asks or claims again.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from .. import files
from ..clock import awake_time

WAITING, REPLY = "request", "reply"
_HASH_BYTES = 8


class ScoringFile(NamedTuple):
    """A request in one of its states. They sort by reward, and then from the oldest."""

    reward: str
    """The reward's key in the config."""
    time: int
    worker: str
    samples: int
    state: str = WAITING

    @property
    def name(self) -> str:
        return "+".join(map(str, self))

    def in_state(self, state: str) -> "ScoringFile":
        return self._replace(state=state)


def _listed(folder: Path) -> list[ScoringFile]:
    found = []
    for name in files.list_names(folder):
        with suppress(ValueError):  # a stranger's file
            reward, made, worker, samples, state = name.split("+")
            found.append(ScoringFile(reward, int(made), worker, int(samples), state))
    return sorted(found)


def _write(path: Path, *pieces: bytes | memoryview) -> None:
    """These files need not outlast a power cut, so a hash shows whether they are whole."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    with suppress(FileNotFoundError):  # a later attempt has swept this one away
        files.write_atomic(path, b"".join([*pieces, digest.digest()]), durable=False)


def _read(path: Path) -> bytes | None:
    """Return what `_write` was given, or None if the file is gone or damaged."""
    content = memoryview(files.read_listed(path) or b"")
    body, digest = content[:-_HASH_BYTES], content[-_HASH_BYTES:]
    return bytes(body) if xxhash.xxh3_64_digest(body) == digest else None


class ScoringRequests:
    """A worker's side of one attempt's folder. Its threads share each listing."""

    def __init__(self, folder: Path, worker: str, poll_seconds: float) -> None:
        self.folder, self._worker, self._poll_seconds = folder, worker, poll_seconds
        self._lock, self._last_time, self._next_listing = threading.Lock(), 0, 0.0
        self._ours: list[ScoringFile] = []

    def ask(self, reward: str, samples: int, content: list[memoryview]) -> ScoringFile:
        with self._lock:
            self._last_time = max(self._last_time + 1, time.time_ns())
            request = ScoringFile(reward, self._last_time, self._worker, samples)
        files.create_folder(self.folder)
        _write(self.folder / request.name, *content)
        return request

    def states(self, request: ScoringFile) -> set[str]:
        """Return the states in which a recent listing has shown the request."""
        with self._lock:
            if awake_time() >= self._next_listing:
                self._ours = [file for file in _listed(self.folder) if file.worker == self._worker]
                self._next_listing = awake_time() + self._poll_seconds
            return {file.state for file in self._ours if file.time == request.time}

    def reply(self, request: ScoringFile) -> bytes | None:
        """Read a reply that `states` has shown. Without one, the request must be made again."""
        return _read(self.folder / request.in_state(REPLY).name) or None

    def forget(self, request: ScoringFile) -> None:
        for state in (WAITING, REPLY):
            files.remove(self.folder / request.in_state(state).name)


class ScoringClaims:
    """A scorer's side. Another scorer's claim is its to take once it has stood for `patience`
    seconds, and a claim under its own name at once, since that is its dead predecessor's."""

    def __init__(self, reward: str, scorer: str, patience: float) -> None:
        self._reward, self._scorer, self._patience = reward, scorer, patience
        self._first_seen: dict[ScoringFile, float] = {}

    def take(self, folder: Path, most_samples: int, most_bytes: int) -> dict[ScoringFile, bytes]:
        """Claim and read the oldest requests: at least one if any waits, and more within limits."""
        taken: dict[ScoringFile, bytes] = {}
        for file in self._free(folder):
            is_full = sum(each.samples for each in [*taken, file]) > most_samples
            if taken and (is_full or sum(map(len, taken.values())) >= most_bytes):
                break
            claim = file.in_state(self._scorer)
            with suppress(FileNotFoundError):  # another scorer was faster
                files.rename(folder / file.name, folder / claim.name)
                if content := _read(folder / claim.name):
                    taken[claim] = content
                else:
                    self.answer(folder, claim, b"")
        return taken

    def answer(self, folder: Path, claim: ScoringFile, reply: bytes) -> None:
        _write(folder / claim.in_state(REPLY).name, reply)
        files.remove(folder / claim.name)

    def _free(self, folder: Path) -> list[ScoringFile]:
        now = awake_time()
        listed = (f for f in _listed(folder) if f.reward == self._reward and f.state != REPLY)
        self._first_seen = {file: self._first_seen.get(file, now) for file in listed}
        return [
            file
            for file, seen in self._first_seen.items()
            if file.state in (WAITING, self._scorer) or now - seen > self._patience
        ]

"""The worker's side of the exchange, and the file that carries a block's outcomes."""

import json
import random
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import xxhash

from .. import files
from ..clock import awake_time
from ..run.attempt import Attempt
from .bulk import BulkFile, StoredArray
from .tickets import Block, Outcome, Pointer, end_of

if TYPE_CHECKING:
    import numpy as np

_SCORED, _FAILED, _BULK = "safetensors", "failed", "bulk"
REJECTION = "weights"
"""Takes the place of a block's name where a worker reports damaged weights."""


class BlockFailed(Exception):
    """The block must be tried again."""


class WeightsRejected(Exception):
    """A worker found that the published weights are not what the trainer wrote."""


class Claimer:
    """Takes blocks for one worker. It lists nothing, and pauses after each race that it loses."""

    def __init__(self, worker: str, pause_seconds: float) -> None:
        self._worker, self._pause_seconds = worker, pause_seconds
        self._tried: set[str] = set()
        self._next_race = 0.0

    def claim(self, attempt: Attempt, pointer: Pointer, has_room: bool) -> list[Block]:
        """Claim the most urgent block, if there is room. An evaluation that is reserved for this
        worker is claimed in any case, or it would move on to newer weights and have to go back."""
        allowed = [b for b in pointer.blocks if b.meant_for in (None, self._worker)]
        self._tried &= {block.name for block in allowed}
        free = [block for block in allowed if block.name not in self._tried]
        if wanted := [block for block in free if block.meant_for and block.pinned]:
            return [block for block in wanted if self._take(attempt, block)]
        for _, group in groupby(free if has_room else [], lambda b: (b.kind, b.version)):
            blocks = list(group)
            reserved = [block for block in blocks if block.meant_for]
            if reserved or awake_time() >= self._next_race:
                # Among many workers, starting at different places saves most of the lost races.
                choices = blocks if len(blocks) > 32 else blocks[:1]
                block = reserved[0] if reserved else random.choice(choices)
                if self._take(attempt, block):
                    return [block]
                self._next_race = awake_time() + self._pause_seconds
                break
        return []

    def _take(self, attempt: Attempt, block: Block) -> bool:
        self._tried.add(block.name)
        try:
            return files.create_marker(attempt.claims / block.name)
        except FileNotFoundError:  # a later attempt has swept this one away
            return False


def publish(attempt: Attempt, block: Block, outcomes: list[Outcome]) -> None:
    bulk = BulkFile()
    placed = [replace(o, bulk={n: bulk.add(a) for n, a in o.bulk.items()}) for o in outcomes]
    if bulk.pieces:
        _deliver(attempt, f"{block.name}.{_BULK}", b"".join(bulk.pieces))
    _deliver(attempt, f"{block.name}.{_SCORED}", encode(placed))


def encode(outcomes: list[Outcome]) -> bytes:
    """Make one safetensors file of the arrays, the other fields as JSON, and a hash of both."""
    import numpy as np
    from safetensors.numpy import save

    arrays = {f"{o.ticket}/{name}": array for o in outcomes for name, array in o.arrays.items()}
    fields = json.dumps([vars(replace(outcome, arrays={})) for outcome in outcomes])
    arrays["outcomes"] = np.frombuffer(fields.encode(), np.uint8)
    arrays["hash"] = np.frombuffer(_digest(arrays), np.uint8)
    return save(arrays)


def publish_failure(attempt: Attempt, block_name: str, reason: str) -> None:
    _deliver(attempt, f"{block_name}.{_FAILED}", reason.encode())


def reject_weights(attempt: Attempt, reason: str) -> None:
    _deliver(attempt, f"{REJECTION}.{_FAILED}", reason.encode())


def delivered(attempt: Attempt) -> dict[str, str]:
    """List the delivered files by block name. Where a block has both, a result beats a failure."""
    names = sorted(files.list_names(attempt.rollouts), key=lambda name: name.endswith(_SCORED))
    return {name.rpartition(".")[0]: name for name in names if not name.endswith(_BULK)}


def sweep(attempt: Attempt, open_blocks: Container[str], trained: int) -> None:
    """Delete what has been taken in, and the bulk of all tickets before `trained`."""
    for name in files.list_names(attempt.rollouts):
        block, _, ending = name.rpartition(".")
        is_needed = block in open_blocks or block == REJECTION
        if not (is_needed or (ending == _BULK and end_of(block) > trained)):
            files.remove(attempt.rollouts / name)


def read(attempt: Attempt, file_name: str) -> list[Outcome] | None:
    """Read a delivered file. Returns None if it has gone, and raises if it reports a failure."""
    content = files.read_listed(attempt.rollouts / file_name)
    if content is None:
        return None
    if not file_name.endswith(_SCORED):
        error = WeightsRejected if file_name.startswith(REJECTION) else BlockFailed
        raise error(content.decode(errors="replace"))
    outcomes, path = decode(content, file_name), attempt.rollouts / file_name
    for outcome in outcomes:
        outcome.bulk = {
            name: StoredArray(path.with_suffix(f".{_BULK}"), offset, dtype, tuple(shape), digest)
            for name, (offset, dtype, shape, digest) in outcome.bulk.items()
        }
    return outcomes


def decode(content: bytes, file_name: str) -> list[Outcome]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        arrays = load(content)
        whole = arrays.pop("hash").tobytes() == _digest(arrays)
    except (SafetensorError, KeyError):
        whole = False
    if not whole:
        raise BlockFailed(f"{file_name} is damaged")
    outcomes = {o["ticket"]: Outcome(**o) for o in json.loads(arrays.pop("outcomes").tobytes())}
    for key, array in arrays.items():
        ticket, _, name = key.partition("/")
        outcomes[int(ticket)].arrays[name] = array
    return list(outcomes.values())


def _digest(arrays: "dict[str, np.ndarray]") -> bytes:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def _deliver(attempt: Attempt, name: str, content: bytes) -> None:
    with suppress(FileNotFoundError):  # a later attempt has swept this one away
        files.write_atomic(attempt.rollouts / name, content, durable=False)

"""The worker's side of the exchange, and the file that carries a block's outcomes."""

import json
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import xxhash

from . import files
from .attempt import Attempt
from .tickets import Block, Outcome, Pointer

if TYPE_CHECKING:
    import numpy as np

_SCORED, _FAILED, _DAMAGED = "safetensors", "failed", "damaged"


class BlockFailed(Exception):
    """The block must be tried again."""


class WeightsRejected(Exception):
    """A worker found that the published weights are not what the trainer wrote."""


class Claimer:
    """Takes blocks for one worker."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, attempt: Attempt, pointer: Pointer) -> list[Block]:
        """About a share of the most urgent tickets, all of one kind and for the same weights."""
        self._taken &= {block.name for block in pointer.blocks}
        if len(self._taken) == len(pointer.blocks):
            return []
        self._taken.update(files.list_names(attempt.claims))
        claimed: list[Block] = []
        for block in self._candidates(pointer):
            if claimed and (block.kind, block.pinned) != (claimed[0].kind, claimed[0].pinned):
                break
            if claimed and sum(each.count for each in claimed) + block.count > pointer.share:
                break
            self._taken.add(block.name)
            with suppress(FileNotFoundError):  # a later attempt has swept this one away
                if files.create_marker(attempt.claims / block.name):
                    claimed.append(block)
        return claimed

    def _candidates(self, pointer: Pointer) -> Iterator[Block]:
        free = [block for block in pointer.blocks if block.name not in self._taken]
        for _, group in groupby(free, lambda block: (block.kind, block.version)):
            blocks = list(group)
            # Among many workers, starting at different places saves most of the lost races.
            start = random.randrange(len(blocks)) if len(blocks) > 32 else 0
            yield from blocks[start:] + blocks[:start]


def publish(attempt: Attempt, block: Block, outcomes: list[Outcome]) -> None:
    import numpy as np
    from safetensors.numpy import save

    arrays = {f"{o.ticket}/{name}": array for o in outcomes for name, array in o.arrays.items()}
    fields = json.dumps([vars(replace(outcome, arrays={})) for outcome in outcomes])
    arrays["outcomes"] = np.frombuffer(fields.encode(), np.uint8)
    arrays["hash"] = np.frombuffer(_digest(arrays), np.uint8)
    _deliver(attempt, f"{block.name}.{_SCORED}", save(arrays))


def publish_failure(attempt: Attempt, block_name: str, reason: str, damage: bool = False) -> None:
    _deliver(attempt, f"{block_name}.{_DAMAGED if damage else _FAILED}", reason.encode())


def delivered(attempt: Attempt) -> dict[str, str]:
    """File names by block name. Where there is both, a result beats a failure."""
    names = sorted(files.list_names(attempt.rollouts), key=lambda name: name.endswith(_SCORED))
    return {name.rpartition(".")[0]: name for name in names}


def read(attempt: Attempt, file_name: str) -> list[Outcome] | None:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    content = files.read_listed(attempt.rollouts / file_name)
    if content is None:
        return None
    if not file_name.endswith(_SCORED):
        error = WeightsRejected if file_name.endswith(_DAMAGED) else BlockFailed
        raise error(content.decode(errors="replace"))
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

"""A run's samples, by prompt, in chunks that the page unpacks one at a time."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO

from ...protocol.files import Damaged
from ...protocol.run.directory import Run
from .. import history
from ..log import Record
from .packing import packed, to_json

_CHUNK_BYTES = 1 << 20


class LoggedGroups:
    """Reads the log twice, to size the groups and to pack them, and never holds all of it."""

    def __init__(self, run: Run, last_step: int, secrets: list[str]) -> None:
        """Samples after `last_step` are ignored, so that a live run reads the same both times."""
        self._run, self._last_step, self._secrets = run, last_step, secrets
        self._attempts = history.surviving_attempts(run)
        self.sizes, self.logged, self.shown = array("Q"), 0, 0
        self.damage: str | None = None
        self.chunks: list[Record] = []
        """The name, steps and place in the spool of each chunk that was packed, oldest first."""
        self.data_sets: set[str] = set()
        self.images: dict[str, None] = {}
        for group in self._groups():
            self.sizes.append(len(to_json(group, secrets)))
            self.logged += len(group["samples"])

    def pack(self, name: str, most_bytes: int, spool: IO[bytes]) -> None:
        """Append to `spool` evenly spaced groups of at most `most_bytes` before compression."""
        kept, size = spread(self.sizes, most_bytes), 0
        waiting: list[tuple[int, bytes]] = []
        for number, group in enumerate(self._groups()):
            if number not in kept:
                continue
            self.shown += len(group["samples"])
            self.data_sets.add(group["data_set"])
            for sample in group["samples"]:
                self.images |= dict.fromkeys(sample.get("images", ()))
            waiting.append((group["step"], to_json(group, self._secrets)))
            if (size := size + len(waiting[-1][1])) >= _CHUNK_BYTES:
                self._add_chunk(name, waiting, spool)
                waiting, size = [], 0
        if waiting:
            self._add_chunk(name, waiting, spool)

    def _add_chunk(self, prefix: str, groups: list[tuple[int, bytes]], spool: IO[bytes]) -> None:
        name, (steps, texts) = f"{prefix}-{len(self.chunks)}", zip(*groups, strict=True)
        place = spool.tell(), spool.write(packed(name, b"[%s]" % b",".join(texts)))
        self.chunks.append({"name": name, "first": steps[0], "last": steps[-1], "place": place})

    def _groups(self) -> Iterator[Record]:
        """Lost data ends them early. The curves of such a run are still worth a report."""
        try:
            read_row = history.row_reader(self._run, self._attempts)
            samples = history.logged_samples(self._attempts, 0, self._last_step)
            for (step, index), members in groupby(samples, lambda s: (s["step"], s["row"])):
                row = read_row(step, index)
                about = {"step": step, "row": row.number, "data_set": row.data_source}
                texts = {"system": row.system, "prompt": row.prompt, "answer": row.answer}
                yield about | texts | {"samples": list(members)}
        except (Damaged, FileNotFoundError) as error:
            self.damage = str(error)


def spread(sizes: Sequence[int], most: int) -> range | set[int]:
    """Choose evenly spaced positions, from the last one back, whose sizes fit in `most`."""
    count, total = len(sizes), sum(sizes)
    kept: range | set[int] = range(count)
    while total > most:
        count = count * most // total
        kept = {len(sizes) - 1 - number * len(sizes) // count for number in range(count)}
        total = sum(sizes[position] for position in kept)
    return kept


def shares(needs: Sequence[int], most: int) -> list[int]:
    """Divide `most` equally, except that what a small run does not need goes to the others."""
    given = [0] * len(needs)
    for done, number in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        given[number] = min(needs[number], most // (len(needs) - done))
        most -= given[number]
    return given

"""Arrays that are too large to pass through the first rank, such as a diffusion model's latents.

A block's lie end to end in one file. Its outcomes only say where, and whoever needs one reads it.
"""

import errno
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from .. import files

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class StoredArray:
    """NumPy takes it for an array, which it reads and checks each time."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    hash: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "np.ndarray":
        import numpy as np

        content = np.empty(math.prod(self.shape), self.dtype)
        count = files.retried(self._read_into, content.data)
        if count != content.nbytes or xxhash.xxh3_64_hexdigest(content.data) != self.hash:
            raise files.Damaged(f"{self.path} is damaged")
        return np.asarray(content.reshape(self.shape), dtype)

    def _read_into(self, buffer: memoryview) -> int:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                return file.readinto(buffer)
        except FileNotFoundError:  # it was written before its outcome, but this host may lag
            files.list_names(self.path.parent)
            raise OSError(errno.ESTALE, "It is missing", str(self.path)) from None


class BulkFile:
    """The pieces of one such file, before it is written."""

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self._size = 0

    def add(self, array: "np.ndarray") -> list[Any]:
        """Returns, as JSON, the fields of its `StoredArray` that follow the path."""
        offset, piece = self._size, array.ravel().data
        self.pieces.append(piece)
        self._size += array.nbytes
        return [offset, array.dtype.name, array.shape, xxhash.xxh3_64_hexdigest(piece)]

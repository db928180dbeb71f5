"""Reading only those rows of a full version that a model's loader uses.

One GPU of a parallel worker needs a slice of most tensors, and none of the other GPUs' experts.
Only the loader knows which. So it is given tensors whose memory is still untouched, and their rows
are read just before an operation looks at them. A part of a tensor has no hash in the manifest, so
the caller must compare the checksums of what was loaded.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ...protocol.files import Damaged
from ...protocol.weights.manifest import as_damage, read_manifest, read_places
from ...protocol.weights.tensors import DTYPES


class _Rows:
    """Where a tensor lies in its file, and which of its rows have been read."""

    def __init__(self, file: BufferedReader, start: int, tensor: torch.Tensor) -> None:
        self._file, self._start, self._row_bytes = file, start, tensor.shape[-1] * tensor.itemsize
        self._is_read = np.zeros(tensor.shape[:-1].numel(), bool)

    def read_under(self, view: torch.Tensor) -> None:
        """Reads each row once, since the loader may change it afterwards."""
        is_due = self._under(view) & ~self._is_read
        # The bytes are reached by ctypes, since `OnDemand` would intercept any operation of torch.
        storage = view.untyped_storage()
        memory = memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        edges = np.flatnonzero(np.diff(is_due, prepend=False, append=False)) * self._row_bytes
        for first, end in edges.reshape(-1, 2).tolist():
            self._file.seek(self._start + first)
            if self._file.readinto(memory[first:end]) < end - first:
                raise Damaged(f"{self._file.name} is damaged: it is cut short")
        self._is_read |= is_due

    def _under(self, view: torch.Tensor) -> np.ndarray:
        """A mask of the rows that the view may touch.

        Dimensions that stride over whole rows give the `starts` of runs of bytes, and the others
        their `length`. A row is touched where more runs have begun than have ended."""
        starts, length = np.array([view.storage_offset() * view.itemsize]), view.itemsize
        for size, stride in zip(view.shape, view.stride(), strict=True):
            if (step := stride * view.itemsize) >= self._row_bytes:
                starts = np.add.outer(starts, np.arange(size) * step).ravel()
            else:
                length += (size - 1) * step
        bins = len(self._is_read) + 1
        begun = np.bincount(starts // self._row_bytes, minlength=bins)
        ended = np.bincount((starts + length - 1) // self._row_bytes + 1, minlength=bins)
        return (begun - ended).cumsum()[:-1] > 0


class OnDemand(TorchDispatchMode):
    """Run the loader on `tensors` while this is entered."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._files = folder, ExitStack()
        self._rows = WeakIdKeyDictionary()
        """The `_Rows` of each tensor's storage."""

    def __exit__(self, *error: Any) -> None:
        self._files.close()  # only now, since a loader may keep a tensor until its partner comes
        super().__exit__(*error)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for file_name, shard in read_manifest(self._folder).shards.items():
            file = self._files.enter_context((self._folder / file_name).open("rb"))
            for name, entry, start in read_places(file, shard):
                with as_damage(file):
                    tensor = _untouched(name, entry)
                if tensor.numel():
                    rows = _Rows(file, start, torch.atleast_1d(tensor))
                    self._rows[tensor.untyped_storage()] = rows
                    if tensor.dim() < 2:  # `tolist` reads without any operation
                        rows.read_under(tensor)
                yield name, tensor

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        run = partial(operator, *arguments, **options or {})
        # A view needs no data, with two exceptions: `numpy` reads through `detach`, and in
        # inference mode `contiguous` claims to be a view even where it copies.
        if operator.is_view and operator is not torch.ops.aten.detach.default:
            result, storage = run(), arguments[0].untyped_storage()
            if all(each.untyped_storage() is storage for each in tree_leaves(result)):
                return result
        for view in tree_leaves((arguments, options)):
            has_elements = isinstance(view, torch.Tensor) and view.numel()
            if has_elements and (rows := self._rows.get(view.untyped_storage())):
                rows.read_under(view)
        return run()


def _untouched(name: str, entry: dict[str, Any]) -> torch.Tensor:
    dtype, (start, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
    if math.prod(entry["shape"]) * dtype.itemsize != end - start:
        raise ValueError(f"{name} has another size than its shape says")
    return torch.empty(entry["shape"], dtype=dtype, device="cpu")

"""Finding out where a model keeps each published tensor, by watching it load them.

vLLM fuses tensors and splits them over GPUs in ways that differ by family and by release. But it
nearly always copies a slice of the tensor into a slice of a parameter, and that is all a delta
needs to know. The checksums then tell whether what was seen is the whole truth.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...protocol.weights.pieces import Piece, as_matrix


class CopyWatcher(TorchFunctionMode):
    """While it is entered, records each `copy_` out of a watched tensor as one of `pieces`."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[Piece] = []
        self._sources: dict[int, tuple[str, int]] = {}
        """The name and the number of columns of each watched tensor, by its address."""
        self._filled = Counter[int]()
        """How many elements were copied into each parameter, by its address."""

    def watch(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Passes the tensors through, and remembers them."""
        for name, tensor in tensors:
            self._sources[_address(tensor)] = (name, as_matrix(tensor).shape[1])
            yield name, tensor

    def has_filled(self, parameter: torch.Tensor) -> bool:
        return self._filled[_address(parameter)] >= parameter.numel()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and _address(arguments[1]) in self._sources:
            self._filled[_address(arguments[0])] += arguments[0].numel()
            self._note(arguments[0].data, arguments[1])
        return function(*arguments, **options or {})

    def _note(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Records the copy, if its source is a rectangle of the published tensor."""
        name, columns = self._sources[_address(source)]
        if source.shape != target.shape or not source.numel():
            return
        if source.dim() == 2 and source.stride() == (1, columns):
            source, target = source.T, target.T
        if source.dim() > 2 and not (source.is_contiguous() and target.is_contiguous()):
            return
        source, target = as_matrix(source), as_matrix(target)
        row, column = divmod(int(source.storage_offset()), columns)
        is_rectangle = source.stride() == (columns, 1) or (len(source), source.stride(1)) == (1, 1)
        if is_rectangle and column + source.shape[1] <= columns:
            self.pieces.append(Piece(name, row, column, target, source.dtype))


def held_by(model: torch.nn.Module, pieces: Iterable[Piece]) -> list[Piece]:
    """Keeps the pieces that lie in the model's memory, and not in a temporary copy."""
    addresses = {_address(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return [piece for piece in pieces if _address(piece.matrix) in addresses]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

"""Bringing the scales of an FP8 version to the rows of the engine's matrices.

A version has one scale for a matrix, and a kernel wants one for each row of a parameter that may be
fused from several. Each family's loader has names and layouts of its own for scales, so they are
kept from it: a scale goes to the rows where its codes were seen to go.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from ...config.errors import Fatal
from ...models.tensors.fp8 import scale_name
from ...protocol.weights.manifest import SCALE
from ...protocol.weights.pieces import Piece
from ...protocol.weights.tensors import FP8, Tensors


class Scales:
    """The scales of one load. Beside each FP8 parameter `NAME`, the model has `NAME_scale`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._device = next(model.parameters()).device
        self._published: Tensors = {}
        """Deltas change these in place."""
        self._rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        """By the name of a published scale, the model's scales that repeat it."""
        self._spread: dict[str, float] = {}
        """The values that those rows have now."""
        self._codes = {name for name, each in self._parameters.items() if each.dtype == FP8}
        self.filled = {f"{name}_scale" for name in self._codes}
        """The parameters that this object fills, and that the model's loader does not."""

    def set_aside(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Keeps the scales, and passes all other tensors through."""
        for name, tensor in tensors:
            if name.endswith(SCALE):
                self._published[name] = tensor.to(self._device, copy=True)
            else:
                yield name, tensor

    def place(self, slices: Iterable[Piece]) -> list[Piece]:
        """Finds each scale's rows, given where the codes went. Returns the scales' own pieces."""
        by_address = defaultdict(list)
        for piece in slices:
            by_address[piece.matrix.untyped_storage().data_ptr()].append(piece)
        for name in self._codes:
            codes, scales = self._parameters[name], self._parameters[f"{name}_scale"].data.view(-1)
            pieces = by_address[codes.untyped_storage().data_ptr()]
            rows = [_rows_of(piece.matrix, codes.shape[-1]) for piece in pieces]
            if sum(span.stop - span.start for span in rows) != len(scales):
                raise Fatal(f"the engine rearranges {name}, so rollout.fp8_weights cannot work")
            for piece, span in zip(pieces, rows, strict=True):
                self._rows[scale_name(piece.name)].append(scales[span])
        return [Piece.whole(name, scale) for name, scale in self._published.items()]

    def spread(self) -> None:
        """Writes the scales that have changed into their rows. After a delta that is rarely any."""
        if not self._published:
            return
        values = torch.stack([*self._published.values()]).tolist()
        for name, value in zip(self._published, values, strict=True):
            if self._spread.get(name) != value:
                self._spread[name] = value
                for rows in self._rows[name]:
                    rows.fill_(value)


def _rows_of(view: torch.Tensor, width: int) -> slice:
    """The rows of a contiguous parameter that a view of it touches, be it transposed or not."""
    first = int(view.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    return slice(first // width, last // width + 1)

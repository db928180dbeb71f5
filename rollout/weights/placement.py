"""Finding out where a model keeps each published tensor, by watching it load them.

vLLM fuses tensors and splits them over GPUs in ways that differ by family and by release. But it
nearly always copies a slice of the tensor into a slice of a parameter, perhaps transposed, and that
is all a delta needs to know. Of a tensor that it converts in any other way, as it stores Mamba's
`A_log` as `-exp(A_log)`, we keep a copy. Deltas change the copy, and the model then loads it again.
The checksums tell whether what was seen is the whole truth.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ...config.errors import Fatal
from ...protocol.weights.pieces import Piece, as_matrix
from ...protocol.weights.tensors import FP8, Tensors

# The copies may take the larger of these, which the memory plan's margin absorbs. A model that
# needs more loads each version whole.
_MOST_COPIED_BYTES, _MOST_COPIED_SHARE = 1 << 26, 0.01
_ATEN = torch.ops.aten


@dataclass(frozen=True)
class Placement:
    """Where one device holds a version. If it lacks a tensor, each version is loaded whole."""

    pieces: list[Piece] = field(default_factory=list)
    unused: frozenset[str] = frozenset()
    """The tensors that the model has no use for, such as a vision tower's in a run on text."""
    refresh: Callable[[], None] = lambda: None
    """Works out again, in place, whatever the model derives from the pieces."""


@dataclass(frozen=True)
class _Source:
    """A published tensor, without a reference that would keep its memory alive."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    offset: int

    @property
    def is_stack(self) -> bool:
        """Whether it is a matrix for each expert. A depthwise convolution has a row for each."""
        return len(self.shape) == 3 and self.shape[1] > 1


class LoadWatcher(TorchDispatchMode):
    """While it is entered, follows each watched tensor on its way into the model.

    `stored_dtype` is that of most of the published tensors."""

    def __init__(self, model: torch.nn.Module, stored_dtype: torch.dtype) -> None:
        super().__init__()
        self._model, self._device = model, next(model.parameters()).device
        self._memory, self._stored_dtype = _addresses(model), stored_dtype
        self._pieces: dict[_Source, list[Piece]] = defaultdict(list)
        self._converted: Tensors = {}
        """Copies of the tensors that the model holds in another form than slices."""
        self._unused: set[str] = set()
        self._not_sliced: set[str] = set()
        size = sum(parameter.nbytes for parameter in model.parameters())
        self._room = max(_MOST_COPIED_BYTES, _MOST_COPIED_SHARE * size)
        """The bytes that are left for copies."""
        self._filled = Counter[int]()
        """How many elements were copied into each parameter, by its address."""
        self._sources = WeakIdKeyDictionary()
        """The `_Source` of each watched storage."""
        self._clones = WeakIdKeyDictionary()
        """By the storage of a loader's temporary clone, the watched view that it was made of."""
        self._in_hand: torch.Tensor | None = None

    def watch(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Passes the tensors through, and remembers them."""
        for name, tensor in tensors:
            self._in_hand = tensor = tensor.contiguous()
            source = _Source(name, tensor.shape, tensor.dtype, int(tensor.storage_offset()))
            self._sources[tensor.untyped_storage()] = source
            self._unused.add(name)
            yield name, tensor
            self._in_hand = None

    def has_filled(self, parameter: torch.Tensor) -> bool:
        return self._filled[_address(parameter)] >= parameter.numel()

    def placement(self, refresh: Callable[[Tensors], None]) -> Placement:
        """What was seen. After each delta, `refresh` is given the converted tensors to load."""
        if self._room < 0:
            return Placement()
        copies = [Piece.whole(name, tensor) for name, tensor in self._converted.items()]
        refresh_all = partial(refresh, self._converted)
        return Placement([*copies, *self.slices()], frozenset(self._unused), refresh_all)

    def slices(self) -> Iterator[Piece]:
        """The pieces that lie in the model's own memory."""
        for source, own in self._pieces.items():
            if source.name not in self._not_sliced:
                yield from _joined(own) if source.is_stack else own

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if operator.is_view:
            return operator(*arguments, **options)
        if operator is _ATEN.clone.default and arguments[0].untyped_storage() in self._sources:
            clone = operator(*arguments, **options)
            if clone.is_contiguous():
                self._clones[clone.untyped_storage()] = arguments[0]
                self._unused.discard(self._sources[arguments[0].untyped_storage()].name)
                return clone
        inputs = tree_leaves((arguments, options))
        if operator is _ATEN.copy_.default and _address(arguments[0]) in self._memory:
            self._filled[_address(arguments[0])] += arguments[0].numel()
            if self._note_slices(arguments[0].data, arguments[1]):
                return operator(*arguments, **options)
            inputs.append(self._in_hand)  # what the loader writes may be made of it, by any route
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                self._keep_copy(tensor)
        return operator(*arguments, **options)

    def _note_slices(self, target: torch.Tensor, view: torch.Tensor) -> bool:
        """Records a copy into the model, if it is of rectangles of a watched tensor."""
        origin = self._clones.get(view.untyped_storage())
        if origin is not None and view.shape == origin.shape and view.is_contiguous():
            view = origin
        source = self._sources.get(view.untyped_storage())
        if source and (source.dtype == FP8) != (target.dtype == FP8):
            raise Fatal(
                f"{source.name} was published in {source.dtype}, and the engine holds it in "
                f"{target.dtype}. rollout.fp8_weights cannot work with this model."
            )
        if source is None or self._loses_bits(source, target.dtype):
            return False
        if (pieces := _rectangles(source, view, target)) is None:
            return False
        self._pieces[source] += pieces
        self._unused.discard(source.name)
        return True

    def _loses_bits(self, source: _Source, dtype: torch.dtype) -> bool:
        """Whether holding a tensor in `dtype` may round away bits that a later delta builds on.

        Where a whole model is stored in float32 and trained in bfloat16, its matrices have no such
        bits. A vector may be a buffer, which has, and is cheap to copy anyway."""
        if torch.promote_types(source.dtype, dtype) == dtype:
            return False
        return source.dtype != self._stored_dtype or len(source.shape) < 2

    def _keep_copy(self, view: torch.Tensor) -> None:
        """Copies the watched tensor behind this view, if there is one, before it can change."""
        storage = self._clones.get(view.untyped_storage(), view).untyped_storage()
        source = self._sources.get(storage)
        if source is None or source.name in self._not_sliced:
            return
        self._not_sliced.add(source.name)
        self._unused.discard(source.name)
        flat = torch.empty(0, dtype=source.dtype, device=storage.device).set_(storage)
        whole = flat.narrow(0, source.offset, source.shape.numel()).view(source.shape)
        self._room -= whole.nbytes
        if self._room >= 0:
            self._converted[source.name] = whole.to(self._device, copy=True)


def pieces_of(name: str, view: torch.Tensor, dtype: torch.dtype) -> list[Piece]:
    """The pieces of a published tensor, all of which this view of the model's memory holds."""
    if view.dim() != 3 or view.is_contiguous():
        return [Piece.whole(name, view, dtype)]
    return [Piece(name, index * len(part), 0, part, dtype) for index, part in enumerate(view)]


def held_by(model: torch.nn.Module, pieces: Iterable[Piece]) -> list[Piece]:
    """Keeps the pieces that lie in the model's memory, and not in a temporary copy."""
    addresses = _addresses(model)
    return [piece for piece in pieces if _address(piece.matrix) in addresses]


def _rectangles(source: _Source, view: torch.Tensor, target: torch.Tensor) -> list[Piece] | None:
    """The pieces that `target` holds once `view` is copied into it, or None if it is no slice."""
    if view.shape != target.shape or view.dtype != source.dtype:
        return None
    if not view.numel():
        return []
    if view.dim() > 2 and not (view.is_contiguous() and target.is_contiguous()):  # such as experts
        parts = [_rectangles(source, *pair) for pair in zip(view, target, strict=True)]
        return None if None in parts else [piece for part in parts for piece in part or ()]
    columns = source.shape[-1] if source.shape else 1
    if view.dim() == 2 and view.stride() == (1, columns):
        view, target = view.T, target.T
    view, target = as_matrix(view), as_matrix(target)
    row, column = divmod(int(view.storage_offset()) - source.offset, columns)
    is_rectangle = view.stride() == (columns, 1) or (len(view), view.stride(1)) == (1, 1)
    if is_rectangle and column + view.shape[1] <= columns:
        return [Piece(source.name, row, column, target, source.dtype)]
    return None


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Joins the pieces that follow each other both in the tensor and in memory.

    vLLM loads a stack one expert at a time, and every piece costs each delta some kernel launches.
    Only stacks are joined: elsewhere ranks may share a piece, and must agree on its bounds."""
    joined: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.column, piece.row)):
        if joined and _continues(joined[-1], piece):
            above = joined[-1].matrix
            shape = (len(above) + len(piece.matrix), above.shape[1])
            joined[-1] = replace(joined[-1], matrix=above.as_strided(shape, above.stride()))
        else:
            joined.append(piece)
    return joined


def _continues(first: Piece, second: Piece) -> bool:
    above, below = first.matrix, second.matrix
    return (
        (second.row, second.column) == (first.row + len(above), first.column)
        and (_address(below), below.shape[1]) == (_address(above), above.shape[1])
        and below.stride() == above.stride()
        and below.storage_offset() == above.storage_offset() + len(above) * above.stride(0)
    )


def _addresses(model: torch.nn.Module) -> set[int]:
    return {_address(tensor) for tensor in (*model.parameters(), *model.buffers())}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

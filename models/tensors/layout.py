"""Where in a model's tensors each tensor of its files goes.

transformers renames tensors as it loads them, stacks a layer's experts, and transposes some. Its
own way back guesses which of those it did. This goes by the files, so a version and an export get
the very names and shapes that came in.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ...config.errors import Fatal
from ...protocol.weights.tensors import Tensors
from ..families import family_of
from ..families.mtp import HEAD
from .quantized import Stored


@dataclass(frozen=True)
class _Origin:
    """The stored tensors that make one of the model's, and the steps by which they do."""

    shapes: dict[str, torch.Size]
    """By name, in the order in which they are joined."""
    steps: list[Any]
    joined: int
    """How many tensors, or stacks of them, a `Concatenate` joins."""

    def cut(self, tensor: torch.Tensor) -> list[torch.Tensor] | None:
        """Undoes the steps with views, or returns None if one of them is not that simple."""
        parts, is_done = [tensor], [tensor.shape] == [*self.shapes.values()]
        for step in reversed(self.steps):
            if type(step) is Concatenate:
                parts = [piece for part in parts for piece in part.chunk(self.joined, step.dim)]
            elif type(step) is MergeModulelist:
                parts = [piece for part in parts for piece in part.unbind(step.dim)]
            elif type(step) is not Transpose:
                return None
            elif not (step.check_dims and is_done):  # with `check_dims`, files come either way
                parts = [part.transpose(step.dim0, step.dim1) for part in parts]
        return parts if [part.shape for part in parts] == [*self.shapes.values()] else None


class Layout:
    """The map between one model's tensors and those of its files. It keeps none of either."""

    def __init__(self, model: Any, shapes: dict[str, torch.Size], stored: Stored) -> None:
        """`shapes` are those of the model's tensors when they are whole."""
        self._shapes, self._origins = shapes, _trace(model, shapes, stored)
        unusual = [name for name in self._origins if not self._is_cut_by_views(name)]
        self.are_views = not unusual
        """Whether each stored tensor is a view of the model's, as in all the known families."""
        loaded = {source for origin in self._origins.values() for source in origin.shapes}
        self.left_out = [name for name in stored if name not in loaded]
        """The stored tensors that the model has no place for."""
        counts = Counter[torch.dtype]()
        for tensor in stored.values():
            counts[tensor.dtype] += tensor.shape.numel()
        usual = max(counts, key=counts.__getitem__)
        self.dtypes = {name: stored[self.stored_names(name)[0]].dtype for name in self._origins}
        self.other_dtypes = {name: dtype for name, dtype in self.dtypes.items() if dtype != usual}
        """The model's tensors whose files have them in another dtype than the rest."""

    def names(self) -> list[str]:
        """Those of the model's tensors that the files have."""
        return list(self._origins)

    def stored_names(self, name: str) -> list[str]:
        return list(self._origins[name].shapes) if name in self._origins else []

    def views(self, name: str, tensor: torch.Tensor) -> Tensors | None:
        """One of the model's tensors as the stored ones that it is made of, which share its memory.

        It is None if the files lack the tensor, or if transformers does more than rearrange it.
        """
        parts = self._origins[name].cut(tensor) if name in self._origins else None
        return None if parts is None else dict(zip(self.stored_names(name), parts, strict=True))

    def read(
        self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        """One of the model's tensors. If it is stored just so, it stays mapped to its file.

        This and `read_part` are only for a layout whose tensors `are_views`.
        """
        if not self._origins[name].steps:
            return stored[self.stored_names(name)[0]][...].to(device, dtype)
        tensor = torch.empty(self._shapes[name], dtype=dtype, device=device)
        for source, view in (self.views(name, tensor) or {}).items():
            view.copy_(stored[source][...])
        return tensor

    def read_part(self, name: str, stored: Stored, start: int, part: torch.Tensor) -> None:
        """Fills `part` with a stretch of the flattened tensor, and reads only those rows."""
        whole = torch.empty(self._shapes[name], device="meta")
        stop, wanted = max(start, min(start + len(part), whole.numel())), {}
        for source, view in (self.views(name, whole) or {}).items():
            rows = _rows_within(view, start, stop) if view.dim() else ...
            if view[rows].numel():
                wanted[source] = rows, view[rows]
        # Whole rows are read, so they go into a window that may be wider than the stretch.
        first = min([start, *(int(view.storage_offset()) for _, view in wanted.values())])
        end = max([stop, *(_last_offset(view) + 1 for _, view in wanted.values())])
        window = part.new_empty(end - first)
        for source, (rows, view) in wanted.items():
            place = window.as_strided(view.shape, view.stride(), view.storage_offset() - first)
            place.copy_(stored[source][rows])
        part[: stop - start], part[stop - start :] = window[start - first : stop - first], 0

    def _is_cut_by_views(self, name: str) -> bool:
        """Raises Fatal if the files' tensors do not add up to the model's."""
        shape, origin = self._shapes[name], self._origins[name]
        if origin.cut(torch.empty(shape, device="meta")) is not None:
            return True
        is_joined = all(type(step) in (Concatenate, MergeModulelist) for step in origin.steps)
        if is_joined and sum(each.numel() for each in origin.shapes.values()) != shape.numel():
            first, its_shape = next(iter(origin.shapes.items()))
            raise Fatal(
                f"the model's config asks for {name} of {list(shape)}, but its files have "
                f"{len(origin.shapes)} of {list(its_shape)}, such as {first}"
            )
        return False


def _trace(model: Any, held: dict[str, torch.Size], stored: Stored) -> dict[str, _Origin]:
    """Follows each stored name through transformers' conversions, as its loader does."""
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    prefix, aliases = model.base_model_prefix, _names_in_head(model, stored)
    for source in sorted(stored, key=dot_natural_key):
        alias = aliases.get(source, source)
        name, pattern = rename_source_key(alias, renamings, converters, prefix, held)
        if name not in held and alias in held:
            name, pattern = alias, None
        if name in held:
            found[name][pattern].append(source)
    # transformers' way back, for what is no view, undoes the conversions that it finds here.
    model._weight_conversions = [each for each in conversions if each.was_used()]

    def origin(sources: dict[str | None, list[str]]) -> _Origin:
        converter = converter_of.get(next(iter(sources)))
        patterns = converter.source_patterns if converter else [None]
        names = [name for pattern in patterns for name in sources[pattern]]
        steps = converter.operations if converter else []
        return _Origin({name: stored[name].shape for name in names}, steps, len(patterns))

    return {name: origin(found[name]) for name in held if name in found}


def _names_in_head(model: Any, stored: Stored) -> dict[str, str]:
    """If the model holds its MTP head, the names by which transformers finds those tensors."""
    path = next((name for name, _ in model.named_modules() if name.endswith(f".{HEAD}")), None)
    if not path or not (layout := family_of(model.config).text.mtp):
        return {}
    return {source: f"{path}.{name}" for source in stored if (name := layout.name_in_head(source))}


def _rows_within(view: torch.Tensor, start: int, stop: int) -> slice:
    """The rows of a view that reach into a stretch of the tensor behind it."""
    step = view.stride(0)
    first = -((_last_offset(view[0]) - start) // step)
    end = -((int(view.storage_offset()) - stop) // step)
    return slice(max(0, first), max(0, end))


def _last_offset(view: torch.Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset()) + reach

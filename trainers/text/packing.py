"""A micro-batch as one row of tokens with no padding, and what keeps its sequences apart.

The row is made of segments. A prefix is a prompt less its last token. A branch is that token and a
completion less its last, and so predicts the whole completion. It follows its prefix, and nothing
else. `attention.py` and `recurrence.py` hold the layers in which tokens meet.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...runtime.device import has_flash
from ..parallel.groups import ALONE, Groups
from .batching import MicroBatch


@dataclass(frozen=True)
class Blocks:
    """Spans of the row within which tokens also attend forwards, as an image's do in Gemma."""

    spans: list[tuple[int, int]]
    only_sliding: bool
    """Layers without a window stay causal."""


# These are not frozen, or torch.compile would look inside, and compile again for each batch.
@dataclass
class Runs:
    """Runs that follow one another in a tensor."""

    lengths: list[int]
    on_host: torch.Tensor
    """Where each begins, and then where the last ends."""
    on_device: torch.Tensor


@dataclass
class Ancestry:
    """What precedes each of S segments, for recurrent layers. The prefixes have P tokens in all."""

    prefixes: Runs
    prefix_places_P: torch.Tensor
    parents_S: torch.Tensor
    """The number of each segment's prefix, counted from 1, or 0 if it has none."""
    openings_M: torch.Tensor
    """The tokens at which a convolution of width W reaches past the start of their segment."""
    windows_MW: torch.Tensor
    """The places of the tokens that it should see there, with -1 before a sequence's start."""


@dataclass
class Segments:
    """S segments, whose queries are the row's N tokens in order, and which have K keys in all."""

    by_flash: bool
    key_places_K: torch.Tensor
    queries: Runs
    keys: Runs
    ancestry: Ancestry | None
    blocks: Blocks | None
    groups: Groups
    """The segments are those of the whole row, whichever ranks share it."""
    flex_masks: dict[int | None, Any] = field(default_factory=dict)
    """By window. The first layer that needs one makes it."""


@dataclass(frozen=True)
class PackedRow:
    """The model's inputs for a rank's N tokens. In the whole row, T predict a completion token."""

    token_ids_N: torch.Tensor
    positions_N: torch.Tensor
    predictors_T: np.ndarray
    """The index of the token before each completion token."""
    segments: Segments


def pack(
    batch: MicroBatch,
    device: torch.device,
    dtype: torch.dtype,
    convolution_width: int = 0,
    blocks: Blocks | None = None,
    groups: Groups = ALONE,
) -> PackedRow:
    """`convolution_width` is that of the model's recurrent layers, or 0 if it has none."""
    token_ids, positions, predictors, keys, end = [], [], [], [], 0
    prefixes, parents = [], []
    for tree in batch:
        shared = len(tree.prompt_ids) - 1
        prefix, end = np.arange(end, end + shared), end + shared
        if shared:
            token_ids.append(tree.prompt_ids[:-1])
            positions.append(np.arange(shared))
            keys.append(prefix)
            prefixes.append(prefix)
            parents.append(0)
        for branch in tree.branches():
            length = len(branch.inputs)
            places, end = np.arange(end, end + length), end + length
            token_ids.append(branch.inputs)
            positions.append(np.arange(shared, shared + length))
            keys.append(np.concatenate([prefix, places]))
            predictors.append(places[branch.predictors])
            parents.append(len(prefixes) if shared else 0)
    queries, ancestry = _runs_of(token_ids, device), None
    if convolution_width:
        windows = [_windows(*pair, convolution_width) for pair in zip(keys, token_ids, strict=True)]
        windows_MW = upload(windows, np.int64, device)
        ancestry = Ancestry(
            _runs_of(prefixes, device),
            upload([np.arange(0), *prefixes], np.int64, device),
            upload([np.array(parents)], np.int64, device),
            windows_MW[:, -1].clone(),
            windows_MW,
        )
    key_places_K, by_flash = upload(keys, np.int64, device), has_flash(device, dtype)
    segments = Segments(
        by_flash, key_places_K, queries, _runs_of(keys, device), ancestry, blocks, groups
    )
    own = [
        groups.row.own_part(upload(part, np.int64, device), 0) for part in (token_ids, positions)
    ]
    return PackedRow(own[0], own[1], np.concatenate(predictors), segments)


def upload(arrays: list[np.ndarray], dtype: type, device: torch.device) -> torch.Tensor:
    """Join arrays, and send them without waiting for the GPU to finish the last micro-batch."""
    tensor = torch.from_numpy(np.concatenate(arrays).astype(dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _runs_of(runs: list[np.ndarray], device: torch.device) -> Runs:
    lengths = [len(run) for run in runs]
    ends = np.cumsum([0, *lengths], dtype=np.int32)
    return Runs(lengths, torch.from_numpy(ends), upload([ends], np.int32, device))


def _windows(history: np.ndarray, segment: np.ndarray, width: int) -> np.ndarray:
    """A row of `Ancestry.windows_MW` for each opening token of a segment. `history` holds the
    places of the segment's prefix and then its own."""
    padded, first = np.concatenate([np.full(width - 1, -1), history]), len(history) - len(segment)
    return np.lib.stride_tricks.sliding_window_view(padded, width)[first : first + width - 1]

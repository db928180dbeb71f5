"""A micro-batch as one row of tokens with no padding, and the attention that keeps them apart.

The row is made of segments. A prefix is a prompt less its last token. A branch is that token and a
completion less its last, and so predicts the whole completion. It attends to its prefix and itself.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ...models.loading import PACKED_ATTENTION
from .batching import MicroBatch

_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and dtype == torch.bfloat16


@dataclass  # not frozen, or torch.compile would look inside, and compile again for each batch
class Segments:
    """S segments, whose queries are the row's N tokens in order, and which have K keys in all."""

    by_flash: bool
    key_places_K: torch.Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: torch.Tensor
    key_bounds: torch.Tensor
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class PackedRow:
    """The model's inputs for a micro-batch of N tokens, of which T predict a completion token."""

    token_ids_N: torch.Tensor
    positions_N: torch.Tensor
    predictors_T: torch.Tensor
    """The index of the token before each completion token."""
    segments: Segments


def pack(batch: MicroBatch, device: torch.device, dtype: torch.dtype) -> PackedRow:
    token_ids, positions, predictors, keys, end = [], [], [], [], 0
    for tree in batch:
        shared = len(tree.prompt_ids) - 1
        prefix, end = np.arange(end, end + shared), end + shared
        if shared:
            token_ids.append(tree.prompt_ids[:-1])
            positions.append(np.arange(shared))
            keys.append(prefix)
        for branch in tree.branches():
            length = len(branch.inputs)
            places, end = np.arange(end, end + length), end + length
            token_ids.append(branch.inputs)
            positions.append(np.arange(shared, shared + length))
            keys.append(np.concatenate([prefix, places]))
            predictors.append(places[branch.predictors])
    lengths = [list(map(len, token_ids)), list(map(len, keys))]
    bounds = [upload([np.cumsum([0, *ns])], np.int32, device) for ns in lengths]
    parts: list[Any] = [upload(keys, np.int64, device), *lengths, *bounds, *map(max, lengths)]
    segments = Segments(has_flash(device, dtype), *parts)
    tensors = [upload(part, np.int64, device) for part in (token_ids, positions, predictors)]
    return PackedRow(tensors[0], tensors[1], tensors[2], segments)


def upload(arrays: list[np.ndarray], dtype: type, device: torch.device) -> torch.Tensor:
    """Join arrays, and send them without waiting for the GPU to finish the last micro-batch."""
    tensor = torch.from_numpy(np.concatenate(arrays).astype(dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _attend(
    module: torch.nn.Module,
    query_1HND: torch.Tensor,
    key_1HND: torch.Tensor,
    value_1HND: torch.Tensor,
    mask: None,
    *,
    segments: Segments,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function for transformers. Each branch gets a copy of its prefix's keys."""
    query, key, value = (t.squeeze(0).transpose(0, 1) for t in (query_1HND, key_1HND, value_1HND))
    # By way of float32, in which the copies' gradients add up faster and more exactly.
    key, value = (
        t.float().index_select(0, segments.key_places_K).to(t.dtype) for t in (key, value)
    )
    sliding_window = sliding_window or getattr(module, "sliding_window", None)
    attend = _flash if segments.by_flash else _one_by_one
    return attend(query, key, value, segments, scaling, sliding_window).unsqueeze(0), None


def _flash(
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
) -> Any:
    """FlashAttention aligns a causal mask at the last query and key, as a branch needs."""
    return varlen_attn(
        query_NHD,
        key_KHD,
        value_KHD,
        segments.query_bounds,
        segments.key_bounds,
        segments.longest_query,
        segments.longest_key,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        **_GROUPED,  # type: ignore[arg-type]
    )


@torch.compiler.disable  # the lengths differ in every batch, and must not shape the compiled code
def _one_by_one(
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """Attend segment by segment, where there is no FlashAttention."""
    dtype = query_NHD.dtype
    if query_NHD.is_cpu:  # where the bfloat16 kernel is several times slower
        query_NHD, key_KHD, value_KHD = query_NHD.float(), key_KHD.float(), value_KHD.float()
    repeats, outputs = query_NHD.shape[1] // key_KHD.shape[1], []
    keys, values = (
        t.repeat_interleave(repeats, 1).transpose(0, 1)[None].split(segments.key_lengths, 2)
        for t in (key_KHD, value_KHD)
    )
    queries = query_NHD.transpose(0, 1)[None].split(segments.query_lengths, 2)
    for query, key, value in zip(queries, keys, values, strict=True):
        before = key.shape[2] - query.shape[2]
        visible = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(before)
        visible = visible.triu(before - window + 1) if window else visible
        outputs.append(scaled_dot_product_attention(query, key, value, visible, scale=scale))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1).contiguous().to(dtype)


AttentionInterface.register(PACKED_ATTENTION, _attend)

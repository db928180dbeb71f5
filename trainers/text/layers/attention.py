"""Attention over a packed row, in which each branch gets a copy of its prefix's keys.

Importing this registers it with transformers. On a GPU in bfloat16 it is one of the kernels in
`flash.py`, or flex attention if scores are capped. Anywhere else, and for wider heads than those
kernels take, it is torch's own attention, a segment at a time.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ....models.loading import PACKED_ATTENTION, capped
from ....runtime.device import compiler_works
from ...parallel.groups import ProcessGroup
from ..packing import Segments, upload
from .flash import causal_attention

_WIDEST_FLASH_HEAD, _FLEX_TILE = 256, 128
_QUERIES_AT_ONCE = 1024
"""In plain torch. It bounds the masks and scores, which would grow as the length squared."""


@dataclass
class _Weighting:
    """How one layer turns scores into weights."""

    scale: float
    window: int | None
    cap: float | None
    """Scores become `cap * tanh(score / cap)`."""
    sinks_H: torch.Tensor | None
    """For each head, the score of one more key, whose value is zero."""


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
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function for transformers."""
    query, key, value = (t.squeeze(0).transpose(0, 1) for t in (query_1HND, key_1HND, value_1HND))
    if (group := segments.groups.sequence).size > 1:
        query, key, value, s_aux = _for_own_heads(group, query, key, value, s_aux)
    # By way of float32, in which the copies' gradients add up faster and more exactly.
    key, value = (
        t.float().index_select(0, segments.key_places_K).to(t.dtype) for t in (key, value)
    )
    window = sliding_window or getattr(module, "sliding_window", None)
    layer = _Weighting(scaling or query.shape[2] ** -0.5, window, softcap, s_aux)
    if not segments.by_flash or query.shape[2] > _WIDEST_FLASH_HEAD:
        attend = _one_by_one
    elif softcap:
        attend = _flex
    else:
        attend = _flash
    output_NHD = attend(query, key, value, segments, layer)
    if segments.blocks is not None and (window or not segments.blocks.only_sliding):
        output_NHD = _redo_blocks(output_NHD, query, key, value, segments, layer)
    return group.exchange(output_NHD, cut=0, joined=1).unsqueeze(0), None


@torch.compiler.disable
def _for_own_heads(
    group: ProcessGroup,
    query_NHD: torch.Tensor,
    key_NHD: torch.Tensor,
    value_NHD: torch.Tensor,
    sinks_H: torch.Tensor | None,
) -> tuple[Any, ...]:
    """Trade this rank's tokens in all heads for the whole row in some, as DeepSpeed-Ulysses does.
    A head of keys whose queries go to several ranks goes to each of them."""
    if (copies := group.size // math.gcd(key_NHD.shape[1], group.size)) > 1:
        key_NHD, value_NHD = (t.repeat_interleave(copies, 1) for t in (key_NHD, value_NHD))
    traded = (group.exchange(t, cut=1, joined=0) for t in (query_NHD, key_NHD, value_NHD))
    return *traded, None if sinks_H is None else group.own_part(sinks_H, 0)


def _flash(
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    layer: _Weighting,
) -> torch.Tensor:
    width = value_KHD.shape[2]
    if width < key_KHD.shape[2]:  # as in latent attention. The kernels need them equally wide.
        value_KHD = pad(value_KHD, (0, key_KHD.shape[2] - width))
    queries, keys = segments.queries, segments.keys
    bounds = [queries.on_device, keys.on_device, queries.on_host, keys.on_host]
    inputs = query_NHD, key_KHD, value_KHD, layer.sinks_H
    return causal_attention(*inputs, bounds, layer.scale, layer.window)[0][..., :width]


@torch.compiler.disable
def _flex(
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    layer: _Weighting,
) -> torch.Tensor:
    """Flex attention, which exists only as compiled code."""
    if not compiler_works(query_NHD.device):
        return _one_by_one(query_NHD, key_KHD, value_KHD, segments, layer)
    if layer.window not in segments.flex_masks:
        segments.flex_masks[layer.window] = _flex_mask(segments, layer.window, query_NHD.device)
    inputs = [t.transpose(0, 1)[None] for t in (query_NHD, key_KHD, value_KHD)]
    # Inside a compiled layer every number would be a variable, and flex attention refuses the cap.
    with torch._dynamo.config.patch(assume_static_by_default=True, specialize_float=True):
        attend = _compiled_flex(layer.cap, layer.scale)
        output_1HND = attend(*inputs, segments.flex_masks[layer.window])
    return output_1HND.squeeze(0).transpose(0, 1)


@cache
def _compiled_flex(cap: float, scale: float) -> Any:
    def modify(score: Any, *indices: Any) -> Any:
        return capped(score, cap)

    def attend(query: Any, key: Any, value: Any, mask: BlockMask) -> Any:
        options: Any = {"FORCE_USE_FLEX_ATTENTION": True}  # and not its kernel for decoding
        return flex_attention(query, key, value, modify, mask, scale, True, kernel_options=options)

    return torch.compile(attend)


def _flex_mask(segments: Segments, window: int | None, device: torch.device) -> BlockMask:
    """Each query sees one run of keys, so the tiles follow from those runs' ends."""
    queries, keys = segments.queries, segments.keys
    starts, ends = keys.on_host[:-1].numpy(), keys.on_host[1:].numpy()
    behind = ends - queries.on_host[1:].numpy()
    last = np.arange(sum(queries.lengths)) + np.repeat(behind, queries.lengths)
    first = np.repeat(starts, queries.lengths)
    first = np.maximum(first, last - window + 1) if window else first
    sizes = len(last), int(ends[-1])
    first_N, last_N = (
        upload([np.pad(ids, (0, -len(ids) % _FLEX_TILE), "edge")], np.int32, device)
        for ids in (first, last)
    )
    first_QT, last_QT = first_N.view(-1, _FLEX_TILE), last_N.view(-1, _FLEX_TILE)
    left_K = torch.arange(0, sizes[1], _FLEX_TILE, device=device)
    right_K = left_K + _FLEX_TILE - 1
    is_touched = (first_QT[:, :1] <= right_K) & (left_K <= last_QT[:, -1:])
    is_full = (first_QT[:, -1:] <= left_K) & (right_K <= last_QT[:, :1])
    tables: list[Any] = []
    for chosen_QK in (is_touched & ~is_full, is_full):
        order_QK = chosen_QK.int().argsort(dim=1, descending=True, stable=True)
        tables += [table.int()[None, None] for table in (chosen_QK.sum(1), order_QK)]

    def is_visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (first_N[query] <= key) & (key <= last_N[query])

    options: Any = {"mask_mod": is_visible, "seq_lengths": sizes}
    return BlockMask.from_kv_blocks(*tables, **options)


@torch.compiler.disable  # the lengths differ in every batch, and must not shape the compiled code
def _one_by_one(
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    layer: _Weighting,
) -> torch.Tensor:
    keys, values = (t.split(segments.keys.lengths) for t in (key_KHD, value_KHD))
    queries, outputs = query_NHD.split(segments.queries.lengths), []
    for query, key, value in zip(queries, keys, values, strict=True):
        end = len(key) - len(query)
        for some in query.split(_QUERIES_AT_ONCE):
            end += len(some)
            outputs.append(_plainly(some, key[:end], value[:end], layer, is_causal=True))
    return torch.cat(outputs)


@torch.compiler.disable
def _redo_blocks(
    causal_NHD: torch.Tensor,
    query_NHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    segments: Segments,
    layer: _Weighting,
) -> torch.Tensor:
    """Replaces the causal outputs of the tokens in blocks, which see up to their block's end."""
    assert segments.blocks
    query_ends, key_ends = segments.queries.on_host.tolist(), segments.keys.on_host.tolist()
    keys, values = (t.split(segments.keys.lengths) for t in (key_KHD, value_KHD))
    spans, outputs = [np.arange(*span) for span in segments.blocks.spans], []
    places = upload(spans, np.int64, query_NHD.device)
    queries = query_NHD.index_select(0, places).split([len(span) for span in spans])
    for (start, stop), query in zip(segments.blocks.spans, queries, strict=True):
        index = bisect_right(query_ends, start) - 1
        end = key_ends[index + 1] - key_ends[index] - (query_ends[index + 1] - stop)
        outputs.append(_plainly(query, keys[index][:end], values[index][:end], layer, False))
    return causal_NHD.index_copy(0, places, torch.cat(outputs))


def _plainly(
    query_QHD: torch.Tensor,
    key_KHD: torch.Tensor,
    value_KHD: torch.Tensor,
    layer: _Weighting,
    is_causal: bool,
) -> torch.Tensor:
    """Attends from the last Q of K tokens. A long span is recomputed in the backward pass."""

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        if query_QHD.is_cpu:  # where the bfloat16 kernel is several times slower
            tensors = tuple(tensor.float() for tensor in tensors)
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in tensors)
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        before = key.shape[2] - query.shape[2]
        visible = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
        visible = visible.tril(before) if is_causal else visible
        visible = visible.triu(before - layer.window + 1) if layer.window else visible
        if layer.cap is None and layer.sinks_H is None:
            return scaled_dot_product_attention(query, key, value, visible, scale=layer.scale)
        scores = capped((query @ key.mT).float() * layer.scale, layer.cap)
        scores = scores.masked_fill(~visible, -torch.inf)
        normalizer = scores.logsumexp(3, keepdim=True)
        if layer.sinks_H is not None:
            normalizer = torch.logaddexp(normalizer, layer.sinks_H.float()[:, None, None])
        return (scores - normalizer).exp().to(value.dtype) @ value

    inputs = query_QHD, key_KHD, value_KHD
    is_long = len(key_KHD) > _QUERIES_AT_ONCE
    output_1HQD = checkpoint(attend, *inputs, use_reentrant=False) if is_long else attend(*inputs)
    return output_1HQD.squeeze(0).transpose(0, 1).to(query_QHD.dtype).contiguous()


AttentionInterface.register(PACKED_ATTENTION, _attend)

"""Causal attention over a packed row in bfloat16, as one operation with two kernels.

torch's FlashAttention-2 takes all segments in one call, but reaches only half of what GPUs can do
from Hopper on. cuDNN's kernel is faster there, but takes one segment at a time. Each micro-batch
gets the one that suits its lengths. To the compiler the operation is opaque, so that choice never
compiles a layer again.

Shapes: N queries and K keys in S segments, H heads of width D. A branch's keys begin with a copy of
its prefix's, and only the sum of the copies' gradients is the same for both kernels. Both also give
the normalizer, the log of softmax's denominator, from which the backward pass recomputes weights.
"""

import logging
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

log = logging.getLogger("slurmrl")
aten = torch.ops.aten

_CUDNN_SPEEDUP, _LEAST_STEP = 1.5, 128
_CALL_PAIRS = 1024**2 // 2
"""A call of cuDNN takes about as long as FlashAttention does for this many more pairs of tokens."""
_IGNORED = 1e30
"""With this normalizer all of a query's weights are 0, so that it adds to no gradient."""


@torch.library.custom_op("slurmrl::causal_attention", mutates_args=())
def causal_attention(
    query_NHD: Tensor,
    key_KHD: Tensor,
    value_KHD: Tensor,
    sinks_H: Tensor | None,
    bounds: list[Tensor],
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the normalizers. `bounds` are those of the segments' queries and of
    their keys, first on the device and then on the host."""
    inputs = [tensor.contiguous() for tensor in (query_NHD, key_KHD, value_KHD)]
    kernel = _kernel(query_NHD, key_KHD, bounds, scale, window)
    output_NHD, normalizer_HN = kernel.forward(*inputs)
    if sinks_H is None:
        return output_NHD, normalizer_HN
    # A sink only adds to softmax's denominator, and so shrinks the output. Given that output and
    # that denominator, the kernels' backward pass returns the right gradients.
    with_sinks_HN = torch.logaddexp(normalizer_HN, sinks_H.float()[:, None])
    return output_NHD.mul_((normalizer_HN - with_sinks_HN).exp().T[..., None]), with_sinks_HN


@torch.library.custom_op("slurmrl::causal_attention_backward", mutates_args=())
def _gradients(
    tensors: list[Tensor], bounds: list[Tensor], scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`tensors` are the upstream gradient, the three inputs and the two outputs."""
    tensors = [tensor.contiguous() for tensor in tensors]
    return _kernel(tensors[1], tensors[2], bounds, scale, window).backward(*tensors)


@causal_attention.register_fake
def _output_shapes(query_NHD: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query_NHD.shape
    normalizer_HN = query_NHD.new_empty((heads, tokens), dtype=torch.float32)
    return query_NHD.new_empty(query_NHD.shape), normalizer_HN


@_gradients.register_fake
def _gradient_shapes(tensors: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[1:4])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *projections, sinks_H, bounds, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(sinks_H, *projections, *output, *bounds)


def _backward(ctx: Any, upstream_NHD: Tensor, unused: Tensor) -> tuple[Any, ...]:
    sinks_H, query, key, value, output_NHD, normalizer_HN, *bounds = ctx.saved_tensors
    tensors = [upstream_NHD, query, key, value, output_NHD, normalizer_HN]
    gradients, of_sinks_H = _gradients(tensors, bounds, ctx.scale, ctx.window), None
    if sinks_H is not None:
        shares_HN = (sinks_H.float()[:, None] - normalizer_HN).exp()
        effects_HN = (upstream_NHD.float() * output_NHD).sum(2).T
        of_sinks_H = -(shares_HN * effects_HN).sum(1).to(sinks_H.dtype)
    return *gradients, of_sinks_H, [None] * len(bounds), None, None


causal_attention.register_autograd(_backward, setup_context=_save)


class _AllAtOnce:
    """FlashAttention, which aligns a causal mask at the last query and key, as a branch needs."""

    def __init__(self, bounds: list[Tensor], scale: float, window: int | None) -> None:
        longest = [int(ends.diff().max()) for ends in bounds[2:]]
        self._arguments = (*bounds[:2], *longest, 0.0, not window)  # no dropout; is causal
        left = window - 1 if window else -1
        self._options = {"scale": scale, "window_size_left": left, "window_size_right": 0}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return aten._flash_attention_forward(*inputs, *self._arguments, False, **self._options)[:2]

    def backward(self, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        no_dropout = tensors[0].new_empty(2, dtype=torch.uint64), tensors[0].new_empty(0)
        arguments = *tensors, *self._arguments, *no_dropout
        return aten._flash_attention_backward(*arguments, **self._options)


@dataclass(frozen=True)
class _Square:
    """One segment as cuDNN takes it: with as many queries as keys, and one of a few sizes.

    The rows around the segment's own serve as the padding, so that nothing need be copied. A causal
    mask hides the keys that follow, and what the surplus queries give is thrown away.
    """

    first_query: int
    first_key: int
    prefix: int
    """How many of its keys come before its first query."""
    keys: int
    unused_keys: int = 0
    """How many keys just before its own belong to no square."""

    @property
    def size(self) -> int:
        """cuDNN makes a plan for each size, so there are at most 32 to a doubling."""
        step = max(_LEAST_STEP, 1 << max(0, self.keys.bit_length() - 6))
        return -(-self.keys // step) * step

    def like_queries(self, tensor_NHD: Tensor) -> Tensor:
        return self._from(self.first_query - self.prefix, tensor_NHD)

    def like_keys(self, tensor_KHD: Tensor) -> Tensor:
        return self._from(self.first_key, tensor_KHD)

    def normalizers(self, normalizer_HN: Tensor) -> Tensor:
        own_HQ = normalizer_HN.narrow(1, self.first_query, self.keys - self.prefix)
        return pad(own_HQ, (self.prefix, self.size - self.keys), value=_IGNORED)[None, ..., None]

    def own_queries(self, tensor_1HLD: Tensor) -> Tensor:
        return self.own_keys(tensor_1HLD)[self.prefix :]

    def own_keys(self, tensor_1HLD: Tensor) -> Tensor:
        return tensor_1HLD[0, :, : self.keys].transpose(0, 1)

    def _from(self, start: int, tensor: Tensor) -> Tensor:
        rows_LHD = tensor[start : start + self.size]
        if missing := self.size - len(rows_LHD):
            rows_LHD = torch.cat([rows_LHD, rows_LHD.new_zeros(missing, *rows_LHD.shape[1:])])
        return rows_LHD[None].transpose(1, 2)


class _OneAtATime:
    """cuDNN, for each segment in turn."""

    def __init__(self, bounds: list[Tensor], scale: float) -> None:
        spans = zip(*(pairwise(ends.tolist()) for ends in bounds[2:]), strict=True)
        self._scale, self._squares = scale, list[_Square]()
        for (query, query_end), (key, key_end) in spans:
            keys = key_end - key
            square = _Square(query, key, keys - (query_end - query), keys)
            if square.prefix and not self._squares[-1].prefix and not self._squares[-1].unused_keys:
                # A first branch follows its prefix, whose queries need then not be surplus.
                square = _Square(self._squares.pop().first_query, key, 0, keys, square.prefix)
            self._squares.append(square)

    def is_faster(self) -> bool:
        """Not for short segments, nor where a long prefix makes most queries surplus."""
        pairs = sum(each.keys**2 - each.prefix**2 for each in self._squares) / 2
        padded_pairs = sum(each.size**2 for each in self._squares) / 2
        return padded_pairs / _CUDNN_SPEEDUP + _CALL_PAIRS * len(self._squares) < pairs

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        outputs, normalizers = [], []
        for square in self._squares:
            inputs = square.like_queries(query), square.like_keys(key), square.like_keys(value)
            output, normalizer = _cudnn_forward(inputs, self._scale)
            outputs.append(square.own_queries(output))
            normalizers.append(normalizer.view(-1, square.size)[:, square.prefix : square.keys])
        return torch.cat(outputs), torch.cat(normalizers, 1)

    def backward(self, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        upstream, query, key, value, output, normalizer = tensors
        of_queries, of_keys, of_values = [], [], []
        for square in self._squares:
            inputs = square.like_queries(query), square.like_keys(key), square.like_keys(value)
            outputs = square.like_queries(output), square.normalizers(normalizer)
            found = _cudnn_backward((square.like_queries(upstream), *inputs, *outputs), self._scale)
            of_queries.append(square.own_queries(found[0]))
            if square.unused_keys:
                of_keys.append(zeros := key.new_zeros(square.unused_keys, *key.shape[1:]))
                of_values.append(zeros)
            of_keys.append(square.own_keys(found[1]))
            of_values.append(square.own_keys(found[2]))
        return torch.cat(of_queries), torch.cat(of_keys), torch.cat(of_values)


def _cudnn_forward(inputs: tuple[Tensor, ...], scale: float) -> tuple[Tensor, Tensor]:
    attend = aten._scaled_dot_product_cudnn_attention
    return attend(*inputs, None, compute_log_sumexp=True, is_causal=True, scale=scale)[:2]


def _cudnn_backward(tensors: tuple[Tensor, ...], scale: float) -> tuple[Tensor, ...]:
    no_dropout, size = tensors[0].new_empty((), dtype=torch.int64), tensors[0].shape[2]
    rest = no_dropout, no_dropout, None, None, None, size, size, 0.0, True  # no bias; is causal
    return aten._scaled_dot_product_cudnn_attention_backward(*tensors, *rest, scale=scale)


def _kernel(
    query_NHD: Tensor, key_KHD: Tensor, bounds: list[Tensor], scale: float, window: int | None
) -> _AllAtOnce | _OneAtATime:
    is_long = len(query_NHD) > 256 * len(bounds[2])  # which spares short rows the estimate
    if is_long and not window and (cudnn := _OneAtATime(bounds, scale)).is_faster():
        shapes = query_NHD.shape[1:], key_KHD.shape[1:]
        if _cudnn_agrees(query_NHD.device, *shapes):
            return cudnn
    return _AllAtOnce(bounds, scale, window)


@cache
def _cudnn_agrees(device: torch.device, query_shape: torch.Size, key_shape: torch.Size) -> bool:
    """Whether cuDNN gives what FlashAttention does, in both passes, for heads of these shapes.

    What it supports depends on its version and the GPU, and the check of a whole network before
    the first update has only short sequences.
    """
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 9:
        return False
    # A prefix of 40 tokens, and branches of 200 and 10.
    on_host = [torch.tensor(ends).int() for ends in ([0, 40, 240, 250], [0, 40, 280, 330])]
    bounds, random = [*(ends.to(device) for ends in on_host), *on_host], torch.Generator(device)
    ranges = (0, 40), (0, 240), (0, 40), (240, 250)
    places_K = torch.cat([torch.arange(*each, device=device) for each in ranges])
    upstream, query, key, value = (
        torch.randn((250, *shape), generator=random, dtype=torch.bfloat16, device=device)
        for shape in (query_shape, query_shape, key_shape, key_shape)
    )
    inputs = query, key[places_K], value[places_K]

    def both_passes(kernel: _AllAtOnce | _OneAtATime) -> list[Tensor]:
        outputs = kernel.forward(*inputs)
        of_query, *of_copies = kernel.backward(upstream, *inputs, *outputs)
        sums = [torch.zeros_like(key).index_add_(0, places_K, each) for each in of_copies]
        return [tensor.float() for tensor in (*outputs, of_query, *sums)]

    expected = both_passes(_AllAtOnce(bounds, 0.1, None))
    try:
        pairs = zip(both_passes(_OneAtATime(bounds, 0.1)), expected, strict=True)
        error = torch.stack([(one - other).norm() / other.norm() for one, other in pairs]).max()
        fault = "" if error < 0.02 else f"it differs from FlashAttention by {error:.0%}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as refusal:
        fault = str(refusal)
    if fault:
        log.warning("long sequences go without cuDNN's faster attention: %s", fault)
    return not fault

"""From hidden states to the log-probs of given tokens, a chunk of logits at a time.

With a large vocabulary, autograd's own way holds several float32 copies of all logits.
"""

import math
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

_CHUNK_ELEMENTS, _FRUGAL_CHUNK_ELEMENTS = 1 << 30, 1 << 27


class Head:
    def __init__(self, temperature: float, fp32: bool, recomputes: bool, compiles: bool) -> None:
        self.scale, self.fp32, self.recomputes = 1 / temperature, fp32, recomputes
        self.normalizer: Any = torch.compile(_normalizer) if compiles else _normalizer
        self.softmax_times: Any = torch.compile(_softmax_times) if compiles else _softmax_times
        # Compiled, the float32 intermediates never reach memory.
        self.chunk = _CHUNK_ELEMENTS if compiles and not recomputes else _FRUGAL_CHUNK_ELEMENTS

    def __call__(
        self, weight_VD: torch.Tensor, hidden_TD: torch.Tensor, targets_T: torch.Tensor
    ) -> torch.Tensor:
        return _Logprobs.apply(weight_VD, hidden_TD, targets_T, self)

    def logits(self, weight_VD: torch.Tensor, hidden_TD: torch.Tensor) -> torch.Tensor:
        if not self.fp32 or hidden_TD.dtype == torch.float32:
            return hidden_TD @ weight_VD.T
        if hidden_TD.is_cuda and not torch.version.hip:
            return torch.mm(hidden_TD, weight_VD.T, out_dtype=torch.float32)
        return hidden_TD.float() @ weight_VD.T.float()


def logprobs_from(
    logits_TV: torch.Tensor, targets_T: torch.Tensor, temperature: float
) -> torch.Tensor:
    """For a model that has to make its own logits, since it may cap or scale them."""

    def of_chunk(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -cross_entropy(logits.float() / temperature, targets, reduction="none")

    rows = max(1, _FRUGAL_CHUNK_ELEMENTS // logits_TV.shape[1])
    pairs = zip(logits_TV.split(rows), targets_T.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *pair, use_reentrant=False) for pair in pairs])


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight_VD: torch.Tensor,
        hidden_TD: torch.Tensor,
        targets_T: torch.Tensor,
        head: Head,
    ) -> torch.Tensor:
        ctx.save_for_backward(weight_VD, hidden_TD, targets_T)
        ctx.head, ctx.chunks, logprobs = head, [], []
        count = min(len(targets_T), math.ceil(len(targets_T) * len(weight_VD) / head.chunk))
        pairs = zip(hidden_TD.tensor_split(count), targets_T.tensor_split(count), strict=True)
        for hidden, targets in pairs:
            logits = head.logits(weight_VD, hidden)
            normalizer = head.normalizer(logits, head.scale)
            chosen = logits.gather(1, targets[:, None]).squeeze(1).float()
            logprobs.append(chosen * head.scale - normalizer)
            ctx.chunks.append((None if head.recomputes else logits, normalizer, logprobs[-1]))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream_T: torch.Tensor) -> tuple[Any, ...]:
        weight_VD, hidden_TD, targets_T = ctx.saved_tensors
        head, count = ctx.head, len(ctx.chunks)
        of_weight_VD, of_hidden = torch.zeros_like(weight_VD), []
        chunks = (each.tensor_split(count) for each in (hidden_TD, targets_T, upstream_T))
        for hidden, targets, upstream in zip(*chunks, strict=True):
            logits, normalizer, logprobs = ctx.chunks.pop(0)
            logits = head.logits(weight_VD, hidden) if logits is None else logits
            factors, dtype = -head.scale * upstream, weight_VD.dtype
            of_logits = head.softmax_times(logits, normalizer, factors, head.scale, dtype)
            # At the target it is p - 1, which must not be worked out from a rounded p.
            of_logits.scatter_(1, targets[:, None], (factors * logprobs.expm1()).to(dtype)[:, None])
            of_hidden.append(of_logits @ weight_VD)
            of_weight_VD.addmm_(of_logits.T, hidden)
        return of_weight_VD, torch.cat(of_hidden), None, None


def _normalizer(logits_TV: torch.Tensor, scale: float) -> torch.Tensor:
    return (logits_TV.float() * scale).logsumexp(1)


def _softmax_times(
    logits_TV: torch.Tensor,
    normalizer_T: torch.Tensor,
    factors_T: torch.Tensor,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    probabilities_TV = (logits_TV.float() * scale).sub_(normalizer_T[:, None]).exp_()
    return probabilities_TV.mul_(factors_T[:, None]).to(dtype)

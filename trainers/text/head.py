"""From hidden states to the log-probs of given tokens, a chunk of logits at a time.

With a large vocabulary, autograd's own way holds several float32 copies of all logits.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from ...config.buffers import FRUGAL_LOGITS_CHUNK, LOGITS_CHUNK
from ...data.group import KEPT
from ...models.loading import capped
from ...runtime.device import product_in_fp32
from .batching import MicroBatch, completions_of
from .packing import upload


class Head:
    """Stands in for the output layer, over T tokens, D features and a vocabulary of V. If it
    `recomputes`, the backward pass works the logits out again in place of keeping them."""

    def __init__(
        self, temperature: float, cap: float | None, fp32: bool, recomputes: bool, compiles: bool
    ) -> None:
        self.scale, self.cap, self.fp32, self.recomputes = 1 / temperature, cap, fp32, recomputes
        self.normalizer: Any = _compiled(_normalizer) if compiles else _normalizer
        self.softmax_times: Any = _compiled(_softmax_times) if compiles else _softmax_times
        # Compiled, the float32 intermediates never reach memory.
        self.chunk = LOGITS_CHUNK if compiles and not recomputes else FRUGAL_LOGITS_CHUNK

    def __call__(
        self,
        weight_VD: torch.Tensor,
        hidden_TD: torch.Tensor,
        targets_T: torch.Tensor | None,
        kept_TK: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the targets' log-probs, or all logits if there are no targets. Given the tokens
        that the sampler kept, the log-probs are normalized over those."""
        if targets_T is None:
            dtype = torch.float32 if self.fp32 else hidden_TD.dtype
            return capped(linear(hidden_TD.to(dtype), weight_VD.to(dtype)), self.cap)
        if kept_TK is not None:
            logits_TK = _KeptLogits.apply(weight_VD, hidden_TD, kept_TK.clamp(min=0), self)
            logits_TK = capped(logits_TK, self.cap) * self.scale
            at_targets_T = logits_TK.masked_fill(kept_TK != targets_T[:, None], -math.inf).amax(1)
            return at_targets_T - _over_kept(logits_TK, kept_TK)
        keeps_logits = torch.is_grad_enabled() and not self.recomputes
        return _Logprobs.apply(weight_VD, hidden_TD, targets_T, self, keeps_logits)

    def logits(self, weight_VD: torch.Tensor, hidden_TD: torch.Tensor) -> torch.Tensor:
        return product_in_fp32(hidden_TD, weight_VD.T) if self.fp32 else hidden_TD @ weight_VD.T

    def chunks(self, weight_VD: torch.Tensor, *tensors: torch.Tensor) -> Iterator[Any]:
        """Split tensors with a row for each token, so that the logits of each part fit."""
        tokens = len(tensors[0])
        count = min(tokens, math.ceil(tokens * len(weight_VD) / self.chunk))
        return zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)


def kept_ids(batch: MicroBatch, device: torch.device) -> torch.Tensor | None:
    """Under top-p or top-k, the ids among which each token was sampled, filled up with -1."""
    arrays = [c.extras[KEPT] for c in completions_of(batch) if KEPT in c.extras]
    if not arrays:
        return None
    width = max(array.shape[1] for array in arrays)
    padded = [np.pad(a, ((0, 0), (0, width - a.shape[1])), constant_values=-1) for a in arrays]
    return upload(padded, np.int64, device)


def read_logits(
    logits_TV: torch.Tensor,
    targets_T: torch.Tensor,
    temperature: float,
    ids: dict[str, torch.Tensor] | None = None,
    entropy: bool = False,
    kept_TK: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    """Take log-probs from whole logits. This is slower than `Head`, and serves models that are
    padded, and losses that need more than the targets' log-probs.

    Returns `logprobs`, the log-probs of each of `ids` under its name, and `entropy` if asked.
    Given the tokens that the sampler kept, `logprobs` and the sampler's `top` are normalized over
    those. The entropy and any other ids stay those of the whole vocabulary.
    """
    ids = {"logprobs": targets_T} | (ids or {})
    if kept_TK is not None:
        ids["kept"] = kept_TK.clamp(min=0)

    def read_chunk(logits: torch.Tensor, *places: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logprobs = (logits.float() / temperature).log_softmax(1)
        chosen = [logprobs.gather(1, p.reshape(len(p), -1)).view(p.shape) for p in places]
        return (*chosen, -(logprobs.exp() * logprobs).sum(1)) if entropy else (*chosen,)

    rows = max(1, FRUGAL_LOGITS_CHUNK // logits_TV.shape[1])
    chunks = zip(*(t.split(rows) for t in (logits_TV, *ids.values())), strict=True)
    results = [checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks]
    parts = zip(*results, strict=True)
    found = dict(zip([*ids, "entropy"], map(torch.cat, parts), strict=False))
    if kept_TK is not None:
        mass_T = _over_kept(found.pop("kept"), kept_TK)
        found["logprobs"] = found["logprobs"] - mass_T
        if "top" in found:
            found["top"] = found["top"] - mass_T[:, None]
    return found


class _KeptLogits(torch.autograd.Function):
    """The output layer's logits of K ids for each token, in float32. It keeps no others."""

    @staticmethod
    def forward(
        ctx: Any, weight_VD: torch.Tensor, hidden_TD: torch.Tensor, ids_TK: torch.Tensor, head: Head
    ) -> torch.Tensor:
        ctx.save_for_backward(weight_VD, hidden_TD, ids_TK)
        ctx.head, chunks = head, head.chunks(weight_VD, hidden_TD, ids_TK)
        return torch.cat([head.logits(weight_VD, h).gather(1, ids) for h, ids in chunks]).float()

    @staticmethod
    def backward(ctx: Any, upstream_TK: torch.Tensor) -> tuple[Any, ...]:
        weight_VD, hidden_TD, ids_TK = ctx.saved_tensors
        grad_weight_VD = torch.zeros_like(weight_VD) if ctx.needs_input_grad[0] else None
        grad_hidden = []
        for hidden, ids, upstream in ctx.head.chunks(weight_VD, hidden_TD, ids_TK, upstream_TK):
            grad_logits = weight_VD.new_zeros(len(hidden), len(weight_VD))
            grad_logits.scatter_add_(1, ids, upstream.to(weight_VD.dtype))
            grad_hidden.append(grad_logits @ weight_VD)
            if grad_weight_VD is not None:
                grad_weight_VD.addmm_(grad_logits.T, hidden)
        return grad_weight_VD, torch.cat(grad_hidden), None, None


class _Logprobs(torch.autograd.Function):
    """The output layer and its log-softmax as one operation, with the gradient written out."""

    @staticmethod
    def forward(
        ctx: Any,
        weight_VD: torch.Tensor,
        hidden_TD: torch.Tensor,
        targets_T: torch.Tensor,
        head: Head,
        keeps_logits: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(weight_VD, hidden_TD, targets_T)
        ctx.head, ctx.chunks, logprobs = head, [], []
        for hidden, targets in head.chunks(weight_VD, hidden_TD, targets_T):
            logits = head.logits(weight_VD, hidden)
            normalizer = head.normalizer(logits, head.scale, head.cap)
            chosen = logits.gather(1, targets[:, None]).squeeze(1).float()
            logprobs.append(capped(chosen, head.cap) * head.scale - normalizer)
            ctx.chunks.append((logits if keeps_logits else None, normalizer, chosen, logprobs[-1]))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream_T: torch.Tensor) -> tuple[Any, ...]:
        weight_VD, hidden_TD, targets_T = ctx.saved_tensors
        head = ctx.head
        grad_weight_VD = torch.zeros_like(weight_VD) if ctx.needs_input_grad[0] else None
        grad_hidden = []
        for hidden, targets, upstream in head.chunks(weight_VD, hidden_TD, targets_T, upstream_T):
            logits, normalizer, chosen, logprobs = ctx.chunks.pop(0)
            logits = head.logits(weight_VD, hidden) if logits is None else logits
            factors, dtype = -head.scale * upstream, weight_VD.dtype
            grad_logits = head.softmax_times(
                logits, normalizer, factors, head.scale, head.cap, dtype
            )
            # At the target it is p - 1, which must not be worked out from a rounded p.
            at_targets = _through_cap(factors * logprobs.expm1(), chosen, head.cap).to(dtype)
            grad_logits.scatter_(1, targets[:, None], at_targets[:, None])
            grad_hidden.append(grad_logits @ weight_VD)
            if grad_weight_VD is not None:
                grad_weight_VD.addmm_(grad_logits.T, hidden)
        return grad_weight_VD, torch.cat(grad_hidden), None, None, None


def _over_kept(logits_TK: torch.Tensor, kept_TK: torch.Tensor) -> torch.Tensor:
    """The normalizer of a softmax over the kept tokens."""
    return logits_TK.masked_fill(kept_TK < 0, -math.inf).logsumexp(1)


def _through_cap(gradient: torch.Tensor, logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """The gradient of the logits, given that of the capped ones."""
    return gradient * (1 - torch.tanh(logits.float() / cap).square()) if cap else gradient


def _compiled(function: Any) -> Any:
    """Compiled once for any number of rows, and for just this vocabulary."""
    compiled = torch.compile(function)

    def call(*arguments: Any) -> torch.Tensor:
        for tensor in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments)

    return call


def _normalizer(logits_TV: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    return (capped(logits_TV.float(), cap) * scale).logsumexp(1)


def _softmax_times(
    logits_TV: torch.Tensor,
    normalizer_T: torch.Tensor,
    factors_T: torch.Tensor,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    probabilities_TV = (capped(logits_TV.float(), cap) * scale).sub_(normalizer_T[:, None]).exp_()
    return _through_cap(probabilities_TV.mul_(factors_T[:, None]), logits_TV, cap).to(dtype)

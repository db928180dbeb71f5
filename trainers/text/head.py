"""From hidden states to the log-probs of given tokens, a chunk of logits at a time.

With a large vocabulary, autograd's own way holds several float32 copies of all logits.
"""

import math
from typing import Any

import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from ...config.buffers import FRUGAL_LOGITS_CHUNK, LOGITS_CHUNK
from ...runtime.device import product_in_fp32


class Head:
    def __init__(self, temperature: float, fp32: bool, recomputes: bool, compiles: bool) -> None:
        self.scale, self.fp32, self.recomputes = 1 / temperature, fp32, recomputes
        self.normalizer: Any = torch.compile(_normalizer) if compiles else _normalizer
        self.softmax_times: Any = torch.compile(_softmax_times) if compiles else _softmax_times
        # Compiled, the float32 intermediates never reach memory.
        self.chunk = LOGITS_CHUNK if compiles and not recomputes else FRUGAL_LOGITS_CHUNK

    def __call__(
        self, weight_VD: torch.Tensor, hidden_TD: torch.Tensor, targets_T: torch.Tensor | None
    ) -> torch.Tensor:
        """Without targets, all logits."""
        if targets_T is None:
            dtype = torch.float32 if self.fp32 else hidden_TD.dtype
            return linear(hidden_TD.to(dtype), weight_VD.to(dtype))
        keeps_logits = torch.is_grad_enabled() and not self.recomputes
        return _Logprobs.apply(weight_VD, hidden_TD, targets_T, self, keeps_logits)

    def logits(self, weight_VD: torch.Tensor, hidden_TD: torch.Tensor) -> torch.Tensor:
        return product_in_fp32(hidden_TD, weight_VD.T) if self.fp32 else hidden_TD @ weight_VD.T


def read_logits(
    logits_TV: torch.Tensor,
    targets_T: torch.Tensor,
    temperature: float,
    ids: dict[str, torch.Tensor] | None = None,
    entropy: bool = False,
) -> dict[str, torch.Tensor]:
    """The slower way: for a model that caps or scales its logits, or to learn more of them.

    Gives `logprobs`, those of each of `ids` under its name, and perhaps `entropy`.
    """
    ids = {"logprobs": targets_T} | (ids or {})

    def of_chunk(logits: torch.Tensor, *places: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logprobs = (logits.float() / temperature).log_softmax(1)
        chosen = [
            logprobs.gather(1, each.reshape(len(each), -1)).view(each.shape) for each in places
        ]
        return (*chosen, -(logprobs.exp() * logprobs).sum(1)) if entropy else (*chosen,)

    rows = max(1, FRUGAL_LOGITS_CHUNK // logits_TV.shape[1])
    chunks = zip(*(each.split(rows) for each in (logits_TV, *ids.values())), strict=True)
    parts = zip(
        *(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks), strict=True
    )
    return dict(zip([*ids, "entropy"], map(torch.cat, parts), strict=False))


class _Logprobs(torch.autograd.Function):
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
        count = min(len(targets_T), math.ceil(len(targets_T) * len(weight_VD) / head.chunk))
        pairs = zip(hidden_TD.tensor_split(count), targets_T.tensor_split(count), strict=True)
        for hidden, targets in pairs:
            logits = head.logits(weight_VD, hidden)
            normalizer = head.normalizer(logits, head.scale)
            chosen = logits.gather(1, targets[:, None]).squeeze(1).float()
            logprobs.append(chosen * head.scale - normalizer)
            ctx.chunks.append((logits if keeps_logits else None, normalizer, logprobs[-1]))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, upstream_T: torch.Tensor) -> tuple[Any, ...]:
        weight_VD, hidden_TD, targets_T = ctx.saved_tensors
        head, count = ctx.head, len(ctx.chunks)
        of_weight_VD, of_hidden = (
            torch.zeros_like(weight_VD) if ctx.needs_input_grad[0] else None,
            [],
        )
        chunks = (each.tensor_split(count) for each in (hidden_TD, targets_T, upstream_T))
        for hidden, targets, upstream in zip(*chunks, strict=True):
            logits, normalizer, logprobs = ctx.chunks.pop(0)
            logits = head.logits(weight_VD, hidden) if logits is None else logits
            factors, dtype = -head.scale * upstream, weight_VD.dtype
            of_logits = head.softmax_times(logits, normalizer, factors, head.scale, dtype)
            # At the target it is p - 1, which must not be worked out from a rounded p.
            of_logits.scatter_(1, targets[:, None], (factors * logprobs.expm1()).to(dtype)[:, None])
            of_hidden.append(of_logits @ weight_VD)
            if of_weight_VD is not None:
                of_weight_VD.addmm_(of_logits.T, hidden)
        return of_weight_VD, torch.cat(of_hidden), None, None, None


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

"""Running the policy's MTP head on what the policy's own forward pass has computed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...config.buffers import FRUGAL_LOGITS_CHUNK
from ...config.schema import Config
from ...models.families.mtp import HEAD
from ...models.mtp import last_layer_of_kind
from .batching import MicroBatch
from .packing import upload
from .policy import Network


class Drafter:
    """Compares the head's distribution of each completion token with the policy's.

    All that it takes from the policy is detached, so only the head gets a gradient from it. It runs
    on the policy's own rows, packed or padded: the next token of a prompt's shared part is the same
    for all completions, since each branch begins with the prompt's last token."""

    def __init__(self, policy: Network, config: Config) -> None:
        self._policy, self._decoder = policy, policy.family.decoder(policy.model)
        self._scale = 1 / config.rollout.temperature
        self._compare: Any = torch.compile(_compare, dynamic=True) if policy.compiles else _compare

    @contextmanager
    def watching(self) -> Iterator[dict[str, Any]]:
        """Yields what the policy's pass within this block leaves for `compare`."""
        seen: dict[str, Any] = {}
        decoder, output = self._decoder, self._policy.model.get_output_embeddings()
        attention = decoder.layers[last_layer_of_kind(decoder, "full_attention")]
        hooks = (
            decoder.layers[0].register_forward_pre_hook(
                lambda _, inputs: seen.update(embeddings=inputs[0].detach())
            ),
            attention.register_forward_pre_hook(
                lambda _, inputs, options: seen.update(options=options), with_kwargs=True
            ),
            decoder.register_forward_hook(
                lambda _, inputs, result: seen.update(hidden=result.last_hidden_state.detach())
            ),
            # Under ZeRO-3, the weight is whole only during its module's call.
            output.register_forward_pre_hook(
                lambda module, inputs: seen.update(weight=module.weight.detach())
            ),
        )
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            yield seen

    def compare(self, batch: MicroBatch, seen: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return for each token `draft_kl`, `draft_overlap`, and `is_drafted`. That is 0 for a
        completion's first token, for which the other two mean nothing."""
        following, places = self._policy.places.following, self._policy.places
        head, hidden_BLD = getattr(self._decoder, HEAD), seen["hidden"]
        # A sequence's last place gets a foreign token. It predicts nothing, and nothing follows it.
        states_BLD = head(hidden_BLD, following(seen["embeddings"]), **seen["options"])
        # The head predicts a token one place before the policy does.
        places = replace(places, everywhere_T=(places.everywhere_T - 1).clip(min=0))
        pair = (places.pick(each.flatten(0, 1)) for each in (states_BLD, following(hidden_BLD)))
        compared = _Divergence.apply(*pair, seen["weight"], self._scale, self._compare)
        kl_T, overlap_T = map(places.join, compared)
        follows = [branch.predictors > 0 for tree in batch for branch in tree.branches()]
        is_drafted_T = upload(follows, np.float32, self._policy.device)
        return {"draft_kl": kl_T, "draft_overlap": overlap_T, "is_drafted": is_drafted_T}


class _Divergence(torch.autograd.Function):
    """From the head's and the policy's states to their KL and overlap, a chunk of logits at a time.

    The gradient is worked out at once, so the backward pass needs neither logits nor the weight."""

    @staticmethod
    def forward(
        ctx: Any,
        head_TD: torch.Tensor,
        policy_TD: torch.Tensor,
        weight_VD: torch.Tensor,
        scale: float,
        compare: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Half a chunk of two distributions takes the memory that the plan has for the policy's.
        rows, parts = max(1, FRUGAL_LOGITS_CHUNK // 2 // len(weight_VD)), []
        for head, policy in zip(head_TD.split(rows), policy_TD.split(rows), strict=True):
            kl, overlap, slopes = compare(head @ weight_VD.T, policy @ weight_VD.T, scale)
            parts.append((kl, overlap, slopes @ weight_VD))
        kl_T, overlap_T, slopes_TD = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(slopes_TD)
        ctx.mark_non_differentiable(overlap_T)
        return kl_T, overlap_T

    @staticmethod
    def backward(ctx: Any, upstream_T: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
        (slopes_TD,) = ctx.saved_tensors
        return (slopes_TD * upstream_T[:, None]).to(slopes_TD.dtype), None, None, None, None


def _compare(head_TV: torch.Tensor, policy_TV: torch.Tensor, scale: float) -> tuple[Any, ...]:
    """Return KL(policy || head), the sum of the smaller probabilities, and the KL's gradient."""
    log_q, log_p = ((logits.float() * scale).log_softmax(1) for logits in (head_TV, policy_TV))
    p = log_p.exp()
    kl_T = log_p.sub_(log_q).mul_(p).sum(1)
    excess_TV = log_q.exp_().sub_(p)
    overlap_T = 1 - torch.linalg.vector_norm(excess_TV, 1, dim=1) / 2
    return kl_T, overlap_T, excess_TV.mul_(scale).to(head_TV.dtype)

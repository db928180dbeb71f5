"""Running the policy's MTP head on what the policy's own forward pass has computed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ...config.schema import Config
from ...models.families.mtp import HEAD
from ...models.mtp import last_layer_of_kind
from .batching import MicroBatch
from .head import Head
from .packing import upload
from .policy import Network


class Drafter:
    """Gives the log-prob with which the head would have drafted each completion token.

    All that it takes from the policy is detached, so only the head gets a gradient from it. It runs
    on the policy's own rows, packed or padded: the next token of a prompt's shared part is the same
    for all completions, since each branch begins with the prompt's last token."""

    def __init__(self, policy: Network, config: Config) -> None:
        self._policy, self._decoder = policy, policy.family.decoder(policy.model)
        # It works the logits out again in the backward pass, so it keeps none beside the policy's.
        fp32, cap = config.trainer.fp32_head, policy.family.logit_cap
        self._output = Head(config.rollout.temperature, cap, fp32, True, policy.compiles)

    @contextmanager
    def watching(self) -> Iterator[dict[str, Any]]:
        """Yields what the policy's pass within this block leaves for `logprobs`."""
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

    def logprobs(self, batch: MicroBatch, seen: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return `drafted`, and `is_drafted`: 0 for a completion's first token, and otherwise 1."""
        policy = self._policy
        # A sequence's last place gets a foreign token. It predicts nothing, and nothing follows it.
        following_BLD = seen["embeddings"].roll(-1, 1)
        hidden_BLD = getattr(self._decoder, HEAD)(seen["hidden"], following_BLD, **seen["options"])
        # The head predicts a token one place before the policy does.
        hidden_TD = hidden_BLD.flatten(0, 1)[policy.routing.places_T - 1]
        follows = [branch.predictors > 0 for tree in batch for branch in tree.branches()]
        return {
            "drafted": self._output(seen["weight"], hidden_TD, policy.targets(batch)),
            "is_drafted": upload(follows, np.float32, policy.device),
        }

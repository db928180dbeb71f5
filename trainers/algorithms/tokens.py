"""What a loss sees of one micro-batch: T completion tokens in a row, sample after sample."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..text.batching import MicroBatch, completions_of
from ..text.packing import upload


class Tokens:
    """The public attributes are in docs/methods.md. Each goes to the device when first read."""

    def __init__(self, batch: MicroBatch, device: torch.device) -> None:
        self._completions = completions_of(batch)
        self._device = device
        self.outputs: dict[str, torch.Tensor] = {}
        """The networks' outputs, with gradients."""

    @property
    def logprobs(self) -> torch.Tensor:
        return self.outputs["logprobs"]

    @property
    def entropy(self) -> torch.Tensor:
        return self.outputs["entropy"]

    @cached_property
    def token_ids(self) -> torch.Tensor:
        return upload([c.token_ids for c in self._completions], np.int64, self._device)

    @cached_property
    def sampler_logprobs(self) -> torch.Tensor:
        return self._spread([c.sampler_logprobs for c in self._completions])

    @cached_property
    def proximal_logprobs(self) -> torch.Tensor:
        """The policy's log-probs before the step. With one update, these are the present ones."""
        return self.extra("proximal") if self.has("proximal") else self.logprobs.detach()

    @cached_property
    def reference_logprobs(self) -> torch.Tensor:
        if not self.has("reference"):
            raise AttributeError("there is no reference model unless algorithm.kl is above 0")
        return self.extra("reference")

    @cached_property
    def advantages(self) -> torch.Tensor:
        return self._spread([c.advantage for c in self._completions])

    @cached_property
    def ratios(self) -> torch.Tensor:
        return (self.logprobs - self.proximal_logprobs).exp()

    @cached_property
    def samples(self) -> torch.Tensor:
        return self._spread(list(range(len(self._completions))), np.int64)

    @cached_property
    def lengths(self) -> torch.Tensor:
        return self._spread([len(c.token_ids) for c in self._completions])

    def sample_mean(self, values_T: torch.Tensor) -> torch.Tensor:
        """Give each token the mean over its sample."""
        return self.sums(values_T)[self.samples] / self.lengths

    def sums(self, values_T: torch.Tensor) -> torch.Tensor:
        """Return each sample's sum."""
        return values_T.new_zeros(len(self._completions)).index_add(0, self.samples, values_T)

    def has(self, name: str) -> bool:
        return name in self._completions[0].extras

    def extra(self, name: str) -> torch.Tensor:
        """One of the completions' `extras`: int64 if it holds integers, and otherwise float32."""
        arrays = [c.extras[name] for c in self._completions]
        is_integer = np.issubdtype(arrays[0].dtype, np.integer)
        return upload(arrays, np.int64 if is_integer else np.float32, self._device)

    def weights(self, term: str) -> torch.Tensor | float:
        if not any(term in c.weights for c in self._completions):
            return 1.0
        return self._spread([c.weights.get(term, 1.0) for c in self._completions])

    def _spread(self, values: list[Any], dtype: type = np.float32) -> torch.Tensor:
        """Join a number or an array for each completion into a value for each token."""
        pairs = zip(values, self._completions, strict=True)
        return upload([np.broadcast_to(v, len(c.token_ids)) for v, c in pairs], dtype, self._device)

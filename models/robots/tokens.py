"""Policies that give each element of a chunk as one of N bins, all in one pass."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from ...config.schema import Config
from .base import Batch, RobotPolicy
from .folder import PolicyFolder


class TokenPolicy(RobotPolicy):
    """As in OpenVLA, N edges divide -1 to 1, and what lies on the last edge has a token of its own
    that means the same as the one before."""

    def __init__(self, folder: PolicyFolder, config: Config) -> None:
        super().__init__(folder)
        self._bins = folder.settings["n_action_bins"]
        # An evaluation's is 0, and the likeliest token is the same at any other.
        self._temperature = config.rollout.temperature or 1.0

    @abstractmethod
    def _logits(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """[B, T, A, N] in float32, and the summary of each observation."""

    def _sample(
        self, inputs: Batch, generators: list[np.random.Generator], explores: np.ndarray
    ) -> tuple[Tensor, Batch, Tensor]:
        log_probs = self._log_probs(inputs)[0]
        noise = np.zeros(log_probs.shape, np.float32)
        for row in np.flatnonzero(explores):
            noise[row] = generators[row].gumbel(size=noise.shape[1:])
        tokens = (log_probs + self._sent({"noise": noise})["noise"]).argmax(3)
        centres = (2 * tokens.clamp(max=self._bins - 2) + 1) / (self._bins - 1) - 1
        return centres, {"tokens": tokens}, _chosen(log_probs, tokens)

    def _score(self, inputs: Batch, record: Batch) -> tuple[Tensor, Tensor]:
        log_probs, summary = self._log_probs(inputs)
        return _chosen(log_probs, record["tokens"]), summary

    def _imitate(
        self, inputs: Batch, actions: Tensor, generators: list[np.random.Generator]
    ) -> Tensor:
        tokens = ((actions.clamp(-1, 1) + 1) / 2 * (self._bins - 1)).to(torch.int64)
        return -_chosen(self._logits(inputs)[0].log_softmax(3), tokens)

    def _log_probs(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        logits, summary = self._logits(inputs)
        return (logits / self._temperature).log_softmax(3), summary


def _chosen(log_probs: Tensor, tokens: Tensor) -> Tensor:
    return log_probs.gather(3, tokens[..., None])[..., 0]

"""GRPO, with a capped importance weight for the difference between sampler and trainer."""

import statistics

import torch

from ..config.schema import Algorithm

_EPSILON = 1e-6


def advantages(rewards: list[float]) -> list[float]:
    """Of one group. A lone survivor has nothing to be compared with, and keeps its reward."""
    if len(rewards) == 1:
        return rewards
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)  # exact for equal ones
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


def policy_loss(
    logprobs_T: torch.Tensor,
    sampler_logprobs_T: torch.Tensor,
    advantages_T: torch.Tensor,
    algorithm: Algorithm,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss and the metrics, each summed over tokens."""
    log_weights_T = logprobs_T.detach() - sampler_logprobs_T
    weights_T = log_weights_T.exp().clamp(max=algorithm.max_importance_weight)
    # With one update per batch this ratio is 1, so PPO's clip never binds. Its gradient counts.
    ratios_T = (logprobs_T - logprobs_T.detach()).exp()
    loss = -(weights_T * ratios_T * advantages_T).sum()
    return loss, {
        "logprob_gap": log_weights_T.abs().sum(),
        "capped_share": (weights_T == algorithm.max_importance_weight).sum(),
    }

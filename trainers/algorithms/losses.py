"""The formulas, each from tokens to a loss per token. docs/methods.md has them on paper."""

import math

import torch

from ...config.schema import Algorithm
from .tokens import Tokens

_SMALLEST = 1e-7  # a mass below it is lost in float32's rounding of the sum
LARGEST_LOG = 20.0


def ppo(tokens: Tokens, algorithm: Algorithm) -> tuple[torch.Tensor, torch.Tensor]:
    return clip(tokens.ratios, tokens.advantages, algorithm)


def gspo(tokens: Tokens, algorithm: Algorithm) -> tuple[torch.Tensor, torch.Tensor]:
    """Clip the sequence's ratio. Each token keeps its gradient, so advantages may differ."""
    logprobs = tokens.logprobs
    mean = tokens.sample_mean(logprobs.detach() - tokens.proximal_logprobs)
    return clip((mean + logprobs - logprobs.detach()).exp(), tokens.advantages, algorithm)


def cispo(tokens: Tokens, algorithm: Algorithm) -> tuple[torch.Tensor, torch.Tensor]:
    weights = tokens.ratios.detach().clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    return -weights * tokens.advantages * tokens.logprobs, weights != tokens.ratios


def sapo(tokens: Tokens, algorithm: Algorithm) -> tuple[torch.Tensor, torch.Tensor]:
    positive, negative = algorithm.sapo_temperatures
    heat = torch.where(tokens.advantages > 0, positive, negative)
    gates = 4 / heat * torch.sigmoid(heat * (tokens.ratios - 1))
    return -gates * tokens.advantages, torch.zeros_like(gates, dtype=torch.bool)


POLICY = {"ppo": ppo, "gspo": gspo, "cispo": cispo, "sapo": sapo}
"""By `algorithm.loss`. Each returns the loss of each token, and whether it was clipped there."""


def clip(
    ratios: torch.Tensor, advantages: torch.Tensor, algorithm: Algorithm
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's loss on each ratio, and whether it was clipped."""
    above = ratios.clamp(max=1 + algorithm.clip_high)
    below = ratios.clamp(1 - algorithm.clip_low, algorithm.dual_clip)
    clipped = torch.where(advantages >= 0, above, below)
    return -clipped * advantages, clipped != ratios


def bound(weights: torch.Tensor, algorithm: Algorithm) -> torch.Tensor:
    """Cap or mask each importance weight. Masks that depend on other tokens are applied apart."""
    low, high = algorithm.min_importance_weight, algorithm.max_importance_weight
    if algorithm.correction == "none":
        return torch.ones_like(weights)
    if algorithm.correction == "band":
        return torch.where((low <= weights) & (weights <= high), weights, 0.0)
    return weights if algorithm.correction == "m2po" else weights.clamp(max=high)


def centering(
    logprobs_TK: torch.Tensor, sampler_logprobs_TK: torch.Tensor, algorithm: Algorithm
) -> torch.Tensor:
    """Score centering, from the sampler's K likeliest tokens. The result's gradient is the mean of
    the corrected score under the sampler, whose unseen tail is given the shape of the trainer's."""
    # Neither role gives any probability to a token that top-p or top-k has removed.
    p_TK = logprobs_TK.detach().masked_fill(sampler_logprobs_TK.isneginf(), -math.inf).exp()
    q_TK = sampler_logprobs_TK.exp()
    log_weights_TK = (logprobs_TK.detach() - sampler_logprobs_TK).clamp(max=LARGEST_LOG)
    tails_T = (1 - q_TK.sum(1)).clamp(min=_SMALLEST) / (1 - p_TK.sum(1)).clamp(min=_SMALLEST)
    share_T = tails_T * bound(1 / tails_T, algorithm)
    factors_TK = q_TK * bound(log_weights_TK.exp(), algorithm) - share_T[:, None] * p_TK
    return (factors_TK * logprobs_TK).sum(1)


def kl(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: str) -> torch.Tensor:
    gaps = logprobs - reference_logprobs
    if estimator == "k1":
        # The gap's own gradient has mean zero, whatever the reference. This is the KL's.
        return gaps.detach() * (logprobs - logprobs.detach()).exp()
    if estimator == "k2":
        return gaps.square() / 2
    gaps = gaps.clamp(min=-LARGEST_LOG)
    return (-gaps).expm1() + gaps


def value(
    values: torch.Tensor, earlier: torch.Tensor, returns: torch.Tensor, most: float
) -> torch.Tensor:
    """PPO's clipped loss for the critic. `earlier` has its values from before the step."""
    near = values.clamp(earlier - most, earlier + most)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2


def jsd(
    student_logprobs: torch.Tensor, teacher_logprobs: torch.Tensor, beta: float
) -> torch.Tensor:
    """The generalised Jensen-Shannon divergence over the last dimension's tokens and the rest."""
    student, teacher = _with_tail(student_logprobs), _with_tail(teacher_logprobs)
    if beta in (0, 1):
        return _divergence(student, teacher) if beta else _divergence(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _divergence(teacher, mixture) + (1 - beta) * _divergence(student, mixture)


def _with_tail(logprobs: torch.Tensor) -> torch.Tensor:
    tail = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=_SMALLEST)
    return torch.cat([logprobs, tail.log()], -1)


def _divergence(logprobs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (logprobs.exp() * (logprobs - others)).sum(-1)

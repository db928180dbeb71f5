"""From a micro-batch's tokens to its loss and metrics, each summed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from ...config.errors import Fatal
from ...config.schema import POLICY_LOSSES, Config
from ...runtime.user_code import explain, load_function
from . import losses
from .tokens import Tokens

Terms = dict[str, torch.Tensor]
_LARGEST_LOG = 20.0


class Objective:
    needs_entropy = False

    def __init__(self, config: Config) -> None:
        self.config, self.algorithm = config, config.algorithm

    def wanted_ids(self, tokens: Tokens) -> Terms:
        """Other tokens than the sampled one whose log-probs it needs, by the output's name."""
        return {}

    def __call__(self, tokens: Tokens) -> tuple[Terms, dict[str, Any]]:
        """The named terms of the loss. The metrics' `tokens` is what the others are a sum over."""
        raise NotImplementedError


class Reinforcement(Objective):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        own = {each.label: each.fn for each in self.algorithm.extra_losses}
        own |= {} if self.algorithm.loss in POLICY_LOSSES else {"policy": self.algorithm.loss}
        self._own = {name: _checked(reference) for name, reference in own.items()}
        self.needs_entropy = bool(self.algorithm.entropy or own)

    def wanted_ids(self, tokens: Tokens) -> Terms:
        names = [name for name in ("top_ids", "teacher_ids") if tokens.has(name)]
        return {name.removesuffix("_ids"): tokens.extra(name) for name in names}

    def __call__(self, tokens: Tokens) -> tuple[Terms, dict[str, Any]]:
        algorithm, distill = self.algorithm, self.config.distill
        metrics: Terms = {}
        if tokens.has("teacher"):
            metrics["teacher_kl"] = tokens.proximal_logprobs - tokens.extra("teacher")
            if distill.loss == "reverse_kl":
                tokens.advantages = tokens.advantages - distill.weight * metrics["teacher_kl"]
        terms = {"policy": self._policy(tokens, metrics)}
        if algorithm.kl:
            metrics["kl"] = losses.kl(
                tokens.logprobs, tokens.reference_logprobs, algorithm.kl_estimator
            )
            terms["kl"] = algorithm.kl * metrics["kl"]
        if algorithm.entropy:
            terms["entropy"] = -algorithm.entropy * tokens.entropy
        if "values" in tokens.outputs:
            values, earlier, returns = (
                tokens.outputs["values"],
                *map(tokens.extra, ("values", "returns")),
            )
            terms["value"] = losses.value(values, earlier, returns, self.config.critic.clip)
            metrics["value_mean"] = values
        if tokens.has("teacher_ids"):
            each = losses.jsd(tokens.outputs["teacher"], tokens.extra("teacher_top"), distill.beta)
            terms["distill"] = distill.weight * (each * each.new_tensor(distill.shares)).sum(1)
        for extra in algorithm.extra_losses:
            terms[extra.label] = extra.weight * self._own[extra.label](tokens)
        sums = {name: (term * tokens.weights(name)).sum() for name, term in terms.items()}
        return sums, {"tokens": len(tokens.logprobs), **{n: m.sum() for n, m in metrics.items()}}

    def _policy(self, tokens: Tokens, metrics: Terms) -> torch.Tensor:
        algorithm = self.algorithm
        log_weights = tokens.proximal_logprobs - tokens.sampler_logprobs
        weights = log_weights.clamp(max=_LARGEST_LOG).exp()
        factors = losses.bound(weights, algorithm)
        if algorithm.correction == "sequence":
            factors = factors * (
                tokens.sample_mean(log_weights).abs() <= algorithm.max_sequence_gap
            )
        if tokens.has("mask"):
            factors = factors * tokens.extra("mask")
        if "policy" in self._own:
            loss = factors * self._own["policy"](tokens)
        else:
            loss, metrics["clipped_share"] = getattr(losses, algorithm.loss)(tokens, algorithm)
            loss = factors * loss
        if tokens.has("top_ids"):
            mean = losses.centering(tokens.outputs["top"], tokens.extra("top_logprobs"), algorithm)
            loss = loss + tokens.advantages * (mean - mean.detach())
        metrics |= {
            "logprob_gap": log_weights.abs(),
            "capped_share": (factors < weights) & (factors == algorithm.max_importance_weight),
            "masked_share": factors == 0,
            "importance_weight": weights,
            "squared_weight": weights.square(),
        }
        return loss


class Supervised(Objective):
    def __call__(self, tokens: Tokens) -> tuple[Terms, dict[str, Any]]:
        loss = -(tokens.logprobs * tokens.weights("policy")).sum()
        return {"policy": loss}, {"tokens": len(tokens.logprobs)}


class Preference(Objective):
    """Samples come in pairs, the chosen one first."""

    def __call__(self, tokens: Tokens) -> tuple[Terms, dict[str, Any]]:
        beta = self.algorithm.beta
        if self.algorithm.name == "reward_model":
            scores = tokens.sums(tokens.outputs["values"])
        else:
            scores = tokens.sums(tokens.logprobs - tokens.reference_logprobs)
        if self.algorithm.preference_loss == "ipo":
            means = scores / tokens.sums(torch.ones_like(tokens.logprobs))
            margins = means[::2] - means[1::2]
            loss = (margins - 1 / (2 * beta)).square()
        else:
            margins = (scores[::2] - scores[1::2]) * (beta if self.algorithm.name == "dpo" else 1)
            loss = -logsigmoid(margins)
        metrics = {"tokens": len(loss), "accuracy": (margins > 0).sum(), "margin": margins.sum()}
        return {"policy": loss.sum()}, metrics


def make_objective(config: Config) -> Objective:
    kinds = {"sft": Supervised, "dpo": Preference, "reward_model": Preference}
    return kinds.get(config.algorithm.name, Reinforcement)(config)


def _checked(reference: str) -> Callable[[Tokens], torch.Tensor]:
    function = load_function(reference)

    def loss(tokens: Tokens) -> torch.Tensor:
        try:
            result = function(tokens)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Fatal(f"the loss {reference} failed:\n{explain(error)}") from None
        if getattr(result, "shape", None) != tokens.logprobs.shape or not result.requires_grad:
            raise Fatal(f"the loss {reference} must give a value per token, with a gradient")
        return result

    return loss

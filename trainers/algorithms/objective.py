"""From a micro-batch's tokens to its loss and metrics, each summed."""

from collections.abc import Callable

import torch
from torch.nn.functional import logsigmoid

from ...config.errors import Fatal
from ...config.schema import POLICY_LOSSES, Config
from ...runtime.user_code import explain, load_function
from . import losses
from .tokens import Tokens

Terms = dict[str, torch.Tensor]
LossTerms = tuple[Terms, Terms, int]
"""The loss's named terms and the metrics, all summed over a micro-batch, and then the number of
tokens or pairs, by which the metrics are to be divided."""


class Objective:
    """A method's loss. `make_objective` picks one."""

    needs_entropy = False

    def __init__(self, config: Config) -> None:
        self.config, self.algorithm = config, config.algorithm

    def wanted_ids(self, tokens: Tokens) -> Terms:
        """Return the ids, besides the sampled ones, whose log-probs it needs, by output name."""
        return {}

    def __call__(self, tokens: Tokens) -> LossTerms:
        raise NotImplementedError


class Reinforcement(Objective):
    """A policy gradient with its off-policy correction, and the terms that may be added to it."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        references = {extra.label: extra.fn for extra in self.algorithm.extra_losses}
        if self.algorithm.loss not in POLICY_LOSSES:
            references["policy"] = self.algorithm.loss
        self._user_losses = {name: _checked(reference) for name, reference in references.items()}
        self.needs_entropy = bool(self.algorithm.entropy or references)

    def wanted_ids(self, tokens: Tokens) -> Terms:
        names = [name for name in ("top_ids", "teacher_ids") if tokens.has(name)]
        return {name.removesuffix("_ids"): tokens.extra(name) for name in names}

    def __call__(self, tokens: Tokens) -> LossTerms:
        algorithm, distill = self.algorithm, self.config.distill
        metrics: Terms = {}
        if tokens.has("teacher"):
            metrics["teacher_kl"] = tokens.proximal_logprobs - tokens.extra("teacher")
            if distill.loss == "reverse_kl":
                tokens.advantages = tokens.advantages - distill.weight * metrics["teacher_kl"]
        terms = {"policy": self._policy(tokens, metrics)}
        if algorithm.kl:
            reference = tokens.reference_logprobs
            metrics["kl"] = losses.kl(tokens.logprobs, reference, algorithm.kl_estimator)
            terms["kl"] = algorithm.kl * metrics["kl"]
        if algorithm.entropy:
            terms["entropy"] = -algorithm.entropy * tokens.entropy
        if "values" in tokens.outputs:
            values = tokens.outputs["values"]
            earlier, returns = tokens.extra("values"), tokens.extra("returns")
            terms["value"] = losses.value(values, earlier, returns, self.config.critic.clip)
            metrics["value_mean"] = values
        if tokens.has("teacher_ids"):
            jsd = losses.jsd(tokens.outputs["teacher"], tokens.extra("teacher_top"), distill.beta)
            terms["distill"] = distill.weight * (jsd * jsd.new_tensor(distill.shares)).sum(1)
        for extra in algorithm.extra_losses:
            terms[extra.label] = extra.weight * self._user_losses[extra.label](tokens)
        sums = {name: (term * tokens.weights(name)).sum() for name, term in terms.items()}
        return sums, {name: metric.sum() for name, metric in metrics.items()}, len(tokens.logprobs)

    def _policy(self, tokens: Tokens, metrics: Terms) -> torch.Tensor:
        """Return the policy loss of each token, and add to `metrics`."""
        algorithm = self.algorithm
        log_weights = tokens.proximal_logprobs - tokens.sampler_logprobs
        weights = log_weights.clamp(max=losses.LARGEST_LOG).exp()
        factors = losses.bound(weights, algorithm)
        if algorithm.correction == "sequence":
            gaps = tokens.sample_mean(log_weights).abs()
            factors = factors * (gaps <= algorithm.max_sequence_gap)
        if tokens.has("mask"):
            factors = factors * tokens.extra("mask")
        if "policy" in self._user_losses:
            loss = factors * self._user_losses["policy"](tokens)
        else:
            loss, metrics["clipped_share"] = losses.POLICY[algorithm.loss](tokens, algorithm)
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
    """The cross-entropy of SFT."""

    def __call__(self, tokens: Tokens) -> LossTerms:
        loss = -(tokens.logprobs * tokens.weights("policy")).sum()
        return {"policy": loss}, {}, len(tokens.logprobs)


class Preference(Objective):
    """The loss of DPO, IPO or a reward model. Samples come in pairs, the chosen one first."""

    def __call__(self, tokens: Tokens) -> LossTerms:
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
        metrics = {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
        return {"policy": loss.sum()}, metrics, len(loss)


class WithMtp(Objective):
    """A method's loss, and the MTP head's divergence from the policy at the same tokens."""

    def __init__(self, method: Objective) -> None:
        super().__init__(method.config)
        self._method, self.needs_entropy = method, method.needs_entropy

    def wanted_ids(self, tokens: Tokens) -> Terms:
        return self._method.wanted_ids(tokens)

    def __call__(self, tokens: Tokens) -> LossTerms:
        terms, metrics, count = self._method(tokens)
        kl_T, is_drafted_T = tokens.outputs["draft_kl"], tokens.outputs["is_drafted"]
        loss = (kl_T * is_drafted_T).sum()
        # Only its gradient is added, so that the metric `loss` stays the method's own.
        terms["policy"] = terms["policy"] + (loss - loss.detach())
        weights_T = is_drafted_T * count / is_drafted_T.sum().clamp(min=1)
        metrics["mtp_loss"] = (kl_T * weights_T).sum()
        metrics["mtp_agreement"] = (tokens.outputs["draft_overlap"] * weights_T).sum()
        return terms, metrics, count


def make_objective(config: Config) -> Objective:
    kinds = {"sft": Supervised, "dpo": Preference, "reward_model": Preference}
    method = kinds.get(config.algorithm.name, Reinforcement)(config)
    return WithMtp(method) if config.mtp.train else method


def _checked(reference: str) -> Callable[[Tokens], torch.Tensor]:
    """Load a user's loss, wrapped so that its mistakes end the run with an explanation."""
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

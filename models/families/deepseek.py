"""DeepSeek-V3, and the families that route as it does."""

from typing import Any

from .base import PlainAttention
from .mtp import MtpLayout, deepseek_layout


class SigmoidRouted(PlainAttention):
    """Each expert has a sigmoid of its own, and a bias that only affects which are chosen."""

    router_class = "TopkRouter"

    @property
    def mtp(self) -> MtpLayout | None:
        return deepseek_layout(self.config)

    def expert_shares(self, logits_TE: Any) -> Any:
        scores_TE = logits_TE.float().sigmoid()
        return scores_TE / scores_TE.sum(1, keepdim=True)

    def gates(self, router: Any, logits_TE: Any, chosen_TK: Any) -> Any:
        scores_TK = logits_TE.gather(1, chosen_TK).float().sigmoid()
        if router.norm_topk_prob:
            scores_TK = scores_TK / (scores_TK.sum(1, keepdim=True) + 1e-20)
        return scores_TK * router.routed_scaling_factor

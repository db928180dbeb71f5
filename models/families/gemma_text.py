"""The language models of Gemma 2 and Gemma 4."""

import re
from typing import Any

from .base import PlainAttention


class Gemma2(PlainAttention):
    """Its attention scores are capped."""

    plain_attention = "eager"  # the default leaves the cap out


class Gemma4Text(PlainAttention):
    """Some sizes have experts beside the MLP."""

    router_class = "TextRouter"
    experts_key = "top_k_experts"

    @property
    def unadaptable(self) -> dict[str, str]:
        why = "its output also serves as the values, to which vLLM would not add the adapter's"
        shares = getattr(self.config, "attention_k_eq_v", False)
        kinds = enumerate(self.config.layer_types if shares else ())
        keys = (f"{layer}.self_attn.k_proj" for layer, kind in kinds if kind == "full_attention")
        return super().unadaptable | dict.fromkeys(keys, why)

    def leaves_out(self, name: str, images: bool) -> bool:
        # The files have projections even for the layers that reuse earlier keys and values.
        found = re.search(r"layers\.(\d+)\.self_attn\.[kv]_", name)
        shared = getattr(self.config, "num_kv_shared_layers", 0)
        return bool(found and shared and int(found[1]) >= self.config.num_hidden_layers - shared)

    def expert_shares(self, logits_TE: Any) -> Any:
        return logits_TE  # its router returns them after the softmax

    def gates(self, router: Any, logits_TE: Any, chosen_TK: Any) -> Any:
        shares_TK = logits_TE.gather(1, chosen_TK)
        return shares_TK / shares_TK.sum(1, keepdim=True) * router.per_expert_scale[chosen_TK]

    def mend(self, model: Any) -> None:
        # Its norms raise to the power of -0.5. Compiled for a GPU, the backward pass does that to
        # the zeros that fill a kernel's last block too, and the weights' gradient becomes NaN.
        for module in model.modules():
            if type(module).__name__ == "Gemma4RMSNorm":
                type(module)._norm = _normalized


def _normalized(norm: Any, hidden: Any) -> Any:
    return hidden * (hidden.pow(2).mean(-1, keepdim=True) + norm.eps).rsqrt()

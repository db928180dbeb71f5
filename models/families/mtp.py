"""How each maker publishes a multi-token prediction (MTP) head. `models/mtp.py` builds it."""

from dataclasses import dataclass, field
from typing import Any

HEAD = "mtp"
"""The name of the head's module within the decoder."""
_NEMOTRON_KINDS = {"*": "full_attention", "E": "moe"}


def is_of_head(name: str) -> bool:
    """Whether a parameter or a module of a loaded model is part of its MTP head."""
    return f".{HEAD}." in name


@dataclass(frozen=True)
class MtpLayout:
    """Where a family's files have the parts of `MtpHead`."""

    prefixes: dict[str, str]
    """The beginnings of stored names, each with what it becomes. The first that matches counts."""
    depth: int
    """How many heads the config speaks of, each of which looks one token further."""
    kinds: tuple[str, ...] = ("full_attention",)
    """The head's layers, as `layer_types` would name them."""
    copies: dict[str, str] = field(default_factory=dict)
    """Stored tensors that only repeat others, with the names of those."""
    hides_first_token: bool = False
    """At position 0, the head is given zeros in place of an embedding."""

    def name_in_head(self, stored: str) -> str | None:
        """What the head calls a stored tensor, or None if it is none of the head's own."""
        for prefix, name in self.prefixes.items():
            if stored.startswith(prefix) and stored not in self.copies:
                return name + stored.removeprefix(prefix)
        return None


def qwen_layout(config: Any) -> MtpLayout:
    prefixes = {
        "mtp.pre_fc_norm_embedding.": "embedding_norm.",
        "mtp.pre_fc_norm_hidden.": "hidden_norm.",
        "mtp.fc.": "projection.",
        "mtp.": "",
    }
    return MtpLayout(prefixes, getattr(config, "mtp_num_hidden_layers", 1))


def deepseek_layout(config: Any) -> MtpLayout:
    """DeepSeek and GLM number the head as one more layer."""
    layer = f"model.layers.{config.num_hidden_layers}."
    prefixes = _inputs_in(layer) | {f"{layer}shared_head.norm.": "norm.", layer: "layers.0."}
    copies = {
        f"{layer}embed_tokens.weight": "model.embed_tokens.weight",
        f"{layer}shared_head.head.weight": "lm_head.weight",
    }
    depth = getattr(config, "num_nextn_predict_layers", 0)
    return MtpLayout(prefixes, depth, copies=copies, hides_first_token=True)


def nemotron_layout(config: Any) -> MtpLayout | None:
    """Its head has a layer for each letter of a pattern."""
    pattern = getattr(config, "mtp_hybrid_override_pattern", "*E")
    if not set(pattern) <= set(_NEMOTRON_KINDS):
        return None
    last_norm = f"mtp.layers.{len(pattern) - 1}.final_layernorm."
    prefixes = _inputs_in("mtp.layers.0.") | {last_norm: "norm.", "mtp.": ""}
    kinds = tuple(_NEMOTRON_KINDS[letter] for letter in pattern)
    return MtpLayout(prefixes, getattr(config, "num_nextn_predict_layers", 0), kinds)


def _inputs_in(layer: str) -> dict[str, str]:
    names = {"enorm": "embedding_norm", "hnorm": "hidden_norm", "eh_proj": "projection"}
    return {f"{layer}{stored}.": f"{name}." for stored, name in names.items()}

"""The family seam: what the trainer, the engines and the memory plan ask about an architecture."""

import math
import re
from typing import Any

from .mixers import Mixer, read_mixers, recurrent_mixer
from .mtp import MtpLayout, is_of_head

IS_ROUTER = "it is a router"
_BYPASSED = "vLLM would compute without its adapter"
_READ_DIRECTLY = "Mamba's kernel reads its weight directly, and peft may refuse it"
# Families that have these modules give them the same names.
_UNADAPTABLE = {
    **dict.fromkeys(("gate", "router", "router.proj", "router.layer"), IS_ROUTER),
    **dict.fromkeys(("shared_expert_gate", "fc1_latent_proj", "fc2_latent_proj"), _BYPASSED),
    "kv_b_proj": "vLLM folds its weight into attention, and would decode without its adapter",
    **dict.fromkeys(("mixer.out_proj", "mamba.out_proj"), _READ_DIRECTLY),
}
_SEEING = (
    "visual", "vision_tower", "vision_model", "multi_modal_projector", "embed_vision", "connector",
)  # fmt: skip
_HEARING = ("audio_tower", "embed_audio")
"""The names of towers, and of what joins them to the language model."""


class Family:
    """Any causal language model of transformers. Subclasses override what they know better."""

    has_vision = False
    plain_attention: str | None = None
    """The `attn_implementation` of a model that is not packed. None is transformers' default."""
    router_class = "TopKRouter"
    """transformers' routers share no base class, only the ending of their classes' names."""
    experts_key = "num_experts_per_tok"

    def __init__(self, name: str, config: Any, text: "Family | None") -> None:
        self.name, self.config = name, config
        self.text = text or self
        """The family of the language model, which differs where the config nests one."""

    @property
    def packs(self) -> bool:
        """Whether a batch may be one packed row, with each prompt shared by its completions.

        Otherwise each sequence is a padded row of its own, which is right for any model.
        """
        return False

    @property
    def convolution_width(self) -> int:
        """That of the recurrent layers in a packed model, or 0 if it has none."""
        return 0

    @property
    def logit_cap(self) -> float | None:
        """With a cap, the logits are `cap * tanh(logits / cap)`."""
        return getattr(self.text.config, "final_logit_softcapping", None)

    @property
    def state_tokens(self) -> int:
        """The memory of one sequence's recurrent states in training, in tokens.

        A state is in float32, and a token keeps at least 32 bytes for each feature of each layer.
        """
        config, states = self.text.config, sum(mixer.state for mixer in self.mixers)
        return states and math.ceil(states / (8 * config.hidden_size * config.num_hidden_layers))

    @property
    def feature_tokens(self) -> int:
        """What a vision tower keeps for the backward pass for each feature, in tokens."""
        return 0

    @property
    def experts_per_token(self) -> int:
        """0 for a dense model."""
        return getattr(self.text.config, self.text.experts_key, None) or 0

    @property
    def unadaptable(self) -> dict[str, str]:
        """The ends of the names of linear modules that can have no LoRA adapter, and why."""
        return _UNADAPTABLE if self.text is self else self.text.unadaptable

    def name_in_adapter(self, name: str) -> str:
        """The name for a tensor of an exported adapter, such that peft and vLLM both find it."""
        return name

    @property
    def mixers(self) -> list[Mixer]:
        """Each layer's attention or recurrence, or none if the config names things in its own way.

        It needs transformers' config, since a config.json leaves out the keys at their defaults.
        """
        try:
            return read_mixers(self.text.config, self.text.recurrence)
        except (AttributeError, TypeError):
            return []

    def recurrence(self) -> Mixer:
        """A recurrent layer. Where the family does not say, it is taken for a usual Mamba 2."""
        return recurrent_mixer(max(1, self.config.hidden_size // 32), 1, 128, 64, 4)

    @property
    def mtp(self) -> MtpLayout | None:
        """How the language model's MTP head is published, if it has one that slurmrl can train."""
        return None

    def is_of_mtp(self, name: str) -> bool:
        """Whether a stored tensor is one of those that `mtp.train` trains."""
        return bool((layout := self.text.mtp) and layout.name_in_head(name))

    def leaves_out(self, name: str, images: bool) -> bool:
        """Whether the policy does without this stored tensor, or module, which its export keeps.

        An MTP head is published under `mtp`, or as further layers after the last.
        """
        config, layer = self.text.config, re.match(r"model\.layers\.(\d+)\.", name)
        heads: int = getattr(config, "num_nextn_predict_layers", 0)
        if layer and heads:
            return int(layer[1]) >= config.num_hidden_layers
        return name.startswith("mtp.")

    def parameter_name(self, saved: str) -> str:
        """The parameter that a checkpoint saved under this name."""
        return saved

    def auto_class(self) -> Any:
        """The class of transformers whose `from_pretrained` loads the model for generation."""
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM

    def attention_setting(self, implementation: str) -> Any:
        """The `attn_implementation` that gives the language model, and it alone, this one."""
        return implementation

    def decoder(self, model: Any) -> Any:
        """The language model without its head."""
        return model.base_model

    def routers(self, model: Any) -> list[Any]:
        """The policy's modules that choose experts. Each returns logits, weights and choices."""
        modules = (module for name, module in model.named_modules() if not is_of_head(f".{name}"))
        return [m for m in modules if type(m).__name__.endswith(self.text.router_class)]

    def expert_shares(self, logits_TE: Any) -> Any:
        """How a router would divide each token among all experts, given its logits."""
        return logits_TE.float().softmax(1)

    def gates(self, router: Any, logits_TE: Any, chosen_TK: Any) -> Any:
        """The weights that a router would give these experts, had it chosen them."""
        if getattr(router, "norm_topk_prob", True):
            return logits_TE.gather(1, chosen_TK).float().softmax(1)
        return logits_TE.float().softmax(1).gather(1, chosen_TK)

    def mend(self, model: Any) -> None:
        """Corrects, in a loaded model, where transformers departs from the published one."""

    def pack_recurrences(self, decoder: Any, packed: Any) -> None:
        """Makes the recurrent layers use the trainer's `hybrids.Recurrences` for packed rows."""


class PlainAttention(Family):
    """Tokens meet only in causal attention, which may have a window, sinks or a cap."""

    @property
    def packs(self) -> bool:
        return getattr(self.config, "use_bidirectional_attention", None) in (None, False, "vision")


class WithTower(Family):
    """A language model that is published inside a larger one, beside a vision tower."""

    @property
    def packs(self) -> bool:
        return self.text is not self and self.text.packs

    def leaves_out(self, name: str, images: bool) -> bool:
        module = name.removeprefix("model.").partition(".")[0]
        if module in _HEARING or (module in _SEEING and not images):
            return True
        is_of_text = self.text is not self and module not in _SEEING
        return is_of_text and self.text.leaves_out(name, images)

    def parameter_name(self, saved: str) -> str:
        # Release 1 held Qwen3.5's language model by itself.
        return re.sub(r"^model\.(?=layers|embed_tokens|norm)", "model.language_model.", saved)

    def mend(self, model: Any) -> None:
        if self.text is not self:
            self.text.mend(model)

    def auto_class(self) -> Any:
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText

    def attention_setting(self, implementation: str) -> Any:
        return {"text_config": implementation}

    def decoder(self, model: Any) -> Any:
        return model.get_decoder()

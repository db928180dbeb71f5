"""Where a model's tokens meet: its attention and recurrent layers, read from its config."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid")
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")


@dataclass(frozen=True)
class Mixer:
    """One layer's attention or recurrence. Sizes are in elements, summed over all GPUs."""

    heads: int
    key_heads: int
    """How many different keys those heads use. Latent attention caches one for all."""
    key_width: int
    value_width: int
    window: int | None = None
    """A token sees only this many, itself included."""
    cached_per_token: int = 0
    """Keys and values, or their latent. It is 0 in a layer that reads those of an earlier one."""
    is_recurrent: bool = False
    convolved: int = 0
    """What a recurrent layer's convolution keeps of a sequence's last tokens."""
    passes: int = 2
    """How often a token's key or query is multiplied with a recurrent layer's state."""
    drafts: int = 0
    """How many more states a recurrence keeps, in case a drafted token is rejected."""
    repeats_keys: bool = True
    """Whether vLLM gives several GPUs the same keys, where they outnumber the heads of keys."""

    @property
    def state(self) -> int:
        """What a recurrence keeps of a sequence, whatever its length."""
        return self.heads * self.key_width * self.value_width if self.is_recurrent else 0

    def splits_over(self, gpus: int) -> bool:
        """Whether tensor parallelism can spread this layer over so many GPUs."""
        is_multiple = self.key_heads == 1 if self.is_recurrent else gpus % self.key_heads == 0
        shares_keys = self.repeats_keys and is_multiple
        return self.heads % gpus == 0 and (self.key_heads % gpus == 0 or shares_keys)


def recurrent_mixer(
    heads: int, key_heads: int, key_width: int, value_width: int, taps: int, passes: int = 2
) -> Mixer:
    """A recurrence whose queries, keys and values first pass a convolution of `taps` tokens."""
    convolved = (taps - 1) * (2 * key_heads * key_width + heads * value_width)
    return Mixer(heads, key_heads, key_width, value_width, None, 0, True, convolved, passes)


def with_drafter(mixers: list[Mixer], drafts: int, taps: int = 4) -> list[Mixer]:
    """The layers of a worker that speculates. Its MTP head has one more of full attention."""
    head = next(mixer for mixer in reversed(mixers) if not mixer.is_recurrent)
    return [
        replace(mixer, drafts=drafts, convolved=mixer.convolved * (taps - 1 + drafts) // (taps - 1))
        if mixer.is_recurrent
        else mixer
        for mixer in (*mixers, head)
    ]


def read_mixers(config: Any, recurrence: Callable[[], Mixer]) -> list[Mixer]:
    """Goes by the keys that transformers' configs share. Recurrent layers share none."""
    everywhere = "sliding_attention" if getattr(config, "sliding_window", None) else "attention"
    kinds = getattr(config, "layer_types", None) or [everywhere] * config.num_hidden_layers
    with_own_keys = len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)
    mixers = []
    for index, kind in enumerate(kinds):
        if kind in _RECURRENT:
            mixers.append(recurrence())
        if kind not in _WITHOUT_ATTENTION:
            layer = config.per_layer_config[index]
            window = layer.sliding_window if kind == "sliding_attention" else None
            mixers.append(_attention(layer, window, index < with_own_keys))
    return mixers


def _attention(config: Any, window: int | None, has_own_keys: bool) -> Mixer:
    heads = config.num_attention_heads
    if latent := getattr(config, "kv_lora_rank", None):
        rotated = config.qk_rope_head_dim
        widths = config.qk_nope_head_dim + rotated, config.v_head_dim
        return Mixer(heads, 1, *widths, window, latent + rotated)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    cached = 2 * key_heads * width if has_own_keys else 0
    return Mixer(heads, key_heads, width, width, window, cached)

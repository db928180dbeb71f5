"""The config's side of the Kind seam: which kind of policy a model is, and which keys it reads."""

import os
from typing import NamedTuple, get_args

from .references import split_step
from .schema import PIPELINE_INDEX, Config, Diffusion
from .schema.diffusion import FLOW_METHODS, PIPELINE_ADAPTER
from .schema.method import MethodName


class KindKeys(NamedTuple):
    title: str
    """What messages call such a model."""
    methods: tuple[str, ...]
    own: tuple[str, ...]
    """The keys and sections that no other kind reads."""
    file: str
    """What lies at the top of such a model's folder."""
    reward: str
    """A built-in one, which messages give as an example."""
    updates_in_parts: bool = False
    """Whether a step's backward passes can begin before its whole batch is in."""


def _under(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


_OF_TEXT = (
    "model.images", "environment", "critic", "distill", "mtp", "lora.expert_rank",
    *_under("data", "system_prompt chat_template chat_template_args max_prompt_tokens overlong"),
    *_under("data", "image_args"),
    *_under("algorithm", "baseline advantage loss clip_low clip_high dual_clip sapo_temperatures"),
    *_under("algorithm", "aggregation correction max_importance_weight min_importance_weight"),
    *_under("algorithm", "max_sequence_gap max_second_moment score_centering kl_estimator entropy"),
    *_under("algorithm", "extra_losses replace_flat overlong_buffer mask_truncated"),
    *_under("algorithm", "beta preference_loss"),
    *_under("trainer", "micro_batch_tokens lr_scales freeze router_balance shard_within_node"),
    *_under("trainer", "sequence_parallel tensor_parallel expert_parallel fp32_head"),
    *_under("rollout", "engine tensor_parallel expert_parallel max_new_tokens temperature top_p"),
    *_under("rollout", "top_k router_replay fp8_weights fp8_cache gpu_memory"),
    *_under("eval", "temperature top_p top_k max_new_tokens max_tokens"),
)  # fmt: skip
_ONLY_OF_FLOWS = FLOW_METHODS.keys() - {"sft"}
KINDS = {
    "text": KindKeys(
        "a language model",
        tuple(name for name in get_args(MethodName) if name not in _ONLY_OF_FLOWS),
        _OF_TEXT,
        "config.json",
        "math",
        updates_in_parts=True,
    ),
    "diffusion": KindKeys(
        "a diffusion model", tuple(FLOW_METHODS), ("diffusion",), PIPELINE_INDEX, "ocr"
    ),
}


def kind_of(config: Config) -> str:
    """The kind of `model.path`, which may be a run. A method that only one kind has settles it.
    Where no folder tells either, as for a name on the hub, the `diffusion` section does."""
    folder, _ = split_step(config.model.path)
    if os.path.isabs(folder) and os.path.isdir(folder):
        marks = PIPELINE_INDEX, f"model/{PIPELINE_INDEX}", PIPELINE_ADAPTER
        is_diffusion = any(os.path.isfile(os.path.join(folder, each)) for each in marks)
    else:
        is_diffusion = config.diffusion != Diffusion()
    is_diffusion |= config.algorithm.name in _ONLY_OF_FLOWS
    return "diffusion" if is_diffusion else "text"


def foreign_keys(config: Config) -> list[str]:
    """The keys and sections that the config's kind does not read."""
    return [key for name, kind in KINDS.items() if name != config.model.kind for key in kind.own]

"""The config's side of the Kind seam: which kind of policy a model is, and which keys it reads."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, get_args

from .references import split_step
from .schema import PIPELINE_INDEX, Config, Diffusion, Robot
from .schema.diffusion import FLOW_METHODS, PIPELINE_ADAPTER
from .schema.method import MethodName
from .schema.robot import DATA_SET_INFO, ROBOT_METHODS


class KindKeys(NamedTuple):
    title: str
    """What messages call such a model."""
    methods: tuple[str, ...]
    keys: tuple[str, ...]
    """Those that it reads, of the keys and sections that not all kinds read."""
    set_keys: tuple[str, ...]
    """The same for the keys of a single data set."""
    file: str
    """What lies at the top of such a model's folder."""
    scored_by: tuple[str, str]
    """The key that says how its samples are scored, with a value that messages suggest."""
    is_in: Callable[[Path], bool] = lambda folder: False
    """Whether a folder holds such a model."""
    is_implied: Callable[[Config], bool] = lambda config: False
    """Whether the other keys speak for it, where no folder tells."""
    sampling_batch: str | None = None
    """The key for how many samples a worker makes at once, where its engine leaves that open."""
    some_rows: str = "FILE"
    """A data set, as messages suggest it."""
    updates_in_parts: bool = False
    """Whether a step's backward passes can begin before its whole batch is in."""


def _under(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


def _is_pipeline(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (PIPELINE_INDEX, PIPELINE_ADAPTER))


def _is_robot_policy(folder: Path) -> bool:
    try:
        keys = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):  # the checks of a language model say why
        return False
    # The second marks OpenVLA's own form, whose refusal then says how to convert it.
    return isinstance(keys, dict) and bool(keys.keys() & {"output_features", "norm_stats"})


def _speaks_of_robots(config: Config) -> bool:
    sources = config.data.sources.values()
    paths = [config.model.path, *(source.path for source in sources if source.path)]
    return (
        config.robot != Robot()
        or any(source.tasks for source in sources)
        or any(p.startswith("lerobot/") or os.path.isfile(f"{p}/{DATA_SET_INFO}") for p in paths)
    )


_OF_PROMPTS = (
    "rewards", "reward_service", "eval.rewards", "eval.pass_by", "algorithm.kl", "lora.path",
    "trainer.compile",
    *_under("data", "prompt_key answer_key prompt_template image_key video_key video_args"),
)  # fmt: skip
_OF_PROMPT_SETS = ("prompt_key", "answer_key", "prompt_template")
_OF_POLICY_GRADIENTS = (
    "critic", "rollout.temperature",
    *_under("algorithm", "baseline clip_low clip_high dual_clip replace_flat"),
    *_under("algorithm", "correction max_importance_weight"),
    *_under("trainer", "lr_scales freeze"),
)  # fmt: skip
_OF_TOKENS = (
    "model.images", "environment", "distill", "mtp", "lora.expert_rank", "critic.length_alpha",
    *_under("data", "system_prompt chat_template chat_template_args max_prompt_tokens overlong"),
    *_under("data", "image_args"),
    *_under("algorithm", "advantage loss sapo_temperatures"),
    *_under("algorithm", "aggregation min_importance_weight"),
    *_under("algorithm", "max_sequence_gap max_second_moment score_centering kl_estimator entropy"),
    *_under("algorithm", "extra_losses overlong_buffer mask_truncated"),
    *_under("algorithm", "beta preference_loss"),
    *_under("trainer", "micro_batch_tokens router_balance shard_within_node"),
    *_under("trainer", "sequence_parallel tensor_parallel expert_parallel fp32_head"),
    *_under("rollout", "engine tensor_parallel expert_parallel max_new_tokens top_p"),
    *_under("rollout", "top_k router_replay fp8_weights fp8_cache gpu_memory"),
    *_under("eval", "temperature top_p top_k max_new_tokens max_tokens"),
)  # fmt: skip
_ONLY_OF_FLOWS = FLOW_METHODS.keys() - {"sft"}
KINDS = {
    "text": KindKeys(
        title="a language model",
        methods=tuple(name for name in get_args(MethodName) if name not in _ONLY_OF_FLOWS),
        keys=(*_OF_PROMPTS, *_OF_POLICY_GRADIENTS, *_OF_TOKENS),
        set_keys=(*_OF_PROMPT_SETS, "system_prompt", "max_new_tokens", "environment"),
        file="config.json",
        scored_by=("rewards", "[math]"),
        updates_in_parts=True,
    ),
    "diffusion": KindKeys(
        title="a diffusion model",
        methods=tuple(FLOW_METHODS),
        keys=("diffusion", *_OF_PROMPTS),
        set_keys=_OF_PROMPT_SETS,
        file=PIPELINE_INDEX,
        scored_by=("rewards", "[ocr]"),
        is_in=_is_pipeline,
        is_implied=lambda config: config.diffusion != Diffusion(),
        sampling_batch="diffusion.sampling_batch",
    ),
    "robot": KindKeys(
        title="a robot policy",
        methods=ROBOT_METHODS,
        keys=("robot", *_OF_POLICY_GRADIENTS),
        set_keys=("tasks", "initial_states", "first_state"),
        file="config.json",
        scored_by=("robot.simulator", "metaworld"),
        is_in=_is_robot_policy,
        is_implied=_speaks_of_robots,
        sampling_batch="robot.simulators",
        some_rows="'{tasks: [NAME], initial_states: 50}'",
    ),
}


def kind_of(config: Config) -> str:
    """The kind of `model.path`, which may be a run. A method that only a generator has settles it.
    Where no folder tells either, as for a name on the hub, the other keys do."""
    if config.algorithm.name in _ONLY_OF_FLOWS:
        return "diffusion"
    folder = Path(split_step(config.model.path)[0])
    if folder.is_absolute() and os.path.isdir(folder):
        found = (n for n, kind in KINDS.items() if any(map(kind.is_in, (folder, folder / "model"))))
    else:
        found = (name for name, kind in KINDS.items() if kind.is_implied(config))
    return next(found, "text")


def foreign_keys(config: Config) -> list[str]:
    """The keys and sections that the config's kind does not read, those of its data sets too."""

    def read_by(kind: KindKeys) -> list[str]:
        return [*kind.keys, *(f"{s}.{key}" for s in config.data.sources for key in kind.set_keys)]

    own = set(read_by(KINDS[config.model.kind]))
    return [*dict.fromkeys(k for kind in KINDS.values() for k in read_by(kind) if k not in own)]

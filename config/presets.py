"""Defaults that follow from the method, and the record of all values that the user did not choose.

A run's saved config spells out every value, so that the run keeps them for good. `Config.derived`
says which were defaults. A new run from that file works them out again, perhaps for another method,
model or machine.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .reading.yaml_text import typed
from .schema import Algorithm, Config, Diffusion, Trainer

_SEVERAL = {"minibatches": 4}  # with one update per batch, no clip ever binds
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "replace_flat": True, "overlong_buffer": 0.2, **_SEVERAL},
    "dr_grpo": {"scale": "none", "aggregation": "constant"},
    "rloo": {"baseline": "leave_one_out", "scale": "none", "aggregation": "constant"},
    "reinforce++": {"baseline": "batch", "scale": "batch"},
    "gspo": {
        "loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence", **_SEVERAL,
    },
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, **_SEVERAL},
    "sapo": {"loss": "sapo", "aggregation": "sequence", **_SEVERAL},
    "ppo": {"baseline": "critic", "scale": "batch", **_SEVERAL},
    "distill": {},
    "sft": {},
    "dpo": {},
    "reward_model": {},
    "flow_grpo": {"scale": "batch", "minibatches": 2},
    "nft": {"scale": "batch", "minibatches": 2},
    "ddrl": {"minibatches": 2},
}  # fmt: skip
_FLOW_GRPO = {
    "algorithm.kl": 0.04, "trainer.prompts_per_step": 48, "rollout.group_size": 24,
    "rollout.max_staleness": 0,  # none of these methods has a correction for stale samples
    "diffusion.steps": 10, "diffusion.guidance": 4.5, "diffusion.train_every": 1,
    "diffusion.rewards_apart": False,
}  # fmt: skip
_FLOW_PRESETS: dict[str, dict[str, Any]] = {
    "flow_grpo": _FLOW_GRPO,
    "nft": _FLOW_GRPO | {"algorithm.kl": 1e-4, "diffusion.guidance": 1.0},
    "ddrl": _FLOW_GRPO | {
        "algorithm.kl": 0.0, "rollout.group_size": 8, "diffusion.steps": 20,
        "diffusion.guidance": 1.0, "diffusion.train_every": 2, "diffusion.rewards_apart": True,
    },
}  # fmt: skip
"""The published settings of the diffusion methods, outside `PRESETS`."""
_ROBOT_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"trainer.prompts_per_step": 64, "rollout.group_size": 8, "algorithm.clip_high": 0.28},
    "ppo": {"trainer.prompts_per_step": 512, "rollout.group_size": 1},
}
"""Where a robot policy's settings differ from `PRESETS`."""
_ROBOT_CRITIC = {"critic.gamma": 0.99, "critic.lam": 0.95}
_ROBOT_RATES = {"sft": 2.5e-5, "grpo": 5e-6, "ppo": 5e-6}
_PRESET_KEYS = sorted({name for preset in PRESETS.values() for name in preset})
_RATES = {"sft": 1e-5, "dpo": 5e-7, "reward_model": 5e-6, "distill": 5e-6}
_RATES |= dict.fromkeys(_FLOW_PRESETS, 1e-5)
_ADAPTER_RATES = {"flow_grpo": 3e-4, "nft": 3e-4}
_EPOCHS = {"sft": 2.0, "dpo": 1.0, "reward_model": 1.0}
_ADAPTER_RATE_FACTOR = 10
_LEAST_NEW_TOKENS = 256


def with_defaults(config: Config, given: set[str]) -> Config:
    """Fill in the defaults that follow from the method, and record them in `derived`.

    `given` holds the keys that a profile, the file or an override has set.
    """
    name, trainer = config.algorithm.name, config.trainer
    defaults = _preset_values(name, trainer.prompts_per_step)
    defaults |= _flow_values(name, config.diffusion)
    defaults |= _robot_values(name, config, lambda key: key in given)
    defaults["trainer.lr"] = default_rate(config)
    if trainer.epochs is None and "trainer.steps" not in given:
        defaults["trainer.steps"] = trainer.steps
        # Submission turns the epochs into steps.
        config = config.with_values({"trainer.epochs": _EPOCHS.get(name)})
    defaults["rollout.max_new_tokens"] = _least_new_tokens(config)
    return config.with_derived({key: value for key, value in defaults.items() if key not in given})


def default_rate(config: Config) -> float:
    """The default of `trainer.lr`."""
    rates = _ROBOT_RATES if config.model.kind == "robot" else _RATES
    rate = rates.get(config.algorithm.name, Trainer.lr)
    if config.lora.is_on and config.algorithm.name in _ADAPTER_RATES:
        return _ADAPTER_RATES[config.algorithm.name]
    return float(f"{rate * (_ADAPTER_RATE_FACTOR if config.lora.is_on else 1):g}")


def other_preset(saved: Config, overrides: Sequence[str]) -> list[str]:
    """If overrides name another method for a run, those that replace the old one's defaults."""
    named = [each.partition("=")[2] for each in overrides if each.startswith("algorithm.name=")]
    if not named or named[-1] not in PRESETS:
        return []
    defaults = _preset_values(named[-1], saved.trainer.prompts_per_step)
    defaults |= _FLOW_PRESETS.get(named[-1], {})
    defaults |= _robot_values(named[-1], saved, lambda key: key not in saved.derived)
    return [
        f"{key}={str(value).lower()}"
        for key, value in defaults.items()
        if saved.derived.get(key) == saved.value(key)
    ]


def drop_derived(content: dict[str, Any]) -> None:
    """From the content of a saved config, remove the defaults that the user has not edited."""
    derived = typed(content.pop("derived", None)) or _spelled_out_preset(content)
    for key, value in derived.items() if isinstance(derived, dict) else ():
        *path, name = key.split(".")
        with suppress(LookupError, TypeError, ValueError):  # the user may have removed any part
            values: Any = content
            for part in path:
                values = values[int(part) if isinstance(values, list) else part]
            if typed(values[name]) == value:
                del values[name]


def _flow_values(method: str, own: Diffusion) -> dict[str, Any]:
    if method not in _FLOW_PRESETS:
        return {}
    return _FLOW_PRESETS[method] | {
        "diffusion.noise_level": 0.8 if own.noise == "cps" else 0.7,
        "diffusion.clip": 1e-5 if own.window else 1e-4,
    }


def _robot_values(method: str, config: Config, is_given: Callable[[str], bool]) -> dict[str, Any]:
    if config.model.kind != "robot" or method not in _ROBOT_PRESETS:
        return {}
    most = config.trainer.prompts_per_step if is_given("trainer.prompts_per_step") else math.inf
    values = {
        "rollout.max_staleness": 0,
        "algorithm.minibatches": min(_SEVERAL["minibatches"], most),
    }
    has_critic = config.algorithm.has_critic if is_given("algorithm.baseline") else method == "ppo"
    return values | _ROBOT_PRESETS[method] | (_ROBOT_CRITIC if has_critic else {})


def _least_new_tokens(config: Config) -> int:
    """A first `rollout.max_new_tokens`. Preparing the data raises it, once the model is known."""
    frees = [reward.args.get("free") for reward in config.rewards if reward.fn == "length"]
    least = max([_LEAST_NEW_TOKENS, *(free + 1 for free in frees if isinstance(free, int))])
    return min(least, (config.environment.max_tokens or 2 * least) // 2)


def _preset_values(method: str, prompts_per_step: float = math.inf) -> dict[str, Any]:
    values = vars(Algorithm()) | PRESETS[method]
    values["minibatches"] = min(values["minibatches"], prompts_per_step)
    return {f"algorithm.{name}": values[name] for name in _PRESET_KEYS}


def _spelled_out_preset(content: dict[str, Any]) -> dict[str, Any]:
    """Stand in for `derived` in a saved config without one, which has every key of the presets."""
    algorithm = content.get("algorithm")
    if not isinstance(algorithm, dict) or not algorithm.keys() >= set(_PRESET_KEYS):
        return {}
    return _preset_values(name) if (name := str(algorithm.get("name"))) in PRESETS else {}

"""LeRobot's pre- and postprocessor files, which say how observations and actions are converted."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ...config.errors import BadInput
from ..files import PREPROCESSOR
from ..tensors.headers import read_settings

POSTPROCESSOR = "policy_postprocessor.json"
ACTION, STATE = "action", "observation.state"
RENAME, TOKENIZE = "rename_observations_processor", "tokenizer_processor"
NORMALIZE, UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
_RELATIVE = "relative_actions_processor"
_KNOWN_STEPS = {
    RENAME, TOKENIZE, NORMALIZE, UNNORMALIZE, _RELATIVE, "absolute_actions_processor",
    "to_batch_processor", "device_processor", "smolvla_new_line_processor",
    "pi05_prepare_state_tokenizer_processor_step",
}  # fmt: skip
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}

Statistics = Mapping[str, Mapping[str, Any]]
"""By feature and then by name, as in a data set's meta/stats.json."""


class Scaling(NamedTuple):
    """The map between a feature's own units and the network's."""

    origin: Any = 0.0
    unit: Any = 1.0
    shift: float = 0.0

    def normalize(self, values: np.ndarray) -> np.ndarray:
        return (values - self.origin) / self.unit + self.shift

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values - self.shift) * self.unit + self.origin


class Processor:
    """One of the two files. A step that would change actions in an unknown way is refused."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise BadInput(
                f"{path.parent} has no {path.name}. If it is older than LeRobot 0.4, convert it "
                "with `python -m lerobot.processor.migrate_policy_normalization`."
            )
        self._path = path
        steps = read_settings(path)["steps"]
        self._steps = {step.get("registry_name") or step["class"]: step for step in steps}
        for name in sorted(self._steps.keys() - _KNOWN_STEPS):
            if self.settings(name).get("enabled", True):
                raise BadInput(f"{path} has the step {name!r}, which slurmrl cannot apply")

    def settings(self, step: str) -> dict[str, Any]:
        """They are empty if it has no such step."""
        return self._steps.get(step, {}).get("config") or {}

    def scaling(self, step: str, key: str, kind: str) -> Scaling | None:
        """That of a feature of this kind, such as STATE, or None if its statistics are missing."""
        settings = self.settings(step)
        mode = settings.get("norm_map", {}).get(kind, "IDENTITY")
        chosen = settings.get("normalize_observation_keys")
        if mode == "IDENTITY" or (key != ACTION and chosen is not None and key not in chosen):
            return Scaling()
        stored, eps = self._statistics(step), np.float32(settings.get("eps", 1e-8))
        first, second = (stored.get(f"{key}.{name}") for name in _STATISTICS[mode])
        if first is None or second is None:
            return None
        if mode == "MEAN_STD":
            return Scaling(first, second + eps)
        return Scaling(first, np.where(first == second, eps, second - first) / 2, -1.0)

    def relative_dimensions(self, size: int) -> list[int]:
        """Those of an action that the network gives as differences from the state."""
        if not (settings := self.settings(_RELATIVE)).get("enabled"):
            return []
        names = [str(name).lower() for name in settings.get("action_names") or ()]
        words = [str(word).lower() for word in settings.get("exclude_joints") or () if word]
        absolute = {n for n, name in enumerate(names) if any(word in name for word in words)}
        return sorted(set(range(size)) - absolute)

    def _statistics(self, step: str) -> dict[str, np.ndarray]:
        if not (file := self._steps[step].get("state_file")):
            return {}
        try:
            stored = load_file(self._path.with_name(file))
        except (OSError, SafetensorError) as error:
            raise BadInput(f"{self._path.with_name(file)} cannot be read: {error}") from None
        return {name: values.astype(np.float32) for name, values in stored.items()}


def plain_steps() -> dict[str, list[dict[str, Any]]]:
    """Those of each file, for a policy that only normalises."""
    names = {PREPROCESSOR: [RENAME, "to_batch_processor", NORMALIZE], POSTPROCESSOR: [UNNORMALIZE]}
    return {file: [{"registry_name": name, "config": {}} for name in names[file]] for file in names}


def write_processors(
    folder: Path,
    steps: Mapping[str, list[dict[str, Any]]],
    settings: Mapping[str, Any],
    statistics: Statistics,
) -> None:
    """Writes each file's `steps`, made to normalise the features that a policy's settings list."""
    outputs = settings["output_features"]
    features = {NORMALIZE: settings["input_features"] | outputs, UNNORMALIZE: outputs}
    for file, own in steps.items():
        stem, written = file.removesuffix(".json"), []
        for number, step in enumerate(own):
            if (name := step.get("registry_name")) in features:
                keys = {"features": features[name], "norm_map": settings["normalization_mapping"]}
                state = f"{stem}_step_{number}_{name}.safetensors"
                step = step | {"config": {"eps": 1e-8} | keys, "state_file": state}
                tensors = {
                    f"{key}.{statistic}": np.array(values, np.float32)
                    for key in features[name]
                    for statistic, values in statistics.get(key, {}).items()
                }
                (folder / state).write_bytes(save(tensors))
            written.append(step)
        (folder / file).write_text(json.dumps({"name": stem, "steps": written}, indent=2))

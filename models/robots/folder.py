"""A policy's folder in LeRobot's form: what it sees and does, and which of its tensors train."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ...config.errors import BadInput, suggest
from ...config.references import matches
from ...config.schema import Config
from ..files import PREPROCESSOR, weight_files
from ..tensors.headers import StoredTensor, Weights, stored_tensors, usual_dtype
from ..trained_weights import check_patterns
from .processors import ACTION, NORMALIZE, POSTPROCESSOR, RENAME, UNNORMALIZE, Processor, Scaling

if TYPE_CHECKING:
    from .base import RobotPolicy

CONFIG = "config.json"

Observation = Mapping[str, np.ndarray]
"""Under LeRobot's keys: vectors in float32, and images as uint8 [height, width, 3]."""
Shapes = Mapping[str, Sequence[int]]
"""Those of an observation's arrays, and perhaps of one action."""


class DecisionSize(NamedTuple):
    """What one decision takes, for the memory plan. Activations are counted in elements."""

    kept: int
    """The activations that wait for the backward pass, if no layer is recomputed."""
    passing: int
    """The most that are held at once without a gradient, with the prefix's keys and values."""
    record_bytes: int


class PolicyFolder(ABC):
    """Making one raises BadInput if the policy cannot be trained."""

    defaults: ClassVar[dict[str, Any]] = {}
    """For the settings that are newer than a folder."""
    backbone: ClassVar[tuple[str, ...]] = ()
    """The beginnings of the names of the pretrained network that reads the observation."""
    lora_targets: ClassVar[str] = "(?!)"
    """A pattern for the modules that an adapter goes on by default."""
    steps_key: ClassVar[str | None] = None
    """The setting that holds a flow's number of denoising steps."""
    needs_every_camera: ClassVar[bool] = True

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, self.defaults | settings
        self.type: str = settings["type"]
        self.preprocessor = before = Processor(path / PREPROCESSOR)
        after = Processor(path / POSTPROCESSOR)
        self.renames: dict[str, str] = before.settings(RENAME).get("rename_map") or {}
        """From a simulator's or a data set's keys to the policy's."""
        features = settings["input_features"].items()
        self.cameras = {k: _as_image(f["shape"]) for k, f in features if f["type"] == "VISUAL"}
        """The shape of each image. Any other size is scaled."""
        vectors = {key: each for key, each in features if self._is_state(key, each["type"])}
        found = {key: before.scaling(NORMALIZE, key, each["type"]) for key, each in vectors.items()}
        found[ACTION] = after.scaling(UNNORMALIZE, ACTION, "ACTION")
        self.scalings = {key: scaling or Scaling() for key, scaling in found.items()}
        self.lacks_statistics = [key for key, scaling in found.items() if scaling is None]
        """The features that should be normalised, and cannot be. A base model has such."""
        self.states = {key: self._size(key, each) for key, each in vectors.items()}
        """The size of each vector that it reads."""
        self.action_size = self._size(ACTION, settings["output_features"][ACTION])
        self.chunk = int(self.settings["chunk_size"])
        self.executed_steps = int(self.settings["n_action_steps"])
        """How many of a chunk's actions are taken before the next decision."""
        self.relative_dimensions = before.relative_dimensions(self.action_size)
        modes = before.settings(NORMALIZE).get("norm_map", {})
        self._refuse(
            {
                "it normalises images by statistics": modes.get("VISUAL", "IDENTITY") != "IDENTITY",
                "it sees earlier observations": self.settings.get("n_obs_steps", 1) != 1,
                "it has no input_features": not self.cameras and not self.states,
                "n_action_steps is not within chunk_size": not (
                    0 < self.executed_steps <= self.chunk
                ),
            }
        )

    @abstractmethod
    def build(self, config: Config) -> "RobotPolicy":
        """The network, with weights that are not the folder's."""

    @abstractmethod
    def decision_size(self, config: Config) -> DecisionSize:
        """An estimate, with every camera present."""

    def borrowed_files(self) -> dict[Path, Path]:
        """Fetches those that it needs of other models. Returns each by its place in the folder."""
        return {}

    def changed_settings(self, config: Config) -> dict[str, Any]:
        """Those with which a run acts in place of the folder's own."""
        own = {self.steps_key: config.robot.denoising_steps} if self.steps_key else {}
        own["n_action_steps"] = config.robot.executed_steps
        return {key: value for key, value in own.items() if value}

    def blank_observation(self) -> Observation:
        """One that it accepts, for a pass without data."""
        sources = {own: key for key, own in self.renames.items()}
        blank: dict[str, np.ndarray] = {k: np.zeros(s, np.uint8) for k, s in self.cameras.items()}
        blank |= {key: np.zeros(size, np.float32) for key, size in self.states.items()}
        return {sources.get(key, key): values for key, values in blank.items()}

    def keys_read(self, offered: Sequence[str]) -> list[str]:
        """Those of a simulator's or a data set's keys that it looks at."""
        return [k for k in offered if self.renames.get(k, k) in self.cameras.keys() | self.states]

    def check_shapes(self, shapes: Shapes) -> None:
        """Raises BadInput unless it can act on such observations, and give such actions."""
        own = {self.renames.get(key, key): tuple(shape) for key, shape in shapes.items()}
        missing = [key for key in self.cameras if key not in own]
        if not self.needs_every_camera and len(missing) < len(self.cameras):
            missing = []
        if missing := missing + [key for key in self.states if key not in own]:
            offered = ", ".join(key for key in shapes if key != ACTION)
            raise BadInput(f"the policy reads {', '.join(missing)}, and is given {offered}")
        for key, size in (self.states | {ACTION: self.action_size}).items():
            if own.get(key, (size,)) != (size,):
                raise BadInput(f"{key} has the shape {[*own[key]]}, and the policy's is [{size}]")

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Those that have a part in an action, by the network's names."""
        return self._loaded({tensor.name: tensor for tensor in stored_tensors(self.path)})

    def shape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise BadInput(f"model.path: {self.path} lacks {name}, which a {self.type} has")
        return self.tensors[name].shape

    def describe(self) -> Weights:
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.dtype] += math.prod(tensor.shape)
        total = sum(math.prod(tensor.shape) for tensor in stored_tensors(self.path))
        size = sum(path.stat().st_size for path in weight_files(self.path))
        return Weights(counts.total(), total - counts.total(), usual_dtype(counts), size)

    def adapted_modules(self, config: Config) -> list[str]:
        """Those that get an adapter. Raises BadInput for a target that names none."""
        if not config.lora.is_on:
            return []
        linear = [
            name.removesuffix(".weight")
            for name, tensor in self.tensors.items()
            if len(tensor.shape) == 2 and "embed" not in name
        ]
        targets = config.lora.targets
        for target in targets:
            if not any(matches(target, name) for name in linear):
                advice = suggest(target, {name.rpartition(".")[2] for name in linear})
                raise BadInput(f"lora.targets: {target!r} is no linear module. {advice}")
        if targets:
            return [name for name in linear if any(matches(each, name) for each in targets)]
        if not (usual := [name for name in linear if re.match(self.lora_targets, name)]):
            raise BadInput(f"lora: a {self.type} has no backbone to adapt, and trains whole")
        return usual

    def trained_shapes(self, config: Config) -> dict[str, list[int]]:
        """Those of the parameters that train, but for a value head's."""
        adapted, rank = self.adapted_modules(config), config.lora.rank or 0
        frozen = tuple(f"{module}." for module in adapted)
        frozen += () if config.robot.train_backbone else self.backbone
        shapes = {n: t.shape for n, t in self.tensors.items() if not n.startswith(frozen)}
        for module in adapted:
            outputs, inputs = self.tensors[f"{module}.weight"].shape
            shapes[f"{module}.lora_A.default.weight"] = [rank, inputs]
            shapes[f"{module}.lora_B.default.weight"] = [outputs, rank]
        freeze = config.trainer.freeze
        return {n: s for n, s in shapes.items() if not any(matches(each, n) for each in freeze)}

    def check_trained(self, config: Config) -> None:
        """Raises BadInput if the config names what the policy lacks, or leaves nothing to train."""
        factors = [
            f"{m}.lora_{p}.default.weight" for m in self.adapted_modules(config) for p in "AB"
        ]
        check_patterns(config.trainer, [*self.tensors, *factors])
        if not self.trained_shapes(config):
            raise BadInput("trainer.freeze leaves nothing to train")

    def _size(self, key: str, feature: dict[str, Any]) -> int:
        """A fine-tuned policy often lists its base model's, so its statistics are believed."""
        return int((np.shape(self.scalings[key].origin) or feature["shape"])[-1])

    def _is_state(self, key: str, kind: str) -> bool:
        return kind in ("STATE", "ENV")

    def _loaded(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Leaves out what the network does without, and gives the rest its names."""
        return stored

    def _refuse(self, causes: Mapping[str, object]) -> None:
        for cause in (text for text, applies in causes.items() if applies):
            raise BadInput(f"slurmrl cannot train the {self.type} in {self.path}, since {cause}")


def _as_image(shape: Sequence[int]) -> tuple[int, int, int]:
    """The channels should come first, but a policy may have them last from its data set."""
    height, width = shape[1:] if shape[0] == 3 else shape[:2]
    return height, width, 3


def as_features(shapes: Shapes) -> dict[str, Any]:
    """The two settings that list a policy's inputs and its output."""

    def feature(key: str, shape: Sequence[int]) -> dict[str, Any]:
        if len(shape) == 3:
            return {"type": "VISUAL", "shape": [3, *shape[:2]]}
        kinds = {ACTION: "ACTION", "observation.environment_state": "ENV"}
        return {"type": kinds.get(key, "STATE"), "shape": [*shape]}

    features = {key: feature(key, shape) for key, shape in shapes.items()}
    return {"output_features": {ACTION: features.pop(ACTION)}, "input_features": features}

"""π0.5: PaliGemma, which reads the state as text, and an expert whose norms are told the time."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ....config.schema import Config
from ...tensors.headers import StoredTensor
from .vla import ExpertFolder

if TYPE_CHECKING:
    from ..base import RobotPolicy

_PALIGEMMA = "model.paligemma_with_expert.paligemma"


class Pi05Folder(ExpertFolder):
    defaults: ClassVar[dict[str, Any]] = {
        "max_state_dim": 32,
        "max_action_dim": 32,
        "num_inference_steps": 10,
        "min_period": 4e-3,
        "max_period": 4.0,
    }
    backbone = (_PALIGEMMA,)
    tower_name = f"{_PALIGEMMA}.model.vision_tower"
    decoder_name = f"{_PALIGEMMA}.model.language_model"
    expert_name = "model.paligemma_with_expert.gemma_expert.model"
    lora_targets = decoder_name
    steps_key = "num_inference_steps"

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__(path, settings)
        unusual = ("use_visual_memory", "use_proprioceptive_memory")
        self._refuse({f"it sets {key}": self.settings.get(key) for key in unusual})

    @property
    def image_tokens(self) -> int:
        return self.patches

    def build(self, config: Config) -> "RobotPolicy":
        from ..networks.pi05 import Pi05

        return Pi05(self, config)

    def _loaded(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Those that were converted from openpi, or saved by an older LeRobot, have other names."""

        def renamed(name: str) -> str:
            name = name.replace("vision_tower.vision_model.", "vision_tower.")
            return "model." + name.removeprefix("model.").replace("action_time_mlp", "time_mlp")

        tensors = {renamed(name): tensor for name, tensor in stored.items()}
        if tied := tensors.get(f"{_PALIGEMMA}.lm_head.weight"):  # often the only copy
            tensors.setdefault(f"{self.decoder_name}.embed_tokens.weight", tied)
        return self._without_unused(tensors)

"""OpenVLA-OFT with discrete actions: two towers, and Llama, which names a whole chunk's bins."""

import re
from typing import TYPE_CHECKING, Any, ClassVar

from ....config.schema import Config
from ...tensors.headers import StoredTensor
from ..folder import DecisionSize
from .sizes import StackSize, count_layers
from .vla import VlaFolder

if TYPE_CHECKING:
    from ..base import RobotPolicy

TOWERS = "featurizer", "fused_featurizer"
"""DINOv2 and SigLIP, within `vision_backbone`."""
STATE_PROJECTOR = "proprio_projector"


class OpenVlaFolder(VlaFolder):
    defaults: ClassVar[dict[str, Any]] = {
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "crop_area": 1.0,
    }
    backbone = "vision_backbone", "projector", STATE_PROJECTOR, "language_model.model"
    lora_targets = r"language_model\.model"

    @property
    def decoder(self) -> StackSize:
        return StackSize.of(self, "language_model.model.layers")

    def tower(self, name: str) -> StackSize:
        return StackSize.of_tower(self, f"vision_backbone.{name}.blocks")

    @property
    def patches(self) -> int:
        """Of an image. Each is a token."""
        return self.shape(f"vision_backbone.{TOWERS[0]}.pos_embed")[1]

    def build(self, config: Config) -> "RobotPolicy":
        from ..networks.openvla import OpenVla

        return OpenVla(self, config)

    def decision_size(self, config: Config) -> DecisionSize:
        decoder, towers = self.decoder, [self.tower(name) for name in TOWERS]
        patches, actions = len(self.cameras) * self.patches, self.chunk * self.action_size
        reading = (patches + self.most_tokens + actions) * decoder.activations
        logits = actions * self.shape("language_model.lm_head.weight")[0]
        kept = 2 * logits + (decoder.layers * reading if self._trains(config, self.backbone) else 0)
        if self._trains(config, "vision_backbone"):
            kept += patches * sum(tower.layers * tower.activations for tower in towers)
        return DecisionSize(kept, reading + logits, 8 * actions)

    def _loaded(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """A tower's features are those that go into its last block."""
        unused = []
        for tower in (f"vision_backbone.{name}" for name in TOWERS):
            last = count_layers(stored, f"{tower}.blocks") - 1
            unused.append(rf"{tower}\.(blocks\.{last}|norm|attn_pool)\.")
        return {name: each for name, each in stored.items() if not re.match("|".join(unused), name)}

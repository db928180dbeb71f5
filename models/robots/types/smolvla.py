"""SmolVLA: the first layers of SmolVLM2, and an expert that attends to them and to itself."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ....config.schema import Config
from ...tensors.headers import StoredTensor, read_settings
from ..folder import CONFIG
from .vla import ExpertFolder

if TYPE_CHECKING:
    from ..base import RobotPolicy

BACKBONE_CONFIG = "backbone_config.json"
"""Our copy of the config.json of `vlm_model_name`, for nodes that cannot reach the hub."""
_VLM = "model.vlm_with_expert.vlm.model"


class SmolVlaFolder(ExpertFolder):
    defaults: ClassVar[dict[str, Any]] = {
        "vlm_model_name": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
        "max_state_dim": 32,
        "max_action_dim": 32,
        "num_steps": 10,
        "resize_imgs_with_padding": [512, 512],
        "attention_mode": "cross_attn",
        "self_attn_every_n_layers": 2,
        "num_vlm_layers": 16,
        "num_expert_layers": -1,
        "min_period": 4e-3,
        "max_period": 4.0,
    }
    backbone = _VLM, "model.state_proj"  # the state is a token of the prefix
    tower_name, decoder_name = f"{_VLM}.vision_model", f"{_VLM}.text_model"
    expert_name = "model.vlm_with_expert.lm_expert"
    connector_name = f"{_VLM}.connector"
    lora_targets = rf"{decoder_name}|model\.state_proj"
    steps_key = "num_steps"

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__(path, settings)
        own = self.settings
        unusual = ("adapt_to_pi_aloha", "add_image_special_tokens")
        self._refuse({f"it sets {key}": own.get(key) for key in unusual})
        has_fewer = 0 < own["num_expert_layers"] != own["num_vlm_layers"]
        self._refuse(
            {
                "its expert has fewer layers than its backbone": has_fewer,
                "it does not resize its images": not own["resize_imgs_with_padding"],
            }
        )

    @property
    def backbone_settings(self) -> dict[str, Any]:
        return read_settings(self.path / BACKBONE_CONFIG)

    @property
    def image_tokens(self) -> int:
        merged = self.shape(f"{self.connector_name}.modality_projection.proj.weight")[1]
        return self.patches * self.tower.width // merged

    def build(self, config: Config) -> "RobotPolicy":
        from ..networks.smolvla import SmolVla

        return SmolVla(self, config)

    def borrowed_files(self) -> dict[Path, Path]:
        found = super().borrowed_files()
        if not (self.path / BACKBONE_CONFIG).exists():
            backbone = self._locate(self.settings["vlm_model_name"], "backbone")
            found[Path(BACKBONE_CONFIG)] = backbone / CONFIG
        return found

    def _loaded(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        # A policy that was compiled as it trained may have been saved in its wrapper.
        return self._without_unused({n.replace("._orig_mod", ""): t for n, t in stored.items()})

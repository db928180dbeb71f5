"""What the vision-language-action models share: a tower, a decoder, and a tokenizer."""

import os
import re
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ....config.errors import BadInput
from ....config.schema import Config
from ...files import TOKENIZER, small_files
from ...hub import TOKENIZER_FILES, fetch_model
from ..folder import DecisionSize, PolicyFolder
from ..processors import STATE, TOKENIZE
from .sizes import StackSize, count_layers


class VlaFolder(PolicyFolder):
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__(path, settings)
        # LeRobot masks these out, which is the same as not having them.
        self.cameras = {k: shape for k, shape in self.cameras.items() if ".empty_camera_" not in k}
        self.most_tokens = int(self.preprocessor.settings(TOKENIZE).get("max_length", 512))
        """Of a prompt, which is cut off there."""
        self._refuse({"it has no camera": not self.cameras})

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.path / TOKENIZER, trust_remote_code=False)
        except Exception as error:
            raise BadInput(f"model.path: cannot read {self.path / TOKENIZER}: {error}") from None

    def borrowed_files(self) -> dict[Path, Path]:
        """Only since 0.7 does LeRobot save the tokenizer with a policy."""
        if (self.path / TOKENIZER).is_dir():
            return {}
        name = self.preprocessor.settings(TOKENIZE).get("tokenizer_name") or TOKENIZER
        paths = small_files(self._locate(name, "tokenizer"))
        return {Path(TOKENIZER, path.name): path for path in paths if path.name in TOKENIZER_FILES}

    def _locate(self, name: str, part: str) -> Path:
        """The folder of a model that the policy names, without its weights."""
        if (self.path / name).is_dir():
            return self.path / name
        if os.path.isabs(name) or name == TOKENIZER:
            raise BadInput(f"model.path: its {part} should be in {self.path / name}, which is gone")
        return fetch_model(name.partition("@")[0], f"model.path's {part}", weights=False)

    def _is_state(self, key: str, kind: str) -> bool:
        return key == STATE

    def _trains(self, config: Config, part: str | tuple[str, ...]) -> bool:
        return any(name.startswith(part) for name in self.trained_shapes(config))


class ExpertFolder(VlaFolder):
    """A flow whose expert attends, layer by layer, to the keys and values of a backbone."""

    needs_every_camera = False
    tower_name: ClassVar[str]
    decoder_name: ClassVar[str]
    expert_name: ClassVar[str]

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__(path, settings)
        own = self.settings
        self._refuse(
            {
                f"it does not read {STATE}": STATE not in self.states,
                "its state is wider than max_state_dim": (
                    self.states.get(STATE, 0) > own["max_state_dim"]
                ),
                "its action is wider than max_action_dim": self.action_size > own["max_action_dim"],
            }
        )

    @property
    def tower(self) -> StackSize:
        return StackSize.of_tower(self, f"{self.tower_name}.encoder.layers")

    @property
    def decoder(self) -> StackSize:
        return StackSize.of(self, f"{self.decoder_name}.layers")

    @property
    def expert(self) -> StackSize:
        return StackSize.of(self, f"{self.expert_name}.layers")

    @property
    def patch(self) -> int:
        """The side of one, in pixels."""
        return self.shape(f"{self.tower_name}.embeddings.patch_embedding.weight")[-1]

    @property
    def patches(self) -> int:
        """Of an image of the size that the tower was made for."""
        return self.shape(f"{self.tower_name}.embeddings.position_embedding.weight")[0]

    @property
    @abstractmethod
    def image_tokens(self) -> int:
        """How many an image is to the decoder."""

    def decision_size(self, config: Config) -> DecisionSize:
        tower, decoder, expert = self.tower, self.decoder, self.expert
        patches = len(self.cameras) * self.patches
        prefix = len(self.cameras) * self.image_tokens + self.most_tokens
        seeing, reading = patches * tower.activations, prefix * decoder.activations
        cache = 2 * decoder.layers * prefix * decoder.keys
        kept = expert.layers * self.chunk * expert.activations + 2 * cache
        if self._trains(config, self.backbone):
            kept += decoder.layers * reading
        if self._trains(config, self.tower_name):
            kept += tower.layers * seeing
        passing = 3 * patches * self.patch**2 + max(seeing, reading) + 2 * cache
        width = self.settings["max_action_dim"] + self.action_size
        return DecisionSize(kept, passing, 4 * self.chunk * width)

    def _without_unused(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Of the backbone's last layer, the expert reads only the keys and the values."""
        last = count_layers(tensors, f"{self.decoder_name}.layers") - 1
        after_keys = rf"layers\.{last}\.(self_attn\.[qo]_proj|post_attention_layernorm|mlp)"
        unused = re.compile(rf"{self.decoder_name}\.(norm|{after_keys})\.|.*\.lm_head\.")
        return {name: tensor for name, tensor in tensors.items() if not unused.match(name)}

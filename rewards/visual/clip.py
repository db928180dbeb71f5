"""The `clip` reward: how well an image matches its prompt, by a CLIP-like model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...data.store import Row, prompt_text
from .base import ImageReward, Verdict
from .pretrained import load_pretrained, settings_of

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class DualEncoder:
    """A model that embeds images and texts in one space: CLIP or SigLIP, or one tuned from them."""

    @staticmethod
    def check(path: str, key: str) -> None:
        settings_of(path, key, ("CLIPModel", "SiglipModel"), "a CLIPModel or a SiglipModel")

    def __init__(self, path: str, device: str | None) -> None:
        from transformers import AutoModel

        self._model, self._processor = load_pretrained(AutoModel, path, device)

    def cosines(self, images: "list[Image]", texts: list[str]) -> "Tensor":
        """Return the similarities [image, text]. A text is cut to the model's context."""
        import torch

        # SigLIP pools the last position, and was trained with all of them filled.
        length = self._model.config.text_config.max_position_embeddings
        padded = {"padding": "max_length", "truncation": True, "max_length": length}
        inputs = self._processor(images=images, text=texts, return_tensors="pt", **padded)
        with torch.inference_mode():
            output = self._model(**inputs.to(self._model.device))
        return output.image_embeds @ output.text_embeds.T


@dataclass(kw_only=True)
class Clip(ImageReward):
    """Gives the cosine between the embeddings of the image and of its prompt."""

    path: str
    device: str | None = None

    def check_models(self, key: str) -> bool:
        DualEncoder.check(self.path, f"{key}.path")
        return True

    def start(self, deadline_seconds: float) -> None:
        self._encoder = DualEncoder(self.path, self.device)

    def look(self, images: "list[Image]", rows: list[Row]) -> list[Verdict]:
        prompts = [prompt_text(row.prompt) for row in rows]
        distinct = list(dict.fromkeys(prompts))
        cosines = self._encoder.cosines(images, distinct).tolist()
        return [{"score": cosines[i][distinct.index(prompt)]} for i, prompt in enumerate(prompts)]

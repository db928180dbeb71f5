"""LLaVA, in which an image is a single tile."""

from typing import Any

from .base import VisionLanguage


class Llava(VisionLanguage):
    """The tower returns a list with the features of each image."""

    def processor_class(self) -> Any:
        from transformers.models.llava.processing_llava import LlavaProcessor

        return LlavaProcessor

    def image_features(self, model: Any, pixels: dict[str, Any]) -> Any:
        import torch

        return torch.stack(model.get_image_features(**pixels).pooler_output)

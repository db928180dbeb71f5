"""Idefics3 and SmolVLM, which cut an image into tiles."""

from typing import Any

from .base import VisionLanguage


class Idefics3(VisionLanguage):
    """The tower takes a batch of samples, each with its tiles."""

    def processor_class(self) -> Any:
        from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

        return Idefics3Processor

    def image_features(self, model: Any, pixels: dict[str, Any]) -> Any:
        as_one_sample = {name: tensor[None] for name, tensor in pixels.items()}
        return model.get_image_features(**as_one_sample).pooler_output

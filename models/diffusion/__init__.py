"""The table of diffusion families, and `read_pipeline`, which recognises a diffusers folder.

To add a family, subclass `DiffusionFamily` in a file of `families`, and list its pipeline here.
Only `flow` and `sampler` import torch before a method needs it, so the login node can ask a family
about shapes, and a text run imports nothing of diffusers.
"""

from pathlib import Path

from ...config.errors import BadInput
from .base import Canvas, Conditioning, DiffusionFamily
from .families.cosmos import CosmosPredict
from .families.flux import Flux
from .families.qwen_image import QwenImage
from .families.sana import Sana
from .families.sd3 import StableDiffusion3
from .families.wan import Wan
from .folder import INDEX, PipelineFolder

__all__ = ["Canvas", "Conditioning", "DiffusionFamily", "is_pipeline", "read_pipeline"]

PIPELINES: dict[str, type[DiffusionFamily]] = {
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "SanaPipeline": Sana,
    "QwenImagePipeline": QwenImage,
    "WanPipeline": Wan,
    "WanImageToVideoPipeline": Wan,
    "Cosmos2_5_PredictBasePipeline": CosmosPredict,
}


def is_pipeline(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def read_pipeline(folder: Path) -> DiffusionFamily:
    """The family of the pipeline in a folder. Raises BadInput for one that cannot be trained."""
    parts = PipelineFolder(folder)
    if parts.pipeline not in PIPELINES:
        raise BadInput(
            f"{folder} holds a {parts.pipeline}, which slurmrl cannot train. "
            f"It trains these pipelines: {', '.join(PIPELINES)}."
        )
    return PIPELINES[parts.pipeline](parts)

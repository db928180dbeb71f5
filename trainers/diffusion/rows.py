"""The `PolicyKind` of a diffusion model that learns from the rows of a file, by SFT."""

from ...data.store import Row
from ...models.diffusion.media import Caption, to_learn
from ..uniform import UniformRows
from .methods.sft import Captioned


class DiffusionRows(UniformRows):
    def example(self, row: Row, seed: int) -> Captioned:
        pictures = row.pictures.values()
        caption = Caption.of(row.prompt, pictures, self.config.diffusion.frames)
        return Captioned(caption, to_learn(pictures), seed)

"""A diffusers folder: its index, its parts' configs, and loading one part without the others."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ...config.schema import PIPELINE_INDEX as INDEX
from ..tensors.headers import StoredTensor, read_settings, stored_tensors

_LIBRARIES = ("diffusers", "transformers")


class PipelineFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = read_settings(path / INDEX)
        self.pipeline = str(self.index.get("_class_name", "pipeline without a _class_name"))

    def has(self, part: str) -> bool:
        """The index lists a part that a pipeline does without as `[null, null]`."""
        entry = self.index.get(part)
        return isinstance(entry, list) and len(entry) == 2 and all(entry)

    def require(self, *parts: str) -> None:
        """Raises BadInput unless each of these parts is there, and could be loaded."""
        if not importlib.util.find_spec("diffusers"):
            raise BadInput(
                f"{self.path} needs diffusers, which slurmrl's extra `diffusion` installs"
            )
        for part in parts:
            if not self.has(part) or not (self.path / part).is_dir():
                raise BadInput(f"{self.path} has no {part}, which a {self.pipeline} needs")
            if (library := self.index[part][0]) not in _LIBRARIES:
                raise BadInput(
                    f"{self.path}: {part} comes from {library!r}, and slurmrl loads only the "
                    "classes of diffusers and transformers"
                )

    def config(self, part: str) -> dict[str, Any]:
        """What the part's file says, which lacks the keys that are newer than the file."""
        name = "scheduler_config.json" if part == "scheduler" else "config.json"
        return read_settings(self.path / part / name)

    def tensors(self, part: str) -> list[StoredTensor]:
        """Raises BadInput if a file is cut short."""
        return stored_tensors(self.path / part)

    def build(self, part: str, **changes: Any) -> Any:
        """A network of diffusers without its weights, with `changes` to its config."""
        return self._class(part).from_config(self.config(part) | changes)

    def load(self, part: str, **options: Any) -> Any:
        return self._class(part).from_pretrained(self.path / part, local_files_only=True, **options)

    def load_network(self, part: str, dtype: Any, device: Any) -> Any:
        """Without dropout. The layers that its class keeps in float32 stay so."""
        key = "dtype" if self.index[part][0] == "transformers" else "torch_dtype"
        return self.load(part, **{key: dtype}).to(device).eval()

    def _class(self, part: str) -> Any:
        library, name = self.index[part]
        return getattr(importlib.import_module(library), name)

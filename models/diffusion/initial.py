"""The adapter from which a pipeline's run begins, in diffusers' form or in peft's."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ...config.errors import BadInput
from ...config.schema import Lora
from ..lora.initial import PREFIX, SETTINGS, WEIGHTS, unusual_setting
from .stored import ADAPTED, ADAPTER, ADAPTERS, adapted_modules, linear_modules

if TYPE_CHECKING:
    from torch import Tensor

_FACTOR = re.compile(rf"(?:{re.escape(ADAPTED)}|{re.escape(PREFIX)})(.*\.lora_[AB]\.weight)")
_FUSE = "Load it in diffusers, call fuse_lora, and give the saved pipeline as model.path."


class PipelineLora:
    """A plain LoRA of one rank. Anything else raises BadInput.

    `has_two` says that the policy has two transformers, and so names its tensors after them."""

    def __init__(self, folder: Path, has_two: bool) -> None:
        self._folder = folder
        self._factors: dict[str, tuple[Path, str, float]] = {}
        """By the policy's name for it, each factor's file, its name there, and the file's scale."""
        self._shapes: dict[str, list[int]] = {}
        names = ADAPTERS if not (folder / WEIGHTS).exists() else {"transformer": WEIGHTS}
        for part, name in names.items():
            try:
                if (folder / name).exists():
                    self._read(
                        folder / name, f"{part}." if has_two or part != "transformer" else ""
                    )
            except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
                raise self._refusal(f"cannot be read: {type(error).__name__}: {error}") from None
        if not self._factors:
            raise self._refusal(f"has neither {ADAPTER} nor {WEIGHTS}, or adapts nothing")

    def settings(self, model: Path) -> dict[str, Any]:
        """The keys of the `lora` section that it fixes. Its scale can go into B under any alpha."""
        matrices = linear_modules(model)
        modules = sorted({name.partition(".lora_")[0] for name in self._shapes})
        rank = min(next(iter(self._shapes.values())))
        for module in modules:
            if module not in matrices:
                raise self._refusal(f"is on {module}, which is no linear module of model.path")
            outputs, inputs = matrices[module]
            found = [self._shapes.get(f"{module}.lora_{part}.weight") for part in "AB"]
            if found != (wanted := [[rank, inputs], [outputs, rank]]):
                raise self._refusal(
                    f"has factors of the shapes {found} on {module}, and not {wanted}. If it is "
                    f"for this model, and has several ranks: {_FUSE}"
                )
        endings = sorted({re.sub(r"^.*?\.\d+\.", "", module) for module in modules})
        is_same = sorted(adapted_modules(model, endings)) == modules
        return {"rank": rank, "targets": endings if is_same else modules}

    def tensors(self, scale: float = 1.0) -> dict[str, Tensor]:
        """By the policy's names, float32 factors that have the adapter's effect at this scale."""
        opened = {path: safe_open(path, "pt") for path, _, _ in self._factors.values()}
        found = {}
        for name, (path, stored, own) in self._factors.items():
            factor = opened[path].get_tensor(stored).float()
            found[name] = factor * (own / scale) if ".lora_B." in name else factor
        return found

    def _read(self, path: Path, prefix: str) -> None:
        with safe_open(path, "np") as file:
            if path.name == WEIGHTS:
                settings = json.loads(path.with_name(SETTINGS).read_bytes())
            else:
                saved = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
                settings = {key.removeprefix(ADAPTED): saved[key] for key in saved}
            scale = self._scale(settings)
            for stored in file.keys():  # noqa: SIM118
                if not (found := _FACTOR.fullmatch(stored)):
                    raise self._refusal(f"has {stored}, which is no transformer's factor. {_FUSE}")
                name = prefix + found[1]
                self._factors[name] = path, stored, scale
                self._shapes[name] = file.get_slice(stored).get_shape()

    def _scale(self, settings: dict[str, Any]) -> float:
        """diffusers gives an adapter without settings a scale of 1."""
        if not settings:
            return 1.0
        if name := unusual_setting(settings) or (settings.get("alpha_pattern") and "alpha_pattern"):
            raise self._refusal(f"has set {name}, and only plain LoRA can train here. {_FUSE}")
        rank, alpha = settings["r"], settings["lora_alpha"]
        if not (0 < rank <= Lora.MOST_RANK and 0 < alpha < math.inf):
            raise ValueError(f"r={rank} and lora_alpha={alpha} are out of bounds")
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def _refusal(self, text: str) -> BadInput:
        return BadInput(f"lora.path: the adapter in {self._folder} {text}")

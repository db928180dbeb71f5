"""The adapter from which a run begins: reading one in peft's format, and whether it can serve.

A run's own adapter has one rank on linear modules, one on experts, and one scale. Any plain LoRA
fits into that form without a change of its function: each of its products takes some of the
ranks, and its scale goes into B.
"""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Lora
from ...protocol.weights.manifest import read_header
from .targets import DOWNS, EXPERTS, GATES, UPS, Matrices, is_experts, local_name, why_not

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
SCORE = f"{PREFIX}score.weight"

_MOST_SETTINGS_BYTES = 16 << 20
_MERGE = "Merge it with peft's merge_and_unload, and give that model as model.path."
_FACTOR = re.compile(r"(.*)\.lora_[AB]\.weight")
_OF_ONE_EXPERT = re.compile(rf"(.*\.{EXPERTS})\.(\d+)\.({'|'.join((*GATES, *UPS, *DOWNS))})")
# peft names a variant of LoRA `use_...` or `..._config`. These few only choose first values.
_VARIANT = re.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias")
_HARMLESS = ("use_rslora", "eva_config", "runtime_config")
_LEAVE_MODEL_ALONE = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Product:
    """One pair of factors in the file, and its place in the run's adapter."""

    stem: str
    """The tensors' names without `.lora_A.weight` and `.lora_B.weight`."""
    module: str
    """By its local name."""
    matrix: int
    """1 for experts' down-projection, and otherwise 0."""
    rank: int
    scale: float
    """Relative to that of the run's adapter."""
    expert: int | None = None
    """Older adapters have factors for each expert, and for its gate and up-projection apart."""
    is_last: bool = False
    """It is such an up-projection, which takes the last rows and ranks, and the gate the first."""


def unusual_setting(settings: dict[str, Any]) -> str | None:
    """The name of one of peft's settings that makes an adapter more than plain LoRA."""
    unusual = [n for n in settings if _VARIANT.fullmatch(n) and n not in _HARMLESS]
    refused = {name: bool(settings[name]) for name in unusual} | {
        "peft_type": settings.get("peft_type", "LORA") != "LORA",
        "bias": settings.get("bias", "none") != "none",
        "trainable_token_indices": bool(settings.get("trainable_token_indices")),
        "modules_to_save": any(
            name not in ("score", "classifier") for name in settings.get("modules_to_save") or ()
        ),
        # PiSSA and its like subtract the adapter's first value from the model's weights.
        "init_lora_weights": settings.get("init_lora_weights") not in _LEAVE_MODEL_ALONE,
    }
    return next(filter(refused.get, refused), None)


class InitialAdapter:
    """An adapter's folder. Its errors begin with the config's `key`."""

    def __init__(self, folder: Path, key: str = "lora.path") -> None:
        self.folder, self._key = folder, key
        try:
            with (folder / SETTINGS).open("rb") as file:
                self._settings: dict[str, Any] = json.loads(file.read(_MOST_SETTINGS_BYTES))
            self._check_settings()
            self._shapes = self._read_shapes()
            self._scale = self._rank_and_scale("")[1]
            self.products = self._find_products()
        except FileNotFoundError as error:
            raise self._refusal(f"has no {Path(error.filename).name}") from None
        except (
            OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError,
            RecursionError, re.error,
        ) as error:  # fmt: skip
            raise self._refusal(f"cannot be read: {type(error).__name__}: {error}") from None

    @property
    def base_model(self) -> str:
        if not isinstance(name := self._settings.get("base_model_name_or_path"), str) or not name:
            raise self._refusal("names no model. Give it as lora.path, and that as model.path.")
        return name

    def settings(self, matrices: Matrices, scores: bool) -> Lora:
        """The `lora` section that holds this adapter. Raises BadInput if the model cannot have it.

        `scores` says that the run trains a reward model.
        """
        if SCORE in self._shapes and not scores:
            raise self._refusal("has a scoring head, which only algorithm.name=reward_model trains")
        ranks = Counter[tuple[str, int, int | None]]()
        for product in self.products:
            self._check_fits(product, matrices)
            ranks[product.module, product.matrix, product.expert] += product.rank
        linear = [rank for (name, _, _), rank in ranks.items() if not is_experts(name)]
        of_experts = [rank for (name, _, _), rank in ranks.items() if is_experts(name)]
        rank, expert_rank = max(linear, default=self._settings["r"]), max(of_experts, default=0)
        if rank > Lora.MOST_RANK or expert_rank > Lora.MOST_EXPERT_RANK:
            raise self._refusal(f"has a higher rank than vLLM serves. {_MERGE}")
        modules = sorted({product.module for product in self.products})
        endings = sorted({name.rpartition(".")[2] for name in modules})
        lora = Lora(rank, round(self._scale * rank, 12), modules, expert_rank)
        try:
            matrices.chosen(lora)
        except BadInput as error:
            raise self._refusal(f"cannot serve. {error}. {_MERGE}") from None
        try:
            is_same = sorted(matrices.chosen(short := replace(lora, targets=endings))) == modules
        except BadInput:  # an ending may also stand for a part of the experts
            is_same = False
        return short if is_same else lora

    def _refusal(self, text: str) -> BadInput:
        return BadInput(f"{self._key}: the adapter in {self.folder} {text}")

    def _check_settings(self) -> None:
        if name := unusual_setting(self._settings):
            value = json.dumps(self._settings[name])[:80]
            raise self._refusal(f"has {name}={value}, and only plain LoRA can train here. {_MERGE}")

    def _read_shapes(self) -> dict[str, list[int]]:
        with (path := self.folder / WEIGHTS).open("rb") as file:
            entries = read_header(file)
            end = file.tell() + max(entry["data_offsets"][1] for entry in entries.values())
        if end != path.stat().st_size:
            raise ValueError(f"{WEIGHTS} is cut short")
        return {name: entry["shape"] for name, entry in entries.items()}

    def _rank_and_scale(self, name: str) -> tuple[int, float]:
        """Of a module or a parameter, as peft finds them."""

        def value(patterns: str, default: str) -> Any:
            given = (self._settings.get(patterns) or {}).items()
            matching = (v for pattern, v in given if re.match(rf"(.*\.)?({pattern})$", name))
            return next(matching, self._settings[default])

        rank, alpha = value("rank_pattern", "r"), value("alpha_pattern", "lora_alpha")
        if not (isinstance(rank, int) and rank > 0 and 0 < alpha < math.inf):
            raise ValueError(f"r={rank} and lora_alpha={alpha} must be positive numbers")
        return rank, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _find_products(self) -> list[Product]:
        stems = set()
        for name, shape in self._shapes.items():
            if (found := _FACTOR.fullmatch(name)) and len(shape) == 2:
                stems.add(found[1])
            elif name != SCORE:
                raise self._refusal(f"has {name}, which is no factor of a linear module. {_MERGE}")
        if not stems:
            raise self._refusal("adapts nothing")
        products = [self._product(stem, stems) for stem in sorted(stems)]
        # A file may hold one matrix in both forms, for the sake of different readers.
        whole = {(each.module, each.matrix) for each in products if each.expert is None}
        return [p for p in products if p.expert is None or (p.module, p.matrix) not in whole]

    def _product(self, stem: str, stems: set[str]) -> Product:
        module = parameter = stem.removeprefix(PREFIX).removesuffix(".base_layer")
        is_down, expert, is_last = False, None, False
        if found := _OF_ONE_EXPERT.fullmatch(module):
            module, expert = found[1], int(found[2])
            is_down, is_last = found[3] in DOWNS, found[3] in UPS
        elif is_experts(module):  # peft wraps a second parameter's layer around the first's
            listed = str(self._settings.get("target_parameters"))
            is_outer = not stem.endswith(".base_layer")
            is_down = is_outer and (f"{stem}.base_layer" in stems or "down_proj" in listed)
            up = "gate_up_proj" if "gate_up_proj" in listed else "up_proj"
            parameter += ".down_proj" if is_down else f".{up}"
        rank, scale = self._rank_and_scale(parameter)
        relative = scale / self._scale
        return Product(stem, local_name(module), int(is_down), rank, relative, expert, is_last)

    def _check_fits(self, product: Product, matrices: Matrices) -> None:
        name = product.stem.removeprefix(PREFIX)
        if why := why_not(product.module, matrices.family):
            raise self._refusal(f"is on {name}, which cannot be adapted, since {why}. {_MERGE}")
        if product.module not in matrices.modules:
            raise self._refusal(
                f"is on {name}, which is no linear module of the language model's layers. "
                f"If it is meant for this model: {_MERGE}"
            )
        outputs, inputs = matrices.modules[product.module][product.matrix]
        is_of_all = is_experts(product.module) and product.expert is None
        ranks = product.rank * (matrices.experts if is_of_all else 1)
        allowed = [[[ranks, inputs], [outputs, ranks]]]
        if not is_experts(product.module):  # GPT-2's files have the inputs first
            allowed.append([[ranks, outputs], [inputs, ranks]])
        elif not is_of_all and not product.matrix:
            allowed.append([[ranks, inputs], [outputs // 2, ranks]])
        shapes = [self._shapes.get(f"{product.stem}.lora_{part}.weight") for part in "AB"]
        if shapes not in allowed or (product.expert or 0) >= max(1, matrices.experts):
            raise self._refusal(
                f"does not fit model.path: the factors of {name} have the shapes {shapes}, and "
                f"not {allowed[0]}"
            )

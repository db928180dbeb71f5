"""Giving a checkpoint of OpenVLA or OpenVLA-OFT the files of a policy in LeRobot's form.

Such a checkpoint does not say which cameras it saw, how long its chunks are, or what its robot
makes of its gripper, so whoever converts it must.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config.errors import BadInput
from ...protocol import files
from ..export import write_network
from ..files import PREPROCESSOR, TOKENIZER, small_files
from ..hub import TOKENIZER_FILES
from ..tensors.headers import read_settings, stored_tensors
from .folder import CONFIG, as_features
from .processors import ACTION, STATE, TOKENIZE, plain_steps, write_processors
from .types.openvla import STATE_PROJECTOR

_TOWERS = "dinosiglip-vit-so-224px"
_MOST_TOKENS = 128


def convert_openvla(
    source: Path,
    target: Path,
    cameras: Sequence[str],
    chunk: int = 8,
    statistics: str | None = None,
    crop_area: float = 1.0,
    flips_gripper: bool = False,
) -> None:
    """`statistics` names the data set whose quantiles apply, if the checkpoint has several.

    `flips_gripper` turns its gripper's 0 to 1 into LIBERO's 1 to -1.
    """
    settings = read_settings(source / CONFIG)
    if settings.get("vision_backbone_id") != _TOWERS:
        raise BadInput(f"{source} is no OpenVLA with the vision_backbone_id {_TOWERS}")
    for extra in (*source.glob("action_head--*"), *source.glob("vision_backbone--*")):
        raise BadInput(f"{extra} means continuous actions or FiLM, and only plain tokens can train")
    if target.exists() and any(target.iterdir()):
        raise BadInput(f"{target} is not empty")
    known, projector = _statistics(source, settings, statistics), _state_projector(source)
    ranges = {ACTION: _range(known["action"])}
    if flips_gripper:
        ranges[ACTION][:, -1] = 1 - 2 * ranges[ACTION][:, -1]
    if projector:
        ranges[STATE] = _range(known["proprio"])
    shapes = dict.fromkeys(cameras, (224, 224, 3)) | {k: [r.shape[1]] for k, r in ranges.items()}
    settings |= as_features(shapes) | {
        "type": "openvla_oft",
        "chunk_size": chunk,
        "n_action_steps": chunk,
        "crop_area": crop_area,
        "normalization_mapping": {"STATE": "QUANTILES", "ACTION": "QUANTILES"},
    }
    (target / TOKENIZER).mkdir(parents=True)
    for path in (path for path in small_files(source) if not path.name.endswith(".index.json")):
        files.copy(path, target / path.name)
        if path.name in TOKENIZER_FILES:
            files.copy(path, target / TOKENIZER / path.name)
    (target / CONFIG).write_text(json.dumps(settings, indent=2))
    steps = plain_steps()
    steps[PREPROCESSOR].append({"registry_name": TOKENIZE, "config": {"max_length": _MOST_TOKENS}})
    quantiles = {key: {"q01": low, "q99": high} for key, (low, high) in ranges.items()}
    write_processors(target, steps, settings, quantiles)
    write_network(target / "model.safetensors", _tensors(source, projector))


def _statistics(source: Path, settings: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    """Fine-tuning leaves its own beside those of pretraining, which are in the config."""
    file = source / "dataset_statistics.json"
    known = read_settings(file) if file.exists() else settings.get("norm_stats") or {}
    if name is None and len(known) == 1:
        (name,) = known
    if name is None or name not in known:
        raise BadInput(f"statistics must name one of {source}'s data sets: {', '.join(known)}")
    return known[name]


def _range(statistics: Mapping[str, Any]) -> np.ndarray:
    """[2, size]: what -1 and 1 stand for. A dimension that is masked out is not normalised."""
    quantiles = np.array([statistics["q01"], statistics["q99"]], np.float32)
    return np.where(statistics.get("mask", True), quantiles, np.array([[-1], [1]], np.float32))


def _state_projector(source: Path) -> dict[str, torch.Tensor]:
    if not (found := sorted(source.glob(f"{STATE_PROJECTOR}--*.pt"))):
        return {}
    if len(found) > 1:
        raise BadInput(f"{source} has several files {STATE_PROJECTOR}--*.pt. Keep one.")
    tensors = torch.load(found[0], "cpu", weights_only=True).items()
    return {f"{STATE_PROJECTOR}.{name.removeprefix('module.')}": each for name, each in tensors}


def _tensors(source: Path, added: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    yield from ((tensor.name, tensor.read()) for tensor in stored_tensors(source))
    yield from added.items()

"""What FP8 workers save, and refusing them where they cannot work, before a job is queued."""

import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.errors import BadInput
from ...models.files import weight_files
from ...models.lora.targets import is_experts
from ...models.tensors.fp8 import is_held_in_fp8
from ...protocol.weights.manifest import read_header
from ...rollout.engines.table import ENGINES

if TYPE_CHECKING:
    from .workload import Workload

_WITHOUT_FP8 = re.compile(r"(?<![a-z0-9])((rtx)?a\d{1,4}g?|[pv]100s?|t4|mi\d{3}[ax]?)(?![a-z0-9])")
"""NVIDIA's Pascal, Volta, Turing and Ampere, and AMD's GPUs."""
_KEY_BIAS = re.compile(r"(?!.*(vis(ion|ual)|audio)).*\.k_proj\.bias")
_LARGEST_KEY_BIAS = 64  # beyond it FP8's numbers are 8 apart, and a token's key varies by about 1


def check_fp8(work: "Workload", model: Path) -> None:
    """Raises BadInput, with the key and the cause."""
    config = work.config
    if config.rollout.fp8_weights:
        cause = _against_any(work) or _against_weights(work)
        _refuse("rollout.fp8_weights", cause)
    if config.rollout.fp8_cache:
        _refuse("rollout.fp8_cache", _against_any(work) or _against_cache(work, model))


def fp8_savings(work: "Workload", itemsize: int) -> int:
    """The bytes by which FP8 shrinks a model of that `itemsize`, if the config asks for it."""
    if not work.config.rollout.fp8_weights:
        return 0
    matrices, saved = work.model.matrices, 0
    for name, sides in matrices.modules.items():
        if is_held_in_fp8(name, matrices.family.text.config):
            count = matrices.experts if is_experts(name) else 1
            # In a worker, each row has its scale.
            saved += count * sum(rows * (columns * (itemsize - 1) - 4) for rows, columns in sides)
    return saved


def _refuse(key: str, cause: str | None) -> None:
    if cause:
        raise BadInput(f"{key} {cause}")


def _against_any(work: "Workload") -> str | None:
    config = work.config
    if config.algorithm.is_offline:
        return f"does nothing in {config.algorithm.name}, which has no rollouts"
    if work.engine is not ENGINES["vllm"]:
        return f"needs vLLM on GPUs, and this job's workers would use {work.engine.title}"
    if work.on_gpu and _WITHOUT_FP8.search((gpu := config.cluster.gpu_type or "").lower()):
        return f"needs an NVIDIA GPU from Ada or Hopper on, and cluster.gpu_type is {gpu}"
    if work.itemsize != 2:
        return "needs trainer.dtype=bfloat16"
    if config.algorithm.correction == "none":
        return "needs the importance weights, which algorithm.correction=none turns off"
    return None


def _against_weights(work: "Workload") -> str | None:
    if not work.weights.publishes_whole_model:
        return "cannot be used with lora, whose versions hold no matrices of the model"
    if not fp8_savings(work, work.itemsize):
        return f"knows none of the matrices of a {work.model.matrices.family.name}"
    return None


def _against_cache(work: "Workload", model: Path) -> str | None:
    if getattr(work.model.matrices.family.text.config, "kv_lora_rank", None):
        return "cannot be used with latent attention, whose cache is compressed already"
    size, name = _largest_key_bias(model)
    if size > _LARGEST_KEY_BIAS:
        return (
            f"would spoil this model's attention: {name} reaches {size:.0f}, and 8 bits cannot "
            "tell such keys apart under any scale. rollout.fp8_weights does not have that problem."
        )
    return None


def _largest_key_bias(model: Path) -> tuple[float, str]:
    """The greatest magnitude in any bias of the keys, and that tensor's name."""
    largest = 0.0, ""
    for path in weight_files(model):
        with path.open("rb") as file:
            header, start = read_header(file), file.tell()
            for name in filter(_KEY_BIAS.fullmatch, header):
                first, end = header[name]["data_offsets"]
                file.seek(start + first)
                values = _floats(file.read(end - first), header[name]["dtype"])
                largest = max(largest, (max(map(abs, values)), name))
    return largest


def _floats(data: bytes, dtype: str) -> list[float]:
    if dtype == "BF16":  # the upper half of a float32
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack("<e" if dtype == "F16" else "<f", data)]

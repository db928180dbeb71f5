"""The model that a checkpoint stands for, under the names and in the dtype of its own files."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from ..config import buffers
from ..config.schema import Config
from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..protocol.weights.manifest import read_manifest
from ..protocol.weights.tensors import Tensors, read_file, write_shard
from ..protocol.weights.versions import complete_model, link_model
from . import adapters
from .embedding import auto_class
from .exporting import add_training_settings
from .files import small_files, weight_files

CRITIC = "critic."
_WEIGHT = "weight/"


def read_weights(run: Run, checkpoint: Path | None) -> Iterator[tuple[str, torch.Tensor]]:
    """A file at a time, with any adapter merged. What is not trained comes from the run's model,
    as does all for None."""
    config = run.submissions()[0].config
    scores = config.algorithm.name == "reward_model"
    kind = auto_class(AutoConfig.from_pretrained(run.model), scores)
    # Only for its names: transformers knows how each family's files map to its modules.
    outline = kind.from_pretrained(run.model, device_map="meta")
    trained = _trained(run, checkpoint) if checkpoint else iter(())
    if checkpoint and config.lora.rank:
        trained = _merged(kind.from_pretrained(run.model), config, _adapter(run, checkpoint))
    return _read(run, trained, outline)


def write_model(run: Run, checkpoint: Path | None, folder: Path, merge: bool = False) -> None:
    """In Hugging Face's format; that of a LoRA run in peft's, unless merged."""
    config = run.submissions()[0].config
    if checkpoint and config.lora.rank and not merge:
        for path in small_files(run.model):
            if path.name != "config.json" and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        adapters.write_adapter(folder, _adapter(run, checkpoint), config)
    else:
        _write_whole(run, checkpoint, folder)
    add_training_settings(run, folder)


def write_version(run: Run, name: str, folder: Path) -> None:
    """As `write_model`, from a full version of the weights, which needs only links."""
    link_model(run, name, folder)
    add_training_settings(run, folder)


def _write_whole(run: Run, checkpoint: Path | None, folder: Path) -> None:
    parts = enumerate(_in_files(read_weights(run, checkpoint)))
    written = [write_shard(folder / str(number), tensors) for number, tensors in parts]
    shards = {}
    for number, shard in enumerate(written):
        numbered = f"-{number + 1:05}-of-{len(written):05}" if written[1:] else ""
        shards[name := f"model{numbered}.safetensors"] = shard
        (folder / str(number)).rename(folder / name)
    complete_model(run, folder, shards)


def _trained(run: Run, checkpoint: Path) -> Iterator[Tensors]:
    dtype = getattr(torch, run.facts.stored_dtype)
    for file, shard in read_manifest(checkpoint).shards.items():
        masters = read_file(checkpoint / file, shard, _WEIGHT)
        named = ((name.removeprefix(_WEIGHT), tensor) for name, tensor in masters)
        yield {name: tensor.to(dtype) for name, tensor in named if not name.startswith(CRITIC)}


def _adapter(run: Run, checkpoint: Path) -> Tensors:
    return {adapters.file_name(n): t for part in _trained(run, checkpoint) for n, t in part.items()}


def _merged(model: Any, config: Config, adapter: Tensors) -> Iterator[Tensors]:
    """The weights that it changes. Each sum is made in float32, and rounded once."""
    dtype = model.dtype
    adapters.set_adapter(adapters.add_adapter(model, config.lora), adapter)
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            module.float().merge()
            yield {f"{name}.weight": module.to(dtype).get_base_layer().weight.detach()}
        elif name == "score":
            yield {"score.weight": module.weight.detach()}


def _read(run: Run, parts: Iterator[Tensors], outline: Any) -> Iterator[tuple[str, torch.Tensor]]:
    tied = outline.all_tied_weights_keys
    left: Tensors = {n: t for n, t in outline.state_dict().items() if n not in tied}
    for trained in parts:
        left = {name: tensor for name, tensor in left.items() if name not in trained}
        yield from revert_weight_conversion(outline, trained).items()
    wanted = set(revert_weight_conversion(outline, left))
    for path in weight_files(run.model) if wanted else ():
        with safe_open(path, "pt") as original:
            for stored in sorted(original.keys()):
                # GPT-2's files leave the prefix out.
                for name in wanted & {stored, f"{outline.base_model_prefix}.{stored}"}:
                    wanted.remove(name)
                    yield name, original.get_tensor(stored)
    if wanted:
        raise Damaged(f"{run.model} lacks {len(wanted)} tensors, such as {min(wanted)}")


def _in_files(tensors: Iterator[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    part: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > buffers.SHARD_BYTES:
            yield part
            part.clear()
            size = 0
        part[name], size = tensor, size + tensor.nbytes
    yield part

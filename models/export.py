"""Turning a checkpoint back into the model that came in: every tensor under its published name.

What did not train comes from the run's model. A quantized model is written in bfloat16, unless its
own format is asked for, since rounding to that erases most of a small update.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..config import buffers
from ..protocol import files
from ..protocol.run.directory import Run
from ..protocol.run.parts import is_weights, model_of
from ..protocol.weights.manifest import read_manifest
from ..protocol.weights.tensors import Tensors, read_file, write_shard
from ..protocol.weights.versions import Shards, complete_model, model_settings
from . import adapters
from .card import write_card
from .export_settings import add_training_settings, drop_quantization
from .families import read_family, shows_images
from .loading import as_stored, load_hollow, load_outline
from .tensors.quantized import Quantized, Stored, open_weights
from .trained_weights import CRITIC, EMA, needs_model_to_export, trained_weights

MASTER_WEIGHT = "weight/"
_Named = Iterator[tuple[str, Any]]
"""Published names, each with a tensor or with a `Quantized` weight that has not trained."""


def read_weights(run: Run, checkpoint: Path | None) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields what a worker needs of the model at a checkpoint, with any adapter merged.

    Without a checkpoint, that is the model that the run began with.
    """
    family, config = read_family(run.model), run.first_config()
    images = shows_images(config, run.model)
    source = _FirstModel(run, not checkpoint or needs_model_to_export(run, merge=True))
    return (
        (name, weight[...])
        for name, weight in source.at(checkpoint)
        if not family.leaves_out(name, images) or (config.mtp.train and family.is_of_mtp(name))
    )


def write_model(
    run: Run, checkpoint: Path | None, folder: Path, merge: bool = False, quantized: bool = False
) -> None:
    """Exports what a checkpoint has trained. With `merge` that is always a whole model, and with
    `quantized` it is one in the format of its source."""
    trained_weights(run.first_config()).export(run, checkpoint, folder, merge, quantized)
    write_card(run, checkpoint, folder)


def write_version(run: Run, name: str, checkpoint: Path, folder: Path) -> Shards:
    """Exports a full version by links to its files, and writes only the tensors that it lacks.

    The `checkpoint` of the same step tells the model card how the run got there.
    """
    version, source = run.weights / name, _FirstModel(run, run.facts.unloaded_parameters > 0)
    shards = read_manifest(version).shards
    file_of = {tensor: file for file, shard in shards.items() for tensor in shard["tensors"]}

    def read(name: str) -> torch.Tensor:
        return dict(read_file(version / file_of[name], shards[file_of[name]], name))[name]

    for number, file in enumerate(shards):
        files.link_or_copy(version / file, folder / str(number))
    rest = ((name, weight[...]) for name, weight in source.rest(set(file_of), read))
    written = _write_shards(run, folder, rest, [*shards.values()])
    drop_quantization(folder)
    add_training_settings(run, folder)
    write_card(run, checkpoint, folder)
    return written


def write_whole_model(
    run: Run, checkpoint: Path | None, folder: Path, quantized: bool = False
) -> None:
    """Writes a model in Hugging Face's format."""
    source = _FirstModel(run, quantized or not checkpoint or needs_model_to_export(run, merge=True))
    if quantized:
        _write_shards(run, folder, source.as_published(source.at(checkpoint)), [])
    else:
        _write_shards(run, folder, ((name, t[...]) for name, t in source.at(checkpoint)), [])
        drop_quantization(folder)


def write_peft_adapter(run: Run, checkpoint: Path, folder: Path) -> None:
    """Writes an adapter in peft's format, with the model's tokenizer beside it."""
    for path in model_settings(run):
        if path.name != "config.json" and not path.name.endswith(".index.json"):
            files.copy(path, folder / path.name)
    tensors = adapters.with_file_names(_saved(run, checkpoint, {}))
    config = run.first_config()
    if any(parent.relation == "stage" for parent in run.parents()):  # peft cannot load a run
        config = config.with_values({"model.path": str(run.model)})
    adapters.write_adapter(folder, tensors, config, read_family(run.model))


class _FirstModel:
    """The model that the run began with. Unless it `is_needed`, its weights may be lost."""

    def __init__(self, run: Run, is_needed: bool) -> None:
        self._run, model = run, model_of(run)
        self._config = run.with_frozen_adapter(run.first_config())
        self._scores = self._config.algorithm.name == "reward_model"
        model.require(unless=lambda path: is_weights(path) and not is_needed)
        is_lost = not is_needed and model.find_damage()
        self._stored: Stored = {} if is_lost else open_weights(run.model)
        mtp = read_family(run.model).text.mtp if self._config.mtp.train else None
        self._outline = outline = load_outline(run.model, self._stored, self._scores, bool(mtp))
        names = outline.layout.stored_names
        self._repeats = {
            copy: original
            for tied, name in outline.all_tied_weights_keys.items()
            for copy in names(tied)
            for original in names(name) or [name]
        } | (mtp.copies if mtp else {})
        """Some files repeat the embeddings as the output layer, or both within an MTP head."""

    def at(self, checkpoint: Path | None) -> _Named:
        """The tensors that a checkpoint has trained, and then the rest."""
        written, repeated = set[str](), Tensors()
        for part in self._trained(checkpoint):
            tensors = as_stored(self._outline, part)
            written.update(tensors, *map(self._outline.layout.stored_names, part))
            repeated |= {name: tensors[name] for name in self._repeats.values() if name in tensors}
            yield from tensors.items()
        yield from self.rest(written, repeated.__getitem__)

    def rest(self, written: set[str], read: Callable[[str], torch.Tensor]) -> _Named:
        """The source's tensors besides those that are `written`, which `read` can get back."""
        layout = self._outline.layout
        if not self._stored and any({*layout.stored_names(n)} - written for n in layout.names()):
            model_of(self._run).require()  # it has buffers, which no checkpoint holds
        for name, weight in self._stored.items():
            is_replaced = self._scores and name.endswith(("lm_head.weight", "embed_out.weight"))
            if name in written or is_replaced:
                continue
            original = self._repeats.get(name, name)
            yield name, read(original) if original in written else weight

    def as_published(self, weights: _Named) -> _Named:
        """Quantizes those weights that the source has quantized."""
        for name, weight in weights:
            source = self._stored.get(name)
            if not isinstance(source, Quantized):
                yield name, weight
            elif weight is source:
                yield from source.as_published().items()
            else:
                yield from source.quantize(weight).items()

    def _trained(self, checkpoint: Path | None) -> Iterator[Tensors]:
        run, weights = self._run, trained_weights(self._config)
        load = partial(load_hollow, run.model, self._stored, run.facts.stored_dtype, self._scores)
        if not checkpoint:
            return weights.initial(load)
        return weights.merged(_saved(run, checkpoint, self._outline.layout.other_dtypes), load)


def _saved(run: Run, checkpoint: Path, dtypes: dict[str, torch.dtype]) -> Iterator[Tensors]:
    """The policy's master weights in each file of a checkpoint.

    They are rounded to the model's dtype, but for those that have `dtypes` of their own.
    """
    usual, family = getattr(torch, run.facts.stored_dtype), read_family(run.model)
    for file, shard in read_manifest(checkpoint).shards.items():
        masters = read_file(checkpoint / file, shard, MASTER_WEIGHT)
        named = ((family.parameter_name(n.removeprefix(MASTER_WEIGHT)), t) for n, t in masters)
        yield {n: t.to(dtypes.get(n, usual)) for n, t in named if not n.startswith(CRITIC)}


def _write_shards(run: Run, folder: Path, tensors: _Named, linked: list[dict[str, Any]]) -> Shards:
    """Completes a folder that has the `linked` shards under their numbers, counted from 0."""
    parts = enumerate(in_shards(tensors), len(linked))
    written = linked + [write_shard(folder / str(number), part) for number, part in parts]
    # A shard's name holds the number of shards, which is known only once all are written.
    shards = {}
    for number, shard in enumerate(written):
        numbered = f"-{number + 1:05}-of-{len(written):05}" if len(written) > 1 else ""
        shards[name := f"model{numbered}.safetensors"] = shard
        files.rename(folder / str(number), folder / name)
    complete_model(run, folder, shards)
    return shards


def read_masters(checkpoint: Path) -> _Named:
    """The weights that trained, or their EMA if the checkpoint has one."""
    for file, shard in read_manifest(checkpoint).shards.items():
        has_ema = any(name.startswith(f"{EMA}/") for name in shard["tensors"])
        prefix = f"{EMA}/" if has_ema else MASTER_WEIGHT
        for name, tensor in read_file(checkpoint / file, shard, prefix):
            yield name.removeprefix(prefix), tensor


def write_network(file: Path, tensors: _Named) -> None:
    """Writes this file, or if the tensors are too many, its numbered shards and their index."""
    folder, places = file.parent, dict[str, str]()
    shards = [write_shard(folder / str(n), part) for n, part in enumerate(in_shards(tensors))]
    for number, shard in enumerate(shards):
        numbered = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        files.rename(folder / str(number), folder / (name := f"{file.stem}{numbered}.safetensors"))
        places |= dict.fromkeys(shard["tensors"], name)
    if len(shards) > 1:
        size = sum(shard["size"] for shard in shards)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        files.write_json(folder / f"{file.name}.index.json", index)


def in_shards(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > buffers.SHARD_BYTES:
            yield shard
            shard.clear()  # frees the tensors, although the caller still holds the dict
            size = 0
        shard[name], size = tensor, size + tensor.nbytes
    if shard:
        yield shard

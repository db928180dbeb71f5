"""Loading a model with transformers, and what depends on how transformers holds it.

tests/unit/models/test_transformers_insides.py fails when a private part that is used here moves.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import HfDeepSpeedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils.loading_report import LoadStateDictInfo

from ..config.errors import Fatal
from ..protocol.weights.tensors import Tensors
from .families import family_of, read_family
from .mtp import add_head
from .tensors.float32 import keep_float32
from .tensors.layout import Layout
from .tensors.quantized import Stored, open_weights

PACKED_ATTENTION = "slurmrl_packed"
"""The name under which the trainer registers its attention for packed rows with transformers."""
_CPU = torch.device("cpu")


def load_model(
    folder: Path,
    dtype: str,
    settings: dict[str, Any],
    scores: bool = False,
    spreads: bool = False,
    images: bool = True,
    device: torch.device = _CPU,
    restores: bool = False,
    mtp: bool = False,
    defers: Callable[[Any], Iterable[str]] = lambda model: (),
) -> Any:
    """Loads a model for the trainer: without dropout, and with packed attention if it can pack.

    The caller must have registered `PACKED_ATTENTION`, as `trainers.text.layers.attention` does.
    `settings` is DeepSpeed's config. Under ZeRO-3 the model is born sharded, and each rank reads
    only its shards. With `scores`, its head gives one number in place of logits. With `spreads`,
    its layers are spread over all GPUs, and it does not pack. Without `images` it has no tower.
    With `mtp`, its decoder holds its MTP head.

    If a checkpoint `restores` all parameters, they are zeros, and the model's `unread` names them.
    `defers` is given the empty model, and names the parameters that `read_later` is to read.
    """
    sharding = HfDeepSpeedConfig(settings)  # transformers looks for it while it loads
    model_class, config = class_and_config(folder, scores)
    tower = getattr(config, "vision_config", None) or config
    for section in (config, config.get_text_config(), tower):
        for name, value in list(vars(section).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(section, name, 0.0)  # noise would set trainer and sampler apart
    family, options = family_of(config), dict[str, Any]()
    if spreads:
        options["device_map"] = "auto"
    elif family.packs:
        options["attn_implementation"] = family.attention_setting(PACKED_ATTENTION)
    stored = open_weights(folder, _CPU if spreads else device)
    options |= {"dtype": dtype, "restores": restores, "mtp": mtp, "defers": defers}
    model = _build(folder, model_class, config, stored, images, device, **options)
    del sharding
    return model


def read_later(model: Any, name: str, dim: int, index: int, count: int) -> torch.Tensor | None:
    """One of `count` pieces of a deferred parameter, or None for one that was not deferred."""
    if (stored := model.deferred.pop(in_files := name.replace(".base_layer", ""), None)) is None:
        return None
    hollow = model.get_parameter(name)
    shape = list(getattr(hollow, "ds_shape", hollow.shape))
    shape[dim] //= count
    piece = torch.zeros(shape, dtype=hollow.dtype, device=hollow.device)
    if in_files in model.unread:
        return piece
    if dim:  # it has a part of every row
        whole = model.layout.read(in_files, stored, piece.dtype)
        return piece.copy_(whole.chunk(count, dim)[index])
    model.layout.read_part(in_files, stored, index * piece.numel(), piece.view(-1))
    return piece


def load_for_sampling(
    folder: Path, dtype: str, images: bool, device: torch.device, stored: Stored | None = None
) -> Any:
    """Loads a model with its plain attention, from its own files or else from `stored`."""
    model_class, config = class_and_config(folder)
    stored = stored or open_weights(folder, device)
    return _build(folder, model_class, config, stored, images, device, dtype=dtype).to(device)


def load_outline(folder: Path, stored: Stored, scores: bool = False, mtp: bool = False) -> Any:
    """The whole model on the meta device, for its `layout`.

    If no weights are `stored`, that is the layout in which transformers would save it.
    """
    model_class, config = class_and_config(folder, scores)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.float32)
    if mtp:
        add_head(model)
    tied = model.all_tied_weights_keys
    held = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    model.layout = _layout(model, stored or revert_weight_conversion(model, held))
    return model


def load_hollow(folder: Path, stored: Stored, dtype: str, scores: bool) -> Any:
    """A model in float32 whose weights take no memory, to merge an adapter one weight at a time.

    Its `read_weight` gives a weight by name, in the dtype of the files.
    """
    model = load_outline(folder, stored, scores)
    for name, parameter in list(model.named_parameters()):
        is_real = name == "score.weight"  # which is part of the adapter
        zeros = torch.zeros(parameter.shape) if is_real else torch.zeros(()).expand(parameter.shape)
        _replace(model, name, torch.nn.Parameter(zeros))
    layout, model.stored_dtype = model.layout, getattr(torch, dtype)
    if layout.are_views:
        model.read_weight = lambda n: layout.read(n, stored, layout.dtypes[n])
    else:
        model.read_weight = load_for_sampling(folder, dtype, True, _CPU).state_dict().get
    return model


def read_model(
    folder: Path, images: bool, device: torch.device = _CPU
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields what a worker needs of a model's files. Quantized weights are unpacked on `device`."""
    family = read_family(folder)
    for name, weight in open_weights(folder, device).items():
        if not family.leaves_out(name, images):
            yield name, weight[...]


def class_and_config(folder: Path, scores: bool = False) -> tuple[Any, Any]:
    """The model's class, with a scoring head if `scores`, and its config as if unquantized."""
    config = AutoConfig.from_pretrained(folder, **(options := {"num_labels": 1} if scores else {}))
    # As it starts, vLLM registers classes of its own under some of transformers' names.
    own = getattr(transformers, CONFIG_MAPPING_NAMES.get(family_of(config).name, ""), type(config))
    if own is not type(config):
        config = own.from_pretrained(folder, **options)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    auto_class = AutoModelForSequenceClassification if scores else family_of(config).auto_class()
    model_class = auto_class._model_mapping[type(config)]
    takes_whole_config = model_class.config_class is type(config)
    return model_class, config if takes_whole_config else config.get_text_config()


def _build(
    folder: Path,
    model_class: Any,
    config: Any,
    stored: Stored,
    images: bool,
    device: torch.device,
    restores: bool = False,
    mtp: bool = False,
    defers: Callable[[Any], Iterable[str]] = lambda model: (),
    **options: Any,
) -> Any:
    """`from_pretrained`, but for the step that fills in the weights. The model gets its `layout`.

    transformers' own step holds all experts in every rank's host memory, and loads any tower.
    """
    family, usual_step = family_of(config), PreTrainedModel._load_pretrained_model
    if attention := family.text.plain_attention:
        options.setdefault("attn_implementation", family.attention_setting(attention))

    def fill(model: Any, _: Any, files: Any, settings: Any) -> tuple[Any, None]:
        for name, _ in list(model.base_model.named_children()):
            if family.leaves_out(name, images):
                setattr(model.base_model, name, None)
        if mtp:
            add_head(model)
        model.layout, model.unread, model.deferred = _layout(model, stored), set(), {}
        if model.layout.are_views and not settings.device_map:
            model.deferred = dict.fromkeys(defers(model), stored)
            if restores:
                model.unread = {name for name, p in model.named_parameters() if p.requires_grad}
            return _fill(model, stored, device, settings.dtype_plan), None
        wanted = {name: t for name, t in stored.items() if not family.leaves_out(name, images)}
        if hasattr(next(model.parameters()), "ds_id"):  # for ZeRO-3 it takes only real tensors
            wanted = {name: weight[...] for name, weight in wanted.items()}
        return usual_step(model, wanted, files, settings)

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(fill)):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict={}, output_loading_info=True, **options
        )
    model.name_or_path = model.config.name_or_path = str(folder)
    missing = sorted(report["missing_keys"])  # transformers has filled them with noise
    if "score.weight" in missing:
        missing.remove("score.weight")
        getattr(model.score.weight, "ds_tensor", model.score.weight).data.zero_()
    if missing:
        raise Fatal(f"{folder}: the weights lack {len(missing)} tensors, such as {missing[0]}")
    if model.layout.are_views:
        _keep_what_was_rounded(model, stored)
    family.mend(model)
    return model


def _keep_what_was_rounded(model: Any, stored: Stored) -> None:
    """Keeps the float32 values of the tensors that were loaded in bfloat16.

    The parameters of a model that is all in float32 stay rounded, since that was asked for.
    """
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_kept = name in model.layout.other_dtypes or not isinstance(tensor, torch.nn.Parameter)
        if is_kept and model.layout.dtypes.get(name) == torch.float32 != tensor.dtype:
            exact = model.layout.read(name, stored, torch.float32, tensor.device)
            keep_float32(model, name, exact.clone())


def _layout(model: Any, stored: Stored) -> Layout:
    held = model.state_dict(keep_vars=True).items()
    return Layout(model, {name: getattr(t, "ds_shape", t.shape) for name, t in held}, stored)


def _fill(model: Any, stored: Stored, device: torch.device, dtypes: dict[str, Any]) -> Any:
    """Reads the weights one at a time. `dtypes` has those that transformers keeps in float32."""
    held = model.state_dict(keep_vars=True)
    for name in model.layout.names():
        tensor, is_read = held.pop(name), name not in model.unread and name not in model.deferred
        if hasattr(tensor, "ds_id"):
            shard, tensor.ds_secondary_tensor = tensor.ds_tensor.data.zero_(), None
            if is_read:
                start = torch.distributed.get_rank() * len(shard)
                model.layout.read_part(name, stored, start, shard)
        else:
            dtype = next((dtypes[part] for part in dtypes if re.search(part, name)), tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            if is_read:
                tensor = model.layout.read(name, stored, dtype, device)
            elif name in model.deferred:  # it takes no memory
                tensor = torch.zeros((), dtype=dtype, device=device).expand(tensor.shape)
            else:
                tensor = torch.zeros(tensor.shape, dtype=dtype, device=device)
            if is_parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
            _replace(model, name, tensor)
        tensor._is_hf_initialized = True
    return LoadStateDictInfo(
        missing_keys=set(held),
        unexpected_keys=set(),
        mismatched_keys=set(),
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )


def _replace(model: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, tensor)


def has_packed_attention(decoder: Any) -> bool:
    return decoder.config._attn_implementation == PACKED_ATTENTION


def set_packed_attention(model: Any, is_packed: bool) -> None:
    """Switches a model that was loaded with packed attention to its plain one, or back."""
    family = family_of(model.config)
    decoder = family.decoder(model)
    plain = decoder.get_correct_attn_implementation(family.text.plain_attention)
    decoder.config._attn_implementation = PACKED_ATTENTION if is_packed else plain


def decoder_layers(decoder: Any) -> list[Any]:
    """The repeated blocks, each of which is compiled or recomputed as one."""
    return [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer)]


def capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """The logits of a model with a `Family.logit_cap`, from the output of its head."""
    return cap * torch.tanh(logits / cap) if cap else logits


def keep_logits_in_fp32(model: Any) -> None:
    """Makes the model's head compute in float32, whatever the dtype of its weights."""

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        bias = None if head.bias is None else head.bias.float()
        return torch.nn.functional.linear(hidden.float(), head.weight.float(), bias)

    head = model.get_output_embeddings()
    head.forward = forward


def as_stored(model: Any, tensors: Tensors) -> Tensors:
    """Tensors of `model`, under the names and in the layout that its files use.

    Unless transformers converts them in some unusual way, they are views of the given ones.
    """
    stored, others = Tensors(), Tensors()
    for name, tensor in tensors.items():
        if views := model.layout.views(name, tensor):
            stored |= views
        else:
            others[name] = tensor
    return stored | revert_weight_conversion(model, others) if others else stored

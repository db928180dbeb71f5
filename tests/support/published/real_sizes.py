"""This year's models at their real sizes: a config, and sparse files of weights that take no room.

Only the keys that decide a size are given. Each is checked by the model's published size.
"""

import copy
import json
import math
from collections import defaultdict

import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from . import auto_class
from .layouts import rearrange
from .processors import save_processor
from .quantized import IN_FP8, to_block_fp8, to_mxfp4

_FILE_BYTES = 5_000_000_000
_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}


def sizes(hidden, intermediate, layers, heads, key_heads, **more):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    values = (hidden, intermediate, layers, heads, key_heads)
    return dict(zip(keys.split(), values, strict=True)) | {"max_position_embeddings": 131072} | more


def qwen(text, section, tower=None, **more):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": section}
    tower = {"out_hidden_size": text["hidden_size"], **(tower or {})}
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": tower, **more}


def gemma4(text, tower):
    return {"text_config": text | {"final_logit_softcapping": 30.0}, "vision_config": tower}


QWEN3_5, QWEN3_VL = [11, 11, 10], [24, 20, 20]
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
SIGLIP |= {"num_attention_heads": 16}
LARGE_GEMMA4 = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 16, "head_dim": 72}

# The family, the billions of parameters with the tower and without an MTP head, and the config.
REAL = {
    "Qwen3.5-2B": ("qwen3_5", 2.2, qwen(
        sizes(2048, 6144, 24, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True), QWEN3_5,
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}, tie_word_embeddings=True,
    )),
    "Qwen3.5-27B": ("qwen3_5", 27.4, qwen(
        sizes(5120, 17408, 64, 24, 4, linear_num_value_heads=48), QWEN3_5
    )),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe", 35.1, qwen(sizes(2048, 512, 40, 16, 2), QWEN3_5)),
    "Qwen3-Next-80B-A3B": ("qwen3_next", 79.7, sizes(2048, 5120, 48, 16, 2)),
    "Nemotron-3-Nano": ("nemotron_h", 31.6, sizes(
        2688, 1856, 52, 32, 2, mamba_num_heads=64, n_routed_experts=128, num_experts_per_tok=6,
        moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    )),
    "Qwen2.5-VL-7B": ("qwen2_5_vl", 8.3, qwen(
        sizes(3584, 18944, 28, 28, 4), [16, 24, 24], {"hidden_size": 1280}
    )),
    "Qwen3-VL-8B": ("qwen3_vl", 8.8, qwen(sizes(4096, 12288, 36, 32, 8), QWEN3_VL)),
    "Qwen3-VL-30B-A3B": ("qwen3_vl_moe", 31.1, qwen(sizes(
        2048, 6144, 48, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True,
    ), QWEN3_VL)),
    "DeepSeek-V3": ("deepseek_v3", 671.0, sizes(7168, 18432, 61, 128, 128, topk_method="noaux_tc")),
    "GLM-4.5-Air": ("glm4_moe", 106.9, sizes(
        4096, 10944, 46, 96, 8, head_dim=128, attention_bias=True
    )),
    "GLM-4.7-Flash": ("glm4_moe_lite", 29.9, sizes(
        2048, 10240, 47, 20, 20, first_k_dense_replace=1
    )),
    "gemma-3-27b": ("gemma3", 27.4, {
        "text_config": sizes(5376, 21504, 62, 32, 16, head_dim=128, sliding_window=1024),
        "vision_config": SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    }),
    "gemma-4-E4B": ("gemma4", 7.6, gemma4(  # and 0.3 in an audio tower
        sizes(2560, 10240, 42, 8, 2, num_kv_shared_layers=18), {}
    )),
    "gemma-4-26B-A4B": ("gemma4", 25.8, gemma4(sizes(
        2816, 2112, 30, 16, 8, **LARGE_GEMMA4, num_global_key_value_heads=2, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ), GEMMA4_TOWER)),
    "gemma-4-31B": ("gemma4", 31.3, gemma4(
        sizes(5376, 21504, 60, 32, 16, **LARGE_GEMMA4, num_global_key_value_heads=4), GEMMA4_TOWER
    )),
    "gpt-oss-20b": ("gpt_oss", 20.9, sizes(2880, 2880, 24, 64, 8, num_local_experts=32)),
    "gpt-oss-120b": ("gpt_oss", 116.8, sizes(2880, 2880, 36, 64, 8)),
    "Olmo-3-7B": ("olmo3", 7.3, sizes(4096, 11008, 32, 32, 32, vocab_size=100278)),
}  # fmt: skip


def real_config(name, **changes):
    """With `changes` to its language model."""
    family, _, settings = copy.deepcopy(REAL[name])
    settings.get("text_config", settings).update(changes)
    return AutoConfig.for_model(family, **settings, dtype="bfloat16")


def make_hollow(folder, name, **changes):
    """The model as it is published, except that its weights are all zero."""
    family, config = REAL[name][0], real_config(name, **changes)
    with torch.device("meta"):
        model = auto_class(family).from_config(config)
        state = model.state_dict()
        if config.tie_word_embeddings:
            del state["lm_head.weight"]
        tensors = revert_weight_conversion(model, state)
        config.architectures = [type(model).__name__]
        settings = json.loads(config.to_json_string())
        rearrange(tensors, settings, family)
    dtypes = {torch.bfloat16: "BF16", torch.float32: "F32"}
    entries = {name: (dtypes[t.dtype], [*t.shape]) for name, t in tensors.items()}
    if family in _QUANTIZED:
        settings["quantization_config"] = _QUANTIZED[family](entries)
    if family == "gemma3":  # its file leaves out whatever has the default value
        given = {*REAL[name][2]["text_config"], *changes, "model_type"}
        settings["text_config"] = {key: settings["text_config"][key] for key in sorted(given)}
    save_processor(folder, family)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    write_headers(folder, entries)
    return folder


def _as_fp8(entries):
    for name in [name for name in entries if IN_FP8.search(name) and "eh_proj" not in name]:
        shape = entries[name][1]
        entries[name] = "F8_E4M3", shape
        entries[f"{name}_scale_inv"] = "F32", [math.ceil(side / 128) for side in shape]
    return to_block_fp8({})


def _as_mxfp4(entries):
    for name in [name for name in entries if name.endswith("_proj")]:
        experts, inputs, outputs = entries.pop(name)[1]
        entries[f"{name}_blocks"] = "U8", [experts, outputs, inputs // 32, 16]
        entries[f"{name}_scales"] = "U8", [experts, outputs, inputs // 32]
    return to_mxfp4({})


_QUANTIZED = {"deepseek_v3": _as_fp8, "gpt_oss": _as_mxfp4}


def write_headers(folder, entries, stem="model"):
    headers, ends, number = defaultdict(dict), defaultdict(int), 1
    for name, (dtype, shape) in entries.items():
        number += ends[number] > _FILE_BYTES
        start = ends[number]
        ends[number] += _BYTES[dtype] * math.prod(shape)
        offsets = [start, ends[number]]
        headers[number][name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    places = {}
    for number, header in headers.items():
        path, text = (
            folder / f"{stem}-{number:05}-of-{len(headers):05}.safetensors",
            json.dumps(header),
        )
        with path.open("wb") as file:
            file.truncate(
                file.write(len(text).to_bytes(8, "little") + text.encode()) + ends[number]
            )
        places |= dict.fromkeys(header, path.name)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

"""A prompt with images in vLLM's terms, made of our own pixels, so that vLLM processes none."""

from typing import Any

import numpy as np
import torch
from transformers import BatchFeature
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from ....models.vision import Vision, decode_features
from ..base import Request

SETTINGS = {
    "skip_tokenizer_init": False,  # it sizes its cache of features with the model's processor
    "skip_mm_profiling": True,
    "mm_processor_cache_gb": 0,
}


def prompt_with_images(request: Request, vision: Vision, dtype: str, salt: str) -> dict[str, Any]:
    """vLLM's input for a request. The salt keeps it from reusing older weights' features."""
    ids = np.array(request.prompt_ids)
    positions = np.flatnonzero(ids < 0)
    images, features = decode_features(ids[positions])
    starts = np.flatnonzero(features == 0)
    shown = [request.pictures[image] for image in images[starts]]
    ranges = [(int(run[0]), int(run[-1]) + 1) for run in np.split(positions, starts[1:])]
    pixels = [vision.pixels(picture) for picture in shown]
    tensors = {n: torch.from_numpy(np.concatenate([p[n] for p in pixels])) for n in pixels[0]}
    tensors["pixel_values"] = tensors["pixel_values"].to(getattr(torch, dtype))
    fields = dict.fromkeys(tensors, MultiModalFieldConfig.batched("image"))
    if "pixel_attention_mask" in tensors:  # Idefics3, whose images are made of tiles
        tiles = tensors["num_patches"] = torch.tensor([len(p["pixel_values"]) for p in pixels])
        tensors["pixel_attention_mask"] = tensors["pixel_attention_mask"].bool()
        fields = dict.fromkeys(fields, MultiModalFieldConfig.flat_from_sizes("image", tiles))
        fields["num_patches"] = MultiModalFieldConfig.batched("image")
    spans = [PlaceholderRange(a, b - a, torch.from_numpy(ids[a:b] < 0)) for a, b in ranges]
    return {
        "type": "multimodal",
        "prompt_token_ids": vision.placeholders(request.prompt_ids),
        "mm_kwargs": MultiModalKwargsItems.from_hf_inputs(BatchFeature(tensors), fields),
        "mm_hashes": {"image": [f"{salt}/{picture.name}" for picture in shown]},
        "mm_placeholders": {"image": spans},
    }

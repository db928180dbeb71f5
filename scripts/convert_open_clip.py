"""Turn an OpenCLIP checkpoint, such as HPSv2's, into a folder that the `clip` reward takes.

python scripts/convert_open_clip.py CHECKPOINT BASE OUT

BASE is the model that it was tuned from, in transformers' format. It gives the config and the
processor, and its weights are not needed.
"""

import re
import sys

import torch
from transformers import AutoProcessor, CLIPConfig, CLIPModel

_NAMES = {
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.proj": "visual_projection.weight",
    r"^transformer\.resblocks": "text_model.encoder.layers",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^ln_final": "text_model.final_layer_norm",
    r"^text_projection": "text_projection.weight",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
}


def renamed(state):
    """OpenCLIP fuses attention's three projections, and stores the two last ones transposed."""
    for name, tensor in state.items():
        name = name.removeprefix("module.")
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "in_proj_" in name:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                yield name.replace("in_proj_", f"{letter}_proj."), part
        else:
            yield name, tensor.T if name.endswith("_projection.weight") else tensor


def convert(checkpoint, base, out):
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    model = CLIPModel(CLIPConfig.from_pretrained(base))
    model.load_state_dict(dict(renamed(state.get("state_dict", state))))
    model.save_pretrained(out)
    AutoProcessor.from_pretrained(base).save_pretrained(out)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    convert(*sys.argv[1:])

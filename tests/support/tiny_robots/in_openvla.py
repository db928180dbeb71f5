"""Rewrites `written/openvla_oft`: a tiny checkpoint's files, and how the original code acts on it.

It needs a Python with timm 0.9.10, and on its path github.com/moojink/transformers-openvla-oft and
the `prismatic` of github.com/moojink/openvla-oft, whose `__init__.py` files may be emptied.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import seeded
import timm
import torch
from PIL import Image
from prismatic.extern.hf.configuration_prismatic import OpenVLAConfig
from prismatic.extern.hf.modeling_prismatic import OpenVLAForActionPrediction
from prismatic.extern.hf.processing_prismatic import PrismaticImageProcessor
from prismatic.models.projectors import ProprioProjector
from seeded import ACTION, FRONT, STATE, WRIST
from transformers import AutoTokenizer

SIDE, WIDTH = 28, 16
timm.create_model = partial(timm.create_model, embed_dim=32, depth=3)
given, masks = seeded.statistics(), {ACTION: [True] * 6 + [False], STATE: [True] * 8}
statistics = {
    name: {k: values.tolist() for k, values in given[key].items()} | {"mask": masks[key]}
    for name, key in (("action", ACTION), ("proprio", STATE))
}
llama = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 32064}
config = OpenVLAConfig(
    vision_backbone_id="dinosiglip-vit-so-224px",
    llm_backbone_id="llama2-7b-pure",
    text_config=llama | {"num_attention_heads": 2},
    norm_stats={"tiny": statistics},
    attn_implementation="sdpa",
)
config.image_sizes = [SIDE, SIDE]
model, projector = OpenVLAForActionPrediction(config).eval(), ProprioProjector(WIDTH, 8)
model.vision_backbone.set_num_images_in_input(2)
tensors = model.state_dict() | projector.state_dict(prefix="proprio_projector.")
for name, tensor in tensors.items():
    tensor.copy_(torch.from_numpy(seeded.weight(name, tensor.shape)))
processor = PrismaticImageProcessor(
    use_fused_vision_backbone=True,
    image_resize_strategy="resize-naive",
    input_sizes=[(3, SIDE, SIDE)] * 2,
    interpolations=["bicubic"] * 2,
    means=[(0.485, 0.456, 0.406), (0.5,) * 3],
    stds=[(0.229, 0.224, 0.225), (0.5,) * 3],
)
with tempfile.TemporaryDirectory() as scratch:
    seeded.write_tokenizer(scratch)
    tokenizer = AutoTokenizer.from_pretrained(scratch)


def keep_to_bins(module, inputs, logits):
    """A trained model gives no other token there, and a random one would."""
    logits[..., : 32000 - 256] = logits[..., 32000:] = -torch.inf


@torch.no_grad()
def act(observation, instruction):
    prompt = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
    tokens = torch.tensor([[*tokenizer(prompt).input_ids, 29871]])
    images = [processor.apply_transform(Image.fromarray(observation[k])) for k in (FRONT, WRIST)]
    low, high = given[STATE]["q01"], given[STATE]["q99"]
    return model.predict_action(
        tokens,
        pixel_values=torch.cat(images)[None],
        attention_mask=torch.ones_like(tokens),
        proprio=np.clip(2 * (observation[STATE] - low) / (high - low) - 1, -1, 1),
        proprio_projector=projector,
    )[0].tolist()


model.language_model.lm_head.register_forward_hook(keep_to_bins)
rows = seeded.observations(dict.fromkeys((FRONT, WRIST), (SIDE, SIDE)))
config.save_pretrained(folder := Path(__file__).with_name("written") / "openvla_oft")
shapes = {name: [*tensor.shape] for name, tensor in tensors.items()}
(folder / "tensors.json").write_text(json.dumps(shapes, separators=(",", ":")))
actions = [*map(act, rows, seeded.INSTRUCTIONS)]
(folder / "results.json").write_text(json.dumps({"actions": actions}))

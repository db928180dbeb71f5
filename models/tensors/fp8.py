"""Which of a model's matrices FP8 workers hold in 8 bits, and how their scales are named.

The trainer, vLLM and the memory plan must agree on that, so all ask here. It needs no torch.
"""

import math
import re
from typing import Any

from ...protocol.weights.manifest import SCALE

LARGEST_CODE = 448.0
"""The largest number in the format E4M3."""

# All else is small or sensitive, or is read by a kernel of its own: embeddings, the head, routers,
# the gates of recurrent layers (Mamba's are a part of `in_proj`), and MLA's latent projections.
_PROJECTIONS = (
    "q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "o_proj", "gate_proj", "up_proj",
    "gate_up_proj", "down_proj", "w1", "w2", "w3", "w13", "in_proj_qkv", "in_proj_z",
    "in_proj_qkvz", "out_proj", "experts",
)  # fmt: skip
_MATRIX = re.compile(rf"(?:.*\.)?layers\.(\d+)\.(?:.*\.)?(?:{'|'.join(_PROJECTIONS)})(?:\.weight)?")
_TOWER_OR_MTP = re.compile(r"vis(ion|ual)|audio|projector|connector|\bmtp\b")
_NUMBER_OF_EXPERT = re.compile(r"(?<=\.experts)\.\d+")


def is_held_in_fp8(name: str, text_config: Any) -> bool:
    """Whether a tensor of the model's files is, or the weight of one of vLLM's modules."""
    if not (found := _MATRIX.fullmatch(name)) or _TOWER_OR_MTP.search(name):
        return False
    # Some families publish an MTP head as further layers after the last.
    return int(found[1]) < getattr(text_config, "num_hidden_layers", math.inf)


def scale_name(name: str) -> str:
    """The scale of a tensor. A layer's experts share one for each of their projections."""
    return _NUMBER_OF_EXPERT.sub("", name).removesuffix(".weight") + SCALE

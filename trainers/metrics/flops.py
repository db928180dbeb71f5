"""The arithmetic that an update needs, and what a GPU could do: the two sides of MFU."""

from typing import Any

import torch

from ...models.families import family_of
from ..parallel.zero import whole_shape
from ..text.batching import Tree

# Dense bfloat16 TFLOP/s, from the makers' data sheets. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989,
    "GB200": 2500, "B200": 2250, "A100": 312, "A800": 312, "L40S": 362, "MI300X": 1307,
}  # fmt: skip


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for part, peak in _PEAKS.items() if part in name), None)


class Flops:
    """Counts the operations of a forward and a backward pass. A prompt counts once per tree.
    Recomputation and a vision tower do not count."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        head = (model.get_output_embeddings() or model.score).weight
        tables = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
        apart = {id(weight) for weight in (head, *tables)}
        family = family_of(model.config)
        routed = family.experts_per_token
        self._body = 0.0
        for parameter in family.decoder(model).parameters():
            shape = whole_shape(parameter)
            if id(parameter) not in apart and len(shape) > 1:
                is_experts = len(shape) > 2
                self._body += _work(parameter) * (routed / shape[0] if routed and is_experts else 1)
        self._head = _work(head)
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or 0) or (heads and config.hidden_size)
        self._attention = 2 * getattr(config, "num_hidden_layers", 0) * width

    def of(self, tree: Tree) -> float:
        prefix = len(tree.prompt_ids) - 1
        lengths = [length for c in tree.completions for length in c.lengths]
        predicted = sum(len(c.token_ids) for c in tree.completions)
        pairs = prefix * prefix / 2 + sum(length * (prefix + length / 2) for length in lengths)
        return 6 * (self._body * tree.tokens + self._head * predicted + self._attention * pairs)


def _work(parameter: Any) -> float:
    """A frozen weight has no gradient, which spares one of its three matrix products."""
    return whole_shape(parameter).numel() * (1 if parameter.requires_grad else 2 / 3)

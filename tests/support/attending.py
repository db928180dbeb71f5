"""The packed attention operation against torch's plain attention, a segment at a time."""

import numpy as np
import torch

from slurmrl.trainers.text.batching import Tree, TreeCompletion
from slurmrl.trainers.text.layers import attention
from slurmrl.trainers.text.packing import pack


def segments_of(trees, device):
    """Each tree is the length of a prompt, and then those of its completions."""

    def tree(prompt, *lengths):
        completions = [TreeCompletion(np.ones(n, int), np.zeros(n), 0.0) for n in lengths]
        return Tree(np.ones(prompt, int), completions)

    return pack([tree(*each) for each in trees], device, torch.bfloat16).segments


def errors_of_flash(segments, heads, key_heads, width, dtype, has_sinks=False):
    """The relative errors of the output, and of each input's gradient."""
    torch.manual_seed(0)
    tokens, places = sum(segments.queries.lengths), segments.key_places_K
    shapes = [(tokens, heads, width)] * 2 + [(tokens, key_heads, width)] * 2
    shapes += [(heads,)] if has_sinks else []
    upstream, *tensors = (torch.randn(s, device=places.device) for s in shapes)

    def results(attend, dtype):
        inputs = [tensor.bfloat16().to(dtype).requires_grad_() for tensor in tensors]
        layer = attention._Weighting(width**-0.5, None, None, inputs[3] if has_sinks else None)
        output = attend(inputs[0], inputs[1][places], inputs[2][places], segments, layer)
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    found = results(attention._flash, dtype)
    pairs = zip(found, results(attention._one_by_one, torch.float32), strict=True)
    return [((one - other).norm() / other.norm()).item() for one, other in pairs]

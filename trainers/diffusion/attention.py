"""A mend for the backward pass of torch's attention through cuDNN, its default from Hopper on.

torch keeps a plan for each layout of the queries, keys and values, and the plan has the strides of
the first gradient that it met. FLUX's two kinds of block attend over the same shapes, but one's
gradient is a slice of a wider tensor. The other would then be read as if it were too.
"""

import warnings
from functools import cache
from typing import Any

import torch


@cache
def lay_gradients_out_like_outputs(
    operator: str = "_scaled_dot_product_cudnn_attention_backward", device_key: str = "CUDA"
) -> torch.library.Library:
    """It wraps the kernel itself, since the compiler drops a copy that only changes strides. The
    mend lasts as long as the result, which the cache keeps."""
    kernel = torch.library.get_kernel(f"aten::{operator}", device_key)

    def backward(keys: Any, gradient: torch.Tensor, *inputs: Any, **options: Any) -> Any:
        _query, _key, _value, output, *_ = inputs
        if gradient.stride() != output.stride():
            gradient = torch.empty_like(output).copy_(gradient)
        return kernel.call_boxed(keys, gradient, *inputs, **options)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(operator, backward, device_key, with_keyset=True)
    return library

"""The mend for cuDNN's backward pass, on the CPU's kernel. tests/gpu has the real one."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from slurmrl.trainers.diffusion.attention import lay_gradients_out_like_outputs

ON_CPUS = "_scaled_dot_product_flash_attention_for_cpu_backward"


def test_the_kernel_gets_a_slice_of_a_wider_gradient_with_the_outputs_strides(monkeypatch):
    query, upstream = torch.randn(2, 2, 5, 8, requires_grad=True), torch.randn(2, 2, 5, 16)
    output = scaled_dot_product_attention(query, query, query)
    (expected,) = torch.autograd.grad(output, query, upstream[..., :8], retain_graph=True)
    kernel, strides = torch.library.get_kernel(f"aten::{ON_CPUS}", "CPU"), []

    class Watched:
        def call_boxed(self, keys, gradient, *inputs, **options):
            strides.append(gradient.stride())
            return kernel.call_boxed(keys, gradient, *inputs, **options)

    monkeypatch.setattr(torch.library, "get_kernel", lambda *_: Watched())
    library = lay_gradients_out_like_outputs.__wrapped__(ON_CPUS, "CPU")
    (found,) = torch.autograd.grad(output, query, upstream[..., :8])
    library._destroy()
    assert strides == [output.stride()] and torch.equal(found, expected)


def test_cudnns_kernel_begins_with_the_same_arguments():
    schema = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default._schema
    names = [argument.name for argument in schema.arguments]
    assert names[:5] == ["grad_out", "query", "key", "value", "out"]

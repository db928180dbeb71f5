"""What makes an update faster or leaner leaves its numbers as they were."""

import weakref
from unittest.mock import patch

import pytest
import torch
from plain import (
    CPU,
    assert_same_loss_and_gradients,
    errors_of_flash,
    make_pair,
    make_trees,
    segments_of,
)

from slurmrl.models.lora.layers import has_grouped_experts
from slurmrl.trainers.parallel import optimizer, zero
from slurmrl.trainers.text.layers import flash
from slurmrl.trainers.text.layers.experts import run_experts


def bounds_of(*trees):
    segments = segments_of(trees, CPU)
    return [segments.queries.on_host, segments.keys.on_host] * 2


@pytest.mark.parametrize("has_sinks", [False, True])
def test_segments_that_their_neighbours_pad_give_the_same(has_sinks):
    """The CPU's kernel has the interface of cuDNN's, which tests/gpu runs."""
    aten = torch.ops.aten

    def forward(inputs, scale):
        attend = aten._scaled_dot_product_flash_attention_for_cpu
        output, normalizer = attend(*inputs, is_causal=True, scale=scale)
        return output, normalizer.contiguous()

    def backward(tensors, scale):
        arguments = *tensors[:-1], tensors[-1].squeeze(3), 0.0, True
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, scale=scale)

    def kernel(query, key, bounds, scale, window):
        return flash._OneAtATime(bounds, scale)

    segments = segments_of([(30, 227, 1, 300), (1, 40), (41, 3), (270, 5, 9)], CPU)
    with patch.multiple(flash, _cudnn_forward=forward, _cudnn_backward=backward, _kernel=kernel):
        assert max(errors_of_flash(segments, 2, 2, 8, torch.float32, has_sinks)) < 1e-5


def test_cudnn_is_for_long_answers_to_short_prompts():
    def is_faster(*trees):
        return flash._OneAtATime(bounds_of(*trees), 1.0).is_faster()

    assert is_faster((128, 4096, 4096)) and is_faster((128, 8000, 300, 40))
    assert not is_faster((128, *[256] * 8)) and not is_faster((16000, *[500] * 8))
    sizes = {flash._Square(0, 0, 0, keys).size for keys in range(1, 131073, 7)}
    assert len(sizes) < 200


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_experts_for_the_compiler_give_what_transformers_own_do(tmp_path, family):
    experts = next(filter(has_grouped_experts, make_pair(tmp_path, family)[1].modules()))
    for parameter in experts.parameters():
        parameter.data.normal_(0, 0.1)
    hidden = torch.randn(9, experts.config.hidden_size, requires_grad=True)
    # The first expert is left without tokens.
    weights, chosen = torch.rand(9, len(experts.down_proj) - 1).topk(2)
    inputs = hidden, chosen + 1, weights.requires_grad_()

    def with_gradients(output):
        sources = [hidden, weights, *experts.parameters()]
        return output, *torch.autograd.grad(output.square().sum(), sources)

    found, expected = map(with_gradients, (run_experts(experts, *inputs), experts(*inputs)))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("share", "passes"), [(False, [1, 1]), (0.25, [2, 1]), (True, [2, 2])])
def test_only_the_given_share_of_layers_is_recomputed(tmp_path, share, passes):
    policy, plain = make_pair(tmp_path, activation_checkpointing=share)
    norms, calls = [layer.input_layernorm for layer in policy.model.model.layers], []
    for norm in norms:
        norm.register_forward_pre_hook(lambda module, _: calls.append(module))
    assert_same_loss_and_gradients(policy, plain, make_trees(0, 3), budget=999)
    assert [calls.count(norm) for norm in norms] == passes


def test_a_backward_pass_reads_weights_that_were_released_and_gathered_anew():
    layer, inputs = torch.nn.Linear(4, 3, bias=False), torch.randn(5, 4, requires_grad=True)
    with zero.saving_no_weights(layer):
        outputs = inputs @ layer.weight[1:].T
    released, expected = weakref.ref(layer.weight.untyped_storage()), layer.weight[1:].sum(0)
    expected = expected.detach()
    layer.weight.data = torch.cat([torch.zeros(1, 4), layer.weight.data])[1:]
    assert released() is None
    outputs.sum().backward()
    torch.testing.assert_close(inputs.grad, expected.expand(5, 4))


def test_adamw_in_chunks_is_torchs_own():
    weights = [torch.linspace(-1, 1, 1000).requires_grad_() for _ in range(2)]
    for offloads, each in zip((True, False), weights, strict=True):
        adamw, _ = optimizer.make_adamw(0.1, CPU, offloads, [each]), torch.manual_seed(0)
        for divisor in (1.0, 4.0, 0.5):
            each.grad, adamw.grad_scale = torch.randn(1000), torch.tensor(divisor)
            with patch.object(optimizer, "OFFLOAD_CHUNK_ELEMENTS", 96):
                adamw.step()
    torch.testing.assert_close(*weights, rtol=0, atol=1e-7)

"""Versions for FP8 workers: what is rounded, how well, and how small their deltas stay."""

from types import SimpleNamespace

import pytest
import torch
from versions import Publisher

from slurmrl.models.tensors.fp8 import is_held_in_fp8, scale_name
from slurmrl.protocol.weights.deltas import read_version
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.protocol.weights.versions import Catalog
from slurmrl.trainers.state.quantizing import quantized

TEXT = SimpleNamespace(num_hidden_layers=4)
NAME = "model.layers.0.mlp.up_proj.weight"
SCALE = scale_name(NAME)


def weights(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return {NAME: (torch.randn(256, 960) / 50).to(dtype), "model.norm.weight": torch.ones(960)}


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "lm_head.weight",
        "model.layers.1.self_attn.k_proj.bias",
        "model.layers.1.self_attn.kv_b_proj.weight",
        "model.layers.1.mlp.gate.weight",
        "model.layers.1.mlp.experts.down_proj_bias",
        "model.layers.1.linear_attn.in_proj_ba.weight",
        "backbone.layers.1.mixer.in_proj.weight",
        "model.vision_tower.encoder.layers.1.self_attn.q_proj.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.layers.4.mlp.up_proj.weight",  # an MTP head
    ],
)
def test_sensitive_tensors_are_not_rounded(name):
    assert not is_held_in_fp8(name, TEXT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_scale_is_as_precise_as_the_format_allows_even_beside_an_outlier(dtype):
    tensors = weights(dtype)
    tensors[NAME][0, 0] = 20  # a thousand times the others
    version = quantized(tensors, {}, TEXT)
    error = version[NAME].float() * version[SCALE] - tensors[NAME].float()
    assert error[1:].norm() / tensors[NAME][1:].float().norm() < 0.028  # rounding to 3 bits: 0.0265
    assert version["model.norm.weight"] is tensors["model.norm.weight"]


def test_a_scale_stays_until_it_is_outgrown():
    version, scales = {}, []
    for peak in (0.8, 0.9, 1.75, 0.1, 1.8, 0.0):
        version = quantized({NAME: torch.tensor([[peak, -peak / 3]])}, version, TEXT)
        scales.append(version[SCALE].item())
        assert version[NAME].float()[0, 0] * scales[-1] == pytest.approx(peak, rel=1 / 16)
    assert scales == [2**-8] * 4 + [2**-6] * 2
    assert not quantized({NAME: torch.zeros(2, 2)}, {}, TEXT)[NAME].float().any()


def test_a_layers_experts_share_their_scales():
    names = [f"model.layers.0.mlp.experts.{e}.{p}.weight" for e in (0, 1) for p in ("w1", "w2")]
    version = quantized({name: torch.randn(4, 4) for name in names}, {}, TEXT)
    assert len(version) == 4 + 2


def test_deltas_are_smaller_than_in_bfloat16_and_add_up_to_the_last_codes(tmp_path):
    master, version = weights(torch.float32), {}
    plain, rounded = Publisher(tmp_path / "plain"), Publisher(tmp_path / "fp8")
    for _ in range(4):
        master[NAME] += 1e-6 * torch.randn_like(master[NAME])
        tensors = {name: tensor.bfloat16() for name, tensor in master.items()}
        plain.publish(tensors)
        rounded.publish(version := quantized(tensors, version, TEXT))
    sizes = [read_manifest(each.folders[-1]).size for each in (plain, rounded)]
    assert sizes[1] < sizes[0] / 3
    rebuilt = {name: tensor.float() for name, tensor in read_version(rounded.folders)}
    torch.testing.assert_close(rebuilt, {n: t.float() for n, t in version.items()}, rtol=0, atol=0)
    assert [Catalog(each.parent).is_fp8("1-v000003") for each in (plain, rounded)] == [False, True]


@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_a_broken_weight_is_not_hidden_by_rounding(tmp_path, broken):
    first = quantized(tensors := weights(), {}, TEXT)
    tensors[NAME][3, 3] = broken
    with pytest.raises(FloatingPointError, match=r"layers\.0\.mlp\.up_proj"):
        Publisher(tmp_path).publish(quantized(tensors, first, TEXT))

"""Each test fails if a private part of transformers that models/ relies on moves or changes."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

from slurmrl.models import loading
from slurmrl.models.families import family_of
from slurmrl.trainers.text.layers import attention  # noqa: F401 (registers the packed attention)

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", "float32", **EXPERTS)


@pytest.fixture(scope="module")
def model(folder):
    return loading.load_model(folder, "float32", {})


def test_fused_and_tied_tensors_map_back_to_the_files(folder, model):
    held = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    stored = load_file(folder / "model.safetensors")
    assert held.keys() != stored.keys()
    torch.testing.assert_close(dict(loading.as_stored(model, held)), stored, rtol=0, atol=0)


def test_the_decoder_shows_its_layers_and_its_attention(model):
    decoder = family_of(model.config).decoder(model)
    assert loading.decoder_layers(decoder) == list(decoder.layers)
    assert loading.has_packed_attention(decoder)


def test_routers_are_found_and_give_logits_weights_and_choices(model):
    first, _ = family_of(model.config).routers(model)
    logits, weights, choices = first(torch.randn(5, model.config.hidden_size))
    assert (logits.shape, weights.shape, choices.shape) == ((5, 4), (5, 2), (5, 2))
    assert choices.equal(logits.topk(2).indices)


def test_the_concrete_class_is_the_one_that_the_auto_class_loads(folder, model):
    model_class, config = loading.class_and_config(folder)
    assert model_class is type(model) and type(config) is type(model.config)

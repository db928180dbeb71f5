"""Beginning from an adapter that diffusers or peft has saved."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file
from tiny_diffusion import make_pipeline

from slurmrl.api.login_node.initial_adapter import settle_pipeline_adapter
from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Lora, Model
from slurmrl.models.diffusion import read_pipeline
from slurmrl.models.diffusion.policy import load_policy
from slurmrl.models.trained_weights import trained_weights

FILE = "pytorch_lora_weights.safetensors"
STEM = "transformer.transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_pipeline(tmp_path_factory.mktemp("pipeline"))


def settled(model, folder, **lora):
    config = Config(model=Model(str(model), "diffusion"), lora=Lora(path=str(folder), **lora))
    return settle_pipeline_adapter(config, model)[0]


@pytest.mark.parametrize("library", ["peft", "diffusers"])
@pytest.mark.parametrize("targets", [["attn.to_q", "ff.net.2"], ["transformer_blocks.1.attn.to_k"]])
def test_a_run_begins_with_the_adapters_function(model, tmp_path, library, targets):
    theirs = diffusers.SD3Transformer2DModel.from_pretrained(model / "transformer")
    settings = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets, init_lora_weights=False)
    if library == "peft":
        peft.get_peft_model(theirs, settings).save_pretrained(tmp_path)
    else:
        theirs.add_adapter(settings)
        diffusers.StableDiffusion3Pipeline.save_lora_weights(
            tmp_path,
            peft.get_peft_model_state_dict(theirs),
            transformer_lora_adapter_metadata=settings.to_dict(),
        )
    config = settled(model, tmp_path)
    assert (config.lora.rank, config.lora.targets) == (3, targets)
    plain = load_policy(read_pipeline(model), torch.float32)
    inputs = torch.randn(1, 4, 4, 4), torch.randn(1, 5, 16), torch.randn(1, 12), torch.ones(1)
    before, wanted = plain(*inputs)[0], theirs(*inputs)[0]
    torch.testing.assert_close(trained_weights(config).prepare(plain)(*inputs)[0], wanted)
    assert (wanted - before).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("shapes", "lora", "message"),
    [
        ({}, {}, "adapts nothing"),
        ({f"{STEM}.lora_A.weight": (2, 16)}, {}, r"the shapes \[\[2, 16\], None\]"),
        ({"transformer.other.lora_A.weight": (2, 16)}, {}, "other, which is no linear module"),
        ({"text_encoder.q.lora_A.weight": (2, 16)}, {}, "which is no transformer's factor"),
        (
            {f"{STEM}.lora_A.weight": (2, 16), f"{STEM}.lora_B.weight": (16, 2)},
            {"rank": 4},
            "lora.rank=4, but the adapter has 2",
        ),
    ],
)
def test_an_adapter_that_cannot_serve_is_refused(model, tmp_path, shapes, lora, message):
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, tmp_path / FILE)
    with pytest.raises(BadInput, match=message):
        settled(model, tmp_path, **lora)

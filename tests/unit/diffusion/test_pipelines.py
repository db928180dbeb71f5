"""Each diffusion family, small and random, against its real diffusers pipeline."""

import json
import shutil
import subprocess
import sys
from functools import cache
from unittest.mock import Mock

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v
from PIL import Image
from tiny_diffusion import FAMILIES, NoGuardrail, make_pipeline
from torch.testing import assert_close

from slurmrl.config.errors import BadInput
from slurmrl.models.diffusion import Canvas, is_pipeline, read_pipeline
from slurmrl.models.diffusion.policy import load_policy
from slurmrl.models.diffusion.sampler import FlowSampler

PROMPTS, SEEDS, STEPS = ["A cat", "two red  dogs on a hill"], [1, 2], 3
FRAME = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8))
FROM_TEXT = [(name, None) for name in FAMILIES if not name.endswith("from_frame")]
FROM_FRAME = [
    (name, FRAME) for name in ("wan_from_frame", "wan_a14b_from_frame", "wan_5b", "cosmos")
]
every_case = pytest.mark.parametrize(
    ("name", "frame"),
    FROM_TEXT + FROM_FRAME,
    ids=lambda value: value if isinstance(value, str) else "frame" if value else "text",
)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: make_pipeline(tmp_path_factory.mktemp(name), name))


class Loaded:
    """A family's networks, and `PROMPTS` encoded."""

    def __init__(self, folder, frame=None, dtype=torch.float32):
        self.family = family = read_pipeline(folder)
        self.canvas = Canvas(32, 64, 5 if family.makes_video else 1)
        self.shape = family.latent_shape(self.canvas)
        self.sampler = FlowSampler(family.schedule(STEPS, self.canvas), 0.7)
        encoders = family.load_encoders(dtype)
        self.vae, self.transformer = family.load_vae(dtype), load_policy(family, dtype)
        start = family.encode_first_frame(encoders, self.vae, frame, self.canvas) if frame else {}
        self.prompts = [each | start for each in family.encode_prompts(encoders, PROMPTS)]
        self.negative = family.encode_negative(encoders)

    def field(self, guidance, prompts=None):
        return self.family.field(self.transformer, prompts or self.prompts, guidance, self.negative)

    def results(self, guidance):
        samples = self.sampler.sample(self.field(guidance), self.shape, SEEDS)
        return torch.stack([each.result for each in samples])


def decoded_by(vae):
    """The latents that a VAE is given from now on, which tell more than rounded pixels."""
    vae.decode = spy = Mock(wraps=vae.decode)
    return lambda: torch.cat([call.args[0] for call in spy.call_args_list])


def plain(name, folder, frame, canvas, guidance):
    """The latents and pixels that diffusers makes of each prompt alone, under Euler's method."""
    loader, parts = diffusers.DiffusionPipeline, {}
    call = {"height": canvas.height, "width": canvas.width, "guidance_scale": guidance}
    if canvas.frames > 1:
        call["num_frames"] = canvas.frames
    if name == "cosmos":  # at the first order and without its corrector, UniPC is Euler's method
        euler = {"solver_order": 1, "disable_corrector": list(range(STEPS))}
        solver = diffusers.UniPCMultistepScheduler.from_pretrained(folder / "scheduler", **euler)
        parts = {"scheduler": solver, "safety_checker": NoGuardrail()}
        if frame:  # its `image` needs torchvision
            call |= {"video": [frame], "num_latent_conditional_frames": 1}
    elif name.startswith(("wan", "sana")):
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        if frame:
            loader, call["image"] = diffusers.WanImageToVideoPipeline, frame
    if name == "sd3_without_t5":
        parts = {"text_encoder_3": None, "tokenizer_3": None}
    if name == "sana":
        call["use_resolution_binning"] = False
    if name == "qwen_image":
        call |= {"true_cfg_scale": call.pop("guidance_scale"), "negative_prompt": " "}
    pipeline = loader.from_pretrained(folder, **parts)
    latents = decoded_by(pipeline.vae)
    call |= {"num_inference_steps": STEPS, "output_type": "np"}
    made = [
        pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **call)[0]
        for prompt, seed in zip(PROMPTS, SEEDS, strict=True)
    ]
    shape = len(PROMPTS), canvas.frames, canvas.height, canvas.width, 3
    return latents(), 255 * torch.tensor(np.array(made)).view(shape)


@every_case
@pytest.mark.parametrize("guidance", [pytest.param(1.0, marks=pytest.mark.full), 4.5])
def test_without_noise_a_batch_equals_the_pipeline(folder_of, name, frame, guidance, monkeypatch):
    monkeypatch.setattr(
        pipeline_wan_i2v, "prompt_clean", pipeline_wan.prompt_clean
    )  # needs no ftfy
    ours = Loaded(folder_of(name), frame)
    results = ours.results(guidance)
    if name == "cosmos" and frame:  # its pipeline leaves the held frame the noise above t = 0.995
        noise = [torch.randn(ours.shape, generator=torch.Generator().manual_seed(s)) for s in SEEDS]
        results[:, :, 0].lerp_(torch.stack(noise)[:, :, 0], 1 - ours.sampler.times[0])
    latents, pixels = decoded_by(ours.vae), ours.family.decode(ours.vae, results)
    expected_latents, expected = plain(name, folder_of(name), frame, ours.canvas, guidance)
    assert_close(latents(), expected_latents, atol=1e-4, rtol=0)
    assert pixels.dtype == torch.uint8 and expected.std() > 10
    assert_close(pixels.float(), expected, atol=0.51, rtol=0)  # ours are rounded


@every_case
def test_the_ratio_is_one_before_an_update_and_an_adapter_has_gradients(folder_of, name, frame):
    ours = Loaded(folder_of(name), frame)
    samples = ours.sampler.sample(ours.field(4.5), ours.shape, SEEDS, [range(STEPS), range(1, 2)])
    targets = list(ours.family.lora_targets)
    ours.transformer = peft.get_peft_model(
        ours.transformer, peft.LoraConfig(target_modules=targets)
    )
    for prompt, sample in zip(ours.prompts, samples, strict=True):  # in other batches than it was
        field, steps = ours.field(4.5, [prompt] * len(sample.window)), torch.tensor(sample.window)
        again = ours.sampler.transition(field, sample.latents[:-1], steps)
        log_probs = again.log_prob(sample.latents[1:])
        assert (log_probs - sample.log_probs).abs().max() < 1e-5  # the smallest clip range
    log_probs.sum().backward()
    for target in targets:
        named = ours.transformer.named_parameters()
        gradients = [p.grad for name, p in named if f"{target}.lora_B" in name]
        assert any(each is not None and each.any() for each in gradients), target


@every_case
def test_bfloat16_networks_give_float32_latents_near_the_exact_ones(folder_of, name, frame):
    exact, rounded = (Loaded(folder_of(name), frame, t) for t in (torch.float32, torch.bfloat16))
    wanted, found = exact.results(1.0), rounded.results(1.0)
    assert found.dtype == torch.float32 and 0 < (found - wanted).norm() < 0.1 * wanted.norm()
    tokens, width = rounded.prompts[1]["text"].shape
    assert tokens <= rounded.family.text_tokens and width == rounded.family.text_width
    pixels = rounded.family.decode(rounded.vae, found)
    assert rounded.family.encode_pixels(rounded.vae, pixels).shape == found.shape
    if name.startswith("wan"):
        assert torch.equal(pixels, exact.family.decode(exact.vae, found))


@pytest.mark.parametrize("name", ["wan_5b", "cosmos"])
def test_a_batch_may_mix_prompts_with_and_without_a_first_frame(folder_of, name):
    held, free = Loaded(folder_of(name), FRAME), Loaded(folder_of(name))
    field = free.field(4.5, [free.prompts[0], held.prompts[1]])
    first, second = free.sampler.sample(field, free.shape, SEEDS)
    assert_close(first.result, free.results(4.5)[0], atol=1e-4, rtol=0)
    assert_close(second.result, held.results(4.5)[1], atol=1e-4, rtol=0)
    assert_close(second.result[:, :1], held.prompts[1]["held_frame"])


@pytest.mark.parametrize("name", ["sd3", "sana", "qwen_image"])
def test_pixels_are_encoded_with_the_vaes_statistics(folder_of, name):
    family = read_pipeline(folder_of(name))
    vae, pixels = family.load_vae(torch.float32), torch.tensor(np.array(FRAME))[None, None]
    signal = diffusers.image_processor.VaeImageProcessor().preprocess(FRAME)
    if name == "sd3":
        expected = (vae.encode(signal).latent_dist.mean - 0.0609) * 1.5305
    elif name == "sana":
        expected = vae.encode(signal).latent * 0.41407
    else:
        means, stds = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[
            ..., None, None
        ]
        expected = (vae.encode(signal[:, :, None]).latent_dist.mean[:, :, 0] - means) / stds
    assert_close(family.encode_pixels(vae, pixels), expected, atol=1e-4, rtol=0)


def test_the_login_node_learns_shapes_without_torch(folder_of):
    program = (
        "import sys; from pathlib import Path; from slurmrl.models.diffusion import *\n"
        "for each in sys.argv[1:]: print(read_pipeline(Path(each)).tokens(Canvas(32, 64)))\n"
        "assert not {'torch', 'diffusers', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *map(folder_of, FAMILIES)])
    assert [int(each) for each in printed.split()] == [128, 128, 128, 512, 8, 8, 8, 2, 8, 8, 8]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_class_name": "StableDiffusionXLPipeline"}, "holds a StableDiffusionXLPipeline, which"),
        ({"vae": [None, None]}, "has no vae"),
        ({"text_encoder": ["own_code", "Encoder"]}, "text_encoder comes from 'own_code'"),
        (
            {"transformer_2": ["diffusers", "WanTransformer3DModel"]},
            "two transformers, and no boundary",
        ),
    ],
)
def test_a_pipeline_that_is_not_covered_is_refused(folder_of, tmp_path, changes, cause):
    index = shutil.copytree(folder_of("wan"), tmp_path / "wan") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    assert is_pipeline(index.parent) and not is_pipeline(tmp_path)
    with pytest.raises(BadInput, match=cause):
        read_pipeline(index.parent)


@pytest.mark.parametrize(
    ("name", "canvas", "cause"),
    [
        ("sd3", Canvas(16, 18), "multiples of 4"),
        ("sd3", Canvas(16, 68), "at most 64"),
        ("flux", Canvas(16, 16, 5), "makes images"),
        ("wan", Canvas(16, 16, 8), "one frame more than a multiple of 4"),
        ("wan_5b", Canvas(48, 32, 5), "multiples of 32"),
    ],
)
def test_a_size_that_the_model_cannot_make_is_refused(folder_of, name, canvas, cause):
    with pytest.raises(BadInput, match=cause):
        read_pipeline(folder_of(name)).latent_shape(canvas)

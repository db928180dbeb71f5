"""Each diffusion family, small and random, against its real diffusers pipeline."""

import diffusers
import torch
from tiny_diffusion import make_pipeline

from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.sampler import FlowSampler

PROMPTS = ["a cat", "two red dogs on a hill"]


def test_sd3(tmp_path):
    family, canvas = read_pipeline(make_pipeline(tmp_path)), Canvas(16, 24)
    encoders = family.load_encoders(torch.float32)
    prompts, negative = family.encode_prompts(encoders, PROMPTS), family.encode_negative(encoders)
    field = family.field(family.load_transformer(torch.float32), prompts, 4.5, negative)
    sampler, shape = FlowSampler(family.schedule(4, canvas), 0.7), family.latent_shape(canvas)
    results = torch.stack([each.result for each in sampler.sample(field, shape, [1, 2])])
    vae = family.load_vae(torch.float32)
    pixels = family.decode(vae, results)
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path)(
        PROMPTS,
        height=16,
        width=24,
        num_inference_steps=4,
        guidance_scale=4.5,
        generator=[torch.Generator().manual_seed(seed) for seed in (1, 2)],
        output_type="np",
    ).images
    assert (pixels[:, 0] - 255 * torch.tensor(expected)).abs().max() < 0.51
    assert family.encode_pixels(vae, pixels).shape == results.shape

    noisy = sampler.sample(field, shape, [1, 2], [range(2), range(1, 3)])
    before, after = (torch.stack([each.latents[place] for each in noisy]) for place in (0, 1))
    again = sampler.transition(field, before, torch.tensor([0, 1])).log_prob(after)
    torch.testing.assert_close(again, torch.stack([each.log_probs[0] for each in noisy]))

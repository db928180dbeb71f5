"""Images a second from a worker's engine, and from the plain diffusers pipeline at its best batch.

python benchmarks/diffusion/sampling.py FOLDER [--profile]

The model has SD3.5-medium's shape, and stays in FOLDER for `step.py`. Both sides go from new
prompts to PIL images, with guidance. Ours also draws each step's noise, and keeps Flow-GRPO's
latents and log-probs. On CPUs, this rehearses with a tiny model.
"""

import argparse
import gc
import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import diffusers
import torch
from PIL import Image
from shapes import DEVICE, DTYPE, GUIDANCE, ON_GPU, REPEATS, saved, spread, write_project

from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.models.diffusion.loaded import training_sampler
from slurmrl.models.diffusion.media import Caption
from slurmrl.rollout.diffusion.engine import DenoisingRequest, DiffusersEngine

PROMPTS = (f"{number} cats on a hill" for number in itertools.count())
SIDE, STEPS, GROUP, IMAGES = 512 if ON_GPU else 32, 10, 16, 32
BATCHES = (4, 8, 16, 32)


def rate(sample: Callable[[], int]) -> float:
    """Both sides end with pixels on the host, so the GPU has finished."""
    start = time.perf_counter()
    return sample() / (time.perf_counter() - start)


def plain_rates(model: Path) -> list[float]:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, dtype=DTYPE).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)

    def sample(batch: int, images: int, steps: int = STEPS) -> int:
        each = min(batch, GROUP)
        for _ in range(images // batch):
            pipeline(
                list(itertools.islice(PROMPTS, batch // each)),
                num_images_per_prompt=each,
                height=SIDE,
                width=SIDE,
                num_inference_steps=steps,
                guidance_scale=GUIDANCE,
            )
        return images

    tried = {}
    for batch in BATCHES:
        sample(batch, batch, steps=1)
        tried[batch] = rate(partial(sample, batch, batch))
    print("diffusers by batch:", ", ".join(f"{r:.2f} at {batch}" for batch, r in tried.items()))
    best = max(tried, key=tried.__getitem__)
    return [rate(partial(sample, best, IMAGES)) for _ in range(REPEATS)]


def our_rates(model: Path, config: Config, profiles: bool) -> list[float]:
    engine = DiffusersEngine(model, config, config.trainer.dtype, torch.device(DEVICE))
    sampler = training_sampler(engine.family, config.diffusion)

    def sample(images: int = IMAGES) -> int:
        for prompt in itertools.islice(PROMPTS, images // GROUP):
            seeds = list(range(GROUP))
            engine.add(DenoisingRequest(0, Caption(prompt), seeds, sampler, range(STEPS), prompt))
        made = []
        while engine.is_busy():
            made += [Image.fromarray(s.pixels[0]) for done in engine.step() for s in done.samples]
        return len(made)

    print(f"slurmrl's first batch, with compiling: {GROUP / rate(partial(sample, GROUP)):.1f} s")
    rates = [rate(sample) for _ in range(REPEATS)]
    if profiles:
        with torch.profiler.profile() as profile:
            sample(GROUP)
        by = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        for event in sorted(profile.key_averages(), key=lambda each: -getattr(each, by))[:24]:
            print(f"{getattr(event, by) / 1e3:9.1f} ms {event.count:6} x {event.key[:110]}")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--profile", action="store_true", help="list the kernels of one batch")
    options = parser.parse_args()
    model = saved(options.folder, "sd3")
    print(f"diffusers: {spread(plain := plain_rates(model))} images a second", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"height": SIDE, "width": SIDE, "steps": STEPS, "sampling_batch": GROUP}
        config = load_config(write_project(Path(scratch, "project"), model, **sizes))
    ours = our_rates(model, config, options.profile)
    print(f"slurmrl: {spread(ours)} images a second, {median(ours) / median(plain):.2f} times that")


if __name__ == "__main__":
    main()

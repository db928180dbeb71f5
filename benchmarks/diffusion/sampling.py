"""Images a second from our sampler and from the plain diffusers pipeline, each at its best batch.

python benchmarks/diffusion/sampling.py [--model FOLDER] [--batches 1 2 4 8 16 32]

Without a folder, the model has SD3.5-medium's shape and random weights. Both sides use the same
networks, and go from text to pixels with guidance. Ours also draws each step's noise, and keeps
Flow-GRPO's latents and log-probs. The last line shows what compiling the blocks would add to ours.
On CPUs, rehearse with `--layers 1 --side 32 --prompts 1 --group 2 --steps 2 --batches 2`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import diffusers
import torch
import transformers

from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.sampler import FlowSampler

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
from tiny_diffusion import TEXT, padding_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GUIDANCE, NOISE_LEVEL, REPEATS = 4.5, 0.7, 3


def save_sd35_medium(folder: Path, layers: int | None) -> None:
    def clip(width: int, depth: int) -> torch.nn.Module:
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
        sizes |= {"num_hidden_layers": layers or depth, "num_attention_heads": width // 64}
        config = transformers.CLIPTextConfig(**TEXT, **sizes)
        return transformers.CLIPTextModelWithProjection(config).bfloat16()

    t5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    with torch.device(DEVICE):
        transformer = diffusers.SD3Transformer2DModel(
            num_layers=layers or 24,
            num_attention_heads=24,
            caption_projection_dim=1536,
            pos_embed_max_size=384,
            dual_attention_layers=tuple(range(13)),
            qk_norm="rms_norm",
        ).bfloat16()
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            shift_factor=0.0609,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
        config = transformers.T5Config(**TEXT, **t5, num_layers=layers or 24)
        encoders = {"text_encoder": clip(768, 12), "text_encoder_2": clip(1280, 32)}
        encoders["text_encoder_3"] = transformers.T5EncoderModel(config).bfloat16()
    diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **encoders,
        **{f"tokenizer{suffix}": padding_tokenizer(77) for suffix in ("", "_2", "_3")},
    ).save_pretrained(folder)


class Contest:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
        self.pipeline.to(DEVICE).set_progress_bar_config(disable=True)
        self.family, self.options = read_pipeline(folder), options
        self.prompts = [f"{n} cats on a hill" for n in range(options.prompts)]
        self.total = options.prompts * options.group

    def plain(self, batch: int) -> None:
        """It too encodes a prompt once for all of its images in a batch."""
        options, each = self.options, min(batch, self.options.group)
        prompts = self.prompts * (options.group // each)
        for start in range(0, len(prompts), batch // each):
            self.pipeline(
                prompts[start : start + batch // each],
                num_images_per_prompt=each,
                height=options.side,
                width=options.side,
                num_inference_steps=options.steps,
                guidance_scale=GUIDANCE,
            )

    @torch.no_grad()
    def ours(self, batch: int) -> None:
        family, parts, options = self.family, self.pipeline.components, self.options
        canvas = Canvas(options.side, options.side)
        sampler = FlowSampler(family.schedule(options.steps, canvas), NOISE_LEVEL)
        prompts = [family.encode_prompts(parts, [prompt])[0] for prompt in self.prompts]
        shape, negative = family.latent_shape(canvas), family.encode_negative(parts)
        for start in range(0, self.total, batch):
            seeds = range(self.total)[start : start + batch]
            own = [prompts[seed // options.group] for seed in seeds]
            field = family.field(parts["transformer"], own, GUIDANCE, negative)
            samples = sampler.sample(field, shape, seeds, [range(sampler.steps)] * len(own), DEVICE)
            family.decode(parts["vae"], torch.stack([each.result for each in samples]))

    def rates(self, run: Callable[[int], None], batches: list[int]) -> dict[int, float]:
        """Images a second by batch size, up to one that does not fit. A first run warms up."""
        rates = {}
        for batch in batches:
            seconds = []
            try:
                for _ in range(1 + REPEATS):
                    start = time.perf_counter()
                    run(batch)  # both end with pixels on the host, so the GPU has finished
                    seconds.append(time.perf_counter() - start)
            except torch.OutOfMemoryError:
                break
            rates[batch] = self.total / median(seconds[1:])
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--layers", type=int, help="of each random network")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    for name, default in {"side": 512, "steps": 10, "prompts": 4, "group": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    total = options.prompts * options.group
    if any(total % n or max(n, options.group) % min(n, options.group) for n in options.batches):
        parser.error("each batch must divide the images, and divide a group or hold whole groups")
    with tempfile.TemporaryDirectory() as scratch:
        if not options.model:
            save_sd35_medium(Path(scratch), options.layers)
        contest = Contest(options.model or Path(scratch), options)
        plain = contest.rates(contest.plain, options.batches)

        def show(name: str, rates: dict[int, float]) -> None:
            listed = ", ".join(f"{rate:.2f} at {batch}" for batch, rate in rates.items())
            ratio = max(rates.values()) / max(plain.values())
            print(f"{name}: {ratio:.2f} times the pipeline. Images a second: {listed}", flush=True)

        show("diffusers", plain)
        show("slurmrl", ours := contest.rates(contest.ours, options.batches))
        for block in contest.pipeline.transformer.transformer_blocks:
            block.compile(dynamic=False)
        show("slurmrl, compiled", contest.rates(contest.ours, [max(ours, key=ours.__getitem__)]))


if __name__ == "__main__":
    main()

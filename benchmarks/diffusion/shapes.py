"""Pipelines with published shapes and random weights, and the project that trains one.

Their text encoders have two layers, which saves writing and reading 10 GB or more. Both sides of a
comparison encode each prompt once. Without a GPU, the pipelines are the tests' tiny ones.
"""

import json
import sys
from pathlib import Path
from statistics import median

import diffusers
import torch
import transformers

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
from tiny_diffusion import TEXT, make_pipeline, padding_tokenizer

diffusers.utils.logging.disable_progress_bar()
transformers.utils.logging.disable_progress_bar()
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
GUIDANCE, NOISE_LEVEL, CLIP, KL, RANK, ALPHA, LR = 4.5, 0.7, 1e-4, 0.04, 32, 64, 3e-4
REPEATS = 3
_T5 = TEXT | {
    "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 2,
    "feed_forward_proj": "gated-gelu",
}  # fmt: skip
_EULER = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
_REWARDS = """
import numpy

def red({0}):
    return [numpy.asarray(each)[..., 0].mean() / 255 for each in {0}]
"""


def _clip(width: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": width // 64}
    return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**TEXT, **sizes))


def sd35_medium() -> diffusers.DiffusionPipeline:
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            num_layers=24,
            num_attention_heads=24,
            caption_projection_dim=1536,
            pos_embed_max_size=384,
            dual_attention_layers=tuple(range(13)),
            qk_norm="rms_norm",
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            scaling_factor=1.5305,
            shift_factor=0.0609,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        scheduler=_EULER,
        text_encoder=_clip(768),
        text_encoder_2=_clip(1280),
        text_encoder_3=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        **{f"tokenizer{suffix}": padding_tokenizer(77) for suffix in ("", "_2", "_3")},
    )


def wan_1_3b() -> diffusers.DiffusionPipeline:
    sizes = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
    return diffusers.WanPipeline(
        transformer=diffusers.WanTransformer3DModel(**sizes),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=_EULER,
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        tokenizer=padding_tokenizer(),
    )


SHAPES = {"sd3": sd35_medium, "wan": wan_1_3b}


def saved(folder: Path, family: str) -> Path:
    """The pipeline's folder, which is made if no earlier benchmark has left it."""
    if (model := folder / family).exists():
        return model
    if not ON_GPU:
        return make_pipeline(model, family)
    torch.manual_seed(0)
    with torch.device(DEVICE):  # a CPU takes minutes to draw so many weights
        pipeline = SHAPES[family]()
    pipeline.to(dtype=DTYPE).save_pretrained(model)
    del pipeline
    torch.cuda.empty_cache()
    return model


def write_project(folder: Path, model: Path, **diffusion: int) -> Path:
    """A config with Flow-GRPO's published settings, in which the plan chooses all else."""
    folder.mkdir()
    rows = [json.dumps({"prompt": f"{number} cats on a hill"}) for number in range(256)]
    (folder / "train.jsonl").write_text("\n".join(rows))
    medium = "videos" if diffusion.get("frames", 1) > 1 else "images"
    (folder / "rewards.py").write_text(_REWARDS.format(medium))
    settings = {"guidance": GUIDANCE, "noise_level": NOISE_LEVEL, "clip": CLIP}
    config = {
        "run_dir": "run",
        "model": {"path": str(model.resolve())},
        "data": {"train": "train.jsonl"},
        "rewards": [{"fn": "rewards.py:red"}],
        "algorithm": {"name": "flow_grpo", "kl": KL},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "diffusion": settings | diffusion,
        "trainer": {"lr": LR, "dtype": str(DTYPE).removeprefix("torch.")},
        "cluster": {"backend": "local", "gpus_per_node": int(ON_GPU)},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

"""Tiny random diffusers pipelines, with the parts and the peculiarities of the published ones."""

from pathlib import Path

import diffusers
import torch
import transformers
from tiny import CHARACTERS, make_tokenizer

TEXT = {"vocab_size": 3 + len(CHARACTERS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDTH = 16
"""Of the text's embeddings."""


def make_pipeline(folder: Path, family: str = "sd3", **transformer) -> Path:
    """Saves a pipeline of one of `FAMILIES`. Keywords change its transformer's config."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        FAMILIES[family](**transformer).save_pretrained(folder)
    return folder


def _tokenizer(length=16):
    tokenizer = make_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = "<unk>", length
    return tokenizer


def _clip(model_class, width):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 16}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 16}
    return model_class(transformers.CLIPTextConfig(**TEXT, **sizes, **layers))


def _t5(model_class=transformers.T5EncoderModel):
    sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return model_class(model_class.config_class(**TEXT, **sizes))


def _image_vae():
    """It halves each side."""
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        latent_channels=4,
        norm_num_groups=2,
        scaling_factor=1.5305,
        shift_factor=0.0609,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def _sd3(**changes):
    config = {
        "sample_size": 8, "patch_size": 2, "in_channels": 4, "out_channels": 4, "num_layers": 2,
        "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16,
        "joint_attention_dim": WIDTH, "pooled_projection_dim": 12, "pos_embed_max_size": 16,
        "dual_attention_layers": (0,), "qk_norm": "rms_norm",
    }  # fmt: skip
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**config | changes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_image_vae(),
        text_encoder=_clip(transformers.CLIPTextModelWithProjection, 4),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection, 8),
        text_encoder_3=_t5(),
        **{f"tokenizer{suffix}": _tokenizer() for suffix in ("", "_2", "_3")},
    )


FAMILIES = {"sd3": _sd3}

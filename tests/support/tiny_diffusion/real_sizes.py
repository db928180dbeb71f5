"""Pipelines of the published shapes, whose files of weights have headers and holes."""

import diffusers
import torch
import transformers
from published.real_sizes import write_headers

from . import make_pipeline

_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_XXL["feed_forward_proj"] = "gated-gelu"


def _clip(width, layers):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    counts = {"num_hidden_layers": layers, "num_attention_heads": width // 64}
    return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**sizes, **counts))


def _sd35_medium():
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=24, num_attention_heads=24, caption_projection_dim=1536,
        pos_embed_max_size=384, dual_attention_layers=tuple(range(13)), qk_norm="rms_norm",
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512], layers_per_block=2, latent_channels=16,
    )  # fmt: skip
    return {
        "transformer": (transformer, "bfloat16"),
        "vae": (vae, "bfloat16"),
        "text_encoder": (_clip(768, 12), "float16"),
        "text_encoder_2": (_clip(1280, 32), "float16"),
        "text_encoder_3": (transformers.T5EncoderModel(transformers.T5Config(**_XXL)), "float16"),
    }


def _wan(**sizes):
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=256384, **_XXL))
    return {
        "transformer": (diffusers.WanTransformer3DModel(**sizes), "float32"),
        "vae": (diffusers.AutoencoderKLWan(), "float32"),
        "text_encoder": (encoder, "float32"),
    }


REAL = {
    "stable-diffusion-3.5-medium": ("sd3", _sd35_medium),
    "Wan2.1-T2V-1.3B": ("wan", lambda: _wan(num_attention_heads=12, ffn_dim=8960, num_layers=30)),
    "Wan2.1-T2V-14B": ("wan", _wan),
}


def make_hollow_pipeline(folder, name):
    """The tokenizers and the scheduler are the tiny pipeline's."""
    family, networks = REAL[name]
    make_pipeline(folder, family)
    with torch.device("meta"):
        parts = networks()
    for part, (network, dtype) in parts.items():
        (tiny,) = (folder / part).glob("*.safetensors")
        tiny.unlink()
        is_ours = isinstance(network, diffusers.ModelMixin)
        config = network.to_json_string() if is_ours else network.config.to_json_string()
        (folder / part / "config.json").write_text(config)
        tensors = network.state_dict().items() if is_ours else network.named_parameters()  # untied
        entries = {name: (_DTYPES[dtype], [*tensor.shape]) for name, tensor in tensors}
        write_headers(folder / part, entries, tiny.stem)
    return folder

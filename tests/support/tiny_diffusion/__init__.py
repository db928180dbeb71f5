"""Tiny random diffusers pipelines, with the parts and the peculiarities of the published ones."""

from importlib.util import find_spec
from pathlib import Path

import diffusers
import torch
import transformers
from tiny import CHARACTERS, make_tokenizer

TEXT = {"vocab_size": 3 + len(CHARACTERS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDTH = 16
"""Of the text's embeddings."""
_DECODER = TEXT | {
    "hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2,
}  # fmt: skip
_SOLVER = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def make_pipeline(folder: Path, family: str = "sd3", **transformer) -> Path:
    """Saves a pipeline of one of `FAMILIES`. Keywords change its transformer's config."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        FAMILIES[family](**transformer).save_pretrained(folder)
    return folder


def padding_tokenizer(length=16):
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
        **{f"tokenizer{suffix}": padding_tokenizer() for suffix in ("", "_2", "_3")},
    )


def _sd3_without_t5(**changes):
    pipeline = _sd3(**changes)
    pipeline.register_modules(text_encoder_3=None, tokenizer_3=None)
    return pipeline


def _flux(**changes):
    config = {
        "in_channels": 16, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8,
        "num_attention_heads": 2, "joint_attention_dim": WIDTH, "pooled_projection_dim": 8,
        "guidance_embeds": True, "axes_dims_rope": (2, 2, 4),
    }  # fmt: skip
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(**config | changes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=_image_vae(),
        text_encoder=_clip(transformers.CLIPTextModel, 8),
        text_encoder_2=_t5(),
        tokenizer=padding_tokenizer(),
        tokenizer_2=padding_tokenizer(),
    )


def _sana(**changes):
    config = {
        "in_channels": 4, "out_channels": 4, "num_layers": 1, "num_attention_heads": 2,
        "attention_head_dim": 8, "num_cross_attention_heads": 2, "cross_attention_head_dim": 8,
        "cross_attention_dim": 16, "caption_channels": WIDTH, "timestep_scale": 0.001,
    }  # fmt: skip
    halves = {
        "block_types": "ResBlock", "block_out_channels": (8, 8), "layers_per_block": (1, 1),
        "qkv_multiscales": ((), ()),
    }  # fmt: skip
    vae = {f"{half}_{key}": halves[key] for half in ("encoder", "decoder") for key in halves}
    gemma = transformers.Gemma2Config(**_DECODER, head_dim=8)
    return diffusers.SanaPipeline(
        transformer=diffusers.SanaTransformer2DModel(**config | changes),
        scheduler=diffusers.DPMSolverMultistepScheduler(**_SOLVER, flow_shift=3.0),
        vae=diffusers.AutoencoderDC(**vae, latent_channels=4, scaling_factor=0.41407),
        text_encoder=transformers.Gemma2Model(gemma),
        tokenizer=padding_tokenizer(),
    )


def _qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_DECODER | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": WIDTH},
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def _causal_vae(model_class=diffusers.AutoencoderKLWan, **changes):
    """It has the published ones' compression: 8 along each side, and 4 in time."""
    statistics = {"latents_mean": [-0.7, 0.1, 0.9, 1.5], "latents_std": [2.8, 1.4, 2.3, 1.2]}
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return model_class(**statistics, **sizes, **changes)


def _qwen_image(**changes):
    config = {
        "in_channels": 16, "out_channels": 4, "num_layers": 2, "attention_head_dim": 8,
        "num_attention_heads": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4),
    }  # fmt: skip
    shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(**config | changes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        vae=_causal_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=_qwen_vl(),
        tokenizer=padding_tokenizer(),
    )


def _wan_parts(**changes):
    config = {
        "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4,
        "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 32,
    }  # fmt: skip
    return {
        "transformer": diffusers.WanTransformer3DModel(**config | changes),
        "scheduler": diffusers.UniPCMultistepScheduler(**_SOLVER, flow_shift=3.0),
        "vae": _causal_vae(),
        "text_encoder": _t5(transformers.UMT5EncoderModel),
        "tokenizer": padding_tokenizer(),
    }


def _wan(**changes):
    return diffusers.WanPipeline(**_wan_parts(**changes))


def _wan_from_frame(**changes):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    clip = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    return diffusers.WanImageToVideoPipeline(
        **_wan_parts(in_channels=12, image_dim=8, added_kv_proj_dim=24, **changes),
        image_encoder=transformers.CLIPVisionModelWithProjection(clip),
        image_processor=transformers.CLIPImageProcessor(size=8, crop_size=8),
    )


def _wan_5b(**changes):
    patched = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    parts = _wan_parts(**changes) | {"vae": _causal_vae(**patched, is_residual=True)}
    return diffusers.WanPipeline(**parts, expand_timesteps=True)


def _wan_a14b(**changes):
    second = _wan_parts(**changes)["transformer"]
    return diffusers.WanPipeline(
        **_wan_parts(**changes), transformer_2=second, boundary_ratio=0.875
    )


def _wan_a14b_from_frame(**changes):
    return diffusers.WanImageToVideoPipeline(
        **_wan_a14b(in_channels=12, **changes).components, boundary_ratio=0.9
    )


class NoGuardrail:
    """Cosmos's pipeline insists on one. The real one is gigabytes, and these weights are random."""

    def to(self, device):
        pass

    def check_text_safety(self, prompt):
        return True


def _cosmos(**changes):
    config = {
        "in_channels": 5, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 12,
        "num_layers": 2, "text_embed_dim": 8, "adaln_lora_dim": 4, "max_size": (8, 16, 16),
        "extra_pos_embed_type": None, "use_crossattn_projection": True,
        "crossattn_proj_in_channels": 2 * WIDTH, "encoder_hidden_states_channels": 8,
        "concat_padding_mask": bool(find_spec("torchvision")),
    }  # fmt: skip
    karras = {"use_karras_sigmas": True, "sigma_min": 0.01, "sigma_max": 200.0}
    tokenizer = padding_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }}</s>{% endfor %}"
    )
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline(
        transformer=diffusers.CosmosTransformer3DModel(**config | changes),
        scheduler=diffusers.UniPCMultistepScheduler(**_SOLVER, **karras),
        vae=_causal_vae(),
        text_encoder=_qwen_vl(),
        tokenizer=tokenizer,
        safety_checker=NoGuardrail(),
    )
    pipeline.register_modules(safety_checker=None)
    return pipeline


FAMILIES = {
    "sd3": _sd3,
    "sd3_without_t5": _sd3_without_t5,
    "flux": _flux,
    "sana": _sana,
    "qwen_image": _qwen_image,
    "wan": _wan,
    "wan_from_frame": _wan_from_frame,
    "wan_5b": _wan_5b,
    "wan_a14b": _wan_a14b,
    "wan_a14b_from_frame": _wan_a14b_from_frame,
    "cosmos": _cosmos,
}

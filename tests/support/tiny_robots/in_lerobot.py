"""Runs in LeRobot's Python: makes tiny policies there, and says how policies act there.

    in_lerobot.py record                  rewrites `written`, which CI compares with
    in_lerobot.py new TYPE FOLDER JSON    saves a policy that has these settings
    in_lerobot.py act FOLDER FILE         writes its actions and losses on the seeded observations

Only sizes are patched, and the processor of SmolVLM, of which SmolVLA reads two unused numbers.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import seeded
import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.smolvla import smolvlm_with_expert
from safetensors import safe_open
from seeded import ACTION, FRONT, SEEN, STATE, WRIST

WRITTEN = Path(__file__).with_name("written")
SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
BACKBONES = {
    "smolvla": {
        "scale_factor": 2,
        "text_config": {
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 5, "head_dim": 8,
            "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 104,
        },
        "vision_config": {
            "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1,
            "num_attention_heads": 2, "image_size": 32, "patch_size": 8,
        },
    },
    "smolvla-450m": {
        "scale_factor": 4,
        "text_config": {
            "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "head_dim": 64,
            "num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49280,
        },
        "vision_config": {
            "hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16,
        },
    },
}  # fmt: skip
TINY = {"chunk_size": 4, "n_action_steps": 4, "max_state_dim": 40, "max_action_dim": 10}
SETTINGS = {
    "smolvla": TINY | {
        "num_steps": 3, "num_vlm_layers": 4, "resize_imgs_with_padding": (32, 32),
        "empty_cameras": 1, "pad_language_to": "max_length",
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": "MIN_MAX", "ACTION": "MEAN_STD"},
    },
    "smolvla-450m": {},
    "pi05": TINY | {"num_inference_steps": 3, "image_resolution": (28, 28)},
}  # fmt: skip


def shrink():
    gemmas = {"gemma_2b": (32, 3, 48, 8, 1, 4), "gemma_300m": (16, 3, 24, 8, 1, 4)}
    paligemma = modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma
    expert = modeling_pi05.PiGemmaForCausalLM

    def small_paligemma(config):
        vision, config.text_config.vocab_size = config.vision_config, 104
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers = 32, 24, 1
        vision.projection_dim = config.text_config.hidden_size
        return paligemma(config)

    def small_expert(config):
        config.vocab_size = 104
        return expert(config)

    modeling_pi05.get_gemma_config = lambda name: modeling_pi05.GemmaConfig(*gemmas[name])
    modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma = small_paligemma
    modeling_pi05.PiGemmaForCausalLM = small_expert
    processor = Mock(tokenizer=Mock(fake_image_token_id=0, global_image_token_id=0))
    smolvlm_with_expert.AutoProcessor = Mock(from_pretrained=Mock(return_value=processor))


def new(name, folder, changes="{}"):
    folder, settings = Path(folder), SETTINGS[name] | json.loads(changes)
    seeded.write_tokenizer(backbone := SCRATCH / name)
    if modes := settings.get("normalization_mapping"):
        settings["normalization_mapping"] = {k: NormalizationMode(v) for k, v in modes.items()}
    cameras = FRONT, "observation.images.side", WRIST
    inputs = dict.fromkeys(cameras, PolicyFeature(FeatureType.VISUAL, (3, 24, 24)))
    inputs[STATE] = PolicyFeature(FeatureType.STATE, (seeded.SIZES[STATE],))
    outputs = {ACTION: PolicyFeature(FeatureType.ACTION, (seeded.SIZES[ACTION],))}
    key = "vlm_model_name" if name in BACKBONES else "text_tokenizer_name"
    settings |= {"input_features": inputs, "output_features": outputs, key: str(backbone)}
    folder.mkdir(parents=True)
    if name in BACKBONES:
        vlm = {"model_type": "smolvlm", "tie_word_embeddings": False} | BACKBONES[name]
        vlm["text_config"] |= {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 100000}
        for file in (backbone / "config.json", folder / "backbone_config.json"):
            file.write_text(json.dumps(vlm, indent=2))
    config = make_policy_config(name.partition("-")[0], device="cpu", **settings)
    policy = get_policy_class(config.type)(config)
    before, after = make_pre_post_processors(config, dataset_stats=seeded.statistics())
    before.steps[0].rename_map = {"observation.images.top": FRONT}
    setattr(config, key, SMOLVLM if name in BACKBONES else "google/paligemma-3b-pt-224")
    for part in (policy, before, after):
        part.save_pretrained(folder)
    reseed(folder)


def reseed(folder):
    from safetensors.numpy import save_file

    weights = {name: seeded.weight(name, shape) for name, shape in shapes(folder).items()}
    save_file(weights, folder / "model.safetensors")


def shapes(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


@torch.no_grad()
def act(folder, file):
    config = PreTrainedConfig.from_pretrained(folder)
    if config.type == "smolvla":
        config.vlm_model_name = tempfile.mkdtemp(dir=SCRATCH)
        shutil.copy(
            Path(folder, "backbone_config.json"), Path(config.vlm_model_name, "config.json")
        )
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    before, after = make_pre_post_processors(config, pretrained_path=folder)
    rows = seeded.observations(SEEN)
    batch = {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]}
    batch |= {key: batch[key].permute(0, 3, 1, 2) / 255 for key in SEEN}
    actions, is_padding = map(torch.from_numpy, seeded.demonstration(config.chunk_size))
    batch = before(batch | {"task": seeded.INSTRUCTIONS, ACTION: actions})
    noise = torch.from_numpy(seeded.noise((config.chunk_size, config.max_action_dim)))
    acted = after(policy.eval().predict_action_chunk(dict(batch), noise=noise))
    policy.model.sample_noise = lambda *_: noise
    policy.model.sample_time = lambda *_: torch.from_numpy(seeded.TIMES)
    losses = policy(batch | {"action_is_pad": is_padding}, reduction="none")[0]
    Path(file).write_text(json.dumps({"actions": acted.tolist(), "losses": losses.tolist()}))


def record():
    for name in SETTINGS:
        shutil.rmtree(folder := WRITTEN / name, ignore_errors=True)
        new(name, folder)
        if "-" not in name:
            act(folder, folder / "results.json")
        (folder / "tensors.json").write_text(json.dumps(shapes(folder), separators=(",", ":")))
        (folder / "model.safetensors").unlink()
        shutil.rmtree(folder / "tokenizer")


if __name__ == "__main__":
    shrink()
    with tempfile.TemporaryDirectory() as scratch:
        SCRATCH = Path(scratch)
        {"record": record, "new": new, "act": act}[sys.argv[1]](*sys.argv[2:])

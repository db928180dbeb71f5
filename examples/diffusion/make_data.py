"""Writes prompts, captioned images of coloured squares, and a tiny SANA pipeline to train on them.

A square has one of four colours and one of four places. Four of those sixteen are held out: neither
the warm start nor RL sees their prompts or their images, and only the VAE is fitted to all sixteen.
Half of the other rows have the image of any square that is not held out, so the warm start learns
to draw squares but heeds the prompt only in part.
"""

import json
import shutil
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rewards import COLOURS, PLACES, SIDE, quadrant

WIDTH = 16


def draw(colour: str, place: str) -> np.ndarray:
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    quadrant(pixels, place)[:] = COLOURS[colour]
    return pixels


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = ["<pad>", "<unk>", "<bos>", *COLOURS, "top", "bottom", "left", "right"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $0", None, [("<bos>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>"
    )


def make_text_encoder() -> transformers.Gemma2Model:
    """It stays random, which is enough to tell so few words apart."""
    sizes = {"vocab_size": 16, "hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    encoder = transformers.Gemma2Model(transformers.Gemma2Config(**sizes, **counts))
    torch.nn.init.normal_(encoder.embed_tokens.weight)
    return encoder


def make_vae(images: list[np.ndarray]) -> diffusers.AutoencoderDC:
    """Trains one that halves each side."""
    half = {"block_types": "ResBlock", "block_out_channels": (8, 8), "layers_per_block": (1, 1)}
    half["qkv_multiscales"] = ((), ())
    halves = {f"{name}_{key}": half[key] for name in ("encoder", "decoder") for key in half}
    vae = diffusers.AutoencoderDC(**halves, latent_channels=4)
    signals = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), 1e-2)
    for _ in range(200):
        latents = vae.encode(signals).latent
        blurred = latents + 0.3 * latents.std() * torch.randn_like(latents)
        optimizer.zero_grad()
        (vae.decode(blurred).sample - signals).square().mean().backward()
        optimizer.step()
    vae.register_to_config(scaling_factor=latents.square().mean().rsqrt().item())
    return vae


def make_pipeline(images: list[np.ndarray]) -> diffusers.SanaPipeline:
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=WIDTH,
        sample_size=SIDE // 2,
        interpolation_scale=1,  # which adds positions
    )
    return diffusers.SanaPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=make_vae(images),
        text_encoder=make_text_encoder(),
        tokenizer=make_tokenizer(),
    )


def write_rows(name: str, rows: list[dict[str, str]]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    squares = list(product(COLOURS, PLACES))
    rows = [{"prompt": f"{c} {p}", "colour": c, "place": p} for c, p in squares]
    write_rows("eval.jsonl", held_out := rows[::5])

    Path("images").mkdir(exist_ok=True)
    trained, captioned = [row for row in rows if row not in held_out], []
    for row in trained:
        path = f"images/{row['prompt'].replace(' ', '-')}.png"
        Image.fromarray(draw(row["colour"], row["place"])).save(path)
        captioned += [each | {"image": path} for each in [row] * len(trained) + trained]
    write_rows("train.jsonl", captioned)
    make_pipeline([draw(*square) for square in squares]).save_pretrained("model")
    for weights in Path("model").rglob("*.safetensors"):  # which are written for their owner alone
        shutil.copymode("train.jsonl", weights)


if __name__ == "__main__":
    main()

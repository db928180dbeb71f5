"""Writes videos of a square that moves, their first frames, and a tiny Wan pipeline to train.

Most captions name any direction at all, so the warm start learns to move the square but heeds the
prompt only in part. RL never sees the first frames of eval.jsonl.
"""

import json
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from rewards import DIRECTIONS, DISTANCE

SIDE, SQUARE, WIDTH, CHANNELS = 16, 4, 16, 4
STARTS = list(product((4, 6, 8), repeat=2))


def film(start: tuple[int, int], direction: str) -> np.ndarray:
    frames = np.zeros((DISTANCE + 1, SIDE, SIDE, 3), np.uint8)
    for time, frame in enumerate(frames):
        row, column = start + time * np.array(DIRECTIONS[direction])
        frame[row : row + SQUARE, column : column + SQUARE] = 255
    return frames


def make_vae(videos: list[np.ndarray]) -> diffusers.AutoencoderKLWan:
    """Trains one that quarters each side, and time."""
    sizes = {"base_dim": 12, "z_dim": CHANNELS, "dim_mult": [1, 1, 1], "num_res_blocks": 0}
    vae = diffusers.AutoencoderKLWan(
        **sizes, temperal_downsample=[True, True], scale_factor_spatial=4
    )
    signals = torch.tensor(np.stack(videos)).permute(0, 4, 1, 2, 3) / 127.5 - 1
    signals = 0.9 * signals  # the decoder clamps its output, which leaves no gradient beyond 1
    optimizer = torch.optim.Adam(vae.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 7e-3, total_steps=700, pct_start=0.1)
    for _ in range(rates.total_steps):
        batch = signals[torch.randperm(len(signals))[:4]]
        latents = vae.encode(batch).latent_dist.mode()
        spread = 0.2 * latents.std((0, 2, 3, 4), keepdim=True)
        blurred = latents + spread * torch.randn_like(latents)
        optimizer.zero_grad()
        (vae.decode(blurred).sample - batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.3)
        optimizer.step()
        rates.step()
    stds, means = torch.std_mean(vae.encode(signals).latent_dist.mode(), (0, 2, 3, 4))
    vae.register_to_config(latents_mean=means.tolist(), latents_std=stds.tolist())
    return vae


def make_pipeline(videos: list[np.ndarray]) -> diffusers.WanImageToVideoPipeline:
    """Like Wan 2.2's 5B, it holds a first frame. Its text encoder stays random."""
    words = {word: number for number, word in enumerate(["<pad>", "<unk>", *DIRECTIONS])}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=len(words), **sizes))
    # Wan attends to 512 tokens, all but one of which are zeros here, so that one must be loud.
    torch.nn.init.constant_(encoder.encoder.final_layer_norm.weight, 200)
    transformer = diffusers.WanTransformer3DModel(
        patch_size=(1, 2, 2),
        num_attention_heads=4,
        attention_head_dim=16,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=WIDTH,
        freq_dim=32,
        ffn_dim=256,
        num_layers=2,
        rope_max_seq_len=8,
    )
    return diffusers.WanImageToVideoPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=make_vae(videos),
        text_encoder=encoder,
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>"
        ),
        expand_timesteps=True,
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    Path("media").mkdir(exist_ok=True)
    rows: dict[str, list[dict[str, str]]] = {"train": [], "eval": [], "captions": []}
    videos = []
    for start, direction in product(STARTS, DIRECTIONS):
        videos.append(film(start, direction))
        first, *others = map(Image.fromarray, videos[-1])
        first.save(image := "media/{}-{}.png".format(*start))
        video = image.replace(".png", f"-{direction}.gif")
        first.save(video, save_all=True, append_images=others, duration=200)
        prompt = {"prompt": direction, "direction": direction, "image": image}
        rows["eval" if start[0] == start[1] else "train"].append(prompt)
        rows["captions"] += [{"prompt": word, "video": video} for word in (direction, *DIRECTIONS)]
    for name, listed in rows.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
    make_pipeline(videos).save_pretrained("model")


if __name__ == "__main__":
    main()

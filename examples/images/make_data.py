"""Draws the example's images beside this file, and lists them in train.jsonl and test.jsonl."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many red circles are there? Answer with a number."


def draw(rng: random.Random, red: int) -> Image.Image:
    """Among one to four blue ones, each in a cell of its own."""
    image = Image.new("RGB", (256, 256), "white")
    colours = ["red"] * red + ["blue"] * rng.randint(1, 4)
    for cell, colour in zip(rng.sample(range(16), len(colours)), colours, strict=True):
        x, y = (64 * each + rng.randint(24, 40) for each in divmod(cell, 4))
        ImageDraw.Draw(image).ellipse((x - 20, y - 20, x + 20, y + 20), colour)
    return image


def main(folder: Path = Path(__file__).parent) -> None:
    rng = random.Random(0)
    (folder / "pictures").mkdir(exist_ok=True)
    for split, count in (("train", 1500), ("test", 300)):
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                red, name = 1 + number % 6, f"pictures/{split}-{number}.png"
                draw(rng, red).save(folder / name)
                print(json.dumps({"prompt": QUESTION, "image": name, "answer": red}), file=file)


if __name__ == "__main__":
    main()

"""How many samples each order needs to reach a held-out reward, where most prompts teach nothing.

python benchmarks/cpu/rows/curriculum.py [key=value ...] [--orders ORDER...] [--seeds N...]

A prompt is a word and a digit for its kind. A tiny model is first taught the form of each kind's
answer, and the answers of the trivial kind.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/support"))
import tiny
import warm
from harness import Project

from slurmrl.tracking import history

LETTERS, SECRET = "abcdefgh", "nkknknnk"
ENDINGS = ["".join(letters) for letters in product(LETTERS, repeat=2)]
TRAINING = {"trivial": 380, "hopeless": 380, "learnable": 40}
HELD_OUT = {"trivial": 100, "learnable": 100}
TARGET = 0.95
CONFIG = """
model: {path: model}
data: {train: train.jsonl, eval: eval.jsonl, chat_template: false}
rewards: ["reward.py:is_right"]
trainer: {steps: 200, lr: 1e-3, prompts_per_step: 32, dtype: float32, max_flat_steps: null}
rollout: {group_size: 8, max_new_tokens: 4, max_staleness: 0}
eval: {every_steps: 5}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: 1}}
"""
REWARD = """
def is_right(completions, answer):
    return [text == right for text, right in zip(completions, answer)]
"""
ORDERS = ["shuffled", "pass_rate"]


def make_row(kind: str, word: str, generator: random.Random) -> dict[str, str]:
    digit, answer = {
        "trivial": ("1", word[0]),
        "hopeless": ("2", f"{generator.randrange(1000):03}"),
        "learnable": ("3", SECRET[LETTERS.index(word[0])]),
    }[kind]
    return {"prompt": f"{word}{digit}", "answer": answer, "data_source": kind}


def make_words(generator: random.Random) -> Iterator[str]:
    """The first letters take turns, so that every answer is as common as the others."""
    for endings in zip(*(generator.sample(ENDINGS, len(ENDINGS)) for _ in LETTERS), strict=True):
        yield from (first + ending for first, ending in zip(LETTERS, endings, strict=True))


def make_rows(generator: random.Random, *parts: dict[str, int]) -> list[list[dict[str, str]]]:
    """Each part has so many rows of each kind. No two rows have the same prompt."""
    words = {kind: make_words(generator) for kind in TRAINING}
    kinds = (Counter(part).elements() for part in parts)
    return [[make_row(kind, next(words[kind]), generator) for kind in each] for each in kinds]


def warm_start(folder: Path) -> None:
    """For the learnable kind, it is shown letters of the right range at random."""
    tiny.make_model(folder, dtype="float32", tie_word_embeddings=False)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.make_tokenizer()
    optimizer, generator = torch.optim.AdamW(model.parameters(), 1e-3), random.Random(1)
    for _ in range(300):
        ids, labels = [], []
        for row in make_rows(generator, dict.fromkeys(TRAINING, 20))[0]:
            is_secret = row["data_source"] == "learnable"
            answer = generator.choice(SECRET) if is_secret else row["answer"]
            prompt = tokenizer(row["prompt"])["input_ids"]
            reply = [*tokenizer.convert_tokens_to_ids([*answer]), tokenizer.eos_token_id]
            ids.append([*prompt, *reply, *[0] * (4 - len(reply))])
            labels.append([*[-100] * len(prompt), *reply, *[-100] * (4 - len(reply))])
        model(torch.tensor(ids), labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def measure(project: Project, overrides: list[str]) -> str:
    """Train until an evaluation reaches the target, and count all groups that were sampled."""

    def reached() -> dict | None:
        return next(
            (r for r in history.metrics(project.run) if r.get("eval_reward", 0) >= TARGET), None
        )

    arguments = ["config.yaml", f"run_dir={project.run.root}", *overrides]
    with project.start(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while not reached():
            try:
                job.wait(1)
                break
            except subprocess.TimeoutExpired:
                continue
        job.send_signal(signal.SIGINT)
    assert job.returncode == 0, project.logs()
    rows, size = history.metrics(project.run), project.run.first_config().rollout.group_size
    last = reached() or project.steps()[-1]
    flat = sum(r["no_variance_share"] for r in rows[1 : last["step"] + 1]) / last["step"]
    samples = f"{'' if reached() else 'over '}{last['tickets'][1] * size:,}"
    return f"{rows[0]['eval_reward']:.3f} | {last['step']} | {flat:.0%} | {samples}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--orders", nargs="+", default=ORDERS)
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    options = parser.parse_args()
    warm.enable()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder, parts = Path(temporary), make_rows(random.Random(0), TRAINING, HELD_OUT)
        warm_start(folder / "model")
        for name, part in zip(("train", "eval"), parts, strict=True):
            (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
        (folder / "config.yaml").write_text(CONFIG)
        (folder / "reward.py").write_text(REWARD)
        print("| Order | Seed | Reward at first | Steps | Flat groups | Samples |")
        for order in options.orders:
            for seed in options.seeds:
                overrides = [f"data.order={order}", f"seed={seed}", *options.overrides]
                result = measure(Project(folder, f"{order}-{seed}"), overrides)
                print(f"| `{order}` | {seed} | {result} |", flush=True)


if __name__ == "__main__":
    main()

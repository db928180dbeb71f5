"""Each method teaches a tiny random model to name the letter after the last one of a word.

python benchmarks/cpu/methods.py [METHOD...]
"""

import json
import random
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
import tiny
from harness import call_warm

LETTERS, HELD_OUT = "abcd", 64
CONFIG = """
model: {path: model}
data: {train: train.jsonl, chat_template: false}
rewards: ["reward.py:begins_rightly"]
trainer: {steps: 60, lr: 1e-3, prompts_per_step: 16, dtype: float32}
rollout: {group_size: 16, max_new_tokens: 2}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARD = """
def begins_rightly(completions, answer):
    return [text[:1] == right for text, right in zip(completions, answer)]
"""
TAUGHT = ["algorithm.name=distill", "distill.teachers=sft/export", "rewards=[]"]
RL = ("grpo", "dr_grpo", "rloo", "reinforce++", "gspo", "cispo", "sapo")
METHODS = {
    **{name: [f"algorithm.name={name}"] for name in ("sft", "dpo", "reward_model", *RL)},
    # With two tokens, its length penalty would cancel the reward of every answer.
    "dapo": ["algorithm={name: dapo, overlong_buffer: 0}"],
    "ipo": ["algorithm={name: dpo, preference_loss: ipo}"],
    "ppo": ["algorithm.name=ppo", "critic.lr_scale=1"],
    "distill": TAUGHT,
    "distill-jsd": [*TAUGHT, "distill.loss=jsd"],
    "grpo-lora": ["lora.rank=8", "trainer.lr=3e-3"],
}


def make_rows() -> list[dict[str, str]]:
    rows, generator = [], random.Random(0)
    for word in map("".join, product(LETTERS, repeat=5)):
        right = chr(ord(word[-1]) + 1)
        wrong = generator.choice([c for c in tiny.CHARACTERS[:8] if c != right])
        rows.append({"prompt": word, "answer": right, "chosen": right, "rejected": wrong})
    generator.shuffle(rows)
    return rows


@torch.no_grad()
def accuracy(folder: Path, rows: list[dict[str, str]], scores: bool = False) -> float:
    tokenizer = tiny.make_tokenizer()

    def ids(*keys: str) -> torch.Tensor:
        return torch.tensor(tokenizer(["".join(map(row.get, keys)) for row in rows])["input_ids"])

    if scores:
        model = AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)
        chosen, rejected = (model(ids("prompt", key)).logits for key in ("chosen", "rejected"))
        return (chosen > rejected).float().mean().item()
    guesses = AutoModelForCausalLM.from_pretrained(folder)(ids("prompt")).logits[:, -1].argmax(1)
    return (guesses == ids("answer")[:, -1]).float().mean().item()


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, rows = Path(temporary), make_rows()
        tiny.make_model(folder / "model", dtype="float32", tie_word_embeddings=False)
        (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows[HELD_OUT:])))
        (folder / "config.yaml").write_text(CONFIG)
        (folder / "reward.py").write_text(REWARD)
        output = call_warm(folder, [["config.yaml", *METHODS[n], f"run_dir={n}"] for n in names])
        assert "== status" not in output, output
        print(f"| Untrained | {accuracy(folder / 'model', rows[:HELD_OUT]):.2f} |")
        for name in names:
            share = accuracy(folder / name / "export", rows[:HELD_OUT], name == "reward_model")
            print(f"| `{name}` | {share:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(METHODS))

"""A tiny random model with a character tokenizer, and a task for it."""

import json
from pathlib import Path

from slurmrl.data.sequences import whole

CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789 :"
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
REWARDS = """\
def vowels(completions, **columns):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(letter in "aeiou" for letter in text) / 8 for text in texts]
"""
# Holds back the prompts of each step beyond the number in the file `allowed`, but not the
# made-up completions with which submission tries it.
GATED_REWARDS = """\
import time

def vowels(completions, due, **columns):
    while completions != ["1"] * len(due) and due[0] > int(open("allowed").read() or 0):
        time.sleep(0.02)
    return [sum(letter in "aeiou" for letter in text) / 8 for text in completions]
"""
CONFIG = """\
name: tiny
run_dir: run
model: {{path: {model}}}
data: {{train: train.jsonl, eval: eval.jsonl}}
rewards: [{{fn: "rewards.py:vowels"}}]
trainer: {{steps: 6, lr: 1e-2, prompts_per_step: 4, micro_batch_tokens: 256, dtype: float32}}
rollout: {{group_size: 4, max_new_tokens: 8}}
eval: {{every_steps: 4}}
checkpoint: {{every_steps: 2}}
cluster: {{backend: local, gpus_per_node: 0, env: {{OMP_NUM_THREADS: 1}}}}
tracking: {{samples: all}}
"""


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *CHARACTERS])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def make_model(folder: Path, family="llama", dtype="bfloat16", **settings) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 3 + len(CHARACTERS),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
        "initializer_range": 0.05,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_project(folder: Path, model: Path, rows: int = 50) -> Path:
    """A user's folder: config.yaml, rewards.py and the data."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, numbers in (("train", range(rows)), ("eval", range(95, 103))):
        lines = [json.dumps({"prompt": f"say {n}", "answer": str(n)}) + "\n" for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "config.yaml").write_text(CONFIG.format(model=model))
    return folder


def make_reward_model(folder: Path, model: Path) -> Path:
    from transformers import AutoModelForSequenceClassification

    settings = {"num_labels": 1, "pad_token_id": 0}
    AutoModelForSequenceClassification.from_pretrained(model, **settings).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(folder)
    return folder


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def learnt(prepared):
    """Each stored sequence, with what counts in capitals."""
    tokenizer = make_tokenizer()
    return [
        "".join(
            token.upper() if any(start <= i < end for start, end in each["spans"]) else token
            for i, token in enumerate(tokenizer.convert_ids_to_tokens(each["token_ids"]))
        )
        for row in prepared.train
        for each in whole(row.sequences)
    ]

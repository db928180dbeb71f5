"""Models of well-known shapes with random weights, and a task for them."""

import json
import random
from pathlib import Path

PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS = 32, 8, 128, 256
_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "tiny": (2000, 64, 96, 2, 2, 1, True),  # to try a benchmark out
    "1.5B": (151936, 1536, 8960, 28, 12, 2, True),
    "7B": (152064, 3584, 18944, 28, 28, 4, False),
    "Qwen3-small": (151936, 512, 1024, 2, 4, 2, True),  # to try one out on a GPU
    "Qwen3-1.7B": (151936, 2048, 6144, 28, 16, 8, True),
    "Qwen3-4B": (151936, 2560, 9728, 36, 32, 8, True),
    "Qwen3-8B": (151936, 4096, 12288, 36, 32, 8, False),
    "Qwen3-8B-2-layers": (151936, 4096, 12288, 2, 32, 8, False),
    "Qwen3-32B": (151936, 5120, 25600, 64, 64, 8, False),
    "Qwen3-small-A": (2048, 256, 1024, 2, 8, 4, False),  # a mixture to try a benchmark out
    "Qwen3-30B-A3B": (151936, 2048, 6144, 48, 32, 4, False),
    "Qwen3-30B-A3B-2-layers": (151936, 2048, 6144, 2, 32, 4, False),
    "Qwen3-30B-A3B-6-layers": (151936, 2048, 6144, 6, 32, 4, False),
    "Qwen3-235B-A22B": (151936, 4096, 12288, 94, 64, 4, False),
    "Qwen3.5-2B": (248320, 2048, 6144, 24, 8, 2, True),
    "OLMo3-1.7B": (151936, 2048, 6144, 28, 16, 8, True),  # OLMo 3's layers at Qwen3-1.7B's size
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8}
# It differs within every group, so that no sample can be skipped.
REWARDS = """\
from zlib import crc32

def noise(completion_ids, **columns):
    return [crc32(f"{place} {ids}".encode()) / 2**32 for place, ids in enumerate(completion_ids)]
"""


def make_config(shape: str):
    from transformers import (
        Olmo3Config,
        Qwen2Config,
        Qwen3_5TextConfig,
        Qwen3Config,
        Qwen3MoeConfig,
    )

    sizes = dict(zip(_KEYS, SHAPES[shape], strict=True))
    rest = {"max_position_embeddings": 32768, "eos_token_id": 0, "dtype": "bfloat16"}
    if shape.startswith("OLMo3"):
        return Olmo3Config(**sizes, **rest, architectures=["Olmo3ForCausalLM"])
    if shape.startswith("Qwen3.5"):
        rest |= {"linear_num_value_heads": 16, "architectures": ["Qwen3_5ForCausalLM"]}
        return Qwen3_5TextConfig(**sizes, **rest)
    if "-A" in shape:
        rest |= {"head_dim": 128, **_EXPERTS}
        rest["moe_intermediate_size"] = sizes["intermediate_size"] // rest["num_experts_per_tok"]
        return Qwen3MoeConfig(**sizes, **rest, architectures=["Qwen3MoeForCausalLM"])
    if shape.startswith("Qwen3"):
        return Qwen3Config(**sizes, **rest, head_dim=128, architectures=["Qwen3ForCausalLM"])
    return Qwen2Config(**sizes, **rest, architectures=["Qwen2ForCausalLM"])


def make_model(shape: str):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(make_config(shape), dtype=torch.bfloat16)


def save_model(shape: str, folder: Path) -> None:
    """With a tokenizer that makes a token of each letter, and has a word for every other id."""
    from transformers import Qwen2Tokenizer

    make_model(shape).save_pretrained(folder)
    words = ["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"]
    words += ["Ċ", "<|im_end|>"]  # verl asks for Qwen's newline and end of turn
    words += [f"w{index}" for index in range(len(words), SHAPES[shape][0])]
    Qwen2Tokenizer({word: index for index, word in enumerate(words)}, []).save_pretrained(folder)


def save_hollow_model(shape: str, folder: Path) -> None:
    """A config and a sparse file of weights, which take no room. `check` can read no more."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(make_config(shape))
    model.config.save_pretrained(folder)
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, dict(model.named_parameters())).items():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": [*tensor.shape], "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


def workload(model: Path, config, gpus: int = 1):
    """For a memory plan of the trainer alone, on a node of its own."""
    from slurmrl.cluster.plan.placement import NodePlan, Plan
    from slurmrl.cluster.plan.workload import Workload
    from slurmrl.protocol.run.directory import Facts

    facts = Facts(str(model), 0, "bfloat16", [], None, PROMPT_TOKENS, {})
    placement = Plan("separate", gpus, (NodePlan(max(1, gpus), tuple(range(gpus))),))
    return Workload.read(config, facts, placement, model)


def make_project(folder: Path, model: Path, mean_length: int | None = None) -> Path:
    """Returns the config. Random weights choose nearly evenly among all tokens, so with many stop
    tokens the lengths are geometric. Without `mean_length` there is one, which seldom comes."""
    (folder / "model").mkdir(parents=True)
    for path in model.iterdir():
        if path.name != "generation_config.json":
            (folder / "model" / path.name).symlink_to(path)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    stops = [0, *range(100, 99 + round(vocabulary / (mean_length or vocabulary)))]
    (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    generator = random.Random(0)
    texts = (
        "".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=PROMPT_TOKENS))
        for _ in range(2048)
    )
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": t}) + "\n" for t in texts))
    (folder / "rewards.py").write_text(REWARDS)
    config = {
        "model": {"path": "model"},
        "data": {"train": "train.jsonl"},
        "rewards": [{"fn": "rewards.py:noise"}],
        "trainer": {"lr": 1e-6, "prompts_per_step": PROMPTS},
        "rollout": {"group_size": GROUP, "max_new_tokens": NEW_TOKENS},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


if __name__ == "__main__":
    import sys

    save_model(sys.argv[1], Path(sys.argv[2]))

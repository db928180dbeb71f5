"""A small random Qwen3-MoE, of which only the experts train, reaches the sampler by deltas.

python benchmarks/experts.py [key=value ...] [--keep FOLDER]
"""

import argparse
import json
import subprocess
from pathlib import Path

import synthetic
import torch
from contest import DISPATCH_JOB, workspace
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

SIZES = {"vocab_size": 2000, "hidden_size": 256, "num_hidden_layers": 4, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 256}
SIZES |= {"num_experts": 16, "num_experts_per_tok": 4, "norm_topk_prob": True}
REWARD = """
def low(completion_ids):
    return [sum(token < 1000 for token in ids) / len(ids) for ids in completion_ids]
"""
SETTINGS = [
    "trainer={steps: 40, lr: 5e-6, prompts_per_step: 16, router_balance: 0.001, zero_stage: 3}",
    "trainer={freeze: [embed_tokens, self_attn, '*norm', lm_head], full_weights_every: 99}",
    "rollout={max_new_tokens: 8, max_staleness: 0}",
    "cluster.backend=local",
]


@torch.no_grad()
def drift(before: Path, after: Path) -> float:
    """The gap that a sampler would show if the deltas had changed nothing."""
    ids = torch.randint(1, 27, (16, synthetic.PROMPT_TOKENS))
    old, new = (
        AutoModelForCausalLM.from_pretrained(each, dtype="float32")(ids)
        .logits[:, -1]
        .log_softmax(1)
        for each in (before, after)
    )
    return (old.exp() * (new - old).abs()).sum(1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with workspace(options.keep) as root:
        synthetic.save_model("tiny", model := root / "moe")
        made = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SIZES, eos_token_id=0))
        made.lm_head.weight.data[:1000] += torch.randn(256) / 20  # so that the reward can be learnt
        made.bfloat16().save_pretrained(model)
        config, run = synthetic.make_project(root / "experts", model, False), root / "experts/run"
        (root / "experts/low.py").write_text(REWARD)
        own = [f"rewards=[{root}/experts/low.py:low]", f"run_dir={run}", *options.overrides]
        subprocess.run([*DISPATCH_JOB, config, *SETTINGS, *own], check=True, stdout=subprocess.PIPE)
        metrics, logs = (
            subprocess.check_output([*DISPATCH_JOB, name, run], text=True)
            for name in ("metrics", "logs")
        )
        *rows, full = map(json.loads, metrics.splitlines())
        largest = max(row["weights_bytes"] for row in rows) / full["weights_bytes"]
        print(f"{len(rows)} versions, the largest of {largest:.1%} of the weights' bytes")
        print("applied in place:", "afresh" not in logs and "in place" not in logs)
        for row in (rows[0], rows[-1]):
            names = ("reward", "logprob_gap", "expert_load_max", "expert_idle_share")
            print(f"step {row['step']}:", *(f"{name} {row[name]:.4f}" for name in names))
        print(f"from the first weights to the last: {drift(model, run / 'export'):.4f}")


if __name__ == "__main__":
    main()

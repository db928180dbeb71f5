"""Mixtures of experts, with random weights.

python benchmarks/experts.py [key=value ...] [--keep FOLDER]
    A small Qwen3-MoE, of which only the experts train, reaches the sampler by deltas.
python benchmarks/experts.py [key=value ...] --replay [SHAPE]
    The log-prob gap with and without router replay, on the same samples, in three batches.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import subprocess
from pathlib import Path
from statistics import median

import numpy as np
import synthetic
import torch
from contest import DISPATCH_JOB, workspace
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.models.loading import load_model, read_model
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.rollout.engines.base import Request
from slurmrl.rollout.engines.table import engine_spec, start_engine
from slurmrl.rollout.weights.replica import Replica
from slurmrl.trainers.text.batching import Tree, TreeCompletion, without_replay
from slurmrl.trainers.text.policy import Policy

ON_GPU = torch.cuda.is_available()
BATCHES, PROMPTS = 3, 4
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


def load(replica: Replica, model: Path) -> None:
    replica._loader(read_model(model, False))


def sample(root: Path, shape: str, config: Config) -> None:
    """Runs in a process of its own, so that the two roles need not fit on the GPU together."""
    model, settings = root / "moe", synthetic.make_config(shape)
    settings.norm_topk_prob = True  # as in the published model
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(model)
    torch.cuda.empty_cache()
    os.environ.update(engine_spec(config, ON_GPU).environment({"TMPDIR": str(root)}, 0, ON_GPU))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR")
    facts = Facts("", 0, "bfloat16", [], None, synthetic.PROMPT_TOKENS, {})
    plan = WorkerPlan(1 << 30, sequences=BATCHES * PROMPTS * synthetic.GROUP)
    engine = start_engine(model, config, facts, 0, ON_GPU, plan)
    engine.on_replicas(load, model)
    engine.set_version("random", 0)
    prompts = np.random.default_rng(0).integers(
        2000, size=(BATCHES * PROMPTS, facts.longest_prompt)
    )
    for key, prompt in enumerate(prompts):
        engine.add(Request(key, prompt.tolist(), [*range(synthetic.GROUP)], 1.0, experts_from=0))
    trees = []
    while engine.is_busy():
        for key, made in engine.step():
            group = [
                TreeCompletion(np.array(c.token_ids), np.array(c.logprobs), 0.0, c.arrays())
                for c in made
            ]
            trees.append(Tree(prompts[key], group, prompt_experts=made[0].prompt_experts))
    (root / "trees").write_bytes(pickle.dumps(trees))
    os._exit(0)


@torch.no_grad()
def measure_replay(root: Path, shape: str, overrides: list[str]) -> None:
    (root / "config.yaml").write_text("{model: {path: moe}, data: {train: x}, rewards: [exact]}")
    usual = "rollout={router_replay: true, max_new_tokens: 512}"
    config = load_config(root / "config.yaml", [usual, "trainer.compile=false", *overrides])
    spawned = multiprocessing.get_context("spawn").Process(None, sample, args=(root, shape, config))
    spawned.start()
    spawned.join()
    if spawned.exitcode:
        raise SystemExit("sampling failed")
    trees, device = pickle.loads((root / "trees").read_bytes()), "cuda" if ON_GPU else "cpu"
    model = load_model(root / "moe", "bfloat16", {}, device=torch.device(device)).to(device)
    policy = Policy(model, config, torch.device(device))

    def gap(batch: list[Tree]) -> float:
        sampled = np.concatenate([c.sampler_logprobs for tree in batch for c in tree.completions])
        return np.abs(torch.cat([policy([tree]) for tree in batch]).cpu().numpy() - sampled).mean()

    batches = [trees[first::BATCHES] for first in range(BATCHES)]
    plain, replayed = [gap(without_replay(batch)) for batch in batches], [*map(gap, batches)]
    ratios = [after / before for before, after in zip(plain, replayed, strict=True)]
    for name, values in (("without replay", plain), ("with replay", replayed), ("ratio", ratios)):
        print(f"{name}: {median(values):.4f} ({min(values):.4f} to {max(values):.4f})")
    print(f"{trees[0].prompt_experts[0].nbytes} bytes of experts for each token")


def measure_deltas(root: Path, overrides: list[str]) -> None:
    synthetic.save_model("tiny", model := root / "moe")
    made = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SIZES, eos_token_id=0))
    made.lm_head.weight.data[:1000] += torch.randn(256) / 20  # so that the reward can be learnt
    made.bfloat16().save_pretrained(model)
    config, run = synthetic.make_project(root / "experts", model, False), root / "experts/run"
    (root / "experts/low.py").write_text(REWARD)
    own = [f"rewards=[{root}/experts/low.py:low]", f"run_dir={run}", *overrides]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--keep", type=Path)
    mixtures = [shape for shape in synthetic.SHAPES if "-A" in shape]
    parser.add_argument("--replay", nargs="?", const="Qwen3-30B-A3B-6-layers", choices=mixtures)
    options = parser.parse_args()
    with workspace(options.keep) as root:
        if options.replay:
            measure_replay(root, options.replay, options.overrides)
        else:
            measure_deltas(root, options.overrides)


if __name__ == "__main__":
    main()

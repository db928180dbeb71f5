"""An MTP head learns to draft for a frozen model, and then decoding is timed with and without it.

The model is a GLM-4.5 with random weights, so its acceptance is not a real model's. A step takes
as long at any other, and gives each sequence 1 + drafts * acceptance tokens.

    python benchmarks/generation/mtp.py [--shape Qwen3-1.7B] [--draft-tokens 2] [--repeats 3]
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import numpy as np
import synthetic
import torch
from contest import workspace

from slurmrl.config.schema import Config
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.rollout.engines.base import Completion, Engine, Request
from slurmrl.rollout.engines.table import ENGINES
from slurmrl.rollout.weights.replica import Replica

DEVICE = torch.device("cuda:0")
CONTEXT, NEW_TOKENS, TIMED_TOKENS, COMMON_TOKENS = 2048, 192, 64, 512
TAILS, FULL = (4, 16, 32), 256
Timings = dict[int, list[tuple[float, float]]]
"""By the size of the batch, each repeat's tokens a second, and its share of accepted drafts."""


def save_model(shape: str, folder: Path) -> None:
    """Only the last layer and the head have experts, which together work like the others' MLP.

    As in text, a few tokens are common, and the last token says much about the next. Otherwise
    there would be nothing that a head could learn in a few steps."""
    from transformers import AutoModelForCausalLM, Glm4MoeConfig

    vocabulary, width, mlp, layers, heads, *_ = synthetic.SHAPES[shape]
    config = Glm4MoeConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers + 1,
        num_attention_heads=heads,
        num_key_value_heads=2,
        head_dim=128,
        first_k_dense_replace=layers - 1,
        n_routed_experts=4,
        num_experts_per_tok=1,
        moe_intermediate_size=max(128, mlp // 2),
        num_nextn_predict_layers=1,
    )
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        head = model.model.layers[-1]
        head.enorm, head.hnorm, last = (torch.nn.RMSNorm(width) for _ in range(3))
        head.shared_head = torch.nn.ModuleDict({"norm": last})
        head.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
    model.model.embed_tokens.weight.data.normal_(0, 16)
    model.lm_head.weight.data.zero_()[3:COMMON_TOKENS].normal_(0, 5 / width**0.5)
    model.config.num_hidden_layers = layers
    model.bfloat16().save_pretrained(folder)


def start_engine(folder: Path, config: Config) -> Engine:
    os.environ.update(ENGINES["vllm"].environment({"TMPDIR": str(folder)}, 0, True))
    from slurmrl.rollout.engines.vllm.engine import VllmEngine

    layers = json.loads((folder / "model/config.json").read_text())["num_hidden_layers"]
    # A token takes 1 KiB in each layer.
    tokens = max(TAILS) * CONTEXT + FULL * (NEW_TOKENS + 32)
    plan = WorkerPlan(tokens * (layers + 1) << 10, sequences=FULL)
    facts, size = Facts("", 0, "bfloat16", [], None, CONTEXT, {}), torch.cuda.mem_get_info()[1]
    return VllmEngine(folder / "model", config, facts, 0, size, plan)


def begin(engine: Engine, sequences: int, prompts: int, tokens: int) -> list[list[int]]:
    ids = np.random.randint(3, COMMON_TOKENS, size=(prompts, CONTEXT)).tolist()
    for key, prompt in enumerate(ids):
        engine.add(Request(key, prompt, [0] * (sequences // prompts), 1.0, max_tokens=tokens))
    return ids


def sample(engine: Engine, *sizes: int) -> list[tuple[list[int], list[Completion]]]:
    prompts, made = begin(engine, *sizes), {}
    while engine.is_busy():
        made.update(engine.step())
    return [(prompt, made[key]) for key, prompt in enumerate(prompts)]


def train_head(folder: Path, config: Config, engine: Engine, steps: int) -> None:
    """Prints vLLM's acceptance and the trainer's own estimate, as deltas bring in the head."""
    from versions import Publisher

    from slurmrl.rollout.usage import Usage
    from slurmrl.rollout.weights.delta_follower import DeltaFollower
    from slurmrl.trainers.parallel import storage
    from slurmrl.trainers.state.writer import StateWriter
    from slurmrl.trainers.text.batching import Tree, TreeCompletion, make_micro_batches
    from slurmrl.trainers.text.learner import TextLearner

    learner = TextLearner(config, folder / "model", "bfloat16", DEVICE)
    publisher = Publisher(folder / "weights")
    publisher.writer = StateWriter(DEVICE, 0, spares_gpu=True)
    process = SimpleNamespace(
        run=SimpleNamespace(weights=folder / "weights"),
        scratch=folder,
        config=config,
        assignment=SimpleNamespace(poll_seconds=0),
        report=lambda **_: None,
    )
    follower = DeltaFollower(process, engine, Usage())
    for step in range(steps + 1):
        if is_shown := step % (steps // 3) == 0 or step == steps:
            name = publisher.publish(*(own for _, own in storage.weight_files(learner))).name
            while follower.held != name:
                follower.approach(name)
            engine.take_usage()
            sample(engine, max(TAILS), 8, 64)
            accepted = acceptance(engine)
        trees = [
            Tree(
                np.array(prompt),
                [TreeCompletion(np.array(c.token_ids), np.array(c.logprobs), 0.0) for c in group],
            )
            for prompt, group in sample(engine, FULL, 2, 48)
        ]
        (batches,) = make_micro_batches(trees, 1, 6000, learner.packs)
        sums = learner.update(batches, FULL * 48, 1e-3 * (1 - step / (steps + 1))).sums
        if is_shown:
            print(
                f"After {step} updates, {accepted:.1%} "
                f"of drafts are accepted. The trainer expects "
                f"{sums.totals['mtp_agreement'] / sums.count:.1%} of first drafts.",
                flush=True,
            )
    learner.engine.destroy()


def acceptance(engine: Engine) -> float:
    counts = engine.take_usage()
    return counts["accepted_tokens"] / max(1, counts["drafted_tokens"])


def time_decoding(engine: Engine, sequences: int) -> tuple[float, float]:
    """It counts tokens, since a step may give a sequence several."""
    begin(engine, sequences, min(sequences, max(TAILS)), NEW_TOKENS)
    completions = list(engine._running.values())

    def tokens() -> int:
        return sum(len(each.token_ids) for each in completions)

    while min(len(each.token_ids) for each in completions) < 4:
        engine.step()
    engine.take_usage()
    started, before = time.monotonic(), tokens()
    while tokens() - before < TIMED_TOKENS * sequences:
        engine.step()
    found = (tokens() - before) / (time.monotonic() - started), acceptance(engine)
    engine.abort()
    return found


def time_steps(engine: Engine, repeats: int) -> Timings:
    return {n: [time_decoding(engine, n) for _ in range(repeats)] for n in (*TAILS, FULL)}


def measure(folder: Path, options: argparse.Namespace, drafts: int) -> Timings:
    values = {"rollout.max_new_tokens": NEW_TOKENS}
    values |= {"trainer.freeze": ["layers", "embed_tokens", "lm_head"], "trainer.compile": False}
    values |= {"mtp.train": drafts > 0, "mtp.draft_tokens": drafts, "mtp.lr_scale": 1.0}
    config = Config().with_values(values | {"trainer.activation_checkpointing": True})
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("nccl", f"file://{folder}/meet-{drafts}", None, 1, 0)
    engine = start_engine(folder, config)
    engine.on_replicas(Replica.forget)  # any first call brings in our kernels
    engine.set_version("random", 0)
    if drafts:
        train_head(folder, config, engine, options.steps)
    time_steps(engine, 1)  # to warm up
    return time_steps(engine, options.repeats)


def report(plain: Timings, drafted: Timings) -> None:
    def summary(values: list[float], form: str) -> str:
        return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    print("\n| Sequences | Tokens a second, plain | With the head | Accepted | Speed-up |")
    print("|---|---|---|---|---|")
    for sequences, repeats in drafted.items():
        usual = [rate for rate, _ in plain[sequences]]
        rates, shares = map(list, zip(*repeats, strict=True))
        cells = [summary(usual, ",.0f"), summary(rates, ",.0f"), f"{median(shares):.0%}"]
        cells.append(summary([rate / median(usual) for rate in rates], ".2f"))
        print(f"| {sequences} | {' | '.join(cells)} |", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="Qwen3-1.7B")
    parser.add_argument("--draft-tokens", type=int, choices=range(1, 4), default=2)
    parser.add_argument("--steps", type=int, default=3, help="updates of the head")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options, context = parse(), multiprocessing.get_context("spawn")
    # A process for each, since vLLM does not give its memory back.
    with workspace(None) as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(save_model, options.shape, folder / "model").result()
        runs = [pool.submit(measure, folder, options, n) for n in (0, options.draft_tokens)]
        report(*(run.result() for run in runs))


if __name__ == "__main__":
    main()

"""The image example on one GPU: what it learns, and whether sampler and trainer see the same.

python benchmarks/images.py learn|agree [key=value ...] [--keep FOLDER]
"""

import argparse
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

from contest import Result, run_slurmrl, workspace

from slurmrl.config.load import load_config

EXAMPLE = Path(__file__).parents[1] / "examples/images"
PROMPTS, SAMPLES = 24, 4


def learn(root: Path, overrides: list[str]) -> None:
    last = load_config(EXAMPLE / "config.yaml", overrides).trainer.steps
    reported: set[int] = set()

    def report(result: Result) -> bool:
        for row in result.evaluations[len(reported) :]:
            print(f"held-out accuracy at step {row['step']}: {row['eval_reward']:.1%}", flush=True)
            reported.add(row["step"])
        return last in reported

    result = run_slurmrl(root / "learn", EXAMPLE / "config.yaml", overrides, report)
    largest = max(row["logprob_gap"] or 0 for row in result.steps)
    print(
        f"first step after {result.first_step_seconds:.0f} s, then {result.step_seconds(1):.1f} s "
        f"each; log-prob gap {result.median('logprob_gap'):.4f}, at most {largest:.4f}",
        flush=True,
    )


def agree(root: Path, overrides: list[str]) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GLOO_SOCKET_IFNAME="lo")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    import numpy as np
    import torch
    from safetensors.torch import load_file
    from versions import Publisher

    from slurmrl.data.preparation.prepare import prepare
    from slurmrl.data.store import Rows
    from slurmrl.models.files import locate_model
    from slurmrl.models.loading import load_model
    from slurmrl.protocol.run.memory import WorkerPlan
    from slurmrl.rewards.row_check import RewardCheck
    from slurmrl.rollout.engines.base import Request
    from slurmrl.rollout.engines.table import start_engine
    from slurmrl.rollout.weights.replica import Replica
    from slurmrl.runtime.device import compute_dtype, gpu_bytes, select_device
    from slurmrl.trainers.text.batching import Tree, TreeCompletion
    from slurmrl.trainers.text.policy import Policy

    config = load_config(EXAMPLE / "config.yaml", [*overrides, "trainer.compile=false"])
    (data := root / "agree").mkdir()
    model, device = locate_model(config.model.path), select_device(torch.cuda.is_available())
    _, facts, config = prepare(config, model, data, RewardCheck)
    rows = Rows(data, "eval")
    engine = start_engine(model, config, facts, 0, gpu_bytes(device), WorkerPlan(1 << 30))
    engine.on_replicas(
        Replica.load, [Publisher(root).publish(load_file(model / "model.safetensors"))]
    )
    for index in range(PROMPTS):
        row = rows[index]
        engine.add(Request(row, row.token_ids, [*range(SAMPLES)], 1.0, 0, rows.pictures(row)))
    trees = []
    while engine.is_busy():
        for row, made in engine.step():
            own = [
                TreeCompletion(np.array(each.token_ids), np.array(each.logprobs), 0)
                for each in made
            ]
            trees.append(Tree(np.array(row.token_ids), own, pictures=rows.pictures(row)))
    dtype = compute_dtype(config, device.type == "cuda")
    policy = Policy(load_model(model, dtype, {}).to(device), config, device)
    recorded = np.concatenate(
        [each.sampler_logprobs for tree in trees for each in tree.completions]
    )
    swapped = [replace(tree, pictures=trees[i - 1].pictures) for i, tree in enumerate(trees)]
    for name, batch in (("its own image", trees), ("another's image", swapped)):
        with torch.no_grad():
            gap = np.abs(policy(batch).cpu().numpy() - recorded).mean()
        print(f"log-prob gap with {name}: {gap:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learn", "agree"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with workspace(options.keep) as root:
        runpy.run_path(str(EXAMPLE / "make_data.py"))["main"](root)
        data = [f"data.train={root}/train.jsonl", f"data.eval={root}/test.jsonl"]
        {"learn": learn, "agree": agree}[options.what](root, [*data, *options.overrides])
    os._exit(0)


if __name__ == "__main__":
    main()

"""A small study: SFT, then two learning rates x two seeds from it, a fork, and their results.

    python make_data.py
    python study.py [key=value ...]     in a notebook: %run study.py

The overrides go to every run, such as cluster.partition=gpu. Where there is no sbatch, the runs
take turns on this machine.
"""

import sys
from itertools import product

from rewards import accuracy, brevity
from slurmrl.api import compare, report, submit

BASE = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"train": "train.jsonl", "eval": "test.jsonl"},
}
SFT = BASE | {"algorithm": {"name": "sft"}, "trainer": {"steps": 2, "prompts_per_step": 4}}
RL = BASE | {
    "rewards": [accuracy, {"fn": brevity, "weight": 0.5}],
    "trainer": {"steps": 8, "prompts_per_step": 4},
    "rollout": {"max_new_tokens": 12},
    "checkpoint": {"keep_every_steps": 4},  # to fork from
}
overrides = sys.argv[1:]

# The four RL runs are checked and queued now. They hold no GPUs until the warm start has completed.
sft = submit(SFT, [*overrides, "run_dir=runs/study/sft"])
runs = []
for lr, seed in product(["1e-5", "3e-5"], [1, 2]):
    own = [f"trainer.lr={lr}", f"seed={seed}", f"run_dir=runs/study/lr-{lr}-seed-{seed}"]
    runs.append(submit(RL, [*overrides, f"model.path={sft}", *own]))
for run in runs:
    run.wait()

# What if the first run had been rewarded only for accuracy from halfway on?
fork = runs[0].fork("runs/study/fork", {"rewards": [accuracy]}, step=4)
fork.wait()

for result in compare([*runs, fork]):
    print(result["run_dir"], f"held-out reward {result['eval_reward']:.2f}")
print("Open", report([*runs, fork], "runs/study/report.html"))

"""An adapter against full training on GSM8K: the training reward that each gains in as many steps.

python benchmarks/lora.py [key=value ...] [--steps 80] [--keep FOLDER]

The two runs share one GPU, and see the same prompts in the same order.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from contest import Result, run_slurmrl, steps, workspace
from gsm8k import CONFIG

VARIANTS = {"full": [], "lora": ["lora.rank=16", "trainer.lr=1e-4"]}
BOTH = ["data.eval=null", "trainer.steps=9999", "cluster.gpu_memory_gb=24"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with workspace(options.keep) as root, ThreadPoolExecutor() as threads:

        def run(name: str) -> Result:
            overrides = [*BOTH, *VARIANTS[name], *options.overrides]
            return run_slurmrl(root / name, CONFIG, overrides, steps(options.steps))

        size, gains = options.steps // 4, {}
        for result in threads.map(run, VARIANTS):
            quarters = [result.steps[first : first + size] for first in range(0, 4 * size, size)]
            rewards = [fmean(row["reward"] for row in rows) for rows in quarters]
            gaps = [median(row["logprob_gap"] for row in rows) for rows in quarters]
            gains[result.name] = rewards[-1] - rewards[0]
            print(f"{result.name}, by quarter: reward", *(f"{each:.4f}" for each in rewards))
            print("    log-prob gap", *(f"{each:.4f}" for each in gaps))
        print(f"The adapter gains {gains['lora'] / gains['full']:.0%} of what full training does")


if __name__ == "__main__":
    main()

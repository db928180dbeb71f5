"""A reasoning job on one GPU, with no memory setting given: 16 prompts x 8, of Qwen3-4B's shape,
with geometric lengths around 2,500 tokens up to 8,192.

python benchmarks/reasoning.py [key=value ...] [--steps 3] [--shape SHAPE] [--keep FOLDER]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import synthetic
from contest import run_slurmrl, steps, workspace

from slurmrl.protocol.run.directory import Run

JOB = ["trainer.prompts_per_step=16", "rollout.max_new_tokens=8192"]
MEAN_LENGTH = 2500
SHOWN = ["step_seconds", "wait_seconds", "update_seconds", "completion_length", "mfu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="Qwen3-4B")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with workspace(options.keep) as root:
        if not (model := root / options.shape).exists():
            subprocess.run([sys.executable, synthetic.__file__, options.shape, model], check=True)
        config = synthetic.make_project(root / "reasoning", model, True, MEAN_LENGTH)
        folder, overrides = root / "reasoning/slurmrl", [*JOB, *options.overrides]
        result = run_slurmrl(folder, config, overrides, steps(options.steps))
        plan = Run(folder / "run").attempt(1).record().memory
        print(f"trainer: {plan.trainer.describe()}; {plan.trainer.gpu_bytes / 2**30:.1f} GiB")
        print(f"worker: {plan.worker.describe()}; {plan.worker.gpu_bytes / 2**30:.1f} GiB")
        print(f"The first step ended after {result.first_step_seconds:.0f} s")
        for row in result.steps:
            peaks = (
                row.get(name) or 0 for name in ("peak_memory_bytes", "rollout_gpu_memory_bytes")
            )
            print(
                f"step {row['step']}:",
                *(f"{name} {row[name] or 0:.2f}" for name in SHOWN),
                f"logprob_gap {row['logprob_gap']:.4f};",
                "the trainer's peak {:.1f} GiB, the GPU's {:.1f}".format(
                    *(p / 2**30 for p in peaks)
                ),
            )


if __name__ == "__main__":
    main()

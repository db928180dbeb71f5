"""Learning GSM8K on one GPU: the example's 80 steps, then TRL for as long as those took.

python benchmarks/gsm8k.py [key=value ...] [--alone] [--keep FOLDER]

For example, `--alone trainer.steps=40 data.eval=null` has no TRL and no test accuracy.
"""

import argparse
from pathlib import Path
from statistics import fmean

from contest import Result, run_slurmrl, run_trl, workspace

from slurmrl.config.load import load_config

CONFIG = Path(__file__).parents[1] / "examples/gsm8k/one_gpu.yaml"


def elapsed(result: Result, row: dict) -> float:
    """Since the first step, so that neither side's start counts."""
    return row["time"] - result.steps[0]["time"]


def describe(result: Result, seconds: float) -> None:
    quarters = [
        [
            row
            for row in result.steps
            if seconds * q / 4 <= elapsed(result, row) <= seconds * (q + 1) / 4
        ]
        for q in range(4)
    ]
    print(f"{result.name}: first step after {result.first_step_seconds:.0f} s")
    for number, rows in enumerate(quarters, 1):
        if rows:
            reward, last = fmean(row["reward"] for row in rows), rows[-1]["step"]
            print(
                f"    until {seconds * number / 4:.0f} s, step {last}: training reward {reward:.4f}"
            )
    for first in range(0, len(result.steps), 20):
        rows = result.steps[first : first + 20]
        print(f"    steps {first + 1}-{rows[-1]['step']}: {fmean(r['reward'] for r in rows):.4f}")
    for row in result.evaluations:
        print(f"    test accuracy at step {row['step']}: {row['eval_reward']:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_intermixed_args()
    config = load_config(CONFIG, options.overrides)
    samples = config.trainer.prompts_per_step * config.rollout.group_size

    def is_done(result: Result) -> bool:
        rows = result.evaluations if config.data.eval else result.steps
        return bool(result.steps) and any(row["step"] == config.trainer.steps for row in rows)

    with workspace(options.keep) as root:
        ours = run_slurmrl(root / "slurmrl", CONFIG, options.overrides, is_done)
        describe(ours, seconds := elapsed(ours, ours.steps[-1]))
        print(f"    median log-prob gap {ours.median('logprob_gap'):.4f}", flush=True)
        if options.alone:
            return
        theirs = run_trl(
            root / "trl",
            CONFIG,
            [*options.overrides, "trainer.steps=9999"],
            lambda result: bool(result.steps) and elapsed(result, result.steps[-1]) > seconds,
            per_device_train_batch_size=min(64, samples),
            # With bfloat16 autocast. In bfloat16 alone, most of each update would be rounded away.
            model_init_kwargs={"dtype": "float32"},
        )
        describe(theirs, seconds)


if __name__ == "__main__":
    main()

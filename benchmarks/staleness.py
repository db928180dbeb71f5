"""GSM8K on one GPU at each staleness bound, for the same time each.

python benchmarks/staleness.py [key=value ...] [--only NAME ...] [--seconds 120] [--keep FOLDER]
"""

import argparse
from pathlib import Path

from contest import Result, run_slurmrl, workspace
from gsm8k import CONFIG, elapsed

VARIANTS = {
    "0": ["rollout.max_staleness=0"],
    "1": ["rollout.max_staleness=1"],
    "4": ["rollout.max_staleness=4"],
}
WINDOW = 10


def describe(result: Result) -> str:
    first = Result(result.name, 0, result.steps[:WINDOW], []).mean("reward")
    accuracy = (f"{row['eval_reward']:.1%} at step {row['step']}" for row in result.evaluations)
    return (
        f"{result.name}: {len(result.steps)} steps, the first after "
        f"{result.first_step_seconds:.0f} s; reward {first:.3f} in the first {WINDOW} and "
        f"{result.mean('reward', -WINDOW):.3f} in the last; staleness "
        f"{result.mean('staleness_mean'):.2f}, log-prob gap {result.median('logprob_gap'):.3f}; "
        f"accuracy {', '.join(accuracy)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seconds", type=float, default=120, help="from the first step")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()

    def is_time(result: Result) -> bool:
        return bool(result.steps) and elapsed(result, result.steps[-1]) > options.seconds

    with workspace(options.keep) as root:
        for name in options.only:
            settings = ["trainer.steps=9999", "eval.every_steps=15", *VARIANTS[name]]
            result = run_slurmrl(root / name, CONFIG, [*settings, *options.overrides], is_time)
            print(describe(result), flush=True)


if __name__ == "__main__":
    main()

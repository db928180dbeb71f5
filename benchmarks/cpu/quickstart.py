"""The quickstart's task on CPUs, against TRL, in each side's two precisions.

python benchmarks/cpu/quickstart.py [--only NAME ...] [key=value ...]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import synthetic
from contest import run_slurmrl, run_trl, steps, workspace

from slurmrl.config.load import load_config

EXAMPLE = Path(__file__).parents[2] / "examples" / "quickstart"
WARM_UP, TIMED = 1, 5
CONTENDERS = ["trl-float32", "trl-bfloat16", "slurmrl-float32", "slurmrl-bfloat16"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--keep", type=Path)
    options, path, rates = parser.parse_args(), EXAMPLE / "config.yaml", {}
    subprocess.run([sys.executable, EXAMPLE / "make_data.py"], check=True)
    config = load_config(path, options.overrides)
    samples = config.trainer.prompts_per_step * config.rollout.group_size
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # our agent sets it, and it speeds TRL up too
    with workspace(options.keep) as root:
        # A little noise, or we would skip the groups whose rewards are all equal.
        (root / "rewards.py").write_text(synthetic.REWARDS)
        rewards = [*map(vars, config.rewards), {"fn": f"{root}/rewards.py:noise", "weight": 0.01}]
        same = [f"rewards={json.dumps(rewards)}", "data.eval=null", *options.overrides]
        for name in options.only:
            side, dtype = name.split("-")
            enough = steps(WARM_UP + TIMED)
            if side == "trl":
                settings = {"model_init_kwargs": {"dtype": dtype}, "bf16": dtype == "bfloat16"}
                settings["per_device_train_batch_size"] = samples
                result = run_trl(root / name, path, same, enough, **settings)
            else:
                result = run_slurmrl(root / name, path, [*same, f"trainer.dtype={dtype}"], enough)
            rates[name] = samples / result.step_seconds(WARM_UP)
            print(
                f"{name}: {samples / rates[name]:.1f} s a step, {rates[name]:.2f} samples/s; mean "
                f"length {result.mean('completion_length', WARM_UP):.1f}; "
                f"first step after {result.first_step_seconds:.0f} s",
                flush=True,
            )
    best = max((rate for name, rate in rates.items() if name.startswith("trl")), default=None)
    for name, rate in rates.items() if best else ():
        print(f"{name}: {rate / best:.2f} times TRL's best")


if __name__ == "__main__":
    main()

"""Samples trained per second on one GPU, against TRL, and how fast new weights are served.

python benchmarks/throughput.py fixed|long [key=value ...] [--only NAME ...] [--keep FOLDER]
"""

import argparse
import math
import re
import subprocess
import sys
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import synthetic
from contest import Result, run_slurmrl, run_trl, steps, workspace

SAMPLES = synthetic.PROMPTS * synthetic.GROUP
# The steps to leave out and to time, and the settings. TRL's are its weights' dtype and its
# micro-batch in samples. With float32 it has master weights, as we do; bfloat16 is its fastest.
CONTENDERS = {
    "fixed/slurmrl": (10, 10, []),
    "fixed/slurmrl-synchronous": (2, 4, ["rollout.max_staleness=0", "rollout.workers_per_gpu=1"]),
    "fixed/trl-bfloat16": (2, 3, ["bfloat16", 64]),
    "fixed/trl-float32": (2, 3, ["float32", 32]),
    "long/slurmrl": (2, 6, []),
    "long/trl-bfloat16": (1, 3, ["bfloat16", 8]),
}
PHASES = ["wait_seconds", "update_seconds", "publish_seconds", "sync_write_seconds", "mfu"]
PHASES += ["trainer_idle_share", "rollout_idle_share", "logprob_gap"]


def moments(logs: Path, role: str, pattern: str) -> list[tuple]:
    """When the role logged the pattern, and its numbers. All processes share this host's clock."""
    text = "".join(path.read_text() for path in logs.glob(f"{role}*"))
    return [
        (datetime.fromisoformat(found[1]).timestamp(), *map(float, found.groups()[1:]))
        for found in re.finditer(rf"^(\S+ \S+) {pattern}", text, re.MULTILINE)
    ]


def first_steady_step(folder: Path, warm_up: int, result: Result) -> int:
    """A second worker may join on the way, and then the steady state begins after it."""
    logs, joined = folder / "run/attempts/1/logs", 0.0
    for log in logs.glob("rollout-*.2.log"):
        joined = min(moments(logs, log.name, "generated"), default=[math.inf])[0]
    earlier = sum(row["time"] < joined for row in result.steps)
    return max(warm_up, earlier + 2 * bool(joined))


def has_steady_steps(folder: Path, warm_up: int, timed: int, result: Result) -> bool:
    return len(result.steps) >= first_steady_step(folder, warm_up, result) + timed


def describe_sync(folder: Path, result: Result, warm_up: int) -> str:
    logs, full = folder / "run/attempts/1/logs", folder / "run/model/model.safetensors"
    updated = {v: when for when, v in moments(logs, "trainer", r"updated to version (\d+)")}
    served = moments(logs, "rollout", r"serving 1-v(\d+) after a pause of (\S+) s")
    served = [(when, version, pause) for when, version, pause in served if version > warm_up]
    columns = {
        "of the weights' bytes, %": [
            100 * row["weights_bytes"] / full.stat().st_size for row in result.steps
        ],
        "update to serving, s": [when - updated[version] for when, version, _ in served],
        "pause, s": [pause for _, _, pause in served],
    }
    return "; ".join(f"{n} {median(c):.3f} (at most {max(c):.3f})" for n, c in columns.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", choices=["fixed", "long"])
    parser.add_argument("overrides", nargs="*", help="for slurmrl")
    parser.add_argument("--only", nargs="+", help="such as slurmrl or trl-bfloat16")
    parser.add_argument("--keep", type=Path, help="work here, and keep the logs")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1.5B")
    options, rates = parser.parse_args(), {}
    with workspace(options.keep) as root:
        if not (model := root / options.shape).exists():
            subprocess.run([sys.executable, synthetic.__file__, options.shape, model], check=True)
        for name, (warm_up, timed, settings) in CONTENDERS.items():
            folder, lengths = root / name, options.lengths
            if folder.parent.name != lengths or folder.name not in (options.only or [folder.name]):
                continue
            if not (config := folder.parent / "config.yaml").exists():
                synthetic.make_project(folder.parent, model, long_tailed=lengths == "long")
            if is_trl := folder.name.startswith("trl"):
                own = {"model_init_kwargs": {"dtype": settings[0]}}
                own["per_device_train_batch_size"] = settings[1]
                result = run_trl(folder, config, [], steps(warm_up + timed), **own)
            else:
                enough = partial(has_steady_steps, folder, warm_up, timed)
                result = run_slurmrl(folder, config, [*settings, *options.overrides], enough)
                warm_up = first_steady_step(folder, warm_up, result)
            rate = rates[folder.name] = SAMPLES / result.step_seconds(warm_up)
            print(
                f"{name}: {SAMPLES / rate:.2f} s a step, {rate:.1f} samples/s; mean length "
                f"{result.mean('completion_length', warm_up):.0f}; "
                f"first step after {result.first_step_seconds:.0f} s"
            )
            if not is_trl:
                assert result.mean("no_variance_share") == 0
                print("   ", *(f"{n} {result.median(n, warm_up):.3f}" for n in PHASES))
                print("   ", describe_sync(folder, result, warm_up))
            sys.stdout.flush()
    for ours, theirs in product(rates, rates):
        if ours.startswith("slurmrl") and theirs.startswith("trl"):
            print(f"{ours}: {rates[ours] / rates[theirs]:.2f} times {theirs}")


if __name__ == "__main__":
    main()

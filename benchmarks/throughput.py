"""Samples trained per second on one GPU, against TRL, and how fast new weights are served.

python benchmarks/throughput.py [--only NAME ...] [--keep FOLDER] [key=value ...]
"""

import argparse
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from statistics import median

import synthetic
from contest import Result, run_slurmrl, run_trl, steps, workspace

SAMPLES = synthetic.PROMPTS * synthetic.GROUP
# The steps to leave out and to time, and the settings. TRL's are its micro-batch in samples.
CONTENDERS = {
    "fixed/trl": (2, 3, 64),
    "fixed/slurmrl": (4, 10, []),
    "fixed/slurmrl-synchronous": (3, 4, ["rollout.max_staleness=0"]),
    "long/trl": (1, 3, 8),
    "long/slurmrl": (3, 6, []),
    "long/slurmrl-synchronous": (2, 3, ["rollout.max_staleness=0"]),
    "fixed/slurmrl-two-workers": (4, 8, ["rollout.workers_per_gpu=2"]),
}
PHASES = ["wait_seconds", "update_seconds", "publish_seconds", "sync_write_seconds", "mfu"]
PHASES += ["trainer_idle_share", "rollout_idle_share", "logprob_gap"]


def moments(logs: Path, role: str, pattern: str) -> dict[int, tuple[float, list[str]]]:
    """By version, when the role logged the pattern. All processes share this host's clock."""
    text = "".join(path.read_text() for path in logs.glob(f"{role}-*"))
    return {
        int(version): (datetime.fromisoformat(stamp).timestamp(), rest)
        for stamp, version, *rest in re.findall(rf"^(\S+ \S+) {pattern}", text, re.MULTILINE)
    }


def describe_sync(folder: Path, result: Result, warm_up: int) -> str:
    logs, full = folder / "run/attempts/1/logs", folder / "run/model/model.safetensors"
    updated = moments(logs, "trainer", r"updated to version (\d+)")
    served = moments(logs, "rollout", r"serving 1-v(\d+) after a pause of (\S+) s")
    versions = [version for version in served if version > warm_up]
    columns = {
        "of the weights' bytes, %": [
            100 * row["weights_bytes"] / full.stat().st_size for row in result.steps
        ],
        "update to serving, s": [served[v][0] - updated[v][0] for v in versions],
        "pause, s": [float(served[v][1][0]) for v in versions],
    }
    return "; ".join(f"{n} {median(c):.3f} (at most {max(c):.3f})" for n, c in columns.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for slurmrl")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:-1])
    parser.add_argument("--keep", type=Path, help="work here, and keep the logs")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1.5B")
    options, trl_rates = parser.parse_args(), {}
    with workspace(options.keep) as root:
        if not (model := root / options.shape).exists():
            subprocess.run([sys.executable, synthetic.__file__, options.shape, model], check=True)
        for name in options.only:
            (warm_up, timed, settings), folder = CONTENDERS[name], root / name
            lengths, enough = folder.parent.name, steps(warm_up + timed)
            if not (config := folder.parent / "config.yaml").exists():
                synthetic.make_project(folder.parent, model, long_tailed=lengths == "long")
            if is_trl := folder.name == "trl":
                # Its fastest: bfloat16 throughout, with none of our float32 master weights.
                fastest = {"model_init_kwargs": {"dtype": "bfloat16"}}
                fastest["per_device_train_batch_size"] = settings
                result = run_trl(folder, config, [], enough, **fastest)
            else:
                result = run_slurmrl(folder, config, [*settings, *options.overrides], enough)
            rate = SAMPLES / result.step_seconds(warm_up)
            trl_rates |= {lengths: rate} if is_trl else {}
            ratio = f", {rate / trl_rates[lengths]:.2f} times TRL" if lengths in trl_rates else ""
            print(
                f"{name}: {SAMPLES / rate:.2f} s a step, {rate:.1f} samples/s{ratio}; mean length "
                f"{result.mean('completion_length', warm_up):.0f}; "
                f"first step after {result.first_step_seconds:.0f} s"
            )
            if not is_trl:
                assert result.mean("no_variance_share") == 0
                print("   ", *(f"{n} {result.median(n, warm_up):.3f}" for n in PHASES))
                print("   ", describe_sync(folder, result, warm_up))
            sys.stdout.flush()


if __name__ == "__main__":
    main()

"""How long the login node's quick commands take, beside Python's own start and torch's import.

python benchmarks/cpu/startup.py RUN [CONFIG]
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

DISPATCH_JOB = Path(sys.executable).with_name("dispatch_job")
REPEATS = 9


def seconds(command: list) -> float:
    started = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def main(run: str, config: str = "") -> None:
    dry_run = [config or f"{run}/config.yaml", "run_dir=null", "cluster.backend=slurm", "--dry-run"]
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [DISPATCH_JOB, "--help"],
        "--dry-run": [DISPATCH_JOB, *dry_run],
        "status": [DISPATCH_JOB, "status", run],
    }
    # In turns, so that a busy moment of the machine hits all alike.
    rounds = [{name: seconds(c) for name, c in commands.items()} for _ in range(REPEATS)]
    medians = {name: median(each[name] for each in rounds) for name in commands}
    for name, taken in medians.items():
        print(f"{name}: {taken:.3f} s, {taken / medians['import torch']:.2f} of torch's import")


if __name__ == "__main__":
    main(*sys.argv[1:])

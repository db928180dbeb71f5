"""Running slurmrl or TRL on the same config until enough steps are in, and timing them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil

from slurmrl.cluster.node.child import tail
from slurmrl.protocol.run.directory import Run
from slurmrl.runtime.children import kill_descendants
from slurmrl.tracking.log import Tail

DISPATCH_JOB = [sys.executable, "-P", "-c", "from slurmrl.cli.main import main; main()"]
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


@dataclass
class Result:
    name: str
    started: float
    steps: list[dict]
    evaluations: list[dict]

    @property
    def first_step_seconds(self) -> float:
        return self.steps[0]["time"] - self.started

    def step_seconds(self, warm_up: int) -> float:
        steady = self.steps[warm_up - 1 :]
        return (steady[-1]["time"] - steady[0]["time"]) / (len(steady) - 1)

    def mean(self, metric: str, after: int = 0) -> float:
        return fmean(row[metric] for row in self.steps[after:])

    def median(self, metric: str, after: int = 0) -> float:
        values = [row[metric] for row in self.steps[after:] if row[metric] is not None]
        return median(values) if values else float("nan")


Enough = Callable[[Result], bool]


def steps(count: int) -> Enough:
    return lambda result: len(result.steps) >= count


def run_slurmrl(folder: Path, config: Path, overrides: Sequence[str], enough: Enough) -> Result:
    """The logs stay in `folder`; the weights do not."""
    run = Run(folder / "run")
    command = [*DISPATCH_JOB, config, f"run_dir={run.root}", "cluster.backend=local", *overrides]

    def stop(process: subprocess.Popen) -> None:
        if process.poll() is None and run.requests.exists():
            run.submission(1).request_stop(now=True)

    try:
        return _watch(folder, command, run.attempt(1).metrics, enough, stop)
    finally:
        for heavy in (run.weights, run.checkpoints, run.export):
            shutil.rmtree(heavy, ignore_errors=True)


def run_trl(
    folder: Path, config: Path, overrides: Sequence[str], enough: Enough, **settings: object
) -> Result:
    script, log = Path(__file__).with_name("with_trl.py"), folder / "steps.jsonl"
    command = [sys.executable, script, log, json.dumps(settings), config, *overrides]

    def stop(process: subprocess.Popen) -> None:
        kill_descendants(process.pid)
        process.kill()

    return _watch(folder, command, log, enough, stop)


def _watch(folder: Path, command: list, log: Path, enough: Enough, stop: Callable) -> Result:
    folder.mkdir(parents=True)
    result, rows = Result(folder.name, time.time(), [], []), Tail(log)
    with (
        (folder / "output.log").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            while not enough(result):
                has_ended = process.poll() is not None
                time.sleep(0.1)
                for row in rows.records():
                    (result.steps if "reward" in row else result.evaluations).append(row)
                if has_ended and not enough(result):
                    raise SystemExit(f"{folder.name} ended:\n{tail(folder / 'output.log', 40)}")
        finally:
            stop(process)
    return result


@contextmanager
def workspace(kept: Path | None) -> Iterator[Path]:
    """Compilers' caches are shared within a benchmark, so only the first start is a cold one."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = (kept or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"):
            os.environ.setdefault(name, str(folder / name.lower()))
        mounts = [m for m in psutil.disk_partitions(True) if folder.is_relative_to(m.mountpoint)]
        filesystem = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
        gpus = subprocess.getoutput("nvidia-smi --query-gpu=name --format=csv,noheader")
        device = gpus if shutil.which("nvidia-smi") else "no GPU"
        print(f"{device}, {os.cpu_count()} CPU cores, {filesystem}\n", flush=True)
        yield folder

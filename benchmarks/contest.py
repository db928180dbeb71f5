"""Running slurmrl, TRL or verl on the same config until enough steps are in, and timing them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil
from comparison.peer import PeerJob

from slurmrl.cluster.node.child import tail
from slurmrl.config.load import load_config
from slurmrl.protocol.run.directory import Run
from slurmrl.runtime.children import adopt_orphans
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
        values = [row[metric] for row in self.steps[after:] if row.get(metric) is not None]
        return median(values) if values else float("nan")


Enough = Callable[[Result], bool]


def steps(count: int) -> Enough:
    return lambda result: len(result.steps) >= count


class ContenderFailed(SystemExit):
    """A contender ended, or stalled, before it had done enough."""


def run_slurmrl(
    folder: Path,
    config: Path,
    overrides: Sequence[str],
    enough: Enough,
    installation: Path | None = None,
) -> Result:
    """Train with this slurmrl, or the one that is installed in another folder. The logs stay in
    `folder`; the weights do not."""
    run = Run(folder / "run")
    command = [*DISPATCH_JOB, config, f"run_dir={run.root}", "cluster.backend=local", *overrides]

    def stop(process: subprocess.Popen) -> None:
        if not installation and process.poll() is None and run.requests.exists():
            run.submission(1).request_stop(now=True)
            process.wait(60)

    def enough_without_restart(result: Result) -> bool:
        if run.attempt(2).folder.exists():
            raise ContenderFailed(f"{folder.name} restarted:\n{tail(folder / 'output.log', 40)}")
        return enough(result)

    try:
        with _started(folder, command, run.attempt(1).metrics, installation, stop) as finish:
            return finish(enough_without_restart)
    finally:
        for heavy in (run.weights, run.checkpoints, run.export):
            shutil.rmtree(heavy, ignore_errors=True)


def start_peer(
    peer: str,
    folder: Path,
    config: Path,
    overrides: Sequence[str],
    settings: dict,
    installation: Path | None = None,
) -> AbstractContextManager[Callable[[Enough], Result]]:
    """Let TRL or verl do its imports. The yielded function has it train on our config."""
    ours = load_config(config, overrides)
    job = PeerJob(
        folder=str(folder),
        model=str(ours.model.path),
        data=str(ours.data.train[0].path),
        prompt_key=ours.data.prompt_key,
        rewards=[(reward.fn, reward.weight) for reward in ours.rewards],
        prompts_per_step=ours.trainer.prompts_per_step,
        group_size=ours.rollout.group_size,
        max_new_tokens=ours.rollout.max_new_tokens,
        max_staleness=ours.rollout.max_staleness,
        steps=ours.trainer.steps,
        lr=ours.trainer.lr,
        seed=ours.seed,
        settings=settings,
    )
    script = Path(__file__).parent / "comparison" / f"with_{peer}.py"
    return _started(folder, [sys.executable, script, json.dumps(vars(job))], job.log, installation)


def run_trl(
    folder: Path, config: Path, overrides: Sequence[str], enough: Enough, **settings: object
) -> Result:
    with start_peer("trl", folder, config, overrides, settings) as finish:
        return finish(enough)


@contextmanager
def _started(
    folder: Path,
    command: list,
    log: Path,
    installation: Path | None,
    stop: Callable[[subprocess.Popen], None] = subprocess.Popen.kill,
) -> Iterator[Callable[[Enough], Result]]:
    """Start a contender, and at the end kill whatever `stop` leaves of it."""
    folder.mkdir(parents=True)
    adopt_orphans()  # so that we can wait for them
    environment, family = dict(os.environ), set()
    if installation:
        folders = [str(installation.absolute()), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    def note_family() -> None:
        """A contender that crashes leaves orphans, which would keep their share of the GPU."""
        if process.poll() is None:
            family.update(psutil.Process(process.pid).children(recursive=True))

    def finish(enough: Enough) -> Result:
        result, rows = Result(folder.name, time.time(), [], []), Tail(log)
        with suppress(BrokenPipeError):
            process.stdin.write(b"\n")  # a peer waits for this
        while not enough(result):
            has_ended = process.poll() is not None
            note_family()
            time.sleep(0.25)
            for row in rows.records():
                (result.steps if "reward" in row else result.evaluations).append(row)
            if has_ended and not enough(result):
                raise ContenderFailed(f"{folder.name} ended:\n{tail(folder / 'output.log', 40)}")
        return result

    with (
        (folder / "output.log").open("w") as output,
        subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
        ) as process,
    ):
        try:
            yield finish
        finally:
            note_family()
            with suppress(subprocess.TimeoutExpired):
                stop(process)
            process.kill()
            _kill(family)


def _kill(processes: set[psutil.Process]) -> None:
    """Return when they are gone, and their memory on the GPU with them."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=15)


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

"""Disk use, file count and memory early in a tiny model's run, and after ten times as long.

python benchmarks/cpu/soak.py [STEPS]
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import psutil
import tiny
from harness import Project

from slurmrl.tracking.log import Tail

WINDOW = 50  # steps over which the highest reading is taken, so that it includes checkpoints


def read(project: Project) -> dict[str, float]:
    sizes, memory = [], dict.fromkeys(["trainers", "rollout", "cluster.node.agent"], 0)
    walk = os.walk(project.run.root)  # unlike rglob, it passes over a folder that has just gone
    for path in [Path(folder, name) for folder, _, names in walk for name in names]:
        is_log = path.suffix == ".log" or path.name in ("metrics.jsonl", "samples.jsonl")
        with suppress(OSError):
            sizes += [] if is_log else [path.stat().st_size]
    for module in memory:
        with suppress(psutil.Error):
            memory[module] = sum(p.memory_info().rss for p in project.processes(module))
    megabytes = {f"{module} MB": size / 1e6 for module, size in memory.items()}
    return {"disk MB": sum(sizes) / 1e6, "files": len(sizes), **megabytes}


def main(early: int) -> None:
    peaks: dict[int, dict[str, float]] = {early: {}, 10 * early: {}}
    with tempfile.TemporaryDirectory() as name:
        project = Project(tiny.make_project(Path(name), tiny.make_model(Path(name) / "model")))
        options = [f"trainer.steps={10 * early + 5}", "trainer.lr=1e-5", "eval.every_steps=10"]
        log, step = Tail(project.run.attempt(1).metrics), 0
        with project.start("config.yaml", *options, stdout=subprocess.DEVNULL) as command:
            while command.poll() is None:
                step = max([step, *(row["step"] for row in log.records())])
                for end, peak in peaks.items():
                    if end - WINDOW < step <= end:
                        peak |= {k: max(v, peak.get(k, 0)) for k, v in read(project).items()}
                time.sleep(0.02)
    assert command.returncode == 0
    print(f"| | Step {early} | Step {10 * early} | Ratio |\n|---|---|---|---|")
    for key, before in peaks[early].items():
        after = peaks[10 * early][key]
        print(f"| {key} | {before:.4g} | {after:.4g} | {after / before:.2f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

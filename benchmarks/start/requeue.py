"""The time from a resume to its first step, which every requeue pays.

python benchmarks/start/requeue.py [key=value ...] [--peer SOURCE] [--repeats 3] [--keep FOLDER]

It trains for a step, stops, and then resumes from that checkpoint again and again, each time
with an empty scratch folder as on a new node. The user's cache folder is empty at first. A peer is
another release's source, such as `git archive` gives, and runs with the same libraries.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

import synthetic
from contest import DISPATCH_JOB, workspace

from slurmrl.cluster.node.child import tail
from slurmrl.cluster.node.compiler_cache import compiler_variables
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking.log import Tail


class Contender:
    """One installation, with a run and a cache folder of its own."""

    def __init__(self, folder: Path, source: Path | None) -> None:
        self.folder, self.run, self.starts = folder, Run(folder / "run"), 0
        folder.mkdir()
        # A cache that the shell names would outlast a job for both, and so hide what a node pays.
        ignored = {*compiler_variables(folder, "any"), "PYTHONDONTWRITEBYTECODE"}
        self.variables = {name: v for name, v in os.environ.items() if name not in ignored}
        self.variables["SLURMRL_CACHE_DIR"] = str(folder / "cache")
        if source:
            shutil.copytree(source, package := folder / "site/slurmrl")
            (package / "__init__.py").touch()  # or it would merge with the installed one
            paths = [str(package.parent), os.environ.get("PYTHONPATH")]
            self.variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def time_first_step(self, arguments: list, stop: list[str]) -> float:
        """Run a command until its first step, stop it with these options, and return the time."""
        self.starts += 1
        metrics, rows = Tail(self.run.attempt(self.starts).metrics), []
        options, log = {"env": self.variables, "stderr": subprocess.STDOUT}, self.folder / "log"
        began = time.time()
        with (
            log.open("a") as output,
            subprocess.Popen([*DISPATCH_JOB, *arguments], stdout=output, **options) as command,
        ):
            try:
                while not rows:
                    if command.poll() is not None or self.run.attempt(self.starts).failure():
                        raise SystemExit(f"{self.folder.name} failed:\n{tail(log, 40)}")
                    time.sleep(0.1)
                    rows += [row for row in metrics.records() if "tickets" in row]
            finally:
                stopping = [*DISPATCH_JOB, "stop", self.run.root, *stop]
                subprocess.run(stopping, stdout=output, **options)
        return rows[0]["time"] - began

    def stages(self) -> list[str]:
        """What each process has logged of its last start."""
        lines = []
        for log in sorted(self.run.attempt(self.starts).logs.glob("*.log")):
            if found := re.findall(r"start: (.*) took ([\d.]+) s", log.read_text(errors="replace")):
                lines.append(f"    {log.stem}: {', '.join(map(' '.join, found))}")
        return lines

    def forget_files(self) -> None:
        """Drop the run from the page cache, as on a node that has never read it."""
        for path in filter(Path.is_file, self.run.root.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(contender: Contender, config: Path, options: argparse.Namespace) -> float:
    def show(label: str, seconds: float) -> None:
        print(f"{name}, {label}: {seconds:.1f} s", *contender.stages(), sep="\n", flush=True)

    name, run, times = contender.folder.name, contender.run, []
    settings = [f"run_dir={run.root}", "cluster.backend=local", "trainer.steps=1000"]
    settings.append("checkpoint.every_steps=1000")  # so that the disk need hold only one
    try:
        first = contender.time_first_step([config, *settings, *options.overrides], [])
        show("the first job", first)
        for _ in range(options.repeats):
            if options.cold_files:
                contender.forget_files()
            times.append(contender.time_first_step(["resume", run.root], ["--now"]))
            show("a resume", times[-1])
    finally:
        for heavy in (run.model, run.weights, run.checkpoints):
            shutil.rmtree(heavy, ignore_errors=True)
    print(f"{name}: the median is {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    for archive in contender.folder.glob("cache/*/*"):
        print(f"    {archive.name.partition('-')[0]}'s archive: {archive.stat().st_size >> 20} MiB")
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both")
    parser.add_argument("--peer", type=Path, help="the source folder of another release")
    parser.add_argument("--only-peer", action="store_true")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1.5B")
    parser.add_argument("--cold-files", action="store_true", help="read the run from the disk")
    parser.add_argument("--keep", type=Path, help="work here, and keep the logs")
    options, medians = parser.parse_args(), {}
    sources = {} if options.only_peer else {"slurmrl": None}
    sources |= {"peer": options.peer} if options.peer else {}
    with workspace(options.keep) as root:
        subprocess.run(
            [sys.executable, synthetic.__file__, options.shape, root / "model"], check=True
        )
        for weights in root.glob("model/*.safetensors"):
            weights.chmod(0o444)  # so that the runs link to them
        config = synthetic.make_project(root / "project", root / "model")
        for name, source in sources.items():
            medians[name] = measure(Contender(root / name, source), config, options)
    if len(medians) == 2:
        print(f"a resume takes {medians['slurmrl'] / medians['peer']:.2f} of the peer's time")


if __name__ == "__main__":
    main()

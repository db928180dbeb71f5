"""slurmrl, TRL and verl in turn on one GPU, on the same job, and the hardware's limit.

python benchmarks/throughput.py long|fixed [[NAME:]key=value ...] [--verl FOLDER] [--only NAME,...]

`long` has geometric lengths around 2,500 tokens up to 8,192, and `fixed` has 256. A plain key=value
changes the job for all. With NAME: it is a setting of the contenders whose names begin so, such as
slurmrl:trainer.zero_stage=3, trl:per_device_train_batch_size=2 or verl:data.shuffle=false.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import synthetic
import yaml
from comparison.contenders import CONTENDERS, JOBS, OURS, SHAPES, in_whole_cycles, peer_settings
from comparison.limit import Hardware, StepWork
from comparison.report import Timing, describe_limit, describe_our_run, steps_before_second_worker
from contest import ContenderFailed, Enough, Result, run_slurmrl, start_peer, workspace

from slurmrl.config.load import load_config
from slurmrl.protocol.run.directory import Run


class Contender:
    """One system's turn. Once entered, a peer does its imports, but leaves the GPU alone."""

    def __init__(
        self, name: str, options: argparse.Namespace, config_path: Path, hardware: Hardware
    ) -> None:
        self.name, self._options, self._path, self._hardware = name, options, config_path, hardware
        self.folder, self._job = config_path.parent / name, JOBS[options.job]
        endless = ["trainer.steps=9999", "checkpoint.every_steps=9999"]  # with no saves to time
        self._overrides = [*self._job.overrides, *endless, *options.overrides]
        if name in OURS:
            self._overrides += options.settings[name]
        self.config = load_config(config_path, self._overrides)
        self._steps_shown, self._ending = 0, ExitStack()

    def __enter__(self) -> "Contender":
        self._train = self._ending.enter_context(self._start())
        return self

    def __exit__(self, *error: object) -> None:
        self._ending.close()

    def _start(self) -> AbstractContextManager[Callable[[Enough], Result]]:
        where = (self.folder, self._path, self._overrides)
        installation = installation_of(self.name, self._options)
        if self.name in OURS:
            return nullcontext(partial(run_slurmrl, *where, installation=installation))
        pairs = (text.split("=", 1) for text in self._options.settings[self.name])
        settings = peer_settings(self.name, self._job, self.config, self._hardware.memory_bytes)
        settings |= {key: yaml.safe_load(value) for key, value in pairs}
        return start_peer(self.name.split("-")[0], *where, settings, installation)

    def take_turn(self) -> Timing:
        with self._ending:
            return self._timing(self._train(self._has_enough))

    def _timing(self, result: Result) -> Timing:
        warm_up, stretch = self._job.our_steps if self.name in OURS else self._job.peer_steps
        joined = steps_before_second_worker(Run(self.folder / "run"), result)
        steps = (max(self._options.warm_up or warm_up, joined), self._options.stretch or stretch)
        samples = self.config.trainer.prompts_per_step * self.config.rollout.group_size
        return Timing(result, samples, *(in_whole_cycles(n, self.name, self.config) for n in steps))

    def _has_enough(self, result: Result) -> bool:
        """It also prints each step as it comes, and gives up on a contender that has stalled."""
        times = [result.started, *(row["time"] for row in result.steps)]
        for step, row in enumerate(result.steps[self._steps_shown :], self._steps_shown + 1):
            seconds, length = times[step] - times[step - 1], row["completion_length"]
            print(f"  {self.name}, step {step}: {seconds:.2f} s, mean length {length:.0f}")
        self._steps_shown = len(result.steps)
        if time.time() - times[-1] > self._options.patience:
            raise ContenderFailed(f"{self.name} did no step for {self._options.patience:.0f} s")
        return len(self._timing(result).sample_rates) >= self._options.stretches


def installation_of(name: str, options: argparse.Namespace) -> Path | None:
    return {"baseline": options.baseline, "verl": options.verl}.get(name.split("-")[0])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("job", choices=JOBS)
    add("overrides", nargs="*")
    add("--only", help=f"some of {','.join(CONTENDERS)}, in the order of their turns")
    add("--verl", type=Path, help="a folder in which verl is installed")
    add("--baseline", type=Path, help="a folder in which another slurmrl is installed")
    add("--stretches", type=positive, default=3, help="how many to time (default: 3)")
    add("--stretch", type=positive, help="the fewest steps in each")
    add("--warm-up", type=positive, help="the fewest steps before them")
    add("--shape", choices=SHAPES)
    add("--mean-length", type=positive)
    add("--patience", type=positive, default=400, help="seconds to wait for a step (default: 400)")
    add("--keep", type=Path, help="work here, and keep the model, compilers' caches and logs")
    options = parser.parse_intermixed_args()
    options.shape = options.shape or JOBS[options.job].shape
    options.mean_length = options.mean_length or JOBS[options.job].mean_length

    packages = {"baseline": "slurmrl", "verl-async": "verl", "verl-sync": "verl"}
    given = [name for name in CONTENDERS if name not in packages or installation_of(name, options)]
    options.only = options.only.split(",") if options.only else given
    if len(set(options.only) & set(CONTENDERS)) < len(options.only):
        parser.error(f"--only takes each of {', '.join(CONTENDERS)} at most once")
    for name in packages.keys() & options.only:
        if name not in given or not (installation_of(name, options) / packages[name]).is_dir():
            parser.error(
                f"{name} needs --{name.split('-')[0]}: a folder that holds {packages[name]}/"
            )

    options.settings = {name: [] for name in CONTENDERS}
    for text in [*options.overrides]:
        if found := re.fullmatch(r"([\w-]+):(.+=.*)", text):
            options.overrides.remove(text)
            if not (names := [name for name in CONTENDERS if name.startswith(found[1])]):
                parser.error(f"no contender's name begins with {found[1]}")
            for name in names:
                options.settings[name].append(found[2])
    return options


def prepare(shape: str, model: Path) -> Hardware:
    """It runs in a process of its own, which then leaves the GPU empty."""
    if not model.exists():
        synthetic.save_model(shape, model)
    return Hardware.measure()


def main() -> None:
    options, timings = parse_arguments(), {}
    sys.stdout.reconfigure(line_buffering=True)
    with workspace(options.keep) as root, ExitStack() as stack:
        with ProcessPoolExecutor(1) as process:
            hardware = process.submit(prepare, options.shape, root / options.shape).result()
        folder = next(f for n in count(1) if not (f := root / f"{options.job}-{n}").exists())
        path = synthetic.make_project(folder, root / options.shape, options.mean_length)
        contenders = [
            stack.enter_context(Contender(n, options, path, hardware)) for n in options.only
        ]
        work = StepWork.of(contenders[0].config, synthetic.PROMPT_TOKENS, options.mean_length)
        print(describe_limit(work, hardware))
        for contender in contenders:
            try:
                timing = timings[contender.name] = contender.take_turn()
            except ContenderFailed as failure:
                print(failure)
                continue
            print(timing.describe(work.tokens / work.seconds(hardware)))
            if contender.name == "slurmrl":
                print(describe_our_run(Run(contender.folder / "run"), timing))
    for name in timings if "slurmrl" in timings else ():
        if name != "slurmrl":
            print(timings["slurmrl"].compared_with(timings[name]))
    if failed := [name for name in options.only if name not in timings]:
        sys.exit(f"No result for {', '.join(failed)}")


if __name__ == "__main__":
    main()

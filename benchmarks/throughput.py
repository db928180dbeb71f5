"""slurmrl, TRL and verl in turn on one GPU, on the same job, and the hardware's limit.

python benchmarks/throughput.py long|fixed [[NAME:]key=value ...] [--verl FOLDER] [--only NAME,...]

`long` has geometric lengths around 2,500 tokens up to 8,192, and `fixed` has 256. A plain key=value
changes the job for all. With NAME: it is a setting of the contenders whose names begin so, such as
slurmrl:trainer.zero_stage=3, trl:per_device_train_batch_size=2 or verl:data.shuffle=false.
"""

import argparse
import math
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import synthetic
import yaml
from comparison.contenders import CONTENDERS, JOBS, cycle_steps, peer_settings
from comparison.limit import Hardware, StepWork
from comparison.report import Timing, describe_our_run, describe_phases
from contest import ContenderFailed, Enough, Result, run_slurmrl, start_peer, workspace

from slurmrl.config.load import load_config
from slurmrl.protocol.run.directory import Run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        None, None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("job", choices=JOBS)
    add("overrides", nargs="*")
    add(
        "--only", type=lambda text: text.split(","), help=f"some of {','.join(CONTENDERS)}, in turn"
    )
    add("--verl", type=Path, help="the folder in which verl is installed")
    add("--baseline", type=Path, help="a folder in which another slurmrl is installed")
    add("--stretches", type=int, default=3, help="how many to time (default: 3)")
    add("--stretch-steps", type=int, help="the fewest steps in each")
    add("--warm-up", type=int, help="the fewest steps before them")
    add("--shape", choices=synthetic.SHAPES)
    add("--mean-length", type=int)
    add(
        "--patience", type=float, default=400, help="give a contender up after so many idle seconds"
    )
    add("--keep", type=Path, help="work here, and keep the model, compilers' caches and logs")
    options = parser.parse_intermixed_args()
    for name in ("shape", "mean_length", "stretch_steps", "warm_up"):
        setattr(options, name, getattr(options, name) or getattr(JOBS[options.job], name))
    folders = {"baseline": options.baseline, "verl-sync": options.verl, "verl-async": options.verl}
    options.installations = folders
    options.only = options.only or [name for name in CONTENDERS if folders.get(name, True)]
    if len(set(options.only) & set(CONTENDERS)) < len(options.only):
        parser.error(f"--only takes each of {', '.join(CONTENDERS)} at most once")
    for name in filter(folders.__contains__, options.only):
        package = "slurmrl" if name == "baseline" else "verl"
        if not (folders[name] and (folders[name] / package).is_dir()):
            parser.error(f"{name} needs --{name.split('-')[0]}, a folder with {package}/ in it")
    options.own = {name: [] for name in CONTENDERS}
    for text in [*options.overrides]:
        if found := re.fullmatch(r"([\w-]+):(.+=.*)", text):
            options.overrides.remove(text)
            if not (names := [name for name in CONTENDERS if name.startswith(found[1])]):
                parser.error(f"no contender's name begins with {found[1]}")
            for name in names:
                options.own[name].append(found[2])
    return options


def prepare(shape: str, model: Path) -> Hardware:
    """It runs in a process of its own, which then leaves the GPU empty."""
    if not model.exists():
        synthetic.save_model(shape, model)
    return Hardware.measure()


def has_steps(count: int, patience: float) -> Enough:
    """It also prints each step as it comes, and gives up on a contender that has stalled."""
    shown = 0

    def enough(result: Result) -> bool:
        nonlocal shown
        times = [result.started, *(row["time"] for row in result.steps)]
        for number, row in enumerate(result.steps[shown:], shown + 1):
            seconds, length = times[number] - times[number - 1], row["completion_length"]
            print(f"  {result.name}, step {number}: {seconds:.2f} s, mean length {length:.0f}")
        shown = len(result.steps)
        if time.time() - times[-1] > patience:
            raise ContenderFailed(f"{result.name} did no step for {patience:.0f} s")
        return shown >= count

    return enough


def start_contenders(
    options: argparse.Namespace, path: Path, hardware: Hardware, stack: ExitStack
) -> dict[str, tuple[Callable[[Enough], Result], ExitStack]]:
    """For each, what trains it and what ends it. The peers begin to import at once."""
    contenders, config = {}, load_config(path, options.overrides)
    for name in options.only:
        folder, installation = path.parent / name, options.installations.get(name)
        ending = stack.enter_context(ExitStack())
        if name in ("slurmrl", "baseline"):
            overrides = [*options.overrides, *options.own[name]]
            train = partial(run_slurmrl, folder, path, overrides, installation=installation)
        else:
            settings = peer_settings(name, JOBS[options.job], config, hardware.memory_bytes)
            pairs = (text.split("=", 1) for text in options.own[name])
            settings |= {key: yaml.safe_load(value) for key, value in pairs}
            peer = name.split("-")[0]
            started = start_peer(peer, folder, path, options.overrides, settings, installation)
            train = ending.enter_context(started)
        contenders[name] = train, ending
    return contenders


def main() -> None:
    options, timings = parse_arguments(), {}
    sys.stdout.reconfigure(line_buffering=True)
    options.overrides = [*JOBS[options.job].overrides, "trainer.steps=9999", *options.overrides]
    with workspace(options.keep) as root, ExitStack() as stack:
        with ProcessPoolExecutor(1) as process:
            hardware = process.submit(prepare, options.shape, root / options.shape).result()
        folder = root / f"{options.job}-{len(list(root.glob(f'{options.job}-*'))) + 1}"
        path = synthetic.make_project(folder, root / options.shape, options.mean_length)
        config = load_config(path, options.overrides)
        samples = config.trainer.prompts_per_step * config.rollout.group_size
        work = StepWork.of(config, synthetic.PROMPT_TOKENS, options.mean_length)
        limit = sum(work.phases(hardware).values())
        print(
            f"The limit, at {hardware.bytes_per_second / 1e12:.2f} TB/s and "
            f"{hardware.flops / 1e12:.0f} TFLOP/s: {samples / limit:.2f} samples/s, "
            f"{work.tokens / limit:,.0f} tokens/s\n    {describe_phases(work.phases(hardware))}\n"
            f"    {work.overlapped_seconds(hardware):.2f} s if bytes and FLOPs fully overlapped"
        )
        for name, (train, ending) in start_contenders(options, path, hardware, stack).items():
            own = options.own[name] if name == "slurmrl" else []
            cycle = cycle_steps(name, load_config(path, [*options.overrides, *own]))
            warm_up, size = (
                cycle * math.ceil(steps / cycle)
                for steps in (options.warm_up, options.stretch_steps)
            )
            try:
                with ending:
                    result = train(has_steps(warm_up + options.stretches * size, options.patience))
            except ContenderFailed as failure:
                print(failure)
                continue
            timings[name] = Timing(result, samples, warm_up, size)
            print(timings[name].describe(work.tokens / limit))
            if name == "slurmrl":
                print(describe_our_run(Run(folder / name / "run"), timings[name]))
            elif "slurmrl" in timings:
                print("   ", timings["slurmrl"].compared_with(timings[name]))
    if failed := [name for name in options.only if name not in timings]:
        sys.exit(f"No result for {', '.join(failed)}")


if __name__ == "__main__":
    main()

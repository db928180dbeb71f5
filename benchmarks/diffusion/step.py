"""Whole steps of Flow-GRPO on one GPU, and the memory plan's estimates beside the real peaks.

python benchmarks/diffusion/step.py FOLDER sd3 [key=value ...]
python benchmarks/diffusion/step.py FOLDER wan [key=value ...]

`sd3` times steps 2 to 4 of a run with SD3.5-medium's shape, and then three of `plain_loop.py` with
the same samples, guidance, trained steps, KL term, adapter and updates. `wan` makes one step with
Wan-1.3B's shape. Models and runs stay in FOLDER. On CPUs, this rehearses with tiny models.
"""

import argparse
import runpy
import time
from pathlib import Path
from statistics import median

from plain_loop import PlainLoop
from shapes import ON_GPU, REPEATS, saved, spread, write_project

# isort: split
from harness import COLD, Project

from slurmrl.protocol.run.memory import gibibytes

CANVASES = {
    "sd3": {"height": 512, "width": 512},
    "wan": {"height": 480, "width": 832, "frames": 81},
}
TINY = {"height": 32, "width": 32}
WORK = {
    "sd3": f"trainer.steps={1 + REPEATS} trainer.prompts_per_step=2 rollout.group_size=16",
    "wan": "trainer.steps=1 trainer.prompts_per_step=1 rollout.group_size=2 "
    "algorithm.minibatches=1 diffusion.steps=4 diffusion.window=2",
}
SHOWN = ("step_seconds", "wait_seconds", "update_seconds", "logprob_gap", "kl", "grad_norm")
PEAKS = {"trainer": "peak_memory_bytes", "rollout": "rollout_peak_memory_bytes"}


def run_ours(folder: Path, family: str, overrides: list[str]) -> Project:
    project = Project(folder / f"{family}-{time.strftime('%H%M%S')}", env=COLD)
    canvas = CANVASES[family] | ({} if ON_GPU else TINY)
    write_project(project.folder, saved(folder, family), **canvas)
    start = time.time()
    project.call("config.yaml", *WORK[family].split(), *overrides)
    steps = project.steps()
    print(f"slurmrl, in {project.run.root}: step 1 ended after {steps[0]['time'] - start:.0f} s")
    for row in steps:
        print(f"    step {row['step']}:", ", ".join(f"{n} {row.get(n, 0):.3g}" for n in SHOWN))
    plan = project.run.attempt(steps[-1]["attempt"]).record().memory
    for role, metric in PEAKS.items():
        part, peak = plan.of(role), max(row.get(metric) or 0 for row in steps)
        sizes = ", ".join(f"{name} {gibibytes(size)}" for name, size in part.parts.items())
        planned = gibibytes(part.gpu_bytes - part.parts["runtime"])
        print(f"    {role}, attempt {steps[-1]['attempt']}: {part.describe()}; {sizes}")
        print(f"    its tensors peaked at {gibibytes(peak)}, and {planned} were planned")
    return project


def plain_seconds(project: Project) -> list[float]:
    config = project.run.first_config()
    own, count, group = config.diffusion, config.trainer.prompts_per_step, config.rollout.group_size
    reward = runpy.run_path(str(project.folder / "rewards.py"))["red"]
    loop = PlainLoop(Path(config.model.path), config.lora.targets, reward, own.height, own.steps)
    loop.tune(batches=(8, 16, 32), micro_batches=(4, 8, 16))
    loop.sample(loop.encode(["a cat"] * loop.batch))  # the VAE has yet to be warmed up
    print(f"the plain loop samples {loop.batch} at once, and trains on {loop.micro_batch}")
    seconds = []
    for step in range(REPEATS):
        prompts = [f"{step * count + number} cats on a hill" for number in range(count)]
        sampling, training = loop.step(prompts, group, config.algorithm.minibatches)
        print(f"    sampling {sampling:.2f} s, training {training:.2f} s", flush=True)
        seconds.append(sampling + training)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("family", choices=WORK)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    project = run_ours(options.folder.resolve(), options.family, options.overrides)
    if options.family == "sd3":
        ours = [row["step_seconds"] for row in project.steps()[1:]]
        print(f"slurmrl: {spread(ours)} s a step", flush=True)
        ratio = median(plain := plain_seconds(project)) / median(ours)
        print(f"the plain loop: {spread(plain)} s a step, {ratio:.2f} times as long")


if __name__ == "__main__":
    main()

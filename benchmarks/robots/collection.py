"""How fast a worker collects a robot policy's episodes, in Meta-World, with random weights.

python benchmarks/robots/collection.py FOLDER states
python benchmarks/robots/collection.py FOLDER pixels
python benchmarks/robots/collection.py FOLDER smolvla
python benchmarks/robots/collection.py FOLDER step [key=value ...]

`states` and `pixels` compare the small flow policy's 32 simulators with 32 processes that only play
chunks which that policy has chosen beforehand, and talk to nobody. `smolvla` compares 32 simulators
with one, and `step` makes two steps of PPO; both have SmolVLA's shape and two cameras, and on CPUs
they rehearse with a tiny model. Policies and runs stay in FOLDER.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parents[2] / "tests/support"))

import numpy as np
import psutil
import torch
import yaml
from harness import COLD, Project
from tiny_robots import REAL_SIZE, make_policy

from slurmrl.config.schema import Config, Robot
from slurmrl.data.robots.rows import TaskStart
from slurmrl.episodes.simulators.configured import scene_of
from slurmrl.episodes.simulators.simulation import Scene, Simulation
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.loading import load_robot_policy
from slurmrl.models.robots.new import write_small_flow
from slurmrl.protocol.run.memory import gibibytes
from slurmrl.rollout.robots.engine import EpisodesRequest, RobotEngine

ON_GPU = torch.cuda.is_available()
SIMULATORS, GROUP, REPEATS, TASK = 32, 8, 3, "reach-v3"
ARM = {"observation.state": (4,), "action": (4,)}
SMALL = {
    "states": (ARM | {"observation.environment_state": (35,)}, 128),
    "pixels": (ARM | {"observation.images.image": (64, 64, 3)}, 64),
}
"""What the small policy sees, and the episodes of one measurement."""
CAMERAS = [f"observation.images.{name}" for name in ("image", "gripperPOV")]
SHOWN = ("step_seconds", "wait_seconds", "update_seconds", "reward", "logprob_gap", "grad_norm")
PEAKS = {"trainer": "peak_memory_bytes", "rollout": "rollout_peak_memory_bytes"}
Player = Callable[[int], int]
"""Plays so many episodes, and returns their steps."""


def with_engine(stack: ExitStack, policy: Path, robot: Robot, on_gpu: bool) -> Player:
    dtype, device = ("bfloat16", "cuda") if on_gpu else ("float32", "cpu")
    engine = RobotEngine(policy, Config(robot=robot), dtype, torch.device(device))
    stack.enter_context(closing(engine))

    def play(episodes: int) -> int:
        for first in range(0, episodes, GROUP):
            seeds = [*range(first, min(first + GROUP, episodes))]
            engine.add(EpisodesRequest(None, TaskStart(TASK, first // GROUP), seeds, True))
        steps = 0
        while engine.is_busy():
            for request in engine.step():
                assert not request.lost, request.lost
                steps += sum(episode.steps for episode in request.episodes.values())
        return steps

    return play


def alone(stack: ExitStack, policy: Path, robot: Robot) -> Player:
    folder, config = read_policy(policy), Config(robot=robot)
    network = load_robot_policy(folder, config)
    inputs = network.inputs([folder.blank_observation()] * 256, [""] * 256)
    chunks = network.act(inputs, range(256), [True] * 256).actions
    context, arguments = multiprocessing.get_context("fork"), (scene_of(config, folder), chunks)
    pool = stack.enter_context(context.Pool(SIMULATORS, _build, arguments))
    return lambda episodes: sum(pool.imap_unordered(_play_alone, range(episodes)))


def _build(scene: Scene, chosen: np.ndarray) -> None:
    global simulation, chunks
    simulation, chunks = Simulation(scene), chosen
    simulation.reset(TASK, 0)


def _play_alone(number: int) -> int:
    moment, steps, generator = (
        simulation.reset(TASK, number // GROUP),
        0,
        np.random.default_rng(number),
    )
    while not moment.is_over:
        moment = simulation.step(chunks[generator.integers(len(chunks))])
        steps += moment.steps
    return steps


def cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def compare(players: dict[str, tuple[Player, int]]) -> None:
    """After a round that warms up, they take turns. The first is set against the second."""
    rates = {name: [] for name in players}
    for round in range(1 + REPEATS):
        for name, (play, episodes) in players.items():
            started, used = time.perf_counter(), cpu_seconds()
            steps = play(episodes)
            seconds, used = time.perf_counter() - started, cpu_seconds() - used
            print(f"{name}: {steps / seconds:.0f} steps/s, {steps / used:.0f} a CPU-second", end="")
            print(f" ({seconds:.1f} s{'' if round else ', warming up'})", flush=True)
            rates[name] += [(steps / seconds, steps / used)] if round else []
    ratios = np.divide(*rates.values())
    for unit, found in zip(("second", "CPU-second"), ratios.T, strict=True):
        print(f"ratio of steps a {unit}: {median(found):.2f}, of", *(f"{n:.2f}" for n in found))


def small(folder: Path, name: str) -> None:
    shapes, episodes = SMALL[name]
    sizes = {key: shape for key, shape in shapes.items() if len(shape) == 1}
    statistics = {key: {"mean": np.zeros(n), "std": np.ones(n)} for key, n in sizes.items()}
    write_small_flow(policy := folder / name, shapes, statistics)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    robot = Robot(
        "metaworld", simulator_args={"effects": False}, simulators=SIMULATORS, max_steps=128
    )
    with ExitStack() as stack:
        bare = alone(stack, policy, robot)  # first, so that its forks hold none of our sockets
        ours = with_engine(stack, policy, robot, on_gpu=False)
        compare({"collecting": (ours, episodes), "stepping alone": (bare, episodes)})


def smolvla(folder: Path) -> tuple[Path, dict]:
    """The policy, and the section `robot`. It executes 10 of a chunk's 50 actions, as on LIBERO."""
    side, name, executed = (256, REAL_SIZE, 10) if ON_GPU else (24, "smolvla", 4)
    if not (policy := folder / name).exists():
        make_policy(policy, name, ARM | dict.fromkeys(CAMERAS, (side, side, 3)))
    robot = {"simulator": "metaworld", "simulator_args": {"effects": ON_GPU}}
    robot |= {"simulators": SIMULATORS if ON_GPU else 4, "executed_steps": executed}
    return policy, robot | {"max_steps": 10 * executed}


def batched(folder: Path) -> None:
    policy, robot = smolvla(folder)
    count = robot["simulators"]
    with ExitStack() as stack:
        start = partial(with_engine, stack, policy, on_gpu=ON_GPU)
        many, one = start(Robot(**robot)), start(Robot(**robot | {"simulators": 1}))
        compare({f"{count} simulators": (many, 2 * count), "one simulator": (one, 2)})
        if ON_GPU:
            free, total = torch.cuda.mem_get_info()
            others = total - free - torch.cuda.memory_reserved()
            print(f"{count + 1} renderers and CUDA's context take {gibibytes(others)} of the GPU")


def step(folder: Path, overrides: list[str]) -> None:
    """PPO trains on every episode, where GRPO would leave out all that a random policy plays."""
    policy, robot = smolvla(folder)
    project = Project(folder / f"step-{time.strftime('%H%M%S')}", env=COLD)
    project.folder.mkdir()
    config = {
        "run_dir": "run",
        "model": {"path": str(policy)},
        "data": {"train": {"tasks": [TASK], "initial_states": 1000}},
        "algorithm": {"name": "ppo"},
        "robot": robot,
        "trainer": {"steps": 2, "prompts_per_step": 2 * robot["simulators"]},
        "cluster": {"backend": "local", "gpus_per_node": int(ON_GPU)},
    }
    (project.folder / "config.yaml").write_text(yaml.safe_dump(config))
    del os.environ["OMP_NUM_THREADS"]  # the run divides the cores itself
    start = time.time()
    project.call("config.yaml", *overrides)
    steps = project.steps()
    print(f"in {project.run.root}, step 1 ended after {steps[0]['time'] - start:.0f} s")
    for row in steps:
        print(f"step {row['step']}:", ", ".join(f"{n} {row.get(n) or 0:.3g}" for n in SHOWN))
    plan = project.run.attempt(steps[-1]["attempt"]).record().memory
    for role, metric in PEAKS.items():
        peak = max(row.get(metric) or 0 for row in steps)
        sizes = ", ".join(f"{name} {gibibytes(n)}" for name, n in plan.of(role).parts.items())
        print(f"the {role}'s tensors peaked at {gibibytes(peak)}. Planned: {sizes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("what", choices=[*SMALL, "smolvla", "step"])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    if options.what == "step":
        step(folder, options.overrides)
    elif options.what == "smolvla":
        batched(folder)
    else:
        small(folder, options.what)


if __name__ == "__main__":
    main()

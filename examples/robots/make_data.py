"""Records Meta-World's scripted expert as a LeRobot data set, and writes a new policy to train.

There are only three demonstrations, so the warm start reaches goals near those three and misses
most others. With `--pixels`, the task is another, and the policy sees nothing but a small camera.
"""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slurmrl.data.robots.writing import RecordedEpisode, write_data_set
from slurmrl.episodes.simulators.simulation import Scene, Simulation
from slurmrl.models.robots.new import write_small_flow

STATES = {"observation.state": (4,), "observation.environment_state": (35,)}
CAMERA = {"observation.images.image": (48, 48, 3)}
STEPS_PER_SECOND = 80


class Lesson(NamedTuple):
    folder: Path
    task: str
    seen: dict[str, tuple[int, ...]]
    initial_states: range
    """Those of the demonstrations. No evaluation begins from them."""


def demonstrate(simulation: Simulation, lesson: Lesson, initial_state: int) -> RecordedEpisode:
    from metaworld.policies import ENV_POLICY_MAP  # after the simulation has chosen how to render

    expert, frames = ENV_POLICY_MAP[lesson.task](), []
    moment = simulation.reset(lesson.task, initial_state)
    while not moment.is_over:
        state = np.concatenate([moment.observation[key] for key in STATES])
        action = np.clip(expert.get_action(state), -1, 1)
        frames.append({key: moment.observation[key] for key in lesson.seen} | {"action": action})
        moment = simulation.step(action[None])
    columns = {key: np.stack([frame[key] for frame in frames]) for key in frames[0]}
    return RecordedEpisode(moment.instruction, columns)


def main(lesson: Lesson) -> None:
    warnings.filterwarnings("ignore", "Constant.* may be too high")  # the expert's, before its clip
    simulation = Simulation(Scene("metaworld", STATES | lesson.seen, {"effects": False}))
    episodes = [demonstrate(simulation, lesson, state) for state in lesson.initial_states]
    simulation.close()
    shutil.rmtree(lesson.folder / "demonstrations", ignore_errors=True)
    statistics = write_data_set(lesson.folder / "demonstrations", episodes, STEPS_PER_SECOND)
    # So few episodes say little of how far things vary. Places differ by about 0.1 m. And a policy
    # explores in units of its actions' deviation, so that is their whole range.
    for key, own in statistics.items():
        own["std"] = np.maximum(own["std"], 1.0 if key == "action" else 0.1)
    shapes = lesson.seen | {"action": (4,)}
    write_small_flow(lesson.folder / "model", shapes, statistics, num_steps=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", action="store_true", help="write into the folder `pixels`")
    if parser.parse_args().pixels:
        main(Lesson(Path("pixels"), "button-press-v3", CAMERA, range(3)))
    else:
        main(Lesson(Path(), "reach-v3", STATES, range(3)))

"""The simulators that a config asks for, showing what its policy looks at."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

from ...config.errors import BadInput, suggest
from ...config.schema import Config
from ...models.robots import PolicyFolder
from .pool import Breakdown, SimulatorPool
from .simulation import Scene, TaskFacts


def scene_of(config: Config, policy: PolicyFolder) -> Scene:
    own, blank = config.robot, policy.blank_observation()
    assert own.simulator
    for key in own.observations.keys() - blank.keys():
        raise BadInput(f"robot.observations: the policy reads no {key}. {suggest(key, blank)}")
    return Scene(
        own.simulator,
        {key: values.shape for key, values in blank.items()},
        own.simulator_args,
        own.max_steps,
        own.observations,
        policy.needs_every_camera,
    )


def start_pool(config: Config, scene: Scene, on_gpu: bool) -> SimulatorPool[Any]:
    own = config.robot
    variables = config.cluster.env | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    timeout, python = own.simulator_timeout_seconds, own.simulator_python
    return SimulatorPool(scene, own.simulators, timeout, python, variables)


def survey(
    config: Config, policy: PolicyFolder, tasks: Iterable[str]
) -> dict[str, TaskFacts | Breakdown]:
    """Builds and resets each task, without rendering. Raises BadInput if the policy cannot play
    one. After a `Breakdown` it stops, since this machine may lack what the workers' have."""
    found: dict[str, TaskFacts | Breakdown] = {}
    one = config.with_values({"robot.simulators": 1})
    with closing(start_pool(one, scene_of(config, policy), on_gpu=False)) as pool:
        for task in tasks:
            facts = found[task] = pool.survey(task, task)
            if isinstance(facts, Breakdown):
                break
            if facts.action_size != policy.action_size:
                raise BadInput(
                    f"the policy's actions have {policy.action_size} numbers, "
                    f"but {task} takes {facts.action_size}"
                )
    return found

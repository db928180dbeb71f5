"""Trying a robot's tasks in its simulator, before any job does."""

import re

from ...cluster.backends import backend_for
from ...config.errors import BadInput
from ...config.schema import Config
from ...data.preparation.robots import LastStates, unseen_cameras
from ...episodes.simulators.configured import survey
from ...episodes.simulators.pool import Breakdown
from ...episodes.simulators.simulation import TaskFacts
from ...models.robots import PolicyFolder
from ..login_node.site import refuse_unless_in_image


def check_tasks(
    config: Config, policy: PolicyFolder, last_states: LastStates
) -> tuple[dict[str, TaskFacts], list[str]]:
    """Refuse a task that the policy cannot play, or that lacks an initial state that a row names.
    Returns the facts of the tasks, unless the simulator cannot run here, and warnings."""
    found, warnings = {}, _crowding(config)
    try:
        surveyed = survey(config, policy, last_states)
    except BadInput as error:
        if "there is no program" in str(error):
            return {}, [*warnings, _unless_nodes_differ(config, str(error))]
        package = (missing := re.search(r"has no package (\w+)", str(error))) and missing[1]
        problem = refuse_unless_in_image(config, package, "robot.simulator", str(error))
        return {}, [*warnings, problem]
    for task, facts in surveyed.items():
        if isinstance(facts, Breakdown):
            problem = f"robot.simulator cannot begin {task} here: {facts.cause}"
            return {}, [*warnings, _unless_nodes_differ(config, problem)]
        state, where = last_states[task]
        if facts.initial_states and state >= facts.initial_states:
            raise BadInput(
                f"{where}: {task} has the initial states 0 to {facts.initial_states - 1}, and not "
                f"{state}. Training and evaluation must share them out."
            )
        found[task] = facts
        if blind := unseen_cameras(policy, facts.observed):
            advice = "If it calls a camera otherwise, say so in robot.observations."
            warnings.append(f"the simulator lacks {blind}, which the policy does without. {advice}")
    return found, [*dict.fromkeys(warnings)]


def _unless_nodes_differ(config: Config, problem: str) -> str:
    if backend_for(config).runs_here:
        raise BadInput(problem)
    return f"{problem}\nIf it is the same on the nodes, the run will stop."


def _crowding(config: Config) -> list[str]:
    """Simulators take turns with the policy, so two can share a core."""
    cluster, rollout = config.cluster, config.rollout
    workers = (rollout.workers_per_gpu or 1) if cluster.gpus_per_node else rollout.cpu_workers
    count, cpus = workers * config.robot.simulators, cluster.cpus_per_gpu
    if not cpus or count <= 2 * cpus or backend_for(config).runs_here:
        return []
    return [
        f"{count} simulators would share {cpus} CPUs, and so wait for each other. Raise "
        "cluster.cpus_per_gpu, or lower robot.simulators."
    ]

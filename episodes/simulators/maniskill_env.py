"""ManiSkill's tasks, with their physics on a CPU."""

from __future__ import annotations

from typing import Any

import gymnasium
import mani_skill.envs  # noqa: F401 (it registers the tasks)
import numpy as np
from mani_skill.utils.common import flatten_state_dict
from mani_skill.utils.gym_utils import find_max_episode_steps_value
from mani_skill.utils.registration import REGISTERED_ENVS

from .base import ENVIRONMENT_STATE, IMAGES, STATE, Simulator, Stepped, Unplayable


class ManiSkillSimulator(Simulator):
    """An initial state is a seed. `args` go to `gymnasium.make`, as `control_mode` does."""

    def __init__(self, task: str, **args: Any) -> None:
        if task not in REGISTERED_ENVS:
            names = ", ".join(REGISTERED_ENVS)
            raise Unplayable(f"ManiSkill has no task {task!r}. Choose from: {names}.")
        # In any other mode, it would render at every step.
        made = gymnasium.make(task, obs_mode="state_dict", sim_backend="physx_cpu", **args)
        env: Any = made.unwrapped
        self._env, self.instruction = env, task
        self.action_size, self.steps_per_second = env.action_space.shape[0], env.control_freq
        self.max_steps = find_max_episode_steps_value(made)

    def reset(self, initial_state: int) -> None:
        self._observed = self._env.reset(seed=initial_state)[0]

    def step(self, action: np.ndarray) -> Stepped:
        self._observed, _, terminated, _, info = self._env.step(action)
        return Stepped(bool(info.get("success", False)), bool(terminated))

    def vectors(self) -> dict[str, np.ndarray]:
        agent, others = self._observed["agent"], dict(self._observed["extra"])
        others["velocities"] = agent["qvel"]
        flat = flatten_state_dict(others, use_torch=True)
        return {STATE: agent["qpos"][0].numpy(), ENVIRONMENT_STATE: flat[0].numpy()}

    def cameras(self) -> list[str]:
        return [IMAGES + name for name in self._env.scene.sensors]

    def render(self, camera: str, height: int, width: int) -> np.ndarray:
        env = self._env
        for hidden in env._hidden_objects:  # such as the marks of goals
            hidden.hide_visual()
        env.scene.update_render(update_sensors=True, update_human_render_cameras=False)
        sensor = env.scene.sensors[camera.removeprefix(IMAGES)]
        sensor.capture()
        seen = sensor.get_obs(rgb=True, depth=False, position=False, segmentation=False)
        return seen["rgb"][0].cpu().numpy()

    def close(self) -> None:
        self._env.close()

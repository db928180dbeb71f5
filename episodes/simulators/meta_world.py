"""Meta-World's 50 tasks, with LeRobot's state and camera."""

from __future__ import annotations

import sys

import metaworld
import mujoco
import numpy as np

from .base import ENVIRONMENT_STATE, IMAGE, IMAGES, STATE, Simulator, Stepped, Unplayable
from .rendering import NO_RENDERER, can_render

# LeRobot moves corner2 to where corner4 is, and turns its frames upright.
_LEROBOTS_CAMERA = "corner4"
_HAND = 4  # its position, and how far it is open
_PLACES = ("body_pos", "site_pos", "geom_pos")


class MetaWorldSimulator(Simulator):
    """An initial state is the seed from which the objects and the goal are placed. Without
    `effects`, frames lack shadows, reflections and smooth edges, which are slow on CPUs."""

    def __init__(self, task: str, effects: bool = True) -> None:
        if task not in (tasks := metaworld.ALL_V3_ENVIRONMENTS):
            raise Unplayable(f"Meta-World has no task {task!r}. Choose from: {', '.join(tasks)}.")
        env = self._env = tasks[task]()
        # Its benchmarks hide the goal or freeze one of 50, and its `reset` ignores the seed.
        env._partially_observable, env._freeze_rand_vec = False, False
        env._set_task_called = env.seeded_rand_vec = True
        del env.sawyer_observation_space  # which would clip the goal to zero
        self.action_size, self.max_steps = 4, env.max_path_length
        env.max_path_length = sys.maxsize  # `Simulation` keeps the limit
        self.instruction = task.removesuffix("-v3").replace("-", " ")
        self.steps_per_second = 1 / env.dt
        if not effects:
            env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0
            env.model.light_castshadow[:], env.model.mat_reflectance[:] = False, 0
        self._places = {name: getattr(env.model, name).copy() for name in _PLACES}
        names = [env.model.camera(number).name for number in range(env.model.ncam)]
        self._cameras = dict.fromkeys([IMAGE, IMAGES + "image"], _LEROBOTS_CAMERA)
        self._cameras |= {IMAGES + name: name for name in names}
        self._renderers: dict[tuple[int, int], mujoco.Renderer] = {}

    def reset(self, initial_state: int) -> None:
        env = self._env
        # Some tasks move things from where they last were.
        for name, places in self._places.items():
            getattr(env.model, name)[:] = places
        mujoco.mj_resetData(env.model, env.data)
        mujoco.mj_forward(env.model, env.data)
        env.seed(initial_state)
        self._observed = env.reset()[0]
        mujoco.mj_forward(env.model, env.data)  # or the first frame would show another goal

    def step(self, action: np.ndarray) -> Stepped:
        self._observed, _, _, _, info = self._env.step(np.clip(action, -1, 1))
        return Stepped(bool(info["success"]))

    def vectors(self) -> dict[str, np.ndarray]:
        return {STATE: self._observed[:_HAND], ENVIRONMENT_STATE: self._observed[_HAND:]}

    def cameras(self) -> list[str]:
        return list(self._cameras)

    def render(self, camera: str, height: int, width: int) -> np.ndarray:
        if not can_render():
            raise Unplayable(NO_RENDERER)
        if (height, width) not in self._renderers:
            buffer = self._env.model.vis.global_
            buffer.offheight, buffer.offwidth = height, width
            self._renderers[height, width] = mujoco.Renderer(self._env.model, height, width)
        renderer, name = self._renderers[height, width], self._cameras[camera]
        renderer.update_scene(self._env.data, name)
        return renderer.render()[::-1, ::-1] if name.startswith("corner") else renderer.render()

    def close(self) -> None:
        for renderer in self._renderers.values():
            renderer.close()
        self._env.close()

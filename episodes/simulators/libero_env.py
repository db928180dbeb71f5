"""LIBERO's suites, observed as in LeRobot's data sets of them."""

from __future__ import annotations

import io
import os
from contextlib import redirect_stdout, suppress
from unittest.mock import patch

import numpy as np

from .base import IMAGES, STATE, Simulator, Stepped, Unplayable

# robosuite refuses a device of EGL's whose number is not also the GPU's in CUDA.
with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), redirect_stdout(io.StringIO()):
    from libero.libero import benchmark, get_libero_path
    from libero.libero.envs import OffScreenRenderEnv
    from robosuite.utils.errors import RandomizationError
    from robosuite.utils.transform_utils import quat2axisangle

# A little more than each suite's longest demonstration, as is usual in published results.
_MAX_STEPS = {
    "libero_spatial": 280, "libero_object": 280, "libero_goal": 300, "libero_10": 520,
    "libero_90": 400,
}  # fmt: skip
_CAMERAS = {IMAGES + "image": "agentview", IMAGES + "image2": "robot0_eye_in_hand"}
_CAMERAS[IMAGES + "wrist_image"] = "robot0_eye_in_hand"
_SETTLING_STEPS, _REST = 10, [0, 0, 0, 0, 0, 0, -1]


class LiberoSimulator(Simulator):
    """A task is `SUITE/NUMBER`, and an initial state is one of the task's list."""

    action_size, steps_per_second = 7, 20

    def __init__(self, task: str) -> None:
        name, _, number = task.partition("/")
        if name not in _MAX_STEPS or not number.isdecimal():
            raise Unplayable(
                f"a task of LIBERO is SUITE/NUMBER, such as libero_10/0, and not {task!r}. "
                f"The suites are {', '.join(_MAX_STEPS)}."
            )
        with redirect_stdout(io.StringIO()):
            suite = benchmark.get_benchmark(name)()
        if int(number) >= suite.n_tasks:
            raise Unplayable(f"{name} has the tasks 0 to {suite.n_tasks - 1}, and no {number}")
        chosen, self._states = suite.get_task(int(number)), suite.get_task_init_states(int(number))
        self.instruction, self.initial_states = chosen.language, len(self._states)
        self.max_steps = _MAX_STEPS[name]
        file = os.path.join(get_libero_path("bddl_files"), chosen.problem_folder, chosen.bddl_file)
        # By default it renders at every step, and builds the scene anew for every episode.
        self._env = OffScreenRenderEnv(
            bddl_file_name=file, use_camera_obs=False, hard_reset=False, ignore_done=True
        )

    def reset(self, initial_state: int) -> None:
        while True:  # the wrapper's own loop would swallow every other error too
            with suppress(RandomizationError):
                self._env.env.reset()
                break
        gripper = self._env.robots[0].gripper  # which remembers how far it has closed
        gripper.current_action = np.zeros(gripper.dof)
        self._env.set_init_state(self._states[initial_state])
        for _ in range(_SETTLING_STEPS):  # the objects begin in the air
            self._observed = self._env.step(_REST)[0]

    def step(self, action: np.ndarray) -> Stepped:
        self._observed = self._env.step(action)[0]
        return Stepped(bool(self._env.check_success()))

    def vectors(self) -> dict[str, np.ndarray]:
        place, turn, fingers = (
            self._observed[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return {STATE: np.concatenate([place, quat2axisangle(turn.copy()), fingers])}

    def cameras(self) -> list[str]:
        return list(_CAMERAS)

    def render(self, camera: str, height: int, width: int) -> np.ndarray:
        frame = self._env.sim.render(camera_name=_CAMERAS[camera], height=height, width=width)
        return frame[::-1, ::-1]

    def close(self) -> None:
        self._env.close()

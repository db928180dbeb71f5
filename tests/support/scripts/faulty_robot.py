"""A user's factory: a point that must reach 1, and that breaks down as its task's name says.

`notes` is a folder in which it notes what it does, and by which a fault `_once` is not repeated.
"""

import os
import signal
import subprocess
import time
import zlib
from pathlib import Path

import gymnasium
import numpy as np


class Point(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-100, 100, (1,))
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    render_mode = "rgb_array"

    def __init__(self, task, notes):
        self.fault, _, self.once = task.partition("_")
        self.notes = Path(notes)
        self._note("builds")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-0.1, 0.1), 0
        self._note("resets")
        return np.array([self.place, 0], np.float32), {}

    def step(self, action):
        self.place, self.steps = self.place + action[0], self.steps + 1
        if self.steps == 2 and not (self.once and self._has_failed()):
            self._fail()
        success = self.steps == 6 if self.fault == "sixth" else self.place >= 1
        if self.fault == "coin":  # any policy wins this half of the time, as its actions decide
            success = self.steps == 6 and zlib.crc32(np.float32(self.place).tobytes()) % 2 == 1
        success &= self.fault != "never"
        observed = np.array([self.place, self.steps], np.float32)
        return observed, 0.0, False, False, {"is_success": success}

    def render(self):
        if self.fault == "blind":
            raise RuntimeError("there is no renderer")
        self._note("frames")
        return np.full((16, 16, 3), self.steps * 8 % 256, np.uint8)

    def _note(self, name):
        with (self.notes / name).open("a") as file:
            print(os.getpid(), file=file)

    def _has_failed(self):
        try:
            (self.notes / self.fault).mkdir()
        except FileExistsError:
            return True
        return False

    def _fail(self):
        if self.fault == "raise":
            raise ValueError("the arm fell off")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "diverge":
            self.place = np.nan
        if self.fault == "hang":
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            self._note("hangs")
            time.sleep(600)


def make(task, notes):
    return Point(task, notes)

"""A user's factory for the tiny policies' robot: its first action moves it along a line.

The task says where it succeeds: `left`, `right`, `never`, or by `chance`. If there is a file
`gate.json`, an episode waits after its first step until the file lists its initial state.
"""

import json
import os
import time
from pathlib import Path

import gymnasium
import numpy as np

CAMERAS = "observation.images.front", "observation.images.wrist"


class Steered(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,))

    def __init__(self, task, drag):
        self.task, self.drag = task, drag

    def reset(self, *, seed=None, options=None):
        self.state, self.place, self.steps = seed, 0.0, 0
        return self._observed(), {}

    def step(self, action):
        self.place, self.steps = self.place + float(action[0]) - self.drag, self.steps + 1
        if self.steps == 2:
            self._wait_at_gate()
        goals = {"left": self.place < 0, "right": self.place > 0, "never": False}
        goals["chance"] = int(1000 * self.place) % 3 == 0
        return self._observed(), 0.0, False, False, {"success": self.steps > 4 and goals[self.task]}

    def _observed(self):
        random = np.random.default_rng([self.state, self.steps])
        frames = {key: random.integers(256, size=(24, 24, 3), dtype=np.uint8) for key in CAMERAS}
        return frames | {"observation.state": np.full(8, self.steps / 8, np.float32)}

    def _wait_at_gate(self):
        gate, note = Path("gate.json"), Path(f"waiting-{os.getpid()}")
        while gate.exists() and self.state not in json.loads(gate.read_text()):
            note.touch()
            time.sleep(0.05)
        note.unlink(missing_ok=True)


def make(task, drag=0.0):
    return Steered(task, drag)

"""The Simulator seam: one task of one simulator, a step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

STATE, ENVIRONMENT_STATE = "observation.state", "observation.environment_state"
IMAGE, IMAGES = "observation.image", "observation.images."
"""LeRobot's keys: that of an only camera, and how that of a named one begins."""


class Unplayable(Exception):
    """The simulator cannot do what it is asked, and another try would not help."""


class Stepped(NamedTuple):
    """What a step has led to."""

    success: bool
    terminated: bool = False
    truncated: bool = False


class Simulator(ABC):
    """It is made from a task and `robot.simulator_args`, and plays many episodes of that task."""

    action_size: int
    max_steps: int | None
    """The task's own limit, until a `Simulation` puts the config's in its place."""
    instruction: str
    """For rows that have none."""
    steps_per_second: float
    initial_states: int | None = None
    """How many it has, if they are a list and not seeds."""

    @abstractmethod
    def reset(self, initial_state: int) -> None:
        """Begins an episode, which must not depend on the process or on earlier episodes."""

    @abstractmethod
    def step(self, action: np.ndarray) -> Stepped: ...

    @abstractmethod
    def vectors(self) -> dict[str, np.ndarray]:
        """All that can be observed without a camera, under LeRobot's keys."""

    @abstractmethod
    def cameras(self) -> list[str]:
        """Their keys. Videos show the first. They are asked for after a reset."""

    @abstractmethod
    def render(self, camera: str, height: int, width: int) -> np.ndarray:
        """What a camera sees now, as uint8 [H, W, 3]. A frame of another size is resized."""

    @abstractmethod
    def close(self) -> None: ...

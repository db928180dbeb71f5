"""Episodes in one simulator, a chunk of actions at a time, in this process."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .base import Simulator, Unplayable
from .rendering import render_without_display
from .table import load_simulator

_VIDEO_SIDE = 256


@dataclass(frozen=True)
class Scene:
    """Which simulator, and what of it a policy observes."""

    simulator: str
    observed: dict[str, Any]
    """The shape under each key: (size,) of a vector, and (height, width, 3) of a camera's frame."""
    args: dict[str, Any] = field(default_factory=dict)
    max_steps: int | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """The simulator's key for each of `observed` that it calls otherwise."""


class Moment(NamedTuple):
    """Where an episode stands, at its start or after a chunk."""

    observation: dict[str, np.ndarray]
    """It is empty once the episode has succeeded or terminated, since nothing follows from it."""
    instruction: str
    steps: int = 0
    """How many of the chunk's actions were executed."""
    success: bool = False
    is_over: bool = False
    truncated: bool = False
    """Whether a limit on its steps has ended it."""
    film: np.ndarray | None = None
    """At the end of an episode that is filmed, its frames as [T, H, W, 3]."""
    seconds: float = 0
    """How long the episode has lasted, by the simulator's clock."""


class Simulation:
    """It keeps the simulator of the last task, and renders only the frames that it returns."""

    def __init__(self, scene: Scene) -> None:
        render_without_display()
        self._scene, self._make = scene, load_simulator(scene.simulator)
        self._task: str | None = None
        self._simulator: Simulator

    def reset(self, task: str, initial_state: int, frames: int = 0) -> Moment:
        """Begins an episode. It is filmed in at most `frames` frames."""
        if task != self._task:
            self.close()
            self._simulator, self._task = self._make(task, **self._scene.args), task
        simulator = self._simulator
        if not (limit := self._scene.max_steps or simulator.max_steps):
            raise Unplayable(f"{task} has no limit on an episode's steps. Set robot.max_steps.")
        random.seed(initial_state)  # for simulators that draw from the process's generators
        np.random.seed(initial_state % 2**32)
        simulator.reset(initial_state)
        self._steps, self._limit = 0, limit
        self._film: list[np.ndarray] = []
        self._stride = math.ceil(limit / (frames - 1)) if frames and simulator.cameras() else 0
        self._shoot()
        return Moment(self._observe(), simulator.instruction)

    def step(self, actions: np.ndarray) -> Moment:
        """Executes actions of shape (steps, size), until they or the episode end."""
        simulator, first = self._simulator, self._steps
        if actions.shape[1] != simulator.action_size:
            raise Unplayable(
                f"the policy's actions have {actions.shape[1]} numbers, "
                f"but {self._task} takes {simulator.action_size}"
            )
        for action in actions:
            success, terminated, truncated = simulator.step(action)
            self._steps += 1
            is_final = success or terminated
            is_over = is_final or truncated or self._steps >= self._limit
            self._shoot(is_over)
            if is_over:
                break
        return Moment(
            {} if is_final else self._observe(),
            simulator.instruction,
            self._steps - first,
            success,
            is_over,
            truncated=is_over and not is_final,
            film=np.stack(self._film) if is_over and self._film else None,
            seconds=self._steps / simulator.steps_per_second,
        )

    def close(self) -> None:
        if self._task is not None:
            self._task = None
            self._simulator.close()

    def _observe(self) -> dict[str, np.ndarray]:
        vectors, observation = self._simulator.vectors(), {}
        for key, shape in self._scene.observed.items():
            source = self._scene.sources.get(key, key)
            if source in vectors:
                observation[key] = np.array(vectors[source], np.float32)
            elif source in self._simulator.cameras() and len(shape) == 3:
                observation[key] = self._frame(source, *shape[:2])
            else:
                raise Unplayable(
                    f"the policy observes {source}, but {self._task} has only "
                    f"{', '.join([*vectors, *self._simulator.cameras()])}. Say which of them it "
                    "means in robot.observations."
                )
            if observation[key].shape != tuple(shape):
                raise Unplayable(
                    f"the policy's {key} has the shape {tuple(shape)}, "
                    f"but {self._task}'s {source} has {observation[key].shape}"
                )
            if source in vectors and not np.isfinite(observation[key]).all():
                raise FloatingPointError(f"{self._task}'s {source} is not finite")
        return observation

    def _frame(self, camera: str, height: int, width: int) -> np.ndarray:
        frame = self._simulator.render(camera, height, width)
        if frame.shape[:2] != (height, width):
            from PIL import Image

            frame = np.asarray(Image.fromarray(frame).resize((width, height)))
        return frame.copy()  # a simulator may draw the next one over it

    def _shoot(self, is_last: bool = False) -> None:
        if self._stride and (is_last or self._steps % self._stride == 0):
            self._film.append(self._frame(self._simulator.cameras()[0], _VIDEO_SIDE, _VIDEO_SIDE))

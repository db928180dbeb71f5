"""Episodes in one simulator, a chunk of actions at a time, in this process."""

from __future__ import annotations

import gc
import math
import random
import sys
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
    needs_every_camera: bool = True
    """Otherwise one of those in `observed` is enough."""


class TaskFacts(NamedTuple):
    action_size: int
    max_steps: int
    initial_states: int | None
    """How many there are, if they are a list and not seeds."""
    instruction: str
    observed: list[str]
    """Those of the scene's keys that the task has."""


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
        simulator = self._begin(task, initial_state)
        self._film: list[np.ndarray] = []
        is_filmed = frames and simulator.cameras()
        self._stride = math.ceil(self._limit / (frames - 1)) if is_filmed else 0
        self._shoot()
        return Moment(self._observe(), simulator.instruction)

    def survey(self, task: str) -> TaskFacts:
        """Raises Unplayable if the task does not fit the scene."""
        simulator = self._begin(task, 0)
        sizes = simulator.action_size, self._limit, simulator.initial_states
        return TaskFacts(*sizes, simulator.instruction, [*self._sources])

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
            # A renderer that was collected later would delete the textures of the next.
            del self._simulator
            gc.collect()

    def _begin(self, task: str, initial_state: int) -> Simulator:
        if task != self._task:
            self.close()
            self._simulator, self._task = self._build(task), task
        simulator = self._simulator
        simulator.max_steps = self._scene.max_steps or simulator.max_steps
        if not (limit := simulator.max_steps):
            raise Unplayable(f"{task} has no limit on an episode's steps. Set robot.max_steps.")
        if initial_state >= (count := simulator.initial_states or math.inf):
            raise Unplayable(
                f"{task} has {count} initial states, and none numbered {initial_state}"
            )
        random.seed(initial_state)  # for simulators that draw from the process's generators
        np.random.seed(initial_state % 2**32)
        simulator.reset(initial_state)
        self._steps, self._limit, self._sources = 0, limit, self._find_sources()
        return simulator

    def _build(self, task: str) -> Simulator:
        try:
            return self._make(task, **self._scene.args)
        except TypeError as error:
            if "keyword argument" not in str(error):
                raise
            raise Unplayable(f"robot.simulator_args does not fit: {error}") from None

    def _find_sources(self) -> dict[str, str]:
        """The simulator's key for each one that is observed."""
        scene, vectors, cameras = self._scene, self._simulator.vectors(), self._simulator.cameras()
        sources = {key: scene.sources.get(key, key) for key in scene.observed}
        frames = [key for key, shape in scene.observed.items() if len(shape) == 3]
        missing = [k for k, s in sources.items() if s not in (cameras if k in frames else vectors)]
        may_lack = not scene.needs_every_camera and set(frames) - set(missing)
        for key in missing:
            if not (may_lack and key in frames and key not in scene.sources):
                raise Unplayable(
                    f"the policy reads {sources[key]}, but {self._task} has only "
                    f"{', '.join([*vectors, *cameras])}. Say in robot.observations which it means."
                )
            del sources[key]
        for key, source in sources.items():
            if key not in frames and len(vectors[source]) != scene.observed[key][0]:
                raise Unplayable(
                    f"the policy's {key} has {scene.observed[key][0]} numbers, "
                    f"but {self._task}'s {source} has {len(vectors[source])}"
                )
        return sources

    def _observe(self) -> dict[str, np.ndarray]:
        vectors, observation = self._simulator.vectors(), {}
        for key, source in self._sources.items():
            if source not in vectors:
                observation[key] = self._frame(source, *self._scene.observed[key][:2])
            elif np.isfinite(vectors[source]).all():
                observation[key] = np.array(vectors[source], np.float32)
            else:
                raise FloatingPointError(f"{self._task}'s {source} is not finite")
        return observation

    def _frame(self, camera: str, height: int, width: int) -> np.ndarray:
        frame = self._simulator.render(camera, height, width)
        if frame.shape[:2] != (height, width):
            from PIL import Image

            frame = np.asarray(Image.fromarray(frame).resize((width, height)))
        return frame.copy()  # a simulator may draw the next one over it

    def _shoot(self, is_last: bool = False) -> None:
        if not self._stride or (self._steps % self._stride and not is_last):
            return
        try:
            self._film.append(self._frame(self._simulator.cameras()[0], _VIDEO_SIDE, _VIDEO_SIDE))
        except Exception as error:  # a policy without cameras can do without a renderer
            print(f"{self._task} cannot be filmed: {error}", file=sys.stderr, flush=True)
            self._film, self._stride = [], 0

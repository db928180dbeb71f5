"""Any Gymnasium environment: a registered one, or one that a user's function makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from .base import ENVIRONMENT_STATE, IMAGE, IMAGES, STATE, Simulator, Stepped, Unplayable

_RENDERED = IMAGES + "render"
_STATES = ("", "agent_pos", "observation")
"""The names of the robot's state: as all that is observed, in LeRobot, and beside a goal."""
_GOALS = ("observation.achieved_goal", "observation.desired_goal")


def registered(task: str, **args: Any) -> gymnasium.Env:
    """The environment with this id, able to render if it takes a `render_mode`."""
    try:
        return gymnasium.make(task, **{"render_mode": "rgb_array", **args})
    except gymnasium.error.UnregisteredEnv as error:
        advice = "" if ":" in task else " Write PACKAGE:ID for one that a package registers."
        raise Unplayable(f"{error}{advice}") from None
    except TypeError as error:
        if "argument 'render_mode'" not in str(error):
            raise
        return gymnasium.make(task, **args)


class GymnasiumSimulator(Simulator):
    """An initial state is the seed of `reset`. An episode succeeds when a step's info says so, or
    else when its return reaches `success_return`."""

    def __init__(
        self,
        task: str,
        factory: Callable[..., gymnasium.Env] = registered,
        success_return: float | None = None,
        **args: Any,
    ) -> None:
        env = self._env = factory(task, **args)
        if not isinstance(env, gymnasium.Env):
            raise Unplayable(
                f"{factory.__name__} must return a Gymnasium environment, not {env!r:.80}"
            )
        self._space: Any = env.action_space
        if not isinstance(self._space, (gymnasium.spaces.Box, gymnasium.spaces.Discrete)):
            raise Unplayable(f"{task}'s actions must be a Box or Discrete, but are {self._space}")
        self.action_size = gymnasium.spaces.flatdim(self._space)
        self.max_steps = getattr(env.spec, "max_episode_steps", None)
        self.instruction = getattr(env.unwrapped, "task_description", task)
        self.steps_per_second = env.metadata.get("render_fps") or 30
        threshold = getattr(env.spec, "reward_threshold", None)
        self._enough = threshold if success_return is None else success_return

    def reset(self, initial_state: int) -> None:
        self._observed = self._env.reset(seed=initial_state)[0]
        self._return, self._steps = 0.0, 0

    def step(self, action: np.ndarray) -> Stepped:
        space = self._space
        taken: Any
        if isinstance(space, gymnasium.spaces.Box):
            taken = np.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)
        else:
            taken = int(space.start + action.argmax())
        self._observed, reward, terminated, truncated, info = self._env.step(taken)
        self._return, self._steps = self._return + float(reward), self._steps + 1
        truncated = truncated or self._steps == self.max_steps
        success = info.get("is_success", info.get("success"))
        if success is None and self._enough is not None:
            # A return of costs starts above its threshold, so only the end can tell.
            is_settled = terminated or truncated or self._enough > 0
            success = is_settled and self._return >= self._enough
        if success is None and (terminated or truncated):
            raise Unplayable(
                "the environment does not say whether an episode succeeded. Put `is_success` in "
                "its info, or set robot.simulator_args.success_return."
            )
        return Stepped(bool(success), bool(terminated), bool(truncated))

    def vectors(self) -> dict[str, np.ndarray]:
        found = {key: part.ravel() for key, part in _parts(self._observed) if not _is_frame(part)}
        if all(key in found for key in _GOALS):
            found.setdefault(ENVIRONMENT_STATE, np.concatenate([found[key] for key in _GOALS]))
        return found

    def cameras(self) -> list[str]:
        own = [key for key, part in _parts(self._observed) if _is_frame(part)]
        return own + ([_RENDERED] if self._env.render_mode == "rgb_array" else [])

    def render(self, camera: str, height: int, width: int) -> np.ndarray:
        own = dict(_parts(self._observed))
        return own[camera] if camera in own else np.asarray(self._env.render())

    def close(self) -> None:
        self._env.close()


def _parts(observed: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of an observation, however it is nested, under LeRobot's keys."""
    if isinstance(observed, Mapping):
        for key, part in observed.items():
            yield from _parts(part, f"{name}.{key}".lstrip("."))
    elif name.startswith("observation."):
        yield name, np.asarray(observed)
    elif _is_frame(array := np.asarray(observed)):
        yield IMAGE if name in ("", "pixels") else IMAGES + name.removeprefix("pixels."), array
    else:
        yield STATE if name in _STATES else f"observation.{name}", array


def _is_frame(array: np.ndarray) -> bool:
    return array.ndim == 3 and array.dtype == np.uint8

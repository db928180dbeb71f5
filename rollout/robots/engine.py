"""The `Engine` of a robot policy. It decides for some simulators while the others step."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config.errors import Fatal
from ...config.limits import PREVIEW_FRAMES
from ...config.schema import Config
from ...data.order import derive_seed
from ...data.robots.episodes import Decision, RobotEpisode
from ...data.robots.rows import TaskStart
from ...episodes.simulators.configured import scene_of, start_pool
from ...episodes.simulators.pool import Breakdown, SimulatorPool
from ...episodes.simulators.simulation import Moment
from ...models.robots import read_policy
from ...models.robots.loading import load_robot_policy
from ...protocol.clock import awake_time
from ..engines.in_process import InProcessEngine
from ..previews import film_preview

log = logging.getLogger("slurmrl")
_TRIES = 2  # of an episode. The second has the same seeds, so it flatters no policy.
# It is hopeless if, while no episode ends, each simulator breaks down so often, on so many rows.
_HOPELESS_ROUNDS, _HOPELESS_ROWS = 4, 8
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.005, 0.5


@dataclass(eq=False)
class EpisodesRequest:
    """One initial state, and how to play from it. The engine fills in the last three fields."""

    key: Any
    start: TaskStart
    seeds: list[int]
    """One for each episode."""
    explores: bool
    """Otherwise it is an evaluation, whose decisions are kept without what only training needs."""
    is_filmed: bool = False
    """Whether its first episode gets a video."""
    instruction: str = ""
    episodes: dict[int, RobotEpisode] = field(default_factory=dict)
    """By their places among the seeds."""
    lost: list[str] = field(default_factory=list)
    """For each episode that could not be played, the cause."""


@dataclass(eq=False)
class _Attempt:
    """One try at an episode."""

    request: EpisodesRequest
    place: int
    number: int = 1
    decisions: list[Decision] = field(default_factory=list)
    pending: Callable[..., Decision] | None = None
    """Makes the decision that is being executed, given what has come of it."""


class RobotEngine(InProcessEngine):
    """The weights may change within an episode, and each decision records its version."""

    def __init__(self, model: Path, config: Config, dtype: str, device: torch.device) -> None:
        folder, own = read_policy(model), config.robot
        self._pool: SimulatorPool[_Attempt] = start_pool(
            config, scene_of(config, folder), device.type != "cpu"
        )
        policy = load_robot_policy(folder, config, getattr(torch, dtype), device)
        super().__init__(policy.requires_grad_(False), device)
        self._executed = own.executed_steps or folder.executed_steps
        self._simulators, self._cores = own.simulators, len(os.sched_getaffinity(0))
        self._queue: deque[_Attempt] = deque()
        self._playing: set[_Attempt] = set()
        self._ready: dict[_Attempt, dict[str, np.ndarray]] = {}
        """The observations that wait for a decision."""
        self._ready_since = self._inference_seconds = 0.0
        self._breakdowns = Counter[EpisodesRequest]()
        """Since an episode last ended."""

    def add(self, request: EpisodesRequest) -> None:
        self._queue.extend(_Attempt(request, place) for place in range(len(request.seeds)))

    def step(self) -> list[EpisodesRequest]:
        """Makes at most one batch of decisions, and returns the requests that have finished."""
        self._begin_episodes()
        ended = [self._follow(*answer) for answer in self._pool.take(self._seconds_to_wait())]
        self._begin_episodes()
        if self._ready and not self._seconds_to_wait():
            self._decide()
        requests = dict.fromkeys(filter(None, ended))
        return [each for each in requests if len(each.episodes) + len(each.lost) == len(each.seeds)]

    def has_room(self) -> bool:
        return len(self._queue) < self._simulators

    def is_busy(self) -> bool:
        return bool(self._queue or self._playing)

    def abort(self) -> None:
        self._pool.abort()
        for held in (self._queue, self._playing, self._ready):
            held.clear()

    def close(self) -> None:
        self._pool.close()

    def use_adapter(self, folder: Path) -> None:
        raise TypeError("a robot policy's adapter comes with the rest of what it trains")

    def _begin_episodes(self) -> None:
        for _ in range(min(len(self._queue), self._pool.free)):
            built, first = self._pool.built, islice(self._queue, self._simulators)
            attempt = next((a for a in first if a.request.start.task in built), self._queue[0])
            self._queue.remove(attempt)
            self._playing.add(attempt)
            frames = PREVIEW_FRAMES if attempt.request.is_filmed and not attempt.place else 0
            start = attempt.request.start
            self._pool.reset(attempt, start.task, start.initial_state, frames)

    def _seconds_to_wait(self) -> float:
        """A batch costs little more than one decision, so it pays to wait a part of that time for
        stragglers. While most simulators still work, and fill every core, waiting is free."""
        if not self._ready:
            return _POLL_SECONDS
        if not (working := self._pool.working):
            return 0
        is_free = working > len(self._ready) and working >= self._cores
        patience = _LONGEST_WAIT_SECONDS if is_free else self._inference_seconds / 2
        return min(max(self._ready_since + patience - awake_time(), 0), _POLL_SECONDS)

    def _decide(self) -> None:
        started, ready, self._ready = awake_time(), self._ready, {}
        inputs = self._model.inputs([*ready.values()], [a.request.instruction for a in ready])
        seeds = [derive_seed(a.request.seeds[a.place], len(a.decisions)) for a in ready]
        acted = self._model.act(inputs, seeds, [a.request.explores for a in ready])
        # A token stands for a finite action even if its logit was not.
        if not (np.isfinite(acted.actions).all() and np.isfinite(acted.log_probs).all()):
            raise Fatal(
                f"the policy's actions are not finite, with the weights of step {self._version}"
            )
        self._inference_seconds = awake_time() - started
        for row, (attempt, observation) in enumerate(ready.items()):
            self._pool.step(attempt, acted.actions[row, : self._executed])
            record = {name: values[row].copy() for name, values in acted.record.items()}
            kept = (observation, record) if attempt.request.explores else ({}, {})
            log_probs = acted.log_probs[row].copy()
            attempt.pending = partial(Decision, *kept, log_probs, version=self._version)

    def _follow(self, attempt: _Attempt, moment: Moment | Breakdown) -> EpisodesRequest | None:
        """Records a simulator's answer, and returns the request if an episode of it has ended."""
        request = attempt.request
        if isinstance(moment, Breakdown):
            return self._break_off(attempt, moment.cause)
        request.instruction = request.start.instruction or moment.instruction
        if attempt.pending:
            decision = attempt.pending(steps=moment.steps, reward=float(moment.success))
            attempt.decisions.append(decision)
        if not moment.is_over:
            self._ready_since = self._ready_since if self._ready else awake_time()
            self._ready[attempt] = moment.observation
            return None
        self._playing.remove(attempt)
        self._breakdowns.clear()
        last = (moment.observation if request.explores else {}) if moment.truncated else None
        video = None if moment.film is None else film_preview(moment.film, moment.seconds)
        request.episodes[attempt.place] = RobotEpisode(
            attempt.decisions, moment.success, last, video
        )
        return request

    def _break_off(self, attempt: _Attempt, cause: str) -> EpisodesRequest | None:
        request, start = attempt.request, attempt.request.start
        self._playing.remove(attempt)
        self._ready.pop(attempt, None)
        self._breakdowns[request] += 1
        message = f"the simulator failed on {start.task} from state {start.initial_state}: {cause}"
        count = self._breakdowns.total()
        if count >= _HOPELESS_ROUNDS * self._simulators and len(self._breakdowns) >= _HOPELESS_ROWS:
            raise Fatal(f"{count} episodes in a row broke off. At last, {message}")
        if attempt.number == _TRIES:
            request.lost.append(message)
            return request
        log.warning("%s\nThe episode is played again.", message)
        self._queue.appendleft(_Attempt(request, attempt.place, attempt.number + 1))
        return None

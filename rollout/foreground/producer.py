"""Sampling and scoring one row after another, and telling a watcher of each step as it happens."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from ...config.errors import BadInput
from ...config.schema import Config
from ...data.group import Group
from ...episodes.host import EpisodeHost, close_hosts, start_hosts
from ...protocol.exchange.tickets import Block
from ...protocol.run.directory import Run
from ...rewards.pool import RewardPool
from ...rewards.process import RewardFailed
from ..engines.base import Finished, Request, TokenGenerator
from ..episodes.producer import EpisodeProducer
from ..text import Problem
from .main_thread import MainThread
from .stand_ins import ForegroundHost, ForegroundRewards, Overdue

_IDLE_SECONDS = 0.01


class TurnWatcher(Protocol):
    """Is told what the model reads and writes, before any of the user's code gets to see it."""

    def reads(self, sample: int | None, text: str, goes_on: bool) -> None:
        """A prompt, which is all samples' if `sample` is None. Where it `goes_on` from an earlier
        reply, `text` is only what has been added."""

    def writes(self, sample: int, text: str, tokens: int) -> None:
        """A reply, with its special tokens."""


class ForegroundProducer(EpisodeProducer):
    """A run's producer, whose rewards and episodes run on the main thread."""

    def __init__(
        self,
        config: Config,
        run: Run,
        engine: TokenGenerator,
        main: MainThread,
        overdue: Overdue,
        cleanup: ExitStack,
    ) -> None:
        """Loads the user's code, or raises BadInput. `cleanup` is given what must be closed."""
        self._main, self._overdue, self._cleanup = main, overdue, cleanup
        super().__init__(config, run, run.data, engine, "eval")

    def group_of(self, row: int) -> Group:
        """Samples and scores a training row. It gives up once the main thread has."""
        self.start(block := Block(0, "train", row, 1, 0))
        while not self.is_scored(block):
            if self._main.is_closed:
                raise KeyboardInterrupt
            if self.generating:
                self.step()
            else:
                time.sleep(_IDLE_SECONDS)
        return self.take_groups(block)[0]

    def _start_rewards(self, config: Config) -> RewardPool:
        rewards = ForegroundRewards(config, self._main, self._overdue)
        for index, reward in enumerate(config.rewards):
            try:
                if not reward.python:  # or it needs a process after all
                    rewards.load(index)
            except RewardFailed as failure:
                raise BadInput(f"rewards.{index}.fn: cannot load {reward.fn}:\n{failure}") from None
        pool = RewardPool(config, 1, make_process=lambda _: rewards)
        self._cleanup.callback(pool.close)
        return pool

    def _start_hosts(self, config: Config) -> dict[str, EpisodeHost]:
        hosts = start_hosts(config, partial(ForegroundHost, main=self._main, overdue=self._overdue))
        self._cleanup.callback(close_hosts, hosts)
        return hosts


class WatchedEngine:
    """Shows a watcher the very tokens that pass into and out of an engine."""

    _engine: TokenGenerator

    def __init__(self, watcher: TurnWatcher, decode: Callable[[list[int]], str]) -> None:
        self._watcher, self._decode = watcher, decode

    def watch(self, engine: TokenGenerator) -> None:
        """Takes the engine, which may be slow to start, and is not needed before the first row."""
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def add(self, request: Request) -> None:
        if isinstance(request.key, Problem):
            self._watcher.reads(None, self._decode(request.prompt_ids), False)
        else:
            call = request.key[1]
            seen = call.inherited and call.inherited + 1
            self._watcher.reads(call.sample, self._decode(request.prompt_ids[seen:]), bool(seen))
        self._engine.add(request)

    def step(self) -> Finished:
        finished = self._engine.step()
        for key, completions in finished:
            first = 0 if isinstance(key, Problem) else key[1].sample
            for sample, each in enumerate(completions, first):
                self._watcher.writes(sample, self._decode(each.token_ids), len(each.token_ids))
        return finished

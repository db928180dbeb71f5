"""A language model's producer in the foreground, with a watcher that is told of each turn."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ...config.schema import Config
from ...episodes.host import EpisodeHost, close_hosts, start_hosts
from ...protocol.run.directory import Run
from ...rewards.pool import RewardPool
from ..engines.base import Finished, Request, TokenGenerator
from ..episodes.producer import EpisodeProducer
from ..text import Problem
from .producer import Foreground
from .stand_ins import ForegroundHost


class TurnWatcher(Protocol):
    """Is told what the model reads and writes, before any of the user's code gets to see it."""

    def reads(self, sample: int | None, text: str, goes_on: bool) -> None:
        """A prompt, which is all samples' if `sample` is None. Where it `goes_on` from an earlier
        reply, `text` is only what has been added."""

    def writes(self, sample: int, text: str, tokens: int) -> None:
        """A reply, with its special tokens."""


class ForegroundEpisodes(EpisodeProducer):
    """A run's producer, whose rewards and episodes run on the main thread."""

    def __init__(
        self, config: Config, run: Run, engine: TokenGenerator, foreground: Foreground
    ) -> None:
        """Loads the user's code, or raises BadInput."""
        self._foreground = foreground
        super().__init__(config, run, run.data, engine, "eval")

    def _start_rewards(self, config: Config) -> RewardPool:
        return self._foreground.start_rewards(config)

    def _start_hosts(self, config: Config) -> dict[str, EpisodeHost]:
        main, overdue = self._foreground.main, self._foreground.overdue.append
        hosts = start_hosts(config, partial(ForegroundHost, main=main, overdue=overdue))
        self._foreground.cleanup.callback(close_hosts, hosts)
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

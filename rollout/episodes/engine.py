"""An engine whose completions are whole episodes. It plays them on the engine that it wraps."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ...config.errors import BadInput
from ...episodes.host import Host, Player
from ...models.images import Picture
from ..engines.base import Engine, Finished, Request
from .episode import Episode, Played, Rules
from .transcript import OverLimit

_IDLE_SECONDS = 0.005


@dataclass
class _Group:
    request: Request
    pictures: dict[str, Picture]
    played: dict[int, Played] = field(default_factory=dict)


@dataclass
class _Running:
    group: _Group
    place: int
    episode: Episode
    keys: list[Any] = field(default_factory=list)
    """Of its requests in the engine."""


class EpisodeEngine:
    def __init__(self, engine: Engine, rules: Rules) -> None:
        self._engine, self._rules, self._host = engine, rules, Host(rules.config)
        self._waiting: deque[tuple[_Group, int]] = deque()
        self._running: dict[Player, _Running] = {}
        self._players: dict[Episode, Player] = {}

    def __getattr__(self, name: str) -> Any:
        """All that concerns weights and memory."""
        return getattr(self._engine, name)

    def add(self, request: Request) -> None:
        group = _Group(request, {picture.name: picture for picture in request.pictures})
        self._waiting += [(group, place) for place in range(len(request.seeds))]

    def step(self) -> Finished:
        while self._waiting and len(self._running) < self._rules.config.environment.concurrency:
            self._start(*self._waiting.popleft())
        finished: Finished = []
        for player, message in self._host.poll(0 if self._engine.is_busy() else _IDLE_SECONDS):
            if "end" in message:
                finished += self._end(player, message["end"])
            else:
                self._ask(player, message)
        for (episode, call), (completion,) in self._engine.step() if self._engine.is_busy() else ():
            player = self._players[episode]
            self._running[player].keys.remove((episode, call))
            player.answer(episode.answer(call, completion))
        return finished

    def has_room(self) -> bool:
        return not self._waiting and self._engine.has_room()

    def abort(self) -> None:
        for player in self._running:
            self._host.end(player)
        self._waiting, self._running, self._players = deque(), {}, {}
        self._engine.abort()

    def _start(self, group: _Group, place: int) -> None:
        request, seed = group.request, group.request.seeds[place]
        episode = Episode(self._rules, request, seed, group.pictures)
        player = self._players[episode] = self._host.start({"row": request.row, "seed": seed})
        self._running[player] = _Running(group, place, episode)

    def _ask(self, player: Player, asked: dict[str, Any]) -> None:
        running = self._running[player]
        try:
            request = running.episode.ask(asked)
        except Exception as error:  # what one episode sends must not end the worker
            why = (
                str(error) if isinstance(error, BadInput) else f"cannot use the messages: {error!r}"
            )
            is_limit = isinstance(error, OverLimit)
            player.answer({"id": asked["id"], "refusal": why, "is_limit": is_limit})
        else:
            running.keys.append(request.key)
            self._engine.add(request)

    def _end(self, player: Player, end: dict[str, Any]) -> Finished:
        running = self._running.pop(player)
        del self._players[running.episode]
        for key in running.keys:
            self._engine.cancel(key)
        group = running.group
        group.played[running.place] = running.episode.result(end)
        if len(group.played) < len(group.request.seeds):
            return []
        return [(group.request.key, [group.played[place] for place in sorted(group.played)])]

"""The producer for which a sample is an episode from the row's initial state."""

import logging
from pathlib import Path
from typing import Any

from ...config.buffers import HELD_ROBOT_BLOCKS
from ...config.schema import Config
from ...data.group import FLAT, SIMULATOR, Failures
from ...data.robots.episodes import RobotGroup
from ...data.robots.rows import TaskStart
from ...protocol.exchange.tickets import Block, Outcome
from ...protocol.run.directory import Run
from ...tracking.previews import evaluated_rows
from ..previews import PreviewedGroup
from ..rows import Prompted, RowProducer
from .engine import EpisodesRequest, RobotEngine

log = logging.getLogger("slurmrl")


class RobotProducer(RowProducer[EpisodesRequest]):
    """The simulator says whether an episode has succeeded, so a block needs no scoring."""

    _engine: RobotEngine

    def __init__(
        self, config: Config, run: Run, data: Path, engine: RobotEngine, evaluated: str
    ) -> None:
        super().__init__(config, data, engine, evaluated)

    def has_room(self) -> bool:
        """Behind slow episodes, the others' frames would otherwise pile up in host memory."""
        return super().has_room() and len(self.blocks) < HELD_ROBOT_BLOCKS

    def step(self) -> None:
        for request in self._engine.step():
            self._finish(request.key, request)

    def take_outcomes(self, block: Block) -> list[Outcome]:
        outcomes = []
        for ticket, request in zip(block.tickets, self._take(block), strict=True):
            group, failures = _group(request)
            if block.kind != "train":
                outcomes.append(group.scores.to_outcome(ticket, failures))
                continue
            outcomes.append(outcome := group.to_outcome(ticket, failures))
            if group.is_flat and self._replaces_flat(ticket):
                info = outcome.info | group.scores.to_outcome(ticket, failures).info
                outcomes[-1] = Outcome(ticket, info=info, dropped=FLAT)  # its scores, and no frames
        return outcomes

    def take_groups(self, block: Block) -> list[PreviewedGroup]:
        return [_shown(*_group(request)) for request in self._take(block)]

    def _begin(self, block: Block, ticket: int) -> None:
        problem, trains = self._prompted(block, ticket), block.kind == "train"
        start, is_filmed = TaskStart.of(problem.row), self._is_filmed(block, problem.row_index)
        self._engine.add(EpisodesRequest(problem, start, problem.seeds, trains, is_filmed))

    def _is_filmed(self, block: Block, row: int) -> bool:
        rows = len(self._rows_for(block))
        return block.kind != "train" and row in evaluated_rows(self._config, block.version, rows)


def _group(request: EpisodesRequest) -> tuple[RobotGroup, Failures]:
    problem: Prompted = request.key
    episodes = [episode for _, episode in sorted(request.episodes.items())]
    failures = Failures({SIMULATOR: len(request.lost)})
    if request.lost:
        failures.errors[SIMULATOR] = request.lost[-1]
        log.warning("%s\nThe episode is left out.", failures.error)
    return RobotGroup(problem.row_index, problem.curves, request.instruction, episodes), failures


def _shown(group: RobotGroup, failures: Failures) -> PreviewedGroup:
    records = [episode.record for episode in group.episodes]
    lost: dict[str, Any] = {"completion": "", "reward": None, "rewards": {}}
    videos = [episode.video for episode in group.episodes if episode.video]
    return PreviewedGroup(
        group.row, records + [lost] * failures.counts[SIMULATOR], videos, failures
    )

"""`try` for a robot policy, whose first episode from each initial state is saved as a video."""

from pathlib import Path
from typing import cast

from ...config.schema import Config
from ...data.store import Row
from ...protocol.exchange.tickets import Block
from ...protocol.run.directory import Run
from ...rollout.foreground.producer import Foreground
from ...rollout.robots.engine import RobotEngine
from ...rollout.robots.producer import RobotProducer
from ..login_node import checks, warn
from .base import Trial
from .robot import RobotLogin
from .trying import PreviewFolder, TrialRequest, Tried, device_for


class _FilmingProducer(RobotProducer):
    def _is_filmed(self, block: Block, row: int) -> bool:
        return True


class RobotTrial:
    """The policy runs in this process, and the simulators in their own, as in a run."""

    def __init__(self, config: Config, request: TrialRequest, rows: Path) -> None:
        self._watcher, self._output = request.watcher, PreviewFolder(config, request)
        checks.check_function_files(config := (kind := RobotLogin()).check_model(config))
        self._prepared = kind.prepare(config, rows, None, Trial.ROWS, None, request.prompts)
        warn(self._prepared.warnings)

    def start(self, foreground: Foreground) -> None:
        rows, config, model, facts, *_ = self._prepared
        device, dtype = device_for(config, facts.parameters)
        self._output.create()
        foreground.cleanup.callback((engine := RobotEngine(model, config, dtype, device)).close)
        self._foreground = foreground
        self._producer = _FilmingProducer(config, cast(Run, None), rows, engine, "eval")

    def play(self, index: int, row: Row) -> Tried:
        self._watcher.reads(None, str(row.prompt), False)
        return self._output.save(row, self._foreground.group_of(self._producer, index))

"""`try` for a diffusion model, whose samples are saved in a folder to be looked at."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from ...config.schema import Config
from ...data.store import Row
from ...protocol.run.directory import Run
from ...rewards.pool import RewardPool
from ...rollout.diffusion.engine import DiffusersEngine
from ...rollout.diffusion.producer import DiffusionProducer
from ...rollout.foreground.producer import Foreground
from ..login_node import checks
from .diffusion import DiffusionLogin
from .trying import PreviewFolder, TrialRequest, Tried, device_for


class _ForegroundDiffusion(DiffusionProducer):
    def __init__(
        self, config: Config, run: Run, rows: Path, engine: DiffusersEngine, rewards: RewardPool
    ) -> None:
        self._loaded_rewards = rewards
        super().__init__(config, run, rows, engine, "eval")

    def _start_rewards(self, config: Config) -> RewardPool:
        return self._loaded_rewards


class DiffusionTrial:
    def __init__(self, config: Config, request: TrialRequest, rows: Path) -> None:
        self._watcher, self._output = request.watcher, PreviewFolder(config, request)
        config = config.with_values({"trainer.compile": False})  # it would outlast a few samples
        checks.check_function_files(config := (kind := DiffusionLogin()).check_model(config))
        self._prepared = kind.prepare(config, rows, None, 0, None, most_rows=request.prompts)

    def start(self, foreground: Foreground) -> None:
        rows, config, model, facts, _, adapter, *_ = self._prepared
        rewards = foreground.start_rewards(config)  # first, so that a slip in them shows at once
        device, dtype = device_for(config, facts.parameters + facts.unloaded_parameters)
        self._output.create()
        engine = DiffusersEngine(model, config, dtype, device)
        engine.use_first_adapter(replace(config.lora, path=str(adapter) if adapter else None))
        run = cast(Run, SimpleNamespace(model=model, facts=facts))  # all that is read
        self._foreground = foreground
        self._producer = _ForegroundDiffusion(config, run, rows, engine, rewards)

    def play(self, index: int, row: Row) -> Tried:
        self._watcher.reads(None, str(row.prompt), False)
        return self._output.save(row, self._foreground.group_of(self._producer, index))

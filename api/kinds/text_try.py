"""`try` for a language model, which transformers runs here, or a server."""

from pathlib import Path
from types import SimpleNamespace
from typing import cast

from ...config.errors import BadInput
from ...config.schema import Config
from ...data.preparation.prepare import prepare_rows
from ...data.prompts import Encoder
from ...data.store import Row
from ...episodes.rows import RowHooks
from ...models.files import check_model_path, load_tokenizer_and_config, locate_model
from ...models.tensors.headers import describe_weights
from ...models.vision import load_vision
from ...protocol.run.directory import Run
from ...rewards.row_check import RewardCheck
from ...rollout.engines.base import TokenGenerator
from ...rollout.foreground.producer import Foreground
from ...rollout.foreground.served import ModelClient, ServedEngine
from ...rollout.foreground.text import ForegroundEpisodes, WatchedEngine
from ..login_node import checks
from ..login_node.initial_adapter import with_base_model
from .text import row_as_text
from .trying import TrialRequest, Tried, device_for


class TextTrial:
    def __init__(self, config: Config, request: TrialRequest, rows: Path) -> None:
        if request.output:
            raise BadInput("--output is for images and videos. A language model's are printed.")
        config, url = with_base_model(config), request.url
        if config.lora.path and not url:
            raise BadInput(
                f"try cannot load the adapter {config.lora.path}. Serve the model with it and give "
                "--url, or try the model that `dispatch_job export --merge` writes."
            )
        checks.check_function_files(config)
        if not (url and Path(config.model.path, "config.json").exists()):  # a server has weights
            check_model_path(config.model.path)
        self._client = ModelClient(url, config.model.path) if url else None
        self._model = model = locate_model(config.model.path, weights=not url)
        self._watcher, self._rows = request.watcher, rows
        hooks, loaded = RowHooks(config, checks_rows=True), load_tokenizer_and_config(model)
        self._tokenizer, self._facts, self._config = prepare_rows(
            config, model, loaded, rows, RewardCheck, hooks=hooks, most_rows=request.prompts
        )

    def start(self, foreground: Foreground) -> None:
        # The namespace has all that a producer reads of a run.
        run = cast(Run, SimpleNamespace(model=self._model, facts=self._facts, data=self._rows))
        engine = WatchedEngine(
            self._watcher, lambda ids: row_as_text(self._tokenizer, Row("", token_ids=ids))
        )
        self._foreground = foreground
        self._producer = ForegroundEpisodes(self._config, run, engine, foreground)
        engine.watch(self._served(self._client) if self._client else self._loaded())

    def play(self, index: int, row: Row) -> Tried:
        group = self._foreground.group_of(self._producer, index)
        fields = ("reward", "rewards", "details", "truncated")
        samples = [
            {"completion": each.text}
            | {name: getattr(each, name) for name in fields}
            | each.episode_fields
            for each in group.samples
        ]
        doubts = tuple(
            f"the tool {name} raised an error, which counts as the model's mistake, {use.error}"
            for name, use in group.tools.items()
            if use.raised
        )
        return Tried(samples, group.failures, doubts)

    def _served(self, client: ModelClient) -> TokenGenerator:
        vision = load_vision(self._model, self._config.data)
        encoder = Encoder(self._tokenizer, self._config.data, vision.family if vision else None)
        return ServedEngine(client, self._config, encoder, self._facts.stop_token_ids)

    def _loaded(self) -> TokenGenerator:
        """It is always transformers' engine, which needs no process, compiler or memory plan."""
        from ...rollout.engines.transformers_engine import TransformersEngine

        config, model = self._config, self._model
        weights = describe_weights(model, bool(config.model.images))
        advice = "Serve the model and give --url, or try a smaller one."
        device, dtype = device_for(config, weights.parameters, advice)
        engine = TransformersEngine(model, config, dtype, device, self._facts.stop_token_ids)
        engine.load_first_model()
        return engine

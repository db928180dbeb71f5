"""Trying a few prompts or episodes in this process, as a run's worker would play them."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, cast

import psutil

from ...config.errors import BadInput
from ...config.schema import Config, Eval
from ...data.group import Group
from ...data.preparation.prepare import prepare_rows
from ...data.prompts import Encoder
from ...data.store import Row, Rows, Summary
from ...episodes.rows import RowHooks
from ...models.files import check_model_path, load_tokenizer_and_config, locate_model
from ...models.tensors.headers import describe_weights
from ...models.vision import load_vision
from ...protocol.run.directory import Facts, Run
from ...rewards.row_check import RewardCheck
from ...rollout.engines.base import TokenGenerator
from ...rollout.foreground.main_thread import MainThread
from ...rollout.foreground.producer import ForegroundProducer, TurnWatcher, WatchedEngine
from ...rollout.foreground.served import ModelClient, ModelUrl, ServedEngine
from ...runtime.device import compute_dtype, select_device
from ..kinds import require_text
from ..kinds.text import row_as_text
from ..login_node import checks, log, warn
from ..login_node.initial_adapter import with_base_model

__all__ = ["ModelUrl", "TrialWatcher", "try_config"]
Record = dict[str, Any]


class TrialWatcher(TurnWatcher, Protocol):
    """Is told of each row as well as of each turn. It is called from another thread."""

    def begins(self, data_set: str, row: int, answer: Any) -> None: ...

    def scored(self, result: Record) -> None:
        """The row's entry in the list that `try_config` returns."""


def try_config(
    config: Config,
    watcher: TrialWatcher,
    prompts: int = 3,
    samples: int = 2,
    url: ModelUrl | None = None,
) -> list[Record]:
    """Sample and score the first `prompts` rows of each training set. Nothing is left behind.

    Returns for each row its `data_set`, `row`, `samples`, the `errors` of rewards and environments,
    and `warnings`. The user's code runs on the calling thread, which should be the main one and
    have no running event loop.
    """
    require_text(config, "try")
    config = _for_trial(config, prompts, samples, is_served=bool(url))
    checks.check_function_files(config)
    if not (url and Path(config.model.path, "config.json").exists()):  # a server has the weights
        check_model_path(config.model.path)
    client = ModelClient(url, config.model.path) if url else None
    model = locate_model(config.model.path, weights=not client)
    with tempfile.TemporaryDirectory() as folder, _leaving_no_process():
        rows, hooks = Path(folder), RowHooks(config, checks_rows=True)
        loaded = load_tokenizer_and_config(model)
        tokenizer, facts, config = prepare_rows(
            config, model, loaded, rows, RewardCheck, hooks=hooks, most_rows=prompts
        )
        warn(Summary.read(rows).warnings)
        run = cast(Run, SimpleNamespace(model=model, facts=facts, data=rows))  # all that is read
        main, slow = MainThread(), list[str]()

        def work() -> list[Record]:
            with ExitStack() as cleanup:
                engine = WatchedEngine(
                    watcher, lambda ids: row_as_text(tokenizer, Row("", token_ids=ids))
                )
                producer = ForegroundProducer(config, run, engine, main, slow.append, cleanup)
                # The model comes last, since a slip in the user's code should show at once.
                engine.watch(
                    _served(client, config, model, facts, tokenizer)
                    if client
                    else _loaded(config, model, facts)
                )
                return [*_try_rows(producer, Rows(rows, "train"), watcher, slow)]

        return main.serve(work)


def _for_trial(config: Config, prompts: int, samples: int, is_served: bool) -> Config:
    """Return the config without what only evaluation and the trainer need, or refuse it."""
    if config.algorithm.is_offline:
        raise BadInput(
            f"{config.algorithm.name} samples nothing, so there is nothing to try. "
            "`dispatch_job check` shows a row as it would be learnt."
        )
    if prompts < 1 or samples < 1:
        raise BadInput("--prompts and --samples must be at least 1")
    config = with_base_model(config)
    if config.lora.path and not is_served:
        raise BadInput(
            f"try cannot load the adapter {config.lora.path}. Serve the model with it and give "
            "--url, or try the model that `dispatch_job export --merge` writes."
        )
    if config.cluster.container.image:
        log.warning("try runs in this Python, and not in cluster.container.image")
    values: dict[str, Any] = {
        "data.eval": [],
        "data.eval_fraction": 0.0,
        "eval": Eval(),
        "rollout.group_size": samples,
        "rollout.router_replay": False,
        "algorithm.score_centering": 0,
    }
    config = config.with_values(values)
    return config.with_values({f"{key}.concurrency": 1 for key in config.environments})


def _served(
    client: ModelClient, config: Config, model: Path, facts: Facts, tokenizer: Any
) -> TokenGenerator:
    vision = load_vision(model, config.data)
    encoder = Encoder(tokenizer, config.data, vision.family if vision else None)
    return ServedEngine(client, config, encoder, facts.stop_token_ids)


def _loaded(config: Config, model: Path, facts: Facts) -> TokenGenerator:
    """It is always transformers' engine, which needs no process, compiler or memory plan."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    from ...rollout.engines.transformers_engine import TransformersEngine

    disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    device, dtype = select_device(on_gpu), compute_dtype(config, on_gpu)
    weights = describe_weights(model, bool(config.model.images))
    size = weights.parameters * getattr(torch, dtype).itemsize
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    if size > free:
        place = "the GPU" if on_gpu else "this machine, without a GPU,"
        raise BadInput(
            f"the model's weights take {size / 1e9:,.1f} GB in {dtype}, and {place} has "
            f"{free / 1e9:,.1f} GB free. Serve the model and give --url, or try a smaller one."
        )
    log.info(f"Loading {config.model.path} on the {'GPU' if on_gpu else 'CPU'}.")
    engine = TransformersEngine(model, config, dtype, device, facts.stop_token_ids)
    engine.load_first_model()
    return engine


def _try_rows(
    producer: ForegroundProducer, rows: Rows, watcher: TrialWatcher, slow: list[str]
) -> Iterator[Record]:
    told: set[str] = set()
    for index in range(len(rows)):
        watcher.begins((row := rows[index]).data_set, row.number, row.answer)
        group = producer.group_of(index)
        doubts = [f"{what}. A run would have ended it." for what in slow] + [
            f"the tool {name} raised an error, which counts as the model's mistake, {use.error}"
            for name, use in group.tools.items()
            if use.raised
        ]
        result = {"data_set": row.data_set, "row": row.number, "samples": _samples(group)}
        result["errors"] = [*group.failures.errors.values()]
        result["warnings"] = [doubt for doubt in dict.fromkeys(doubts) if doubt not in told]
        told.update(doubts)
        watcher.scored(result)
        yield result


def _samples(group: Group) -> list[Record]:
    """In the terms of `samples --json`."""
    fields = ("reward", "rewards", "details", "truncated")
    return [
        {"completion": each.text}
        | {name: getattr(each, name) for name in fields}
        | each.episode_fields
        for each in group.samples
    ]


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """In a run, whatever the user's code has started ends with the process that it ran in."""
    descendants = partial(psutil.Process().children, recursive=True)
    before = set(descendants())
    try:
        yield
    finally:
        for process in set(descendants()) - before:
            with suppress(psutil.Error):
                process.kill()

"""Everything that can be found wrong on the login node, before anything is created."""

import math
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from fractions import Fraction
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from ..cluster.backends import automatic_choice, backend_for
from ..cluster.containers.runtimes import (
    check_container,
    choose_runtime,
    image_has_module,
)
from ..cluster.node.environment import computes_on_gpu
from ..cluster.plan.placement import Plan, make_plan, node_count
from ..config.errors import BadInput
from ..config.load import flatten
from ..config.references import (
    command_scripts,
    episode_functions,
    node_functions,
    other_models,
    transforms,
    user_file,
)
from ..config.schema import Config
from ..config.secrets import refuse_secrets
from ..data.preparation.prepare import check_first_rows, prepare
from ..data.store import Row, Rows
from ..episodes.host import EpisodeHost
from ..models.files import check_model_path, hide_torch, locate_model
from ..protocol.run.directory import Facts, Run
from ..rewards.batch import Builtin
from ..rewards.builtin import builtins_of
from ..rewards.model import RewardModel
from ..rewards.process import RewardFailed, RewardProcess
from ..rewards.row_check import RewardCheck
from ..rollout.engines.table import engine_spec
from ..runtime.sandbox.launch import NO_ISOLATION


def settle(config: Config, saved: Config | None = None) -> tuple[Config, Plan]:
    """Fill in what depends on this machine, so that the nodes need not guess."""
    config = settle_site(config, saved)
    gpus = backend_for(config).gpus_per_node(config, node_count(config))
    if gpus != config.cluster.gpus_per_node:
        config = config.with_derived({"cluster.gpus_per_node": gpus})
    return config, make_plan(config)


def settle_site(config: Config, saved: Config | None = None) -> Config:
    """For a later job of a run, `saved` is the config that the run holds already."""
    known = flatten(saved) if saved else {}
    refuse_secrets(config, {k: v for k, v in flatten(config).items() if v != known.get(k)})
    if name := automatic_choice(config):
        config = config.with_derived({"cluster.backend": name})
    if container := backend_for(config).container(config):
        config = config.with_values({"cluster.container.runtime": choose_runtime(container)})
    return config


def check_run_dir(run: Run) -> None:
    if run.root.is_dir() and run.exists():
        raise BadInput(
            f"run_dir {run.root} already holds a run. "
            "Choose another, or continue it with `dispatch_job resume`."
        )
    if run.root.exists() and (not run.root.is_dir() or any(run.root.iterdir())):
        raise BadInput(f"run_dir {run.root} exists, and is not an empty folder")
    if not (above := next(p for p in run.root.parents if p.exists())).is_dir():
        raise BadInput(f"run_dir: cannot create {run.root}: {above} is a file")


def check_files(config: Config) -> None:
    """The quick checks, which import none of the user's code and download nothing."""
    if container := backend_for(config).container(config):
        check_container(container)
    check_model_path(config.model.path)
    check_function_files(config)
    check_first_rows(config, RewardCheck)


def check_function_files(config: Config, with_transforms: bool = True) -> None:
    for key, reference in (
        node_functions(config) | (transforms(config) if with_transforms else {})
    ).items():
        if (path := user_file(reference)) and not os.path.isfile(path):
            raise BadInput(f"{key}: there is no file {path}")
    for key, path in command_scripts(config).items():
        if not os.path.isfile(path):
            raise BadInput(f"{key}: there is no file {path}")
    for key, path in other_models(config).items():
        check_model_path(path, key)


def check_functions_load(config: Config) -> list[str]:
    """Returns warnings."""
    builtins = builtins_of(config)
    process, warnings = RewardProcess(config), []
    loads: dict[str, Callable[[], object]] = {}
    for index in range(len(builtins)):
        if isinstance(builtin := builtins[index], RewardModel):
            builtin.locate(f"rewards.{index}.args.path")  # it may be too large to load here
        elif builtin is None or type(builtin).start is not Builtin.start:
            loads[f"rewards.{index}.fn"] = partial(process.load, index)
    for key, reference in node_functions(config).items():
        if key not in episode_functions(config):
            loads.setdefault(key, partial(process.import_function, reference))
    try:
        for key, load in loads.items():
            try:
                load()
            except RewardFailed as failure:
                problem = f"{key}: cannot load {flatten(config)[key]}:\n{failure}"
                warnings += _explain_load(config, key, problem)
    finally:
        process.kill()
    try:
        if config.environment.is_on:
            EpisodeHost(config).close()
    except BadInput as error:
        warnings += _explain_load(config, str(error).partition(":")[0], str(error))
    return warnings


def _explain_load(config: Config, key: str, problem: str) -> list[str]:
    may_differ = f"\n{NO_ISOLATION}" in problem or key == "environment.command"
    if may_differ and not backend_for(config).runs_here:
        return [f"{problem}\nIf it is the same on the nodes, the run will stop."]
    missing = re.search(r"^ModuleNotFoundError: No module named '(.+?)'", problem, re.M)
    return _unless_in_image(config, missing and missing[1], key, problem)


def check_engine(config: Config, plan: Plan) -> list[str]:
    """Returns warnings."""
    on_gpu = computes_on_gpu(plan, {**os.environ, **config.cluster.env})
    engine = engine_spec(config, on_gpu)
    if plan.workers and (advice := engine.advice_if_missing()):
        return _unless_in_image(config, engine.package, "rollout.engine", advice)
    return []


def check_job(config: Config, plan: Plan) -> None:
    """What every submission needs, whether of a run, a resume or more nodes."""
    warn(backend_for(config).check(config))
    warn(check_engine(config, plan))


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def prepare_model_and_data(
    config: Config, target: Path, run: Run | None = None
) -> tuple[Path, Facts, str, Config]:
    """Download the model if need be, and tokenize into `target`. The text is the first prompt.

    The config that it returns has the lengths that follow from the model.
    With a `run`, it is for a later evaluation of that run.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(_prepare_model_and_data, config, target, run).result()
        except BrokenProcessPool:
            raise BadInput("preparing the data was killed, or a transform ended it") from None


def check_context(config: Config, facts: Facts) -> None:
    """For a later job of a run. An episode's turns get whatever room is left."""
    is_single_turn = not config.algorithm.is_offline and not config.environment.is_on
    new_tokens = config.rollout.max_new_tokens * is_single_turn
    if facts.context_length and facts.longest_prompt + new_tokens > facts.context_length:
        raise BadInput(
            f"rollout.max_new_tokens={new_tokens} and the longest prompt's {facts.longest_prompt} "
            f"tokens exceed the model's {facts.context_length} positions"
        )


def count_steps(config: Config, facts: Facts) -> Config:
    """The config with `trainer.epochs` turned into `trainer.steps`."""
    trainer = config.trainer
    if trainer.epochs is None:
        return config
    prompts = Fraction(str(trainer.epochs)) * facts.rows["train"]
    steps = {"trainer.steps": math.ceil(prompts / trainer.prompts_per_step)}
    config = config.with_values(steps | {"trainer.epochs": None})
    return config.with_derived(steps) if "trainer.steps" in config.derived else config


def _prepare_model_and_data(
    config: Config, target: Path, run: Run | None
) -> tuple[Path, Facts, str, Config]:
    sources = [*config.data.train, *config.data.eval]
    if not transforms(config) and all(os.path.isabs(source.path) for source in sources):
        hide_torch()
    with redirect_stdout(sys.stderr):  # a transform's prints
        model = run.model if run else locate_model(config.model.path)
        of_run = run.data if run else None
        tokenizer, facts, config = prepare(config, model, target, RewardCheck, of_run)
    return model, facts, "" if run else _shown(tokenizer, Rows(target, "train")[0]), config


def _shown(tokenizer: Any, row: Row) -> str:
    """What is learnt from stands between « and »."""

    def decode(ids: list[int]) -> str:
        runs = ((is_image, list(own)) for is_image, own in groupby(ids, lambda each: each < 0))
        return "".join(
            f"[{len(own)} of an image]" if i else tokenizer.decode(own) for i, own in runs
        )

    texts = [] if row.sequences else [decode(row.token_ids)]
    for ids, spans in ((each["token_ids"], each["spans"]) for each in row.sequences):
        bounds = pairwise([0, *(place for span in spans for place in span)])
        parts = [decode(ids[start:end]) for start, end in bounds]
        texts.append("".join(f"«{part}»" if i % 2 else part for i, part in enumerate(parts)))
    return "\n".join(texts)


def _unless_in_image(config: Config, module: str | None, key: str, problem: str) -> list[str]:
    container = backend_for(config).container(config)
    if not (module and container):
        raise BadInput(problem)
    # With a path of its own, the job may find what a bare look into the image would not.
    has_own_path = container.mounts or "PYTHONPATH" in config.cluster.env
    if (found := image_has_module(container, module)) is False and not has_own_path:
        raise BadInput(f"{problem}\nThe image has no module {module} either.")
    return [
        f"{key} needs {module}, which is not here. The image {'has' if found else 'must have'} it."
    ]

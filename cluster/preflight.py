"""Everything that can be found wrong on the login node, before anything is created."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..config.device import engine_name, vllm_missing
from ..config.errors import BadInput
from ..config.schema import BUILTIN_REWARDS, Config
from ..data.model_files import check_model_path, locate_model
from ..data.prompts import checked_rows, prepare, splits
from ..protocol.run import Facts, Run
from ..rewards.pool import RewardFailed, RewardProcess
from ..rewards.user_code import split_reference
from .environment import computes_on_gpu
from .local import fit_to_machine
from .plan import Plan, make_plan


def settle(config: Config) -> Plan:
    """Fill in what depends on this machine, so that the nodes need not guess."""
    if config.cluster.backend == "auto":
        config.cluster.backend = "slurm" if shutil.which("sbatch") else "local"
    if config.cluster.backend == "local":
        fit_to_machine(config)
    return make_plan(config)


def user_functions(config: Config) -> dict[str, str]:
    """Each `file.py:function`, by its key."""
    named = {f"rewards.{index}.fn": reward.fn for index, reward in enumerate(config.rewards)}
    named["checkpoint.hook"] = config.checkpoint.hook or ""
    return {key: fn for key, fn in named.items() if fn and fn not in BUILTIN_REWARDS}


def check_files(config: Config, run: Run) -> None:
    """The quick checks, which import none of the user's code and download nothing."""
    if run.root.is_dir() and run.exists():
        raise BadInput(
            f"run_dir {run.root} already holds a run. "
            "Choose another, or continue it with `dispatch_job resume`."
        )
    if run.root.exists() and (not run.root.is_dir() or any(run.root.iterdir())):
        raise BadInput(f"run_dir {run.root} exists, and is not an empty folder")
    check_model_path(config.model.path)
    check_function_files(config)
    for split in splits(config):
        for _ in checked_rows(config, split):
            pass


def check_function_files(config: Config) -> None:
    for key, reference in user_functions(config).items():
        if not (path := split_reference(reference)[0]).is_file():
            raise BadInput(f"{key}: there is no file {path}")


def check_functions_load(config: Config) -> None:
    process = RewardProcess(config)
    try:
        for key, reference in user_functions(config).items():
            try:
                process.load(reference)
            except RewardFailed as failure:
                raise BadInput(f"{key}: cannot load {reference}:\n{failure}") from None
    finally:
        process.kill()


def check_engine(config: Config, plan: Plan) -> None:
    on_gpu = computes_on_gpu(plan, {**os.environ, **config.cluster.env})
    if engine_name(config, on_gpu) == "vllm" and (advice := vllm_missing()):
        raise BadInput(advice)


def prepare_model_and_data(config: Config, target: Path) -> tuple[Path, Facts]:
    """Download the model if need be, and tokenize into `target`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_prepare_without_torch, config, target).result()


def _prepare_without_torch(config: Config, target: Path) -> tuple[Path, Facts]:
    # Tokenizers need no torch, and importing it from a shared filesystem can take a minute.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    model = locate_model(config.model.path)
    return model, prepare(config, model, target)

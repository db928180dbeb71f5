"""The quick checks of a config's paths, which import none of the user's code and fetch nothing."""

import os

from ...cluster.backends import backend_for
from ...cluster.containers.runtimes import check_container
from ...config import references
from ...config.errors import BadInput
from ...config.schema import Config, RewardService
from ...models.files import check_model_path
from ...protocol.run.directory import Run
from ..kinds import login_kind


def check_run_dir(run: Run) -> None:
    """Refuse a folder in which no new run can be created."""
    is_begun = (run.root / "attempts").is_dir()
    if is_begun and not run.highest_attempt() and not run.submissions():
        raise BadInput(
            f"run_dir {run.root} holds the beginning of a run. "
            "Delete it, unless another command is still creating that run."
        )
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
    """Check that all of a new run's files are there, and read the first rows of its data."""
    if container := backend_for(config).container(config):
        check_container(container)
    config = (kind := login_kind(config)).check_model(config)
    check_function_files(config)
    # Only a new run is refused for this, since `eval` and `resume` may bring other rewards.
    if config.reward_service != RewardService() and not config.served_rewards:
        raise BadInput("reward_service does nothing without a reward that has `service: true`")
    kind.check_first_rows(config)


def check_function_files(config: Config, with_transforms: bool = True) -> None:
    """Check that the user's Python files and scripts are there, and the further models too."""
    functions = references.node_functions(config)
    if with_transforms:
        functions |= references.transforms(config)
    paths = {key: references.user_file(function) for key, function in functions.items()}
    for key, path in (paths | references.command_scripts(config)).items():
        if path and not os.path.isfile(path):
            raise BadInput(f"{key}: there is no file {path}")
    for key, path in references.other_models(config).items():
        check_model_path(path, key)

"""The rules that a key's type and bounds cannot state: forms of text, and names that must exist."""

import re
from collections import Counter
from operator import attrgetter
from urllib.parse import urlsplit

from ..durations import parse_duration
from ..errors import BadInput, suggest
from ..kinds import KINDS
from ..limits import LARGEST_REWARD, REWARD_RANGE
from ..references import all_reward_names, is_function, user_functions
from ..schema import BUILTIN_ENVIRONMENTS, BUILTIN_REWARDS, Config, Source
from .combinations import check_method

_CONTROL = r"[\x00-\x1f\x7f]"
_OUR_DIRECTIVES = ("nodes", "ntasks", "ntasks-per-node", "array", "wrap")
_ONE_LINE = (
    "partition", "account", "qos", "reservation", "constraint", "gpu_type", "mail_user",
    "mail_type", "container.image", "container.python",
)  # fmt: skip


def validate(config: Config, trains: bool = True) -> Config:
    """Return the config, or raise BadInput for the first rule that it breaks."""
    if not (config.data.train or (config.data.eval and not trains)):
        raise BadInput(f"data.train {'' if trains else 'or data.eval '}is required")
    _validate_data(config)
    _validate_rewards(config)
    check_method(config, trains)
    for key, reference in user_functions(config).items():
        if not is_function(reference):
            raise BadInput(f"{key} must have the form file.py:function")
    _validate_cluster(config)
    _validate_tracking(config)
    return config


def _validate_data(config: Config) -> None:
    data = config.data
    if config.checkpoint.keep_best and not data.evaluates:
        raise BadInput("checkpoint.keep_best needs data.eval")
    for split, sources in (("train", data.train), ("eval", data.eval)):
        _refuse_repeats(f"data.{split}", [source.name for source in sources])
        for index, source in enumerate(sources):
            key = f"data.{split}.{index}"
            if not (source.path or source.tasks or config.for_set(key).environment.has_rows):
                either = " or tasks" if "tasks" in KINDS[config.model.kind].set_keys else ""
                raise BadInput(f"{key}.path{either} is required")
            if "\0" in source.path:
                raise BadInput(f"{key}.path must be a path")
            for text in source.weight_at:
                if not re.fullmatch(r"0|[1-9][0-9]{0,17}", str(text)):
                    raise BadInput(f"{key}.weight_at: {text!r} is no step. Write {{100: 0.5}}.")
            if source.schedule and split == "eval":
                raise BadInput(f"{key}.weight: an evaluation answers every prompt once")
            _validate_pass_rates(key, source)
    if data.has_weights and not all(source.schedule for source in data.train):
        raise BadInput("data.train: give a weight to every data set, or to none")
    for step in sorted({step for source in data.train for step in source.schedule}):
        if not any(source.weight_in(step) for source in data.train):
            raise BadInput(f"data.train: at step {step}, every data set's weight is 0")


def _validate_pass_rates(key: str, source: Source) -> None:
    low, high = source.min_pass_rate, source.max_pass_rate
    if source.pass_rates and key.startswith("data.eval."):
        raise BadInput(f"{key}.pass_rates: only a training set can be filtered")
    if not source.pass_rates and (low, high) != (None, None):
        raise BadInput(f"{key}: bounds on the pass rate do nothing without {key}.pass_rates")
    if low is not None and high is not None and low > high:
        raise BadInput(f"{key}.min_pass_rate must not exceed max_pass_rate")


def _validate_rewards(config: Config) -> None:
    names = []
    for key, each in config.reward_lists.items():
        _refuse_repeats(key, [reward.name for reward in each.rewards])
        names += all_reward_names(each)
    for name in config.eval.pass_by:
        if name not in names:
            raise BadInput(f"eval.pass_by: there is no reward {name!r}. {suggest(name, names)}")
    for key, reward in config.all_rewards.items():
        if reward.fn not in BUILTIN_REWARDS and not is_function(reward.fn):
            advice = suggest(reward.fn, [*BUILTIN_REWARDS, "file.py:function"])
            raise BadInput(f"{key}.fn: unknown reward {reward.fn!r}. {advice}")
        if max(1, abs(reward.weight)) * max(1, abs(reward.on_failure or 0)) > LARGEST_REWARD:
            raise BadInput(f"{key}: weight, on_failure and their product must be {REWARD_RANGE}")
    for key, environment in config.environments.items():
        if max(abs(environment.on_failure or 0), environment.penalty) > LARGEST_REWARD:
            raise BadInput(f"{key}.on_failure and {key}.penalty must be {REWARD_RANGE}")
        if (fn := environment.fn) and not environment.builtin and not is_function(fn):
            advice = suggest(fn, BUILTIN_ENVIRONMENTS)
            raise BadInput(
                f"{key}.fn must have the form file.py:function, or be built in. {advice}"
            )


def _refuse_repeats(key: str, names: list[str | None]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadInput(f"{key}: two entries have the name {name!r}")


def _validate_cluster(config: Config) -> None:
    if config.cluster.time is not None:
        try:
            parse_duration(config.cluster.time)
        except ValueError:
            raise BadInput(
                f"cluster.time: cannot read {config.cluster.time!r}. "
                "Write 90m, 4h, 4:00:00 or 2-0 (two days)."
            ) from None
    for key in ("name", "run_dir", *(f"cluster.{name}" for name in _ONE_LINE)):
        if re.search(_CONTROL, attrgetter(key)(config) or ""):
            raise BadInput(f"{key} must be one line, without control characters")
    for name, setting in config.cluster.sbatch.items():
        if not re.fullmatch(r"[a-z][a-z-]+", name) or re.search(_CONTROL, setting or ""):
            raise BadInput(f"cluster.sbatch.{name} must be a long option of sbatch, without its --")
        if name in _OUR_DIRECTIVES:
            raise BadInput(f"cluster.sbatch.{name} would break the plan of one task on each node")
    for name, value in config.cluster.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
            raise BadInput(f"cluster.env.{name} cannot be an environment variable")
    for index, mount in enumerate(config.cluster.container.mounts):
        if not re.fullmatch(r"/[^:,]*:/[^:,]*(:r[ow])?", mount):
            raise BadInput(
                f"cluster.container.mounts.{index} must be one PATH, PATH:INSIDE or "
                f"PATH:INSIDE:ro, with no other colon and no comma, not {mount!r}"
            )


def _validate_tracking(config: Config) -> None:
    if not re.fullmatch(r"all|[0-9]{1,18}", config.tracking.samples):
        raise BadInput(f"tracking.samples must be a count or all, not {config.tracking.samples!r}")
    project, name = config.tracking.wandb, r"[^/\\#?%:]{1,128}"
    if project is not None and not re.fullmatch(f"({name}/)?{name}", project):
        raise BadInput(f"tracking.wandb must be W&B's PROJECT or ENTITY/PROJECT, not {project!r}")
    if project and project.lower() in ("true", "false"):
        raise BadInput("tracking.wandb is no switch: give it a W&B project's name, or null")
    if config.tracking.uri is None:
        return
    try:
        uri = urlsplit(config.tracking.uri)
    except ValueError as error:
        raise BadInput(f"tracking.uri: {error}") from None
    if uri.username or uri.password:
        raise BadInput(
            "tracking.uri holds credentials, and the config is saved with the run. "
            "Export MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead."
        )
    if uri.scheme not in ("http", "https") or not uri.hostname:
        raise BadInput(
            "tracking.uri must be the http or https address of an MLflow server. "
            "Without a server, leave it out and use `dispatch_job dashboard`."
        )

"""Settings of a robot policy that cannot work together, or that would do nothing."""

from collections import Counter

from ..errors import BadInput
from ..schema import Config, Source


def check_robot(config: Config, trains: bool) -> None:
    """Refuse the first such setting. A job that never `trains` plays its evaluation sets."""
    if config.robot.simulator_args and not config.robot.simulator:
        raise BadInput("robot.simulator_args does nothing without robot.simulator")
    if config.robot.train_backbone and config.lora.is_on:
        raise BadInput(
            "robot.train_backbone and lora are two ways to train a backbone. Choose one."
        )
    if config.algorithm.correction not in ("cap", "none"):
        raise BadInput("a robot policy needs algorithm.correction=cap or none")
    for key, source in config.data.sources.items():
        is_played = not config.algorithm.is_offline or not (trains or key.startswith("data.train."))
        _check_data_set(key, source, is_played)


def _check_data_set(key: str, source: Source, is_played: bool) -> None:
    has_states = source.initial_states is not None or source.first_state is not None
    repeated = [task for task, count in Counter(source.tasks).items() if count > 1]
    refusals = {
        f"{key}: sft learns from the LeRobot data set at a path, and plays no episodes. "
        "`dispatch_job eval` plays them.": not is_played and (has_states or not source.path),
        f"{key}: a file lists its own initial states. Give either path, or tasks and "
        "initial_states.": is_played and source.path and has_states,
        f"{key}.initial_states is required: from how many each task is played": (
            not source.path and not source.initial_states
        ),
        f"{key}.tasks names {', '.join(repeated)} twice": repeated,
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(message)

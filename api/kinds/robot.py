"""The `LoginKind` of a robot policy, whose rows are initial states, or for SFT recorded frames."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config.errors import BadInput
from ...config.schema import Algorithm, Config, Critic, Rollout
from ...data.preparation.earlier import EarlierData
from ...data.preparation.robots import (
    DemonstrationSet,
    FramePreparation,
    LastStates,
    StartPreparation,
    StartSet,
    robot_sets,
)
from ...data.preparation.storing import Preparation, check_first_of, evaluated_sets
from ...data.robots.rows import TaskStart
from ...data.sets import DataSet
from ...data.store import Rows
from ...episodes.simulators.simulation import TaskFacts
from ...models.robots import PolicyFolder, read_policy
from ...protocol.run.directory import Facts, Run
from ...rewards.batch import Batch
from ...rewards.row_check import RewardCheck
from .base import Prepared, check_folder_or_parent
from .robot_model import locate_policy, policy_to_freeze
from .robot_tasks import check_tasks

if TYPE_CHECKING:  # they are slow to import, and most commands need neither
    from .saved import SavedFile
    from .trying import KindTrial, TrialRequest


class RobotLogin:
    def check_model(self, config: Config) -> Config:
        check_folder_or_parent(config, partial(_read, config))
        return config

    def check_first_rows(self, config: Config) -> None:
        if not config.algorithm.is_offline:
            check_first_of(robot_sets(config, StartSet), RewardCheck(config))
            return
        for data_set in robot_sets(config, DemonstrationSet).values():
            if os.path.isabs(data_set.source.path):
                data_set.open()

    def prepare(
        self,
        config: Config,
        rows: Path,
        run: Run | None,
        trial: int,
        earlier: EarlierData | None,
        most_rows: int | None = None,
    ) -> Prepared:
        model = run.model if run else locate_policy(config.model.path, partial(_read, config))
        policy, row_check = _read(config, model), RewardCheck(config)
        if not run:
            policy = policy_to_freeze(config, policy, Path(tempfile.mkdtemp(dir=rows.parent)))
        storing: Preparation
        sets: Mapping[str, DataSet]
        if config.algorithm.is_offline:
            storing = FramePreparation(config, rows, row_check, None, policy)
            sets = robot_sets(config, DemonstrationSet)
        else:
            storing = StartPreparation(config, rows, row_check, None)
            sets = robot_sets(config, StartSet)
        of_run = run.data if run and not earlier else None
        sets = evaluated_sets(config, sets) if of_run else sets
        _, counts = storing.store_all(sets, of_run, earlier, most_rows)
        tasks, warnings = dict[str, TaskFacts](), list[str]()
        if trial and isinstance(storing, StartPreparation):
            # An evaluation's config names the simulator's file, and not the run's copy of it.
            playable = run.with_last_copies(config) if run and of_run else config
            tasks, warnings = check_tasks(playable, policy, storing.last_states)
        weights = policy.describe()
        facts = Facts(
            config.model.path,
            weights.parameters,
            weights.dtype,
            stop_token_ids=[],
            context_length=None,
            longest_prompt=0,
            rows=counts,
            unloaded_parameters=weights.unloaded_parameters,
            model_bytes=weights.file_bytes,
            episode_steps=max((each.max_steps for each in tasks.values()), default=None),
        )
        first = Rows(rows, "train" if "train" in counts else "eval")[0]
        instruction = str(first.prompt)
        if tasks:
            start = TaskStart.of(first)
            instruction = start.instruction or tasks[start.task].instruction
        prepared = Prepared(rows, config, policy.path, facts, instruction, original=model)
        return prepared._replace(warnings=tuple(warnings))

    def check_kept_rows(self, config: Config, run: Run) -> list[str]:
        policy, last_states = _read(config, run.model), LastStates()
        if config.algorithm.is_offline:
            return []
        for rows in (Rows(run.data, split) for split in run.facts.rows):
            for row in map(rows.as_stored, range(len(rows))):
                last_states.add(f"row {row.number} of {row.data_set}", row)
        return check_tasks(config, policy, last_states)[1]

    def sampling_report(self, config: Config, facts: Facts) -> dict[str, Any]:
        steps = {"max_steps": config.robot.max_steps or facts.episode_steps}
        own = None if config.algorithm.is_offline else vars(config.robot) | steps
        return {"robot": own}

    def without_method(self, config: Config) -> Config:
        return config.with_values({"algorithm": Algorithm(), "critic": Critic()})

    def evaluation_settings(self, config: Config) -> dict[str, Any]:
        return {}

    def trial(self, config: Config, request: "TrialRequest", rows: Path) -> "KindTrial":
        from .robot_try import RobotTrial

        return RobotTrial(config, request, rows)

    def saved_samples(
        self, config: Config, file: "SavedFile", hide_torch: bool
    ) -> tuple[Config, Iterator[Batch]]:
        raise BadInput(
            "score runs rewards on saved samples, and a robot policy has none: only its simulator "
            "can tell whether an episode succeeded. `dispatch_job eval` plays episodes."
        )


def _read(config: Config, folder: Path) -> PolicyFolder:
    """Refuse a policy that cannot act as the config asks. Its weights need not be there."""
    try:
        policy = read_policy(folder)
    except BadInput as error:
        raise BadInput(f"model.path: {error}") from None
    own = config.robot
    refusals = {
        f"robot.executed_steps must not exceed the policy's chunk of {policy.chunk}": (
            (own.executed_steps or 0) > policy.chunk
        ),
        f"robot.denoising_steps does nothing, since a {policy.type} is no flow": (
            own.denoising_steps and not policy.steps_key
        ),
        f"robot.noise_level does nothing, since a {policy.type} explores by rollout.temperature": (
            not policy.steps_key and own.noise_level != type(own).noise_level
        ),
        f"rollout.temperature does nothing, since a {policy.type} explores by robot.noise_level": (
            policy.steps_key and config.rollout.temperature not in (0, Rollout.temperature)
        ),
    }
    for refusal in (text for text, applies in refusals.items() if applies):
        raise BadInput(refusal)
    return policy

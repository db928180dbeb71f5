"""The settings that can change what a run learns. Runs that agree in them are seeds of a group."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ...config.load import flatten
from ...config.schema import Config
from ...protocol import files
from ...protocol.run.directory import Run
from ...protocol.run.submission import Submission
from ..history import surviving_attempts

Settings = dict[str, Any]
# These say what a run is called, where it runs and what it keeps.
_IGNORED_SECTIONS = ("cluster.", "tracking.", "checkpoint.", "reward_service.", "eval.pass_by")
_IGNORED_KEYS = {
    "seed", "name", "run_dir", "trainer.nodes", "trainer.cpu_ranks", "rollout.nodes",
    "rollout.cpu_workers", "distill.nodes", "eval.every_steps",
}  # fmt: skip
_LENGTH_KEYS = ("trainer.steps", "trainer.epochs")
EARLIER = " (earlier)"


def settings_of(run: Run, newest: Submission) -> Settings:
    """The newest settings, and under `KEY (earlier)` any others that surviving steps had."""
    settings = _submitted(run, newest)
    for number in sorted(_submissions_that_trained(run) - {newest.number}):
        for key, value in _submitted(run, run.submission(number)).items():
            # A run that was only extended is still a seed of those that were long from the start.
            if value != settings.get(key) and key not in _LENGTH_KEYS:
                earlier = settings.setdefault(key + EARLIER, [])
                if value not in earlier:
                    earlier.append(value)
    return settings | {"training rows": run.facts.rows.get("train", 0)}


def differing(runs: Sequence[Settings]) -> list[Settings]:
    """Each run's values of the keys on which the runs disagree. A missing key counts as None."""
    keys = dict.fromkeys(key for settings in runs for key in settings)
    varied = [key for key in keys if any(each.get(key) != runs[0].get(key) for each in runs)]
    return [{key: settings.get(key) for key in varied} for settings in runs]


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def config_settings(config: Config) -> Settings:
    return {
        key: value
        for key, value in flatten(config).items()
        if key not in _IGNORED_KEYS and not key.startswith(_IGNORED_SECTIONS)
    }


def _submitted(run: Run, submission: Submission) -> Settings:
    settings = config_settings(submission.config)
    # A file that was edited between two runs leaves their configs the same.
    for original, copy in submission.origin.code.items():
        if copy.endswith(".py"):
            content = files.read_bytes(run.root / copy)
            name = f"code of {Path(original).name}"
            settings[name] = content and xxhash.xxh3_64_hexdigest(content)
    return settings


def _submissions_that_trained(run: Run) -> set[int]:
    numbers, reached = set(), 0.0
    for attempt, last_step in surviving_attempts(run):
        with suppress(files.Damaged):  # `verify` reports it, and the results do not need it
            if last_step > reached and (record := attempt.record()):
                numbers.add(record.submission)
        reached = last_step
    return numbers

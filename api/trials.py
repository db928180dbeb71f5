"""What `check` and submission try once the rows are prepared: the rewards, and the disk's room."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..cluster.plan.disk import least_disk_bytes, peak_disk_bytes
from ..cluster.plan.workload import Workload
from ..config.errors import BadInput
from ..config.schema import BUILTIN_REWARDS, Config, Reward
from ..data.store import Row, Rows, Summary
from ..rewards.batch import Batch
from ..rewards.pool import MADE_UP_COMPLETION, RewardPool

_TRIAL_SECONDS = 10.0
_SERVED = ("judge", "remote")
# No other completion, and no other machine, would mend these.
_CERTAIN = re.compile(
    r"^(TypeError: .* missing \d+ required|NameError: |the row has no |it must return a list)",
    re.MULTILINE,
)
_MISSING_KEY = re.compile(rf"^KeyError: (?!'?{MADE_UP_COMPLETION}'?$)", re.MULTILINE)


def try_rewards(config: Config, prepared: Path) -> list[str]:
    """Call each of the user's rewards and servers once for each data set. Returns warnings."""
    if config.algorithm.is_offline:
        return []
    rewards = [  # a server may only be up once the job runs
        replace(reward, timeout_seconds=min(reward.timeout_seconds, _TRIAL_SECONDS))
        for reward in config.rewards
        if reward.fn in _SERVED or reward.fn not in BUILTIN_REWARDS
    ]
    quick = replace(config, rewards=rewards)
    pool, size, warnings = RewardPool(quick, 1), config.rollout.group_size, []
    try:
        for row in first_rows(prepared, 1):
            batch = Batch(row, [MADE_UP_COMPLETION] * size, [row.token_ids[-1:]] * size)
            scores = pool.submit(batch).result()
            for reward, name in zip(quick.rewards, scores.parts, strict=True):
                if error := scores.failures.errors.get(name):
                    problem = f"with a made-up completion for data set {row.data_set}, "
                    warnings.append(_refuse_if_certain(problem + error, reward, row))
    finally:
        pool.close()
    return warnings


def _refuse_if_certain(problem: str, reward: Reward, row: Row) -> str:
    # A missing key is a column, unless the user expects this reward to fail on some completions.
    if _CERTAIN.search(problem) or (reward.on_failure is None and _MISSING_KEY.search(problem)):
        raise BadInput(f"{problem}\nThe row's columns are: {', '.join(row.columns)}")
    return problem


def first_rows(prepared: Path, count: int) -> Iterator[Row]:
    """Of each data set."""
    data_sets = Summary.read(prepared).data_sets
    for split in ("train", "eval"):
        rows, first = Rows(prepared, split), 0
        for each in data_sets:
            if each["split"] == split:
                yield from (rows[first + i] for i in range(min(count, each["rows"])))
                first += each["rows"]


def bytes_in(prepared: Path) -> int:
    return sum(path.stat().st_size for path in prepared.iterdir())


def weigh_disk(work: Workload, data_bytes: int, run_dir: Path) -> list[str]:
    """Refuses a run that is sure to fill the disk. Returns a warning for one that may."""
    folder = next(each for each in (run_dir, *run_dir.parents) if each.exists())
    total, _, free = shutil.disk_usage(folder)
    if not total:  # some FUSE filesystems report no size
        return []
    room = f"and {folder} has {free / 1e9:,.1f} GB free"
    if (least := least_disk_bytes(work, data_bytes)) > free:
        raise BadInput(
            f"the run needs at least {least / 1e9:,.1f} GB, {room}. Choose another run_dir, or "
            "keep fewer checkpoints (checkpoint.keep, checkpoint.keep_every_steps)."
        )
    peak = peak_disk_bytes(work, data_bytes)
    return [f"the run may need {peak / 1e9:,.1f} GB, {room}"] if peak > free else []

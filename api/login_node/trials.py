"""Trying the user's code before a job waits in the queue: loading it, and calling the rewards."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...cluster.backends import backend_for
from ...config.errors import BadInput
from ...config.load import flatten
from ...config.references import episode_functions, node_functions
from ...config.schema import BUILTIN_REWARDS, Config, Reward
from ...data.store import Row, Rows, Summary
from ...episodes.host import close_hosts, start_hosts
from ...rewards.batch import MADE_UP_COMPLETION, Batch, Builtin
from ...rewards.builtin import builtins_of
from ...rewards.pool import RewardPool
from ...rewards.process import NO_PYTHON, RewardFailed, RewardProcess
from ...runtime.sandbox.launch import NO_ISOLATION
from .site import refuse_unless_in_image

_TRIAL_SECONDS = 10.0
_SERVED = ("judge", "vision_judge", "remote")
# No other completion, and no other machine, would mend these errors.
_CERTAIN = re.compile(
    r"^(TypeError: .* missing \d+ required|NameError: |the row has no |it must return a list"
    r"|it reports (more fields|a field whose name)|it takes .*, but the policy makes )",
    re.MULTILINE,
)
_MISSING_KEY = re.compile(rf"^KeyError: (?!'?{MADE_UP_COMPLETION}'?$)", re.MULTILINE)


def load_functions(config: Config) -> list[str]:
    """Load the user's code in child processes, as the job will, and refuse what cannot load.

    Returns a warning for each function that fails here, but may load on the nodes.
    """
    processes = {key: RewardProcess(each) for key, each in config.reward_lists.items()}
    loads: dict[str, Callable[[], object]] = {}
    for name, each in config.reward_lists.items():
        for index, builtin in enumerate(builtins_of(each)):
            reward = each.rewards[index]
            if builtin and builtin.check_models(f"{name}.{index}.args"):
                continue  # they may be too large to load here
            if builtin is None and reward.service:  # so may what its class or factory loads
                only_import = partial(processes[name].import_function, reward.fn, reward.python)
                loads[f"{name}.{index}.fn"] = only_import
            elif builtin is None or type(builtin).start is not Builtin.start:  # it has work to do
                loads[f"{name}.{index}.fn"] = partial(processes[name].load, index)
    process, warnings = processes[config.rewards_key], []
    for key, reference in node_functions(config).items():
        if key not in episode_functions(config):
            loads.setdefault(key, partial(process.import_function, reference))
    try:
        for key, load in loads.items():
            try:
                load()
            except RewardFailed as failure:
                problem = f"{key}: cannot load {flatten(config)[key]}:\n{failure}"
                warnings.append(_refuse_unless_nodes_differ(config, key, problem))
    finally:
        for process in processes.values():
            process.kill()
    try:
        close_hosts(start_hosts(config))
    except BadInput as error:
        key = str(error).partition(":")[0]
        warnings.append(_refuse_unless_nodes_differ(config, key, str(error)))
    return warnings


def _refuse_unless_nodes_differ(config: Config, key: str, problem: str) -> str:
    may_differ = any(f"\n{cause}" in problem for cause in (NO_ISOLATION, NO_PYTHON)) or (
        key.endswith(".command") and "no program" in problem
    )
    if may_differ and not backend_for(config).runs_here:
        return f"{problem}\nIf it is the same on the nodes, the run will stop."
    missing = re.search(r"^ModuleNotFoundError: No module named '(.+?)'", problem, re.M)
    return refuse_unless_in_image(config, missing and missing[1], key, problem)


def try_rewards(config: Config, prepared: Path) -> list[str]:
    """Call each of the user's rewards and servers once for each data set. Returns warnings."""
    if config.algorithm.is_offline:
        return []
    rows = defaultdict[str, list[Row]](list)
    for row in first_rows(prepared, 1):
        for key in dict.fromkeys(use.rewards_key for use in config.uses_of(row.set_key)):
            rows[key].append(row)
    return [text for key in rows for text in _try_on(config.reward_lists[key], rows[key])]


def try_rewards_on(config: Config, row: Row) -> list[str]:
    """The same on one row, for the rewards that an evaluation adds."""
    return _try_on(config, [row]) if config.rewards else []


def _try_on(config: Config, rows: list[Row]) -> list[str]:
    rewards = [  # a server may only be up once the job runs
        replace(reward, timeout_seconds=min(reward.timeout_seconds, _TRIAL_SECONDS))
        for reward in config.rewards
        if not reward.service and (reward.fn in _SERVED or reward.fn not in BUILTIN_REWARDS)
    ]
    quick = replace(config, rewards=rewards)
    pool, size, warnings = RewardPool(quick, 1), config.rollout.group_size, []
    medium = config.medium
    sample = "completion" if medium == "text" else medium.removesuffix("s")
    try:
        for row in rows:
            scores = pool.submit(Batch.made_up(row, size, medium)).result()
            for reward, name in zip(quick.rewards, scores.parts, strict=True):
                if error := scores.failures.errors.get(name):
                    problem = f"with a made-up {sample} for data set {row.data_set}, "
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
    """Yield the first `count` rows of each data set in a folder of prepared rows."""
    data_sets = Summary.read(prepared).data_sets
    for split in ("train", "eval"):
        rows, first = Rows(prepared, split), 0
        for data_set in data_sets:
            if data_set["split"] == split:
                yield from (rows[first + i] for i in range(min(count, data_set["rows"])))
                first += data_set["rows"]

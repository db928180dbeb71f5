"""What a config refers to: the user's functions and scripts, other models, and data sets."""

import os
import re
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from .schema import BUILTIN_REWARDS, Config
from .schema.rewards import MODEL_ARGS
from .schema.robot import SUCCESS

FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow",
    ".feather": "arrow",
}  # fmt: skip
EPISODE_REWARDS = ("environment", "turns")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")


def is_hub_name(path: str, base: Path) -> bool:
    """Whether a path is `owner/name`, does not look like a file, and names no folder in `base`."""
    is_file = Path(path).suffix.lower() in (*FORMATS, *COMPRESSIONS, ".txt", ".xls")
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)
    return bool(has_form) and not is_file and not os.path.exists(base / path.partition("/")[0])


def split_step(path: str) -> tuple[str, int | None]:
    """The folder and the step of a model's path such as `runs/sft@200`. Most paths have no step."""
    found = re.fullmatch(r"(.+)@([0-9]{1,13})", path, re.DOTALL)
    if not found or os.path.exists(path):
        return path, None
    return os.path.normpath(found[1]), int(found[2])


def is_function(reference: str) -> bool:
    """Whether a text has the form `file.py:function` or `module:function`."""
    where, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in where.split("."))
    return name.isidentifier() and (where.endswith(".py") or is_module)


def user_file(reference: str) -> str | None:
    """The file of a `file.py:function`. A built-in, or a function of a module, has none."""
    file = reference.rpartition(":")[0]
    return file if file.endswith(".py") else None


def node_functions(config: Config) -> dict[str, str]:
    """The user's functions that a job calls, by key."""
    named = {f"{key}.fn": reward.fn for key, reward in config.all_rewards.items()}
    named = {key: fn for key, fn in named.items() if fn not in BUILTIN_REWARDS}
    algorithm = config.algorithm
    others = {"checkpoint.hook": config.checkpoint.hook, "algorithm.advantage": algorithm.advantage}
    others |= {"algorithm.loss": algorithm.loss} if ":" in algorithm.loss else {}
    others |= {f"algorithm.extra_losses.{i}.fn": e.fn for i, e in enumerate(algorithm.extra_losses)}
    return named | {key: fn for key, fn in others.items() if fn} | episode_functions(config)


def episode_functions(config: Config) -> dict[str, str]:
    """The user's functions that run in an episode's process, by key."""
    simulator = config.robot.simulator or ""
    functions = {"robot.simulator": simulator} if ":" in simulator else {}
    for key, env in config.environments.items():
        named = {"fn": None if env.builtin else env.fn, "agent": env.agent, "scorer": env.scorer}
        named |= {f"tools.{i}": tool for i, tool in enumerate(env.tools) if tool != "python"}
        functions |= {f"{key}.{name}": fn for name, fn in named.items() if fn is not None}
    return functions


def episode_words(config: Config) -> dict[str, str]:
    """By key, what may be a path in an environment: each word of an agent's or an MCP server's
    command, and some `args` of a built-in."""
    words: dict[str, str] = {}
    for key, env in config.environments.items():
        commands = {f"{key}.mcp.{i}.command": server.command for i, server in enumerate(env.mcp)}
        for command_key, command in (commands | {f"{key}.command": env.command}).items():
            words |= {f"{command_key}.{index}": word for index, word in enumerate(command)}
        for name in env.builtin.path_args if env.builtin else ():
            if isinstance(value := env.args.get(name), str):
                words[f"{key}.args.{name}"] = value
    return words


def command_scripts(config: Config) -> dict[str, str]:
    """The Python files among `episode_words`, which are frozen with the run."""
    words = episode_words(config).items()
    return {key: word for key, word in words if os.path.isabs(word) and word.endswith(".py")}


def transforms(config: Config) -> dict[str, str]:
    """The user's functions that change rows, by key. They run once, on the login node."""
    named = {"data.transform": config.data.transform}
    named |= {f"{key}.transform": each.transform for key, each in config.data.sources.items()}
    return {key: fn for key, fn in named.items() if fn}


def user_functions(config: Config) -> dict[str, str]:
    """All of the user's functions, by key."""
    return node_functions(config) | transforms(config)


def reward_names(config: Config) -> list[str]:
    """What each reward's curve is called: by default as its function, numbered if that is taken."""
    names, seen = [], Counter(reward.name for reward in config.rewards)
    if config.environments:
        seen.update(EPISODE_REWARDS)
    for reward in config.rewards:
        name = reward.fn.rpartition(":")[2]
        if not reward.name:
            seen[name] += 1
        names.append(reward.name or (name if seen[name] == 1 else f"{name}.{seen[name]}"))
    return names


def all_reward_names(config: Config) -> list[str]:
    """The names under which a sample can have a value, which include an episode's own."""
    if config.robot.simulator:
        return [SUCCESS]
    return [*reward_names(config), *(EPISODE_REWARDS if config.environments else ())]


def other_models(config: Config) -> dict[str, str]:
    """The paths of reward models and teachers, by key."""
    return {
        f"{key}.args.{name}": reward.args[name]
        for key, reward in config.all_rewards.items()
        for name in MODEL_ARGS.get(reward.fn, ())
        if isinstance(reward.args.get(name), str)
    } | {f"distill.teachers.{i}.path": t.path for i, t in enumerate(config.distill.teachers)}


def frozen_references(config: Config) -> dict[str, str]:
    """By key, the functions, scripts and models of which a job uses a copy."""
    in_files = {key: fn for key, fn in node_functions(config).items() if user_file(fn)}
    return in_files | other_models(config) | command_scripts(config)


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches whole parts of a parameter's dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")

"""Making a config's paths absolute, so that they mean the same on every node and in a resume."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import BadInput
from ..references import (
    episode_words,
    is_hub_name,
    other_models,
    split_step,
    user_file,
    user_functions,
)
from ..schema import Config

_IMAGE_IN_REGISTRY = re.compile(r"\w[\w-]*://|\w[\w.:@-]*#")


def absolute_paths(config: Config, folders: dict[str, Path]) -> Iterator[tuple[str, str]]:
    """Yield each key that holds a path, with its new value. `folders` is `Layers.folders`."""

    def absolute(key: str, path: str) -> str:
        if "\0" in path:
            raise BadInput(f"{key} must be a path")
        return os.path.abspath(folders[key] / os.path.expanduser(path))

    for key, reference in user_functions(config).items():
        if file := user_file(reference):
            yield key, absolute(key, file) + reference.removeprefix(file)
    adapter = {"lora.path": config.lora.path} if config.lora.path else {}
    for key, path in (other_models(config) | {"model.path": config.model.path} | adapter).items():
        folder, _ = split_step(absolute(key, path))
        if os.path.exists(folder) or path.startswith((".", "~")):  # or on the hub
            yield key, absolute(key, path)
    for key, word in episode_words(config).items():
        exists = os.path.exists if ".args." in key else os.path.isfile
        if key in folders and re.search(r"[./]", word) and exists(absolute(key, word)):
            yield key, absolute(key, word)
    for key, reward in config.all_rewards.items():
        if reward.python and "/" in reward.python[0]:  # or it is found through PATH
            yield f"{key}.python.0", absolute(f"{key}.python.0", reward.python[0])
    if "/" in (python := config.robot.simulator_python or ""):
        yield "robot.simulator_python", absolute("robot.simulator_python", python)
    for set_key, source in config.data.sources.items():
        key = f"{set_key}.path"
        if source.path and not is_hub_name(source.path, folders[key]):
            yield key, absolute(key, source.path)
        if source.pass_rates:
            yield f"{set_key}.pass_rates", absolute(f"{set_key}.pass_rates", source.pass_rates)
    cluster, image = config.cluster, config.cluster.container.image
    for key, given in (("run_dir", config.run_dir), ("cluster.template", cluster.template)):
        if given:
            yield key, absolute(key, given)
    if image and not _IMAGE_IN_REGISTRY.match(image):
        yield "cluster.container.image", absolute("cluster.container.image", image)
    for index, mount in enumerate(cluster.container.mounts):
        key, (outside, *rest) = f"cluster.container.mounts.{index}", mount.split(":")
        outside = outside and absolute(key, outside)
        if rest in ([], ["ro"], ["rw"]):  # it has the same path inside
            rest = [outside, *rest]
        yield key, ":".join([outside, *rest])

"""The worker's side of the Kind seam: the engines of each kind of policy, and its producer.

Login nodes import this module, so it imports a producer only to make one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.schema import Config
from ..protocol.run.directory import Run

if TYPE_CHECKING:
    from .producer import GroupProducer, ScoredGroup

ProducerClass = Callable[[Config, Run, Path, Any, str], "GroupProducer[ScoredGroup]"]
"""It takes the arguments of `make_producer`, with one of its own kind's engines."""


class WorkerKind(NamedTuple):
    """What `rollout.engine=auto` stands for, and what makes the engine's requests."""

    engine_on_cpu: str
    engine_on_gpu: str
    producer: Callable[[Config], ProducerClass]
    """Imports and returns the class of the `Producer`."""


def worker_kind(config: Config) -> WorkerKind:
    return _KINDS[config.model.kind]


def _text_producer(config: Config) -> ProducerClass:
    from .completions import CompletionProducer
    from .episodes.producer import EpisodeProducer

    return EpisodeProducer if config.environments else CompletionProducer


def _diffusion_producer(config: Config) -> ProducerClass:
    from .diffusion.producer import DiffusionProducer

    return DiffusionProducer


def _robot_producer(config: Config) -> ProducerClass:
    from .robots.producer import RobotProducer

    return RobotProducer


_KINDS = {
    "text": WorkerKind("transformers", "vllm", _text_producer),
    "diffusion": WorkerKind("diffusers", "diffusers", _diffusion_producer),
    "robot": WorkerKind("robot", "robot", _robot_producer),
}

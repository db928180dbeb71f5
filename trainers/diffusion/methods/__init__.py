"""The diffusion methods. Each is a learner, and one with rollouts also plans its updates."""

from typing import Any

from ....config.schema import Config
from ..learner import DiffusionLearner
from .ddrl import DdrlLearner
from .flow_grpo import FlowGrpoLearner
from .nft import NftLearner
from .sft import FlowSftLearner

_LEARNERS: dict[str, type[DiffusionLearner]] = {
    "sft": FlowSftLearner,
    "flow_grpo": FlowGrpoLearner,
    "nft": NftLearner,
    "ddrl": DdrlLearner,
}


def make_learner(config: Config, *args: Any, **kwargs: Any) -> DiffusionLearner:
    return _LEARNERS[config.algorithm.name](config, *args, **kwargs)

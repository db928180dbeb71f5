"""The small flow policy, which is our own: it has no backbone, and learns on a CPU."""

from typing import TYPE_CHECKING, Any, ClassVar

from ....config.schema import Config
from ..folder import PolicyFolder

if TYPE_CHECKING:
    from ..base import RobotPolicy


class SmallFlowFolder(PolicyFolder):
    defaults: ClassVar[dict[str, Any]] = {
        "chunk_size": 8,
        "n_action_steps": 8,
        "num_steps": 4,
        "width": 256,
        "depth": 3,
        "channels": 16,
        "word_buckets": 0,
        "normalization_mapping": dict.fromkeys(("STATE", "ENV", "ACTION"), "MEAN_STD"),
    }
    steps_key = "num_steps"

    def build(self, config: Config) -> "RobotPolicy":
        from ..networks.small_flow import SmallFlow

        return SmallFlow(self, config)

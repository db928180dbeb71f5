"""The small flow policy, which is our own: it has no backbone, and learns on a CPU."""

from typing import TYPE_CHECKING, Any, ClassVar

from ....config.schema import Config
from ..folder import DecisionSize, PolicyFolder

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

    def decision_size(self, config: Config) -> DecisionSize:
        own, pixels = (
            self.settings,
            sum(rows * columns for rows, columns, _ in self.cameras.values()),
        )
        kept = 3 * own["depth"] * own["width"] + pixels * (3 + 2 * own["channels"])
        return DecisionSize(kept, kept, 8 * self.chunk * self.action_size)

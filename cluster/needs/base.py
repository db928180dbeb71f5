"""The planning side of the Kind seam. Like all planning, it is pure and needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ...config.schema import Config
from ...protocol.run.directory import Facts
from ...protocol.run.memory import MemoryPlan, Shortage
from ..plan.memory import Hardware
from ..plan.placement import Plan
from ..plan.verdict import Verdict


class JobNeeds(Protocol):
    """`check`, submission and a job's agents all plan through this."""

    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None: ...

    def plans(
        self,
        hardware: Hardware,
        shortages: Sequence[Shortage] = (),
        running: MemoryPlan | None = None,
    ) -> list[MemoryPlan]:
        """The plans that fit, fastest first, given the `shortages` that the run has met.

        With a plan that is `running`, its trainer stays as it is and only the workers are chosen.
        """

    def judge(
        self, hardware: Hardware | None, shortages: Sequence[Shortage] = (), is_new_run: bool = True
    ) -> Verdict:
        """Chooses a plan. Only a new run is advised to change what a resume cannot."""

    def report(self, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
        """The fields of `check --json` that concern memory."""

    def disk_bytes(self, data_bytes: int) -> tuple[int, int]:
        """What the run holds for sure at some time, and the most that it may hold at once."""

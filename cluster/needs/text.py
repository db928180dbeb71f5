"""The `JobNeeds` of a language model, which `cluster/plan` works out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...protocol.run.directory import Facts
from ...protocol.run.memory import MemoryPlan, Shortage
from ..plan.disk import least_disk_bytes, peak_disk_bytes
from ..plan.memory import Hardware, plans
from ..plan.placement import Plan
from ..plan.report import memory_report
from ..plan.verdict import Verdict, judge
from ..plan.workload import Workload


class TextNeeds:
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        self._work = Workload.read(config, facts, placement, model)

    def plans(
        self,
        hardware: Hardware,
        shortages: Sequence[Shortage] = (),
        running: MemoryPlan | None = None,
    ) -> list[MemoryPlan]:
        return plans(self._work, hardware, shortages, running)

    def judge(
        self, hardware: Hardware | None, shortages: Sequence[Shortage] = (), is_new_run: bool = True
    ) -> Verdict:
        return judge(self._work, hardware, shortages, is_new_run)

    def report(self, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
        return memory_report(self._work, hardware, verdict)

    def disk_bytes(self, data_bytes: int) -> tuple[int, int]:
        return least_disk_bytes(self._work, data_bytes), peak_disk_bytes(self._work, data_bytes)

"""A contender's timed stretches of steps, and the lines that describe them."""

import math
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import fmean, median

from contest import Result

from slurmrl.protocol.run.directory import Run

from .limit import Hardware, StepWork

PHASES = {"waiting for samples": "wait", "update": "update", "new weights": "publish"}
OUR_METRICS = ["mfu", "rollout_idle_share", "staleness_mean", "logprob_gap"]


@dataclass
class Timing:
    """A stretch runs from the end of one step to the end of a later one."""

    result: Result
    samples_per_step: int
    warm_up: int
    stretch_steps: int

    def _stretches(self) -> list[tuple[float, list[dict]]]:
        steps, size = self.result.steps, self.stretch_steps
        return [
            (steps[end - 1]["time"] - steps[end - size - 1]["time"], steps[end - size : end])
            for end in range(self.warm_up + size, len(steps) + 1, size)
        ]

    @property
    def sample_rates(self) -> list[float]:
        return [self.samples_per_step * len(rows) / seconds for seconds, rows in self._stretches()]

    @property
    def token_rates(self) -> list[float]:
        lengths = (fmean(row["completion_length"] for row in s) for _, s in self._stretches())
        return [rate * length for rate, length in zip(self.sample_rates, lengths, strict=True)]

    def describe(self, limit_tokens_per_second: float) -> str:
        stretches = self._stretches()
        rows = [row for _, rows in stretches for row in rows]
        step = sum(seconds for seconds, _ in stretches) / len(rows)
        phases = {n: fmean(r.get(f"{key}_seconds", 0) for r in rows) for n, key in PHASES.items()}
        phases["the rest"] = max(0, step - sum(phases.values()))
        return (
            f"{self.result.name}: {spread(self.sample_rates, '.2f')} samples/s, "
            f"{spread(self.token_rates, ',.0f')} tokens/s, "
            f"{median(self.token_rates) / limit_tokens_per_second:.0%} of the limit\n"
            f"    steps {self.warm_up + 1} to {self.warm_up + len(rows)}, "
            f"{self.stretch_steps} to a stretch; "
            f"mean length {fmean(row['completion_length'] for row in rows):.0f}\n"
            f"    {describe_phases(phases)}"
        )

    def compared_with(self, other: "Timing") -> str:
        samples = median(self.sample_rates) / median(other.sample_rates)
        tokens = median(self.token_rates) / median(other.token_rates)
        return (
            f"{self.result.name} has {samples:.2f} times the samples/s of {other.result.name}, "
            f"and {tokens:.2f} times the tokens/s"
        )


def steps_before_second_worker(run: Run, result: Result) -> int:
    """If a second worker joins slurmrl on the way, the steady state begins two steps later."""
    logs = run.attempt(1).logs
    for log in logs.glob("rollout-*.2.log"):
        joined = min(_logged(logs, log.name, "generated"), default=[math.inf])[0]
        return sum(row["time"] < joined for row in result.steps) + 2
    return 0


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def describe_phases(seconds: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {each:.2f}" for name, each in seconds.items())
    return f"{sum(seconds.values()):.2f} s a step: {parts}"


def describe_limit(work: StepWork, hardware: Hardware) -> str:
    seconds = work.seconds(hardware)
    return (
        f"The limit, at {hardware.bytes_per_second / 1e12:.2f} TB/s and "
        f"{hardware.flops / 1e12:.0f} TFLOP/s: {work.samples / seconds:.2f} samples/s, "
        f"{work.tokens / seconds:,.0f} tokens/s\n"
        f"    {describe_phases(work.phases(hardware))}\n"
        f"    {work.overlapped_seconds(hardware):.2f} s if bytes and FLOPs fully overlapped"
    )


def describe_our_run(run: Run, timing: Timing) -> str:
    """What only this slurmrl tells: its metrics, its memory plan and its weight sync."""
    result, attempt = timing.result, run.attempt(1)
    lines = [", ".join(f"{n} {result.median(n, timing.warm_up):.3f}" for n in OUR_METRICS)]
    if plan := attempt.record().memory:
        for role, part, metric, whose in [
            ("trainer", plan.trainer, "peak_memory_bytes", "its tensors"),
            ("worker", plan.worker, "rollout_gpu_memory_bytes", "the whole GPU"),
        ]:
            peak = max(row.get(metric) or 0 for row in result.steps)
            planned = f"{part.describe()}; {part.gpu_bytes / 2**30:.1f} GiB planned"
            lines.append(f"{role}: {planned}; {whose} peaked at {peak / 2**30:.1f}")
    logs = attempt.logs
    updated = {v: when for when, v in _logged(logs, "trainer", r"updated to version (\d+)")}
    served = _logged(logs, "rollout", r"serving 1-v(\d+) after a pause of (\S+) s")
    if served := [(when - updated[v], pause) for when, v, pause in served if v in updated]:
        delays, pauses = map(list, zip(*served, strict=True))
        lines.append(
            f"a version has {result.median('weights_bytes') / 1e6:.0f} MB, and is served "
            f"{spread(delays, '.2f')} s after its update, with a pause of {spread(pauses, '.3f')} s"
        )
    return "\n".join(f"    {line}" for line in lines)


def _logged(logs: Path, role: str, pattern: str) -> list[tuple]:
    """When the role logged the pattern, and its numbers. All processes share this host's clock."""
    text = "".join(path.read_text() for path in logs.glob(f"{role}*"))
    return [
        (datetime.fromisoformat(found[1]).timestamp(), *map(float, found.groups()[1:]))
        for found in re.finditer(rf"^(\S+ \S+) {pattern}", text, re.MULTILINE)
    ]

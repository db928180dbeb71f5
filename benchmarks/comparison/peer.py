"""What the benchmark tells a peer's script, and how the script answers.

It does not import slurmrl, because verl needs an older OmegaConf than we do.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class PeerJob:
    """What all contenders have in common, and this peer's own `settings`."""

    folder: str
    model: str
    data: str
    prompt_key: str
    rewards: list[tuple[str, float]]
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    max_staleness: int
    steps: int
    lr: float
    seed: int
    settings: dict

    @classmethod
    def from_command_line(cls) -> "PeerJob":
        return cls(**json.loads(sys.argv[1]))

    @property
    def log(self) -> Path:
        return Path(self.folder, "steps.jsonl")

    def rows(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.data).read_text().splitlines()]

    def record(self, step: int, reward: float, **metrics: float) -> None:
        """Log a step that has just ended. The metrics have the names that slurmrl gives them."""
        with self.log.open("a") as file:
            row = {"step": step, "time": time.time(), "reward": reward, **metrics}
            print(json.dumps(row), file=file)


def wait_for_turn() -> None:
    """Call this after the imports, which overlap another contender's start, and before the GPU."""
    if not sys.stdin.readline():
        sys.exit("The benchmark ended before this contender's turn.")

"""The episodes from one initial state, as they travel from a worker to the trainer.

`RobotGroup.to_outcome` and `RobotGroup.from_outcome` define the form that docs/protocol.md
describes. A worker gives arrays. For a large one, such as a camera's frame, the trainer gets a
`StoredArray`, which only the rank that trains on it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...config.schema.robot import SUCCESS
from ...models.images import Picture
from ...protocol.exchange.tickets import Outcome
from ..group import Failures, GroupScores, SampleScores

_LARGE_BYTES = 4096  # of one decision's array, from which on it stays on disk

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Decision:
    """One chunk of actions, with what the policy saw when it chose it."""

    observation: Arrays
    record: Arrays
    """What `RobotPolicy.score` needs to score it again."""
    logprobs: np.ndarray
    """The sampler's, of shape (chunk, actions)."""
    steps: int
    """How many of the chunk's steps were executed. Only these are trained on."""
    reward: float
    """The sum over those steps."""
    version: int


@dataclass(frozen=True)
class RobotEpisode:
    """An episode that ran to its end."""

    decisions: list[Decision]
    success: bool
    last_observation: Arrays | None = None
    """What followed the last decision, if a limit on its steps cut the episode off."""
    video: Picture | None = None
    """Only evaluations are filmed."""

    @property
    def truncated(self) -> bool:
        return self.last_observation is not None

    @property
    def reward(self) -> float:
        return float(sum(decision.reward for decision in self.decisions))

    @property
    def steps(self) -> int:
        return sum(decision.steps for decision in self.decisions)

    @property
    def scores(self) -> SampleScores:
        rewards: dict[str, float | None] = {SUCCESS: float(self.success)}
        return SampleScores(self.reward, rewards, {}, self.truncated, self.steps)

    @property
    def record(self) -> dict[str, Any]:
        """The fields that a file of samples has for it."""
        fields = {"completion": "", "reward": self.reward, "rewards": self.scores.rewards}
        marks = {"truncated": self.truncated, "images": self.video and [self.video.name]}
        return fields | {"steps": self.steps} | {name: v for name, v in marks.items() if v}


@dataclass(frozen=True)
class RobotGroup:
    """The episodes of the row at the index `row`, less those that a simulator lost."""

    row: int
    curves: list[str]
    instruction: str
    episodes: list[RobotEpisode]

    @property
    def scores(self) -> GroupScores:
        """All that an evaluation delivers, with the first video if there is any."""
        video = next((each.video for each in self.episodes if each.video), None)
        return GroupScores(self.row, self.curves, [each.scores for each in self.episodes], video)

    @property
    def is_flat(self) -> bool:
        return len({episode.reward for episode in self.episodes}) == 1

    def to_outcome(self, ticket: int, failures: Failures) -> Outcome:
        """A group without any episode is dropped."""
        info: dict[str, Any] = {"failures": vars(failures)}
        if not self.episodes:
            return Outcome(ticket, info=info, dropped=failures.error)
        decisions = [decision for episode in self.episodes for decision in episode.decisions]
        lasts = [each.last_observation for each in self.episodes if each.last_observation]
        info |= {"row": self.row, "curves": self.curves, "instruction": self.instruction}
        info["samples"] = [
            {"reward": e.reward, "success": bool(e.success), "truncated": e.truncated}
            | {"decisions": len(e.decisions)}
            for e in self.episodes
        ]
        outcome = Outcome(ticket, {}, info, min(decision.version for decision in decisions))
        _put(outcome, "observation", [each.observation for each in decisions] + lasts)
        _put(outcome, "record", [each.record for each in decisions])
        for name in ("logprobs", "steps", "reward", "version"):
            outcome.arrays[name] = np.array([getattr(each, name) for each in decisions])
        return outcome

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "RobotGroup":
        arrays, info = outcome.arrays, outcome.info
        observations, records = _take(outcome, "observation"), _take(outcome, "record")
        numbers = (arrays[name].tolist() for name in ("steps", "reward", "version"))
        decisions = list(map(Decision, observations, records, arrays["logprobs"], *numbers))
        lasts, episodes, start = iter(observations[len(decisions) :]), [], 0
        for fields in info["samples"]:
            own = decisions[start : (start := start + fields["decisions"])]
            last = next(lasts) if fields["truncated"] else None
            episodes.append(RobotEpisode(own, fields["success"], last))
        return cls(info["row"], info["curves"], info["instruction"], episodes)


def _put(outcome: Outcome, part: str, rows: Sequence[Arrays]) -> None:
    """Stack small arrays as `PART/NAME`, and leave each large one in bulk as `PART/NAME/ROW`."""
    for name, first in rows[0].items():
        column = [np.asarray(row[name]) for row in rows]
        if np.asarray(first).nbytes < _LARGE_BYTES:
            outcome.arrays[f"{part}/{name}"] = np.stack(column)
        else:
            outcome.bulk.update({f"{part}/{name}/{i}": array for i, array in enumerate(column)})


def _take(outcome: Outcome, part: str) -> list[Arrays]:
    rows: dict[int, Arrays] = {}
    for key, stacked in outcome.arrays.items():
        if key.startswith(f"{part}/"):
            for number, array in enumerate(stacked):
                rows.setdefault(number, {})[key.removeprefix(f"{part}/")] = array
    for key, stored in outcome.bulk.items():
        if key.startswith(f"{part}/"):
            name, _, place = key.removeprefix(f"{part}/").rpartition("/")
            rows.setdefault(int(place), {})[name] = stored
    return [rows[number] for number in range(len(rows))]

"""One prompt's scored completions, as they travel from a worker to the trainer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..models.images import Picture
from ..protocol.exchange.tickets import Outcome

_PER_TOKEN = {"token_ids": np.int32, "logprobs": np.float32, "versions": np.int32}
EXTRA = "extra/"
FLAT = "its completions all got the same reward"
DECLINED = "no_value"
"""Among the failures: every reward gave None, and none has an `on_failure`."""
TURN = "turn_ids"
"""Among an episode's extras: which of its turns each token is from."""


@dataclass(frozen=True)
class Strand:
    """One sequence of an episode, in which other tokens stand between the sampled ones."""

    inputs: np.ndarray
    """From the place of the prompt's last token on, and less its own last."""
    predictors: np.ndarray
    """The places in `inputs` that a sampled token follows."""


@dataclass(frozen=True)
class Sample:
    token_ids: np.ndarray
    """Only those that the model sampled."""
    logprobs: np.ndarray
    versions: np.ndarray
    text: str
    truncated: bool
    reward: float | None
    rewards: dict[str, float | None]
    details: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """More arrays with a row per token."""
    strands: list[Strand] = field(default_factory=list)
    episode: dict[str, Any] = field(default_factory=dict)
    """Its `turn_rewards`, `mistakes`, `conversation` and `side_conversations`."""

    @property
    def longest_turn(self) -> int:
        return int(np.bincount(self.extras[TURN]).max()) if self.episode else len(self.token_ids)


@dataclass(frozen=True)
class Failures:
    """Of one prompt's rewards, by name. `environment` and `DECLINED` count as rewards here."""

    counts: dict[str, int] = field(default_factory=dict)
    """For each that was called, the samples on which it failed."""
    errors: dict[str, str] = field(default_factory=dict)
    """For each that failed, one such sample and the cause."""

    @classmethod
    def of(cls, outcome: Outcome) -> "Failures":
        return cls(**outcome.info.get("failures", {}))


@dataclass(frozen=True)
class ToolUse:
    """How a tool's calls ended, leaving out those that it refused on purpose."""

    returned: int = 0
    raised: int = 0
    error: str = ""

    @classmethod
    def of(cls, outcome: Outcome) -> dict[str, "ToolUse"]:
        return {name: cls(**use) for name, use in outcome.info.get("tools", {}).items()}

    @classmethod
    def total(cls, many: Iterable[dict[str, "ToolUse"]]) -> dict[str, "ToolUse"]:
        total: dict[str, ToolUse] = {}
        for name, use in (item for uses in many for item in uses.items()):
            before = total.get(name, cls())
            counts = before.returned + use.returned, before.raised + use.raised
            total[name] = cls(*counts, use.error or before.error)
        return total


@dataclass(frozen=True)
class Group:
    row: int
    prompt_ids: np.ndarray
    samples: list[Sample]
    failures: Failures = field(default_factory=Failures)
    curves: list[str] = field(default_factory=list)
    """The parts of the data that the row is in."""
    pictures: list[Picture] = field(default_factory=list)
    """In the order by which negative ids number them."""
    tools: dict[str, ToolUse] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        return "\n".join(self.failures.errors.values()) or None

    @property
    def scored(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.reward is not None]

    @property
    def is_flat(self) -> bool:
        turns = [tuple(np.trim_zeros(s.episode.get("turn_rewards", []), "b")) for s in self.scored]
        return len({s.reward for s in self.scored}) == len(set(turns)) == 1

    def to_outcome(self, ticket: int) -> Outcome:
        tools = {name: vars(use) for name, use in self.tools.items()}
        info: dict[str, Any] = {"failures": vars(self.failures), "tools": tools}
        if not self.scored:
            return Outcome(ticket, info=info, dropped=self.error)
        arrays = {"prompt_ids": np.array(self.prompt_ids, np.int32)}
        for name, dtype in _PER_TOKEN.items():
            arrays[name] = np.concatenate([getattr(s, name) for s in self.samples]).astype(dtype)
        spoken = [sample for sample in self.samples if len(sample.token_ids)]
        for name in spoken[0].extras:
            arrays[EXTRA + name] = np.concatenate([s.extras[name] for s in spoken])
        arrays["ends"] = np.cumsum([len(sample.token_ids) for sample in self.samples])
        if parts := [
            part for s in spoken for strand in s.strands for part in vars(strand).values()
        ]:
            arrays["strands"] = np.concatenate(parts).astype(np.int32)
        for number, picture in enumerate(self.pictures):
            arrays[f"image/{number}"] = np.frombuffer(picture.content, np.uint8)
        samples = [
            {k: v for k, v in vars(s).items() if k not in (*_PER_TOKEN, "extras")}
            | {"strands": [[len(each.inputs), len(each.predictors)] for each in s.strands]}
            for s in self.samples
        ]
        info |= {"row": self.row, "curves": self.curves}
        info |= {"samples": samples, "pictures": len(self.pictures)}
        return Outcome(ticket, arrays, info, int(arrays["versions"].min()))

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Group":
        arrays, info = outcome.arrays, outcome.info
        ends = arrays["ends"].tolist()
        extras = {n.removeprefix(EXTRA): a for n, a in arrays.items() if n.startswith(EXTRA)}
        sizes = [size for each in info["samples"] for strand in each["strands"] for size in strand]
        parts = iter(np.split(arrays["strands"], np.cumsum(sizes)) if sizes else ())
        samples = [
            Sample(
                **{name: arrays[name][start:end] for name in _PER_TOKEN},
                **fields
                | {"strands": [Strand(next(parts), next(parts)) for _ in fields["strands"]]},
                extras={name: array[start:end] for name, array in extras.items()},
            )
            for start, end, fields in zip([0, *ends], ends, info["samples"], strict=False)
        ]
        pictures = [Picture(arrays[f"image/{n}"].tobytes()) for n in range(info["pictures"])]
        known = Failures.of(outcome), info["curves"], pictures, ToolUse.of(outcome)
        return cls(info["row"], arrays["prompt_ids"], samples, *known)

"""One prompt's scored completions, as they travel from a worker to the trainer.

`Group.to_outcome` and `Group.from_outcome` define the form that docs/protocol.md describes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ..models.images import Picture
from ..protocol.exchange.tickets import Outcome

_PER_TOKEN = {"token_ids": np.int32, "logprobs": np.float32, "versions": np.int32}
_JSON_FIELDS = ("text", "truncated", "reward", "rewards", "details")
EXTRA = "extra/"
"""In an outcome, the names of the arrays that hold `Sample.extras` begin with this."""
SIMULATOR = "simulator"
"""Among `Failures`, the name for a robot's episodes that were lost."""
FLAT = "its completions all got the same reward"
"""The reason for which `algorithm.replace_flat` drops a group."""
DECLINED = "no_value"
"""The name in `Failures` for samples where every reward gave None and none has an `on_failure`."""
TURN = "turn_ids"
"""The name in an episode's `Sample.extras` of the array that gives each token's turn."""
KEPT = "kept_ids"
"""Under top-p or top-k, the name in `Sample.extras` of the ids among which each token was sampled.
Rows are filled up with -1."""
EXPERTS = "experts"
"""Under router replay, the name in a plain completion's `Sample.extras` of the experts that the
sampler chose for the input before each token. An episode has them in its branches."""


class SampleStatus(Enum):
    """How a sample ended, which decides how it may be trained on."""

    FINISHED = auto()
    TRUNCATED = auto()
    """A limit on its tokens or turns cut it off. It has a reward all the same."""
    UNSCORED = auto()
    """It has no reward, so it is left out of the loss and of its group's baseline."""


@dataclass(frozen=True)
class Branch:
    """A token sequence that continues the prompt. In an episode, tokens that the model did not
    sample, such as a tool's output, stand between the sampled ones."""

    inputs: np.ndarray
    """The model's inputs: from the prompt's last position up to the last sampled token, which
    predicts nothing and is left out."""
    predictors: np.ndarray
    """The positions in `inputs` that a sampled token follows."""
    experts: np.ndarray | None = None
    """Under router replay, the sampler's experts, of shape (inputs, routers, choices)."""


@dataclass(frozen=True)
class EpisodeRecord:
    """What happened in a sample of several turns. The samples log has these fields too."""

    turn_rewards: list[float]
    mistakes: int = 0
    conversation: list[dict[str, Any]] = field(default_factory=list)
    side_conversations: list[list[dict[str, Any]]] = field(default_factory=list)
    """The conversations that an agent held apart from its last one."""
    cut_by: str | None = None
    """The config key of the last limit that it ran into."""


@dataclass(frozen=True)
class Sample:
    """One completion or episode. Its arrays have a row for each token that the model sampled."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    """The version of the weights that sampled each token."""
    text: str
    truncated: bool
    reward: float | None
    rewards: dict[str, float | None]
    """Each reward function's value, by its name."""
    details: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)
    """Empty where the tokens simply follow the prompt."""
    episode: EpisodeRecord | None = None

    @property
    def status(self) -> SampleStatus:
        if self.reward is None:
            return SampleStatus.UNSCORED
        return SampleStatus.TRUNCATED if self.truncated else SampleStatus.FINISHED

    @property
    def turn_rewards(self) -> list[float]:
        return self.episode.turn_rewards if self.episode else []

    @property
    def episode_fields(self) -> dict[str, Any]:
        """The episode as JSON, which is empty for a plain completion."""
        return vars(self.episode) if self.episode else {}

    @property
    def record(self) -> dict[str, Any]:
        """The fields that a file of samples has for it."""
        fields = {"completion": self.text, "reward": self.reward, "rewards": self.rewards}
        marks = {"details": self.details, "truncated": self.truncated}
        return fields | {name: v for name, v in marks.items() if v} | self.episode_fields

    @property
    def longest_turn(self) -> int:
        return int(np.bincount(self.extras[TURN]).max()) if self.episode else len(self.token_ids)


@dataclass(frozen=True)
class Failures:
    """How one prompt's rewards failed, by name. `environment` and `DECLINED` count as rewards."""

    counts: dict[str, int] = field(default_factory=dict)
    """For each reward that was called, the number of samples on which it failed."""
    errors: dict[str, str] = field(default_factory=dict)
    """For each reward that failed, one such sample and the cause."""

    @property
    def error(self) -> str | None:
        return "\n".join(self.errors.values()) or None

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
        """Add up the counts of each tool, and keep its last error."""
        total: dict[str, ToolUse] = {}
        for name, use in (item for uses in many for item in uses.items()):
            before = total.get(name, cls())
            counts = before.returned + use.returned, before.raised + use.raised
            total[name] = cls(*counts, use.error or before.error)
        return total


@dataclass(frozen=True)
class Group:
    """All samples of one prompt, which is the row of the data at the index `row`."""

    row: int
    prompt_ids: np.ndarray
    samples: list[Sample]
    failures: Failures = field(default_factory=Failures)
    curves: list[str] = field(default_factory=list)
    """The parts of the data that the row is in, each of which has a reward curve."""
    pictures: list[Picture] = field(default_factory=list)
    """Negative token ids refer to these by their index."""
    tools: dict[str, ToolUse] = field(default_factory=dict)
    set_key: str = ""
    """The row's, for `Config.for_set`."""
    prompt_experts: np.ndarray | None = None
    """Like `Branch.experts`, for the prompt less its last token."""

    @property
    def error(self) -> str | None:
        return self.failures.error

    @property
    def records(self) -> list[dict[str, Any]]:
        return [each.record | {"completion_length": len(each.token_ids)} for each in self.samples]

    @property
    def previews(self) -> list[Picture]:
        return []

    @property
    def scored(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.status is not SampleStatus.UNSCORED]

    @property
    def is_flat(self) -> bool:
        """Whether all samples got the same rewards, so that none has an advantage over another."""
        turns = [tuple(np.trim_zeros(sample.turn_rewards, "b")) for sample in self.scored]
        return len({sample.reward for sample in self.scored}) == len(set(turns)) == 1

    def to_outcome(self, ticket: int) -> Outcome:
        """Join the samples' arrays end to end. A group without any reward is dropped."""
        tools = {name: vars(use) for name, use in self.tools.items()}
        info: dict[str, Any] = {"failures": vars(self.failures), "tools": tools}
        if not self.scored:
            return Outcome(ticket, info=info, dropped=self.error)
        arrays = {"prompt_ids": np.array(self.prompt_ids, np.int32)}
        for name, dtype in _PER_TOKEN.items():
            arrays[name] = np.concatenate([getattr(s, name) for s in self.samples]).astype(dtype)
        with_tokens = [sample for sample in self.samples if len(sample.token_ids)]
        for name in with_tokens[0].extras:
            arrays[EXTRA + name] = np.concatenate([s.extras[name] for s in with_tokens])
        if (kept := arrays.pop(EXTRA + KEPT, None)) is not None:  # most nuclei are a few tokens
            arrays[KEPT], arrays["kept_counts"] = kept[kept >= 0], (kept >= 0).sum(1, np.int16)
        arrays["ends"] = np.cumsum([len(sample.token_ids) for sample in self.samples])
        branches = [branch for sample in with_tokens for branch in sample.branches]
        if parts := [part for branch in branches for part in (branch.inputs, branch.predictors)]:
            arrays["strands"] = np.concatenate(parts).astype(np.int32)
        if self.prompt_experts is not None:
            chosen = [self.prompt_experts, *(b.experts for b in branches if b.experts is not None)]
            arrays[EXPERTS] = np.concatenate(chosen)
        for number, picture in enumerate(self.pictures):
            arrays[f"image/{number}"] = np.frombuffer(picture.content, np.uint8)
        samples = [
            {name: getattr(sample, name) for name in _JSON_FIELDS}
            | {"strands": [[len(b.inputs), len(b.predictors)] for b in sample.branches]}
            | {"episode": sample.episode_fields}
            for sample in self.samples
        ]
        info |= {"row": self.row, "curves": self.curves, "set_key": self.set_key}
        info |= {"samples": samples, "pictures": len(self.pictures)}
        return Outcome(ticket, arrays, info, int(arrays["versions"].min()))

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Group":
        """The samples' arrays are views of the outcome's."""
        arrays, info = outcome.arrays, outcome.info
        ends = arrays["ends"].tolist()
        extras = {n.removeprefix(EXTRA): a for n, a in arrays.items() if n.startswith(EXTRA)}
        sizes = [size for fields in info["samples"] for pair in fields["strands"] for size in pair]
        parts = iter(np.split(arrays["strands"], np.cumsum(sizes)) if sizes else ())
        if KEPT in arrays:
            extras[KEPT] = _in_rows(arrays[KEPT], arrays["kept_counts"])
        experts: Iterator[np.ndarray | None] = repeat(None)
        if EXPERTS in arrays:
            lengths = [len(arrays["prompt_ids"]) - 1, *sizes[::2]]
            experts = iter(np.split(arrays[EXPERTS], np.cumsum(lengths)))
        prompt_experts = next(experts)
        samples = [
            Sample(
                **{name: arrays[name][start:end] for name in _PER_TOKEN},
                **{name: fields[name] for name in _JSON_FIELDS},
                extras={name: array[start:end] for name, array in extras.items()},
                branches=[
                    Branch(next(parts), next(parts), next(experts)) for _ in fields["strands"]
                ],
                episode=EpisodeRecord(**fields["episode"]) if fields["episode"] else None,
            )
            for start, end, fields in zip([0, *ends], ends, info["samples"], strict=False)
        ]
        pictures = [Picture(arrays[f"image/{n}"].tobytes()) for n in range(info["pictures"])]
        known = Failures.of(outcome), info["curves"], pictures, ToolUse.of(outcome)
        set_key = info.get("set_key", "")
        return cls(info["row"], arrays["prompt_ids"], samples, *known, set_key, prompt_experts)


class SampleScores(NamedTuple):
    """How a sample with a reward did. The fields are `Sample`'s, but for the count of `tokens`."""

    reward: float
    rewards: dict[str, float | None]
    details: dict[str, Any]
    truncated: bool
    tokens: int


class GroupScores(NamedTuple):
    """All that the trainer gets of an evaluation's group. It holds a whole evaluation at once, and
    the tokens of many long samples would take gigabytes."""

    row: int
    curves: list[str]
    scored: list[SampleScores]
    preview: Picture | None = None
    """Of the first sample, where that is pixels and the log is to keep it."""

    @staticmethod
    def outcome_of(group: Group, ticket: int) -> Outcome:
        scored = [
            SampleScores(s.reward or 0.0, s.rewards, s.details, s.truncated, len(s.token_ids))
            for s in group.scored
        ]
        return GroupScores(group.row, group.curves, scored).to_outcome(ticket, group.failures)

    def to_outcome(self, ticket: int, failures: Failures) -> Outcome:
        """A group without any reward is dropped."""
        info = self._asdict() | {"failures": vars(failures)}
        shown = self.preview
        del info["preview"]
        arrays = {"image/0": np.frombuffer(shown.content, np.uint8)} if shown else {}
        return Outcome(ticket, arrays, info, dropped=None if self.scored else failures.error)

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "GroupScores":
        info, shown = outcome.info, outcome.arrays.get("image/0")
        scored = [SampleScores(*each) for each in info["scored"]]
        preview = None if shown is None else Picture(shown.tobytes())
        return cls(info["row"], info["curves"], scored, preview)


def reward_spread(outcome: Outcome) -> float | None:
    """The standard deviation of a group's rewards, or None if fewer than two samples have one."""
    rewards = [s["reward"] for s in outcome.info.get("samples", ()) if s["reward"] is not None]
    return float(np.std(np.subtract(rewards, rewards[0]))) if len(rewards) > 1 else None


def _in_rows(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Lay values out in rows of the given lengths, which are filled up with -1."""
    rows = np.full((len(counts), counts.max(initial=1)), -1, values.dtype)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = values
    return rows

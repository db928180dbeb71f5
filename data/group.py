"""One prompt's scored completions, as they travel from a worker to the trainer."""

from dataclasses import dataclass

import numpy as np

from ..protocol.tickets import Outcome

_PER_TOKEN = {"token_ids": np.int32, "logprobs": np.float32, "versions": np.int32}


@dataclass(frozen=True)
class Sample:
    token_ids: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    text: str
    truncated: bool
    reward: float | None
    rewards: dict[str, float | None]


@dataclass(frozen=True)
class Group:
    row: int
    prompt_ids: np.ndarray
    samples: list[Sample]
    error: str | None = None
    """Why some samples have no reward."""

    @property
    def scored(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.reward is not None]

    def to_outcome(self, ticket: int) -> Outcome:
        if not self.scored:
            return Outcome(ticket, dropped=self.error)
        arrays = {"prompt_ids": np.array(self.prompt_ids, np.int32)}
        for name, dtype in _PER_TOKEN.items():
            arrays[name] = np.concatenate([getattr(s, name) for s in self.samples]).astype(dtype)
        arrays["ends"] = np.cumsum([len(sample.token_ids) for sample in self.samples])
        samples = [{k: v for k, v in vars(s).items() if k not in _PER_TOKEN} for s in self.samples]
        info = {"row": self.row, "samples": samples, "error": self.error}
        return Outcome(ticket, arrays, info, int(arrays["versions"].min()))

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Group":
        arrays, info = outcome.arrays, outcome.info
        ends = arrays["ends"].tolist()
        samples = [
            Sample(**{name: arrays[name][start:end] for name in _PER_TOKEN}, **fields)
            for start, end, fields in zip([0, *ends], ends, info["samples"], strict=False)
        ]
        return cls(info["row"], arrays["prompt_ids"], samples, info["error"])

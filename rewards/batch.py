"""What one call of a reward gets and returns, and the base class of the built-in rewards."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ..config.errors import BadInput
from ..data.store import Row
from ..models.chat.thoughts import final_reply
from ..runtime.user_code import as_reward, explain
from .outage import looks_like_outage

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

Medium = Literal["text", "images", "videos"]
"""What a policy generates."""
MADE_UP_COMPLETION = "1"
"""What a reward is tried on before any real completion has been scored."""
_MADE_UP_SHAPES = {"images": (64, 64, 3), "videos": (5, 64, 64, 3)}
_MOST_FIELDS, _LONGEST_FIELD_NAME = 256, 200


@dataclass(frozen=True)
class Batch:
    """The samples of one row, which a reward scores in one call: `texts`, or else `pixels`."""

    row: Row
    texts: list[str] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)
    step: int = 0
    conversations: list[list[dict[str, Any]]] | None = None
    """For episodes, all the messages of each. `texts` then holds their last replies."""
    starts: list[int] = field(default_factory=list)
    """The index of the model's first message in each conversation."""
    truncated: list[bool] = field(default_factory=list)
    """Whether a limit cut each text off. It may be empty if none was."""
    calls: list[list[dict[str, Any]]] = field(default_factory=list)
    """Each completion's `tool_calls`, if it is a single turn. It may be empty if none has any."""
    pixels: "np.ndarray | None" = None
    """RGB as uint8: images [sample, height, width, 3], or videos [sample, frame, height, width, 3].
    It is not copied, so it must stay as it is until the batch is scored."""

    def __post_init__(self) -> None:
        if (pixels := self.pixels) is None:
            return
        if pixels.dtype != "uint8" or pixels.ndim not in (4, 5) or pixels.shape[-1] != 3:
            raise ValueError(f"pixels must be uint8 RGB, not {pixels.dtype} {pixels.shape}")

    @classmethod
    def made_up(cls, row: Row, size: int, medium: Medium = "text") -> "Batch":
        """Return `size` samples that no policy made, to try a reward on. Pixels are noise."""
        if medium == "text":
            return cls(row, [MADE_UP_COMPLETION] * size, [row.token_ids[-1:]] * size)
        import numpy as np

        shape = (size, *_MADE_UP_SHAPES[medium])
        return cls(row, pixels=np.random.default_rng(0).integers(0, 256, shape, np.uint8))

    @property
    def size(self) -> int:
        return len(self.texts if self.pixels is None else self.pixels)

    @property
    def medium(self) -> Medium:
        if self.pixels is None:
            return "text"
        return "images" if self.pixels.ndim == 4 else "videos"

    def harmless(self) -> "Batch":
        """Return a batch like this one, but without the samples, which may be what fails."""
        if self.pixels is None:
            return replace(self, texts=[MADE_UP_COMPLETION] * self.size)
        return self.made_up(self.row, self.size, self.medium)

    def frames(self, place: int, most: int | None = None) -> "list[Image]":
        """Return a sample as PIL images: a video's frames, or the one image. With `most`, a longer
        video gives that many, each from the middle of an equal part."""
        from PIL.Image import fromarray

        assert self.pixels is not None
        frames = self.pixels[place].reshape(-1, *self.pixels.shape[-3:])
        count = min(most or len(frames), len(frames))
        return [fromarray(frames[(2 * i + 1) * len(frames) // (2 * count)]) for i in range(count)]


@dataclass
class Result:
    """What one reward made of a batch, with an entry in `values` for each completion."""

    values: list[float | None]
    """The rewards, with None where the reward does not apply, and NaN where it failed."""
    errors: dict[int, str] = field(default_factory=dict)
    """Why it failed, by the completion's index."""
    details: dict[str, list[Any]] = field(default_factory=dict)
    """What else the function reports on each completion."""
    is_outage: bool = False
    """Whether an error looks like that of a service that is down."""

    @classmethod
    def from_fields(cls, errors: dict[str, str], **fields: Any) -> "Result":
        """Rebuild it from JSON, whose keys are texts."""
        return cls(errors={int(place): why for place, why in errors.items()}, **fields)

    @classmethod
    def per_completion(cls, count: int, score: Callable[[int], Any]) -> "Result":
        """Call `score` with each index below `count`. An error costs only that completion."""
        result = cls([math.nan] * count)
        for index in range(count):
            try:
                result.put(index, score(index))
            except (Exception, SystemExit) as error:
                result.errors[index] = explain(error)
                result.is_outage |= looks_like_outage(error)
        return result

    def put(self, index: int, value: Any) -> None:
        """Record a completion's value: a number, None, or verl's dict with a `score`."""
        if isinstance(value, dict) and "score" in value:
            fields = {str(name): item for name, item in value.items() if name != "score"}
            check_fields(fields)
            for name, item in fields.items():
                self.details.setdefault(name, [None] * len(self.values))[index] = item
            value = value["score"]
        self.values[index] = as_reward(value)

    def split(self, batches: list[Batch]) -> list["Result"]:
        """Divide a result for these batches' samples, end to end, into one for each batch."""
        results = []
        for start, end in pairwise(accumulate((batch.size for batch in batches), initial=0)):
            errors = {at - start: why for at, why in self.errors.items() if start <= at < end}
            details = {name: column[start:end] for name, column in self.details.items()}
            is_outage = self.is_outage and bool(errors)
            results.append(Result(self.values[start:end], errors, details, is_outage))
        return results

    def check_weighted(self, weight: float) -> None:
        """Count a value as failed if it is too large once it is weighted."""
        for index, value in enumerate(self.values):
            if value and index not in self.errors:
                try:
                    as_reward(weight * value, f"with its weight of {weight:g}, it")
                except BadInput as error:
                    self.errors[index] = str(error)


def check_fields(names: Collection[str]) -> None:
    """Refuse what a reward reports beside a completion's score, if it would swamp the logs."""
    if len(names) > _MOST_FIELDS:
        raise BadInput(f"it reports more fields than the limit of {_MOST_FIELDS}")
    if len(name := max(names, key=len, default="")) > _LONGEST_FIELD_NAME:
        raise BadInput(
            f"it reports a field whose name is past the limit of {_LONGEST_FIELD_NAME} characters: "
            f"{name!r:.80}"
        )


class Builtin:
    """The base of the built-in rewards. Each is a dataclass whose fields are the config's `args`.

    The login node makes one to check rows, so slow setup belongs in `start`. A subclass implements
    `score`, or `__call__` to take the whole batch, and is listed in `builtin.BUILTINS`.
    """

    media: ClassVar[tuple[Medium, ...]] = ("text",)
    """What it can score."""
    needs_answer = False
    """Whether submission refuses a row without an answer."""
    dedicated_processes: ClassVar[int | None] = None
    """How many processes it gets to itself by default. With None, it shares the pool's."""

    def check_medium(self, medium: Medium) -> None:
        """Raise BadInput if it cannot score what the policy generates."""
        if medium not in self.media:
            raise BadInput(f"it scores {' or '.join(self.media)}, but the policy makes {medium}")

    def check_models(self, key: str) -> bool:
        """On the login node, find the models that the `args` at `key` name, without loading them.
        Returns whether it has any, and raises BadInput if one will not do."""
        return False

    def check(self, row: Row) -> str | None:
        """On the login node, raise BadInput if the row cannot be scored, or return a warning."""
        return None

    def reading(self, row: Row) -> str | None:
        """Say in words how the row's answer is understood, for `dispatch_job check` to show."""
        return None

    def start(self, deadline_seconds: float) -> None:
        """Set up, once, in the process that scores. A call may take `deadline_seconds`."""

    def extra_seconds(self, count: int) -> float:
        """Return the time that `count` completions may use up beyond the call's deadline."""
        return 0.0

    def together(self, batches: list[Batch]) -> list[Result]:
        """Score several rows' batches. A model overrides this, to take them in one pass."""
        return [self(batch) for batch in batches]

    def __call__(self, batch: Batch) -> Result:
        def score(place: int) -> float | None:
            has_ended = not (batch.truncated and batch.truncated[place])
            return self.score(batch.texts[place], batch.row, has_ended)

        return Result.per_completion(len(batch.texts), score)

    def score(self, text: str, row: Row, has_ended: bool = True) -> float | None:
        """Score one completion. `has_ended` is false if a limit cut it off, perhaps in the middle
        of a guess, so that only an answer marked as final should count."""
        raise NotImplementedError


def after_thinking(text: str, row: Row) -> str:
    """Return the text that follows the thought, which is empty if the thought never ends."""
    return final_reply(text, row.is_thinking)

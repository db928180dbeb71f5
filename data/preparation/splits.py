"""Which prepared rows are trained on and which are evaluated on, so that none is both."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

from ...config.errors import BadInput
from ...config.schema import Config
from ..columns import fold
from ..sets import DataSet
from ..store import Prompt, Row, Rows

if TYPE_CHECKING:
    from .earlier import EarlierData

HELD_OUT = "held_out"


def identity(row: Row) -> tuple[int, int]:
    """Return two hashes: of what the row asks, and of all its columns and images."""
    if row.hashes:
        return row.hashes[0], row.hashes[1]
    if row.sequences and row.answer is None:  # of format 1, which stored only the tokens
        tokens = _hash(str(row.sequences))
        return _hash(str(_plainest(row.prompt))) if row.prompt else tokens, tokens
    asked = row.prompt or row.answer[0]
    if not row.prompt and not isinstance(asked, str):  # a whole conversation, to learn from
        asked = asked[:-1]
    columns = {fold(name): value for name, value in row.columns.items() if value is not None}
    whole = json.dumps([columns, list(row.pictures or row.images)], sort_keys=True)
    return _hash(str(_plainest(asked))), _hash(whole)


def row_id(row: Row) -> str:
    """Name a row by its columns and images, whatever its place, its template or the model."""
    return f"{identity(row)[1]:016x}"


@dataclass
class StoredSet:
    """One data set's stored rows, and which of them leave its split.

    A place is a row's position among the stored rows of all data sets. This set's run from `first`
    on.
    """

    data_set: DataSet
    set_key: str
    first: int
    prompts: array = field(default_factory=lambda: array("Q"))
    wholes: array = field(default_factory=lambda: array("Q"))
    """The hashes of whole rows. With those in `prompts`, they are each row's `identity`."""
    lengths: Counter[int] = field(default_factory=Counter)
    """How many rows have each length in tokens."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were filtered, dropped, cut and so on, for the report and the warnings."""
    held_out: set[int] = field(default_factory=set)
    """The places of training rows that `data.eval_fraction` moves to the evaluation."""
    leaked: set[int] = field(default_factory=set)
    """The places of rows that are in neither split, because the evaluation has copies of them."""
    unwanted: set[int] = field(default_factory=set)
    """The places of rows that are in neither split, because of their pass rates."""
    kept_id: str | None = None
    """If the run has had this set, its id. It keeps its rows, on which its place depends."""

    @property
    def origin(self) -> str:
        """What messages call the data set."""
        return self.data_set.source.path or self.data_set.name

    def add(self, hashes: tuple[int, int], length: int) -> None:
        self.prompts.append(hashes[0])
        self.wholes.append(hashes[1])
        self.lengths[length] += 1

    def require_rows(self) -> None:
        if not self.lengths:
            lost = "".join(f"; {n:,} were {what}" for what, n in self.counts.items() if n)
            raise BadInput(f"{self.data_set.key}: {self.origin} has no rows{lost}")

    def hold_out(self, fraction: float, among: Sequence[int] = ()) -> None:
        """Hold out the rows with the lowest prompt hashes, so that copies of a prompt stay together
        and no seed changes the choice.

        Where all rows have the same prompt, their other columns tell them apart. `among` limits
        the choice to some places.
        """
        among, known = among or range(self.first, self.first + len(self.prompts)), self.held_out
        for hashes in (self.prompts, self.wholes):
            keys = [hashes[place - self.first] for place in among]
            highest = sorted(keys)[max(1, round(fraction * len(keys))) - 1]
            self.held_out = known | {
                p for p, key in zip(among, keys, strict=True) if key <= highest
            }
            if self.rows:
                return
        raise BadInput(f"data.eval_fraction leaves nothing of {self.origin}")

    def leave_out(self, prompts: set[int], wholes: set[int]) -> None:
        """Take the rows with these evaluated hashes out of training, unless they are most of the
        set.

        Then either the prompts do not tell the tasks apart, and whole rows are compared, or the
        user evaluates on the training set.
        """
        copies = self._copies(self.prompts, prompts) if prompts else None
        if copies is None or 2 * len(copies) > self.rows:
            self.counts["shared"] = len(copies or ())
            copies = self._copies(self.wholes, wholes)
        if 2 * len(copies) > self.rows or self.kept_id:
            self.counts["shared"] = max(self.counts["shared"], len(copies))
        else:
            self.leaked, self.counts["leaked"] = set(copies), len(copies)

    def _copies(self, hashes: array, evaluated: set[int]) -> array:
        return array("Q", (p for p in self.places() if hashes[p - self.first] in evaluated))

    def places(self) -> Iterator[int]:
        """Yield the places of the rows that stay in the data set's split."""
        stored = range(self.first, self.first + len(self.prompts))
        gone = self.held_out | self.leaked | self.unwanted
        return (place for place in stored if place not in gone)

    def evaluated(self, hashes: array) -> Iterator[int]:
        """Yield those of `hashes`, which is `prompts` or `wholes`, whose rows are evaluated on."""
        if self.data_set.split == "eval":
            return iter(hashes)
        return (hashes[place - self.first] for place in self.held_out)

    @property
    def rows(self) -> int:
        """The number of rows that stay in the data set's split."""
        return len(self.prompts) - len(self.held_out) - len(self.leaked) - len(self.unwanted)

    def report(self) -> dict[str, Any]:
        """Return the counts and prompt lengths that `check` shows."""
        lengths = sorted(self.lengths.elements())
        marks = {"median": 0.5, "p95": 0.95, "max": 1}
        wholes = array("Q", (self.wholes[place - self.first] for place in self.places()))
        return {
            "id": self.kept_id or xxhash.xxh3_64_hexdigest(wholes),
            "name": self.data_set.name,
            "split": self.data_set.split,
            "rows": self.rows,
            "held_out": len(self.held_out),
            **{name: self.counts[name] for name in ("filtered", "dropped", "cut", "out_of_bounds")},
            "prompt_tokens": {k: lengths[round(q * (len(lengths) - 1))] for k, q in marks.items()},
        }


def divide(
    config: Config, parts: list[StoredSet], of_run: Rows | None, earlier: "EarlierData | None"
) -> None:
    """Hold out rows for evaluation, and take the copies of evaluated rows out of training.

    For a later evaluation of a run, `of_run` has the rows that the run itself evaluated on.
    """
    train = [part for part in parts if part.data_set.split == "train"]
    if of_run is not None:
        return _hold_out_again(train, of_run)
    for part in train if config.data.eval_fraction else ():
        if not earlier:
            part.hold_out(config.data.eval_fraction)
        elif not part.kept_id:
            earlier.hold_out(part, config.data.eval_fraction)
    prompts = {key for part in parts for key in part.evaluated(part.prompts)}
    wholes = {key for part in parts for key in part.evaluated(part.wholes)}
    for part in train if wholes else ():
        # The user's code may make any task of the other columns.
        environment = config.for_set(part.set_key).environment
        part.leave_out(set() if environment.fn or environment.has_agent else prompts, wholes)


def _hold_out_again(train: list[StoredSet], of_run: Rows) -> None:
    """Hold out the rows that the run did. With another template, hashes would pick others."""
    if not train:
        return
    count = dict(of_run.summary.eval_sets).get(HELD_OUT, 0)
    held = {identity(of_run[index])[1] for index in range(len(of_run) - count, len(of_run))}
    for part in train:
        part.held_out = {p for p, key in enumerate(part.wholes, part.first) if key in held}
    if not any(part.held_out for part in train):
        raise BadInput(
            "data.train no longer gives the rows that the run held out, and it has trained on the "
            "others. Keep its transform and its files, or name other prompts: data.eval=FILE"
        )


def _plainest(prompt: Prompt) -> Prompt:
    """Reduce a lone user turn to its text, since they are the same prompt."""
    if isinstance(prompt, str) or len(prompt) != 1 or prompt[0]["role"] != "user":
        return prompt
    return prompt[0]["content"]


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())

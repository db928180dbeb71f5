"""The data that a run has had so far, for a resume or a fork that changes it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...config.errors import BadInput
from ...config.schema import Config, Environment, Source
from ..store import Row, Rows, Summary
from .own_rows import sets_by_key
from .splits import StoredSet, identity


class FrozenSet(NamedTuple):
    """One data set among a folder's prepared rows."""

    folder: Path
    key: str
    recipe: Source
    """Its settings, as far as they decide its rows."""
    limit: tuple[int | None, str]
    """`data.max_prompt_tokens` and `data.overlong` at that time."""
    report: dict[str, Any]
    own: range
    """Its rows in its own split."""
    held_out: range
    """Its rows that `data.eval_fraction` has moved to the evaluation."""

    def rows(self, with_pictures: bool = False) -> Iterator[tuple[Row, bool]]:
        """Yield each row as it is stored, and whether it is held out."""
        parts = ((self.report["split"], self.own, False), ("eval", self.held_out, True))
        for split, indices, is_held_out in parts:
            rows = Rows(self.folder, split)
            for row in map(rows.as_stored, indices):
                if with_pictures:
                    row.pictures = dict(zip(row.images, rows.pictures(row), strict=True))
                yield row, is_held_out

    def next_number(self) -> int:
        """A number above those of all its rows."""
        parts = ((self.report["split"], self.own), ("eval", self.held_out))
        return max(Rows(self.folder, split)[r[-1]].number + 1 for split, r in parts if r)

    def suits(self, config: Config) -> bool:
        """Whether the config's limit on a prompt's length would give the same rows."""
        most, report = config.data.max_prompt_tokens, self.report
        all_fit = most is None or report["prompt_tokens"]["max"] <= most
        is_whole = not (report["dropped"] or report["cut"])
        return self.limit == (most, config.data.overlong) or (all_fit and is_whole)


def frozen_sets(config: Config, folder: Path) -> list[FrozenSet]:
    """The data sets of a folder that was prepared for `config`."""
    reports = Summary.read(folder).reports()
    limit = config.data.max_prompt_tokens, config.data.overlong
    firsts, found = {"train": 0, "eval": 0}, []
    held = sum(report["rows"] for report in reports if report["split"] == "eval")
    for (key, recipe), report in zip(recipes(config).items(), reports, strict=True):
        own = range(first := firsts[report["split"]], first + report["rows"])
        held_out = range(held, held + report["held_out"])
        firsts[report["split"]], held = own.stop, held_out.stop
        found.append(FrozenSet(folder, key, recipe, limit, report, own, held_out))
    return found


def recipes(config: Config) -> dict[str, Source]:
    """Each data set's settings with those that it inherits, less all that leave its rows alone."""
    return {
        key: replace(
            each.source,
            name=None if each.source.path else each.name,  # which says whose rows they are
            weight=None,
            weight_at={},
            transform=each.transform,
            prompt_key=each.prompt_key,
            answer_key=each.answer_key,
            prompt_template=each.template,
            max_new_tokens=None,
            environment=Environment(fn="any" if config.for_set(key).environment.is_on else None),
        )
        for key, each in sets_by_key(config, accepts_images=False).items()
    }


@dataclass
class EarlierData:
    """All sets that a run has had, and which of them a config keeps."""

    sets: list[FrozenSet]
    """The newest come first."""
    kept: dict[str, FrozenSet]
    """By their key in the config. Their rows are copied, so their sources are not needed."""

    @classmethod
    def for_config(cls, config: Config, sets: list[FrozenSet], refresh: bool) -> "EarlierData":
        """With `refresh`, no set is kept."""
        kept = {}
        for key, recipe in () if refresh else recipes(config).items():
            of_split = (each for each in sets if key.startswith(f"data.{each.report['split']}."))
            if same := [each for each in of_split if each.recipe == recipe and each.suits(config)]:
                kept[key] = same[0]
        return cls(sets, kept)

    def hold_out(self, part: StoredSet, fraction: float) -> None:
        """Hold out the rows of a new set that the run has held out, none that it may have trained
        on, and `fraction` of the others."""
        held, trained = self._hashes
        unknown, hashes = [], zip(part.prompts, part.wholes, strict=True)
        for place, (prompt, whole) in enumerate(hashes, part.first):
            # A prompt that is on both sides does not tell the tasks apart.
            if whole in held or (prompt in held and prompt not in trained):
                part.held_out.add(place)
            elif whole not in trained and (prompt in held or prompt not in trained):
                unknown.append(place)
        if len(unknown) == len(part.prompts):
            self._refuse_if_disguised(part)
        if not part.rows:
            raise BadInput(f"{part.origin} has only rows that the run holds out")
        if round(fraction * len(unknown)) or len(unknown) == len(part.prompts):
            part.hold_out(fraction, among=unknown)

    def _refuse_if_disguised(self, part: StoredSet) -> None:
        def origin(source: Source) -> object:
            return source.path or source.name, source.subset, source.split

        for each in self.sets:
            if each.held_out and origin(each.recipe) == origin(part.data_set.source):
                raise BadInput(
                    f"{part.data_set.key}: the run holds out rows of {part.origin}, and cannot "
                    "tell which they are now that all prompts and columns differ. Change the "
                    "prompts with prompt_template, or give other rows a file of another name."
                )

    @cached_property
    def _hashes(self) -> tuple[set[int], set[int]]:
        """Those of the rows that were held out, and of those that were in training."""
        held, trained = set[int](), set[int]()
        in_training = [each for each in self.sets if each.report["split"] == "train"]
        for each in in_training:
            for row, is_held_out in each.rows():
                (held if is_held_out else trained).update(identity(row))
        return held, trained

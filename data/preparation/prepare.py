"""Checking, tokenizing and storing every row, once, on the login node."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ...config.errors import BadInput
from ...config.limits import COLUMNS
from ...config.schema import Config
from ...models import files as model_files
from ...models.checks import (
    check_context,
    check_method_fits,
    check_teachers,
    episode_limit,
    longest_sequence,
    may_show_images,
    settle_images,
)
from ...models.families import NO_VISION, family_of, shows_images
from ...models.images import image_names
from ...models.tensors.headers import describe_weights
from ...protocol.run.directory import Facts
from .. import sequences
from ..conversations import Conversations
from ..prompts import Encoder
from ..sets import DataSet
from ..store import Row, Rows, Summary, Writer
from .earlier import EarlierData, FrozenSet
from .left_out import check_selections
from .lengths import Lengths
from .own_rows import EnvironmentHooks, sets_by_key
from .pass_rates import filter_by_pass_rate, read_pass_rates
from .prompt_check import PromptCheck
from .splits import HELD_OUT, StoredSet, divide, identity

if TYPE_CHECKING:  # numpy would slow every --dry-run
    from ...models.vision import Vision

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 20
_FIRST_ROWS = 200
_MOST_CURVES = 64


class RowCheck(Protocol):
    """What the caller requires of the rows, such as that its rewards can score them."""

    def check(self, row: Row, where: str, why_no_answer: Callable[[Row], str]) -> None:
        """Raise BadInput if the row, which `where` locates, cannot be used."""

    def check_all_used(self) -> None:
        """After the last row, raise BadInput if the config names a source that no row has."""

    def warnings(self) -> list[str]:
        """Return what is doubtful about the rows so far."""


def check_first_rows(config: Config, make_check: Callable[[Config], RowCheck]) -> None:
    """Check the first rows of each local data set, without the tokenizer or user's code."""
    row_check, model = make_check(config), Path(config.model.path)
    # Without the hub, we cannot tell whether the model takes images, so they are not checked.
    takes_images = may_show_images(config, model) if model.is_absolute() else None
    sets = sets_by_key(config, bool(takes_images))
    check_selections([*sets.values()])
    for key, data_set in sets.items():
        if data_set.source.pass_rates:
            next(read_pass_rates(data_set), None)
        if not os.path.isabs(data_set.source.path):
            continue
        data_set.skips_images = takes_images is None
        first_rows = islice(_checked(key, data_set, row_check), _FIRST_ROWS)
        if not data_set.transform and not sum(1 for _ in first_rows):
            raise BadInput(f"{data_set.key}: {data_set.source.path} has no rows")


def prepare(
    config: Config,
    model: Path,
    target: Path,
    make_check: Callable[[Config], RowCheck],
    of_run: Path | None = None,
    hooks: EnvironmentHooks | None = None,
    earlier: EarlierData | None = None,
) -> tuple[Any, Facts, Config]:
    """Check and tokenize all rows, and write them into `target`.

    Returns the tokenizer, the facts about the model and the data that a run keeps, and the config
    with the lengths that follow from the model. `make_check` is given the config once it has a
    first `rollout.max_new_tokens`. For a later evaluation of a run, `of_run` is the folder with the
    run's prepared rows. For a resume or a fork, `earlier` is the data that the run has had.
    """
    _, model_config = loaded = model_files.load_tokenizer_and_config(model)
    describe_weights(model, images=True)  # to refuse bad files before any row is read
    check_method_fits(config, model, model_config)
    tokenizer, facts, config = prepare_rows(
        config, model, loaded, target, make_check, of_run, hooks, earlier
    )
    weights = describe_weights(model, shows_images(config, model))
    facts = replace(
        facts,
        parameters=weights.parameters,
        stored_dtype=weights.dtype,
        unloaded_parameters=weights.unloaded_parameters,
        model_bytes=weights.file_bytes,
    )
    check_context(config, facts)  # an evaluation's own lengths have no say in which rows stay
    teachers = check_teachers(config, tokenizer, model_config, longest_sequence(config, facts))
    return tokenizer, replace(facts, teacher_parameters=teachers), config


def prepare_rows(
    config: Config,
    model: Path,
    loaded: tuple[Any, Any],
    target: Path,
    make_check: Callable[[Config], RowCheck],
    of_run: Path | None = None,
    hooks: EnvironmentHooks | None = None,
    earlier: EarlierData | None = None,
    most_rows: int | None = None,
) -> tuple[Any, Facts, Config]:
    """The part of `prepare` that needs no weights, and so leaves them out of the facts.

    `loaded` is the model's tokenizer and config. With `most_rows`, each data set is read only until
    it has given that many.
    """
    from ...models.vision import load_vision

    tokenizer, model_config = loaded
    context = getattr(model_config, "max_position_embeddings", None)
    stops = model_files.stop_token_ids(model, tokenizer, model_config)
    vision = load_vision(model, config.data)
    tokenizer = vision.tokenizer if vision else tokenizer
    encoder = Encoder(tokenizer, config.data, vision.family if vision else None)
    lengths = None if of_run or earlier else Lengths(config, encoder, context)
    config = lengths.config if lengths else config
    if config.environments and not encoder.has_template:
        raise BadInput("an environment needs a model with a chat template")
    method, is_offline = config.algorithm.name, config.algorithm.is_offline
    sets = sets_by_key(config, may_show_images(config, model), hooks)
    if of_run and not config.data.eval_fraction:  # else the held-out rows are among the others
        sets = {key: data_set for key, data_set in sets.items() if data_set.split == "eval"}
    row_check, budgets = (
        make_check(config),
        {key: _token_limit(config, key, context) for key in sets},
    )
    conversations = None
    if is_offline:
        cuts, budget = config.data.overlong == "cut", next(iter(budgets.values()))
        conversations = Conversations(encoder, tokenizer, stops, method, budget[0], cuts)
    writer = Writer(target)
    preparation = _Preparation(config, encoder, vision, conversations, writer, row_check, hooks)
    kept = earlier.kept if earlier else {}
    read = [each for key, each in sets.items() if key not in kept]
    warnings = check_selections([each for each in read if each.split == "eval" or not of_run])
    for key, frozen in kept.items():  # their rows keep their numbers, and new rows get others
        split = sets[key].split
        preparation.rows_read[split] = max(preparation.rows_read[split], frozen.next_number())
    with writer.file:
        parts = [
            preparation.copy(key, data_set, kept[key])
            if key in kept
            else preparation.add(key, data_set, budgets[key], most_rows)
            for key, data_set in sets.items()
        ]
    if not most_rows:  # or the other rows may have what these lack
        preparation.check_media_keys()
        if not of_run:
            row_check.check_all_used()
    divide(config, parts, Rows(of_run, "eval") if of_run else None, earlier)
    if earlier and config.data.eval_fraction and not any(part.held_out for part in parts):
        warnings.append("no row is held out any more, since the run may have trained on them all")
    for part in () if of_run else parts:  # after `divide`, so that the same rows are held out
        if part.data_set.source.pass_rates and not part.kept_id:
            filter_by_pass_rate(part)
    rows = _write_splits(parts, preparation, target, warnings)
    longest = {part.set_key: max(part.lengths) for part in parts}
    if lengths:
        config = lengths.settle(max(longest.values()), longest)
        config = settle_images(config, model, preparation.has_images)
    for key in longest:  # the prompt of an episode's last turn
        if limit := episode_limit(view := config.for_set(key), context):
            longest[key] = limit - view.rollout.max_new_tokens
    facts = Facts(
        config.model.path,
        0,
        "",
        stops,
        context,
        max(longest.values()),
        rows,
        mixers=[asdict(mixer) for mixer in family_of(model_config).mixers],
        longest_prompts=longest if len(config.data.sources) > 1 else {},
    )
    return tokenizer, facts, config


def _token_limit(config: Config, key: str, context: int | None) -> tuple[int | None, str]:
    """Return the most tokens that a row of the data set at `key` may have, and the words that
    explain it in a message."""
    view, limit = config.for_set(key), config.data.max_prompt_tokens
    try:
        context = episode_limit(view, context) or context
    except BadInput as error:
        raise BadInput(config.in_terms_of(key, str(error))) from None
    new = 0 if config.algorithm.is_offline else view.rollout.max_new_tokens
    if not context or (limit is not None and limit <= context - new):
        return limit, f"exceed data.max_prompt_tokens={limit}"
    whose = "an episode's" if view.environment.is_on else "the model's"
    why = f"exceed {whose} {context} positions"
    why = f"and {config.length_key(key)}={new} {why}" if new else why
    if context - new < 1:
        raise BadInput(f"any prompt {why}")
    return context - new, why


@dataclass
class _Preparation:
    """Tokenizes and stores the rows of one data set after another, and tallies what it saw."""

    config: Config
    encoder: Encoder
    vision: "Vision | None"
    conversations: Conversations | None
    """For an offline method, what tokenizes replies with their prompts. Otherwise it is None."""
    writer: Writer
    row_check: RowCheck
    hooks: EnvironmentHooks | None
    limit: int | None = None
    why: str = ""
    """With `limit`, what `_token_limit` gave for the data set that is being added."""
    has_images: bool = False
    columns: dict[str, None] = field(default_factory=dict)
    rows_read: Counter[str] = field(default_factory=Counter)
    sources: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def add(
        self, key: str, data_set: DataSet, budget: tuple[int | None, str], most_rows: int | None
    ) -> StoredSet:
        """Read, check and store one data set. Rows are tokenized in batches, which is faster."""
        part, batch, size = StoredSet(data_set, key, len(self.writer)), [], 0
        view, (self.limit, self.why) = self.config.for_set(key), budget
        data_set.sample_video = self.vision.sample if self.vision else None
        prompt_check = PromptCheck(view, data_set, self.encoder)
        for where, row in _checked(key, data_set, self.row_check, self.hooks):
            self.rows_read[data_set.split] += 1
            if row is None:
                part.counts["filtered"] += 1
                continue
            row.number = self.rows_read[data_set.split] - 1
            if view.environment.is_on:  # it offers the tools itself, and has the column
                row.template_args.pop("tools", None)
            prompt_check.add(where, row)
            turns = [row.prompt, *(row.answer if self.conversations else ())]
            if not data_set.accepts_images and any(map(image_names, turns)):
                raise BadInput(f"{where}: {NO_VISION}")
            try:
                if self.conversations:
                    row.sequences = self.conversations.sequences(row, self.vision)
                text = "" if self.conversations else self.encoder_of(row).render(row.prompt)
                batch.append((where, row, text))
            except Exception as error:  # a chat template can raise anything
                raise BadInput(f"{where}: cannot use this prompt: {error}") from None
            size += len(text) + len(str(row.columns))
            size += sum(len(picture.content) for picture in row.pictures.values())
            may_suffice = len(part.prompts) + len(batch) == most_rows
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS or may_suffice:
                self.store(part, batch)
                batch, size = [], 0
            if len(part.prompts) == most_rows:
                break
        self.store(part, batch)
        if not part.lengths:
            lost = "".join(f"; {n:,} were {what}" for what, n in part.counts.items() if n)
            raise BadInput(f"{data_set.key}: {part.origin} has no rows{lost}")
        self.warnings += prompt_check.conclude()
        return part

    def copy(self, key: str, data_set: DataSet, frozen: FrozenSet) -> StoredSet:
        """Store a data set that the run has prepared before."""
        part = StoredSet(data_set, key, len(self.writer), kept_id=frozen.report["id"])
        for row, is_held_out in frozen.rows(with_pictures=True):
            row.data_set, row.set_key = data_set.name, key
            where = f"row {row.number} of {data_set.name}"
            self.row_check.check(row, where, lambda _: "it has no answer")
            if is_held_out:
                part.held_out.add(len(self.writer))
            part.add(
                identity(row), max(map(sequences.length, row.sequences), default=len(row.token_ids))
            )
            self.write(where, row)
        part.counts.update({what: frozen.report[what] for what in ("filtered", "dropped", "cut")})
        return part

    def check_media_keys(self) -> None:
        data = self.config.data
        if data.image_key and not self.has_images:
            raise BadInput(f"data.image_key: no row has an image in {data.image_key!r}")
        if data.video_key and not self.has_images:
            raise BadInput(f"data.video_key: no row has a video in {data.video_key!r}")

    def encoder_of(self, row: Row) -> Encoder:
        return self.encoder.with_defaults(row.system, row.template_args)

    def store(self, part: StoredSet, batch: list[tuple[str, Row, str]]) -> None:
        """Tokenize and store a batch. Each entry has a row's place, the row and its rendered
        prompt."""
        if self.conversations:
            for where, row, _ in batch:
                self.store_example(part, where, row)
            return
        prompts, texts = [row.prompt for _, row, _ in batch], [text for _, _, text in batch]
        encoded = self.encoder.encode(prompts, texts, self.limit)
        for (where, row, text), ids in zip(batch, encoded, strict=True):
            if self.vision and ids:
                shown = [row.pictures[name] for name in image_names(row.prompt)]
                try:
                    ids = self.vision.expand(ids, shown, row.pictures)
                except BadInput as error:
                    raise BadInput(f"{where}: {error}") from None
            if self.limit and (ids is None or len(ids) > self.limit):
                if self.config.data.overlong == "drop":
                    part.counts["dropped"] += 1
                    continue
                row.prompt, ids = self.cut(where, row, ids, self.limit)
                part.counts["cut"] += 1
            if not ids:
                raise BadInput(f"{where}: the prompt has no tokens. Is the tokenizer complete?")
            row.token_ids, row.is_thinking = ids, self.encoder.ends_in_thought(row.prompt, text)
            part.add(identity(row), len(ids))
            self.write(where, row)

    def store_example(self, part: StoredSet, where: str, row: Row) -> None:
        """Store a row of an offline method, whose `sequences` are tokenized already."""
        length = max(map(sequences.length, row.sequences))
        is_ranking = self.config.algorithm.name == "reward_model"
        if is_ranking and self.conversations and self.encoder.has_template:
            is_bare = self.conversations.is_bare(row.prompt, row.answer[0])
            if is_bare or row.system or row.template_args:
                part.counts["unlike"] += 1
        if self.limit and length > self.limit:
            if (overlong := self.config.data.overlong) == "refuse":
                advice = "Set data.overlong to drop or cut."
                raise BadInput(f"{where}: its {length} or more tokens {self.why}. {advice}")
            kept = sequences.cut(row.sequences, self.limit, is_ranking)
            needed = 1 if self.config.algorithm.name == "sft" else 2
            if overlong == "drop" or (is_ranking and kept[0] == kept[1]) or len(kept) < needed:
                part.counts["dropped"] += 1
                return
            row.sequences, length = kept, self.limit
            part.counts["cut"] += 1
        row.hashes = [*identity(row)]
        part.add(identity(row), length)
        row.answer, row.columns, row.template_args = None, {}, {}  # the tokens have it all
        self.write(where, row)

    def write(self, where: str, row: Row) -> None:
        self.columns |= dict.fromkeys(row.columns)
        if len(self.columns) > COLUMNS:
            raise BadInput(f"{where}: the rows have more than {COLUMNS:,} different columns")
        if row.columns.get("data_source") and len(self.sources) <= _MOST_CURVES:
            self.sources.add(row.data_source)
        self.has_images |= bool(row.pictures)
        self.writer.add(row)

    def cut(self, where: str, row: Row, ids: list[int] | None, limit: int) -> tuple[Any, list[int]]:
        """Return the shortened prompt and its tokens, or raise BadInput if it may or can not be
        cut."""
        if self.config.data.overlong == "refuse":
            advice = "Set data.overlong to drop or cut."
        elif shorter := self.encoder_of(row).cut(row.prompt, limit):
            return shorter
        else:
            advice = "Cutting its longest message is not enough."
            advice = "A prompt with images cannot be cut." if row.pictures else advice
        count = f"{len(ids)} " if ids else ""
        raise BadInput(f"{where}: the prompt's {count}tokens {self.why}. {advice}")


def _checked(
    key: str, data_set: DataSet, row_check: RowCheck, hooks: EnvironmentHooks | None = None
) -> Iterator[tuple[str, Row | None]]:
    for where, row in data_set.rows():
        if row is not None:
            row.set_key = key
            row_check.check(row, where, data_set.why_no_answer)
            try:
                if hooks:
                    hooks.check(row)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
        yield where, row


def _write_splits(
    parts: list[StoredSet], preparation: _Preparation, target: Path, warnings: list[str]
) -> dict[str, int]:
    """Write the splits' indexes and the summary, and return the number of rows in each split."""
    train = [part for part in parts if part.data_set.split == "train"]
    evals = parts[len(train) :]
    sets = [(part.data_set.name, part.rows) for part in evals]
    if held_out := sum(len(part.held_out) for part in train):
        sets.append((HELD_OUT, held_out))
    preparation.writer.write_split("train", chain(*(part.places() for part in train)))
    held = [*(part.places() for part in evals), *(sorted(part.held_out) for part in train)]
    preparation.writer.write_split("eval", chain(*held))
    rows = {"train": sum(part.rows for part in train), "eval": sum(count for _, count in sets)}
    notes = {
        "dropped": "are dropped as too long",
        "cut": "are cut as too long",
        "unlike": "are not in the plain chat template, which the reward_model reward will use",
        "leaked": "are also evaluated on, and so are left out of training",
        "unrated": "are not in its file of pass rates, and so are left out of training",
        "shared": "are both trained and evaluated on",
    }
    counted = [
        f"{part.counts[what]:,} prompts of {part.origin} {note}"
        for part in parts
        for what, note in notes.items()
        if part.counts[what]
    ]
    Summary(
        list(preparation.columns),
        sets,
        sorted(preparation.sources) if 1 < len(preparation.sources) <= _MOST_CURVES else [],
        [part.report() for part in parts],
        warnings + counted + preparation.warnings + preparation.row_check.warnings(),
    ).write(target)
    return {split: count for split, count in rows.items() if count}

"""Checking, tokenizing and storing every row, once, on the login node."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config.errors import BadInput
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
from ..store import Row
from .earlier import EarlierData
from .lengths import Lengths
from .own_rows import EnvironmentHooks, sets_by_key
from .prompt_check import PromptCheck
from .splits import StoredSet, identity
from .storing import Preparation, RowCheck, check_first_of, evaluated_sets

if TYPE_CHECKING:  # numpy would slow every --dry-run
    from ...models.vision import Vision

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 20


def check_first_rows(config: Config, make_check: Callable[[Config], RowCheck]) -> None:
    """Check the first rows of each local data set, without the tokenizer or user's code."""
    row_check, model = make_check(config), Path(config.model.path)
    # Without the hub, we cannot tell whether the model takes images, so they are not checked.
    takes_images = may_show_images(config, model) if model.is_absolute() else None
    sets = sets_by_key(config, bool(takes_images))
    for data_set in sets.values():
        data_set.skips_images = takes_images is None
    check_first_of(sets, row_check)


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
    sets = evaluated_sets(config, sets) if of_run else sets
    row_check, budgets = (
        make_check(config),
        {key: _token_limit(config, key, context) for key in sets},
    )
    conversations = None
    if is_offline:
        cuts, budget = config.data.overlong == "cut", next(iter(budgets.values()))
        conversations = Conversations(encoder, tokenizer, stops, method, budget[0], cuts)
    preparation = _Tokenizing(
        config, target, row_check, hooks, encoder, vision, conversations, budgets
    )
    parts, rows = preparation.store_all(sets, of_run, earlier, most_rows)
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
class _Tokenizing(Preparation):
    """Renders and tokenizes each row, and fits it to the model's context."""

    encoder: Encoder
    vision: "Vision | None"
    conversations: Conversations | None
    """For an offline method, what tokenizes replies with their prompts. Otherwise it is None."""
    budgets: dict[str, tuple[int | None, str]]
    """What `_token_limit` gave for each data set."""
    limit: int | None = None
    why: str = ""
    """With `limit`, the budget of the data set that is being added."""

    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        """Rows are tokenized in batches, which is faster."""
        part, batch, size = StoredSet(data_set, key, len(self.writer)), [], 0
        view, (self.limit, self.why) = self.config.for_set(key), self.budgets[key]
        data_set.sample_video = self.vision.sample if self.vision else None
        prompt_check = PromptCheck(view, data_set, self.encoder)
        for where, row in self.read(part):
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
        part.require_rows()
        self.warnings += prompt_check.conclude()
        return part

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

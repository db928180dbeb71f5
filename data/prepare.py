"""Checking, tokenizing and storing every row, once, on the login node."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ..config.errors import BadInput
from ..config.limits import COLUMNS
from ..config.schema import Config
from ..protocol.run import Facts
from ..rewards.fit import Fit
from . import model_files
from .conversations import Conversations, cut
from .files import find_files
from .images import image_names
from .lengths import Lengths
from .model_checks import check_method_fits, check_teachers, episode_limit
from .model_files import has_vision
from .prompts import Encoder, ends_in_thought
from .sets import DataSet, data_sets
from .store import Row, Summary, Writer

if TYPE_CHECKING:  # numpy would slow every --dry-run
    from .vision import Vision

HELD_OUT = "held_out"
_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 20
_GLANCE_ROWS = 200
_MOST_CURVES = 64


def glance(config: Config) -> None:
    """The first rows of each local data set, without the tokenizer or the user's code."""
    fit, model = Fit(config), Path(config.model.path)
    # Without the hub, we cannot tell whether a model sees, and so what its rows may hold.
    sees = has_vision(model) if model.is_absolute() else None
    for data_set in data_sets(config.data, config.algorithm.name, bool(sees)):
        if not os.path.isabs(data_set.source.path):
            continue
        find_files(data_set.source, data_set.key, data_set.split == "train")
        data_set.skips_images = sees is None
        if not data_set.transform and not list(islice(_checked(data_set, fit), _GLANCE_ROWS)):
            raise BadInput(f"{data_set.key}: {data_set.source.path} has no rows")


def prepare(
    config: Config, model: Path, target: Path, is_whole_run: bool = True
) -> tuple[Any, Facts]:
    """Write the tokenized rows into `target`. Also returns the tokenizer."""
    from .vision import load_vision

    tokenizer, model_config = model_files.load_tokenizer_and_config(model)
    parameters, dtype = model_files.describe_weights(model)
    context = getattr(model_config, "max_position_embeddings", None)
    stops = model_files.stop_token_ids(model, tokenizer, model_config)
    check_method_fits(config, model, model_config)
    vision = load_vision(model, config.data.image_args)
    tokenizer = vision.tokenizer if vision else tokenizer
    encoder = Encoder(tokenizer, config.data, bool(vision))
    lengths = Lengths(config, encoder, tokenizer.chat_template, context) if is_whole_run else None
    limit = episode_limit(config, context)
    if limit and not encoder.has_template:
        raise BadInput("an environment needs a model with a chat template")
    preparation = _Preparation(config, encoder, vision, limit or context, Writer(target))
    if config.algorithm.is_offline:
        method = config.algorithm.name
        preparation.conversations = Conversations(preparation.encoder, tokenizer, stops, method)
    with preparation.writer.file:
        parts = [*map(preparation.add, data_sets(config.data, config.algorithm.name, bool(vision)))]
    if config.data.image_key and not preparation.has_images:
        raise BadInput(f"data.image_key: no row has an image in {config.data.image_key!r}")
    if is_whole_run:
        preparation.fit.check_all_used()
    rows = _write_splits(config, parts, preparation, target)
    longest = max(max(part.lengths) for part in parts)
    if lengths:
        lengths.settle(longest, limit)
    longest = limit - config.rollout.max_new_tokens if limit else longest
    cached = model_files.cached_per_token(model_config)
    whole = longest + config.rollout.max_new_tokens
    sizes = (context, longest, rows, cached, check_teachers(config, tokenizer, model_config, whole))
    return tokenizer, Facts(config.model.path, parameters, dtype, stops, *sizes)


@dataclass
class _Part:
    """One data set's stored rows."""

    data_set: DataSet
    first: int
    hashes: array = field(default_factory=lambda: array("Q"))
    lengths: Counter[int] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    highest_held_out: int = -1

    def hold_out(self, fraction: float) -> None:
        """By the prompt's hash: its copies stay together, and no seed changes the choice."""
        count = max(1, round(fraction * len(self.hashes)))
        self.highest_held_out = sorted(self.hashes)[count - 1]
        self.counts["held_out"] = sum(1 for _ in self.places(held_out=True))
        if not self.rows:
            raise BadInput(f"data.eval_fraction leaves nothing of {self.data_set.source.path}")

    def places(self, held_out: bool = False) -> Iterator[int]:
        numbered = enumerate(self.hashes, self.first)
        return (place for place, key in numbered if (key <= self.highest_held_out) == held_out)

    @property
    def rows(self) -> int:
        return len(self.hashes) - self.counts["held_out"]

    def report(self) -> dict[str, Any]:
        ordered = array("I", chain(*([n] * self.lengths[n] for n in sorted(self.lengths))))
        marks = {"median": 0.5, "p95": 0.95, "max": 1}
        return {
            "name": self.data_set.name,
            "split": self.data_set.split,
            "rows": self.rows,
            **{name: self.counts[name] for name in ("held_out", "filtered", "dropped", "cut")},
            "prompt_tokens": {
                k: ordered[round(at * (len(ordered) - 1))] for k, at in marks.items()
            },
        }


class _Preparation:
    def __init__(
        self,
        config: Config,
        encoder: Encoder,
        vision: "Vision | None",
        context: int | None,
        writer: Writer,
    ) -> None:
        self.config, self.encoder, self.vision, self.writer = config, encoder, vision, writer
        self.has_images = False
        self.fit, self.columns, self.read = Fit(config), dict[str, None](), Counter[str]()
        self.sources: set[str] = set()
        self.limit, new = config.data.max_prompt_tokens, config.rollout.max_new_tokens
        self.conversations: Conversations | None = None
        new *= not config.algorithm.is_offline
        self.why = f"exceed data.max_prompt_tokens={self.limit}"
        if context and (self.limit is None or context - new < self.limit):
            self.limit = context - new
            self.why = f"and rollout.max_new_tokens={new} " * bool(new)
            whose = "an episode's" if config.environment.is_on else "the model's"
            self.why += f"exceed {whose} {context} positions"
            if self.limit < 1:
                raise BadInput(f"any prompt {self.why}")

    def add(self, data_set: DataSet) -> _Part:
        part, batch, size = _Part(data_set, len(self.writer)), [], 0
        for where, row in _checked(data_set, self.fit):
            self.read[data_set.split] += 1
            if row is None:
                part.counts["filtered"] += 1
                continue
            row.number = self.read[data_set.split] - 1
            try:
                if self.conversations:
                    row.sequences = self.conversations.sequences(row, self.vision)
                text = "" if self.conversations else self.encoder.render(row.prompt)
                batch.append((where, row, text))
            except Exception as error:  # a chat template can raise anything
                raise BadInput(f"{where}: cannot use this prompt: {error}") from None
            size += len(text) + len(str(row.columns))
            size += sum(len(picture.content) for picture in row.pictures.values())
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                self.store(part, batch)
                batch, size = [], 0
        self.store(part, batch)
        if not part.hashes:
            lost = "".join(
                f"; {count:,} were {what}" for what, count in part.counts.items() if count
            )
            raise BadInput(f"{data_set.key}: {data_set.source.path} has no rows{lost}")
        return part

    def store(self, part: _Part, batch: list[tuple[str, Row, str]]) -> None:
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
            row.token_ids, row.is_thinking = ids, ends_in_thought(row.prompt, text)
            self.write(part, where, row, len(ids), row.prompt)
            if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
                part.counts["prefilled"] += 1

    def store_example(self, part: _Part, where: str, row: Row) -> None:
        length = max(len(each["token_ids"]) for each in row.sequences)
        data, scores = self.config.data, self.config.algorithm.name == "reward_model"
        if scores and self.conversations and self.encoder.has_template:
            is_bare = self.conversations.is_bare(row.prompt, row.answer[0])
            part.counts["unlike"] += bool(is_bare or data.system_prompt or data.chat_template_args)
        if self.limit and length > self.limit:
            if (overlong := self.config.data.overlong) == "refuse":
                advice = "Set data.overlong to drop or cut."
                raise BadInput(f"{where}: its {length} tokens {self.why}. {advice}")
            kept = [shorter for each in row.sequences if (shorter := cut(each, self.limit, scores))]
            if (
                overlong == "drop"
                or (scores and kept[0] == kept[1])
                or len(kept) < (1 if self.config.algorithm.name == "sft" else 2)
            ):
                part.counts["dropped"] += 1
                return
            row.sequences, length = kept, self.limit
            part.counts["cut"] += 1
        identity, row.answer, row.columns = row.prompt or row.answer, None, {}
        self.write(part, where, row, length, identity)

    def write(self, part: _Part, where: str, row: Row, length: int, identity: object) -> None:
        self.columns |= dict.fromkeys(row.columns)
        if len(self.columns) > COLUMNS:
            raise BadInput(f"{where}: the rows have more than {COLUMNS:,} different columns")
        if row.columns.get("data_source") and len(self.sources) <= _MOST_CURVES:
            self.sources.add(row.data_source)
        self.has_images |= bool(row.pictures)
        self.writer.add(row)
        part.hashes.append(xxhash.xxh3_64_intdigest(str(identity).encode()))
        part.lengths[length] += 1

    def cut(self, where: str, row: Row, ids: list[int] | None, limit: int) -> tuple[Any, list[int]]:
        if self.config.data.overlong == "refuse":
            advice = "Set data.overlong to drop or cut."
        elif shorter := self.encoder.cut(row.prompt, limit):
            return shorter
        else:
            advice = "Cutting its longest message is not enough."
            advice = "A prompt with images cannot be cut." if row.pictures else advice
        count = f"{len(ids)} " if ids else ""
        raise BadInput(f"{where}: the prompt's {count}tokens {self.why}. {advice}")


def _checked(data_set: DataSet, fit: Fit) -> Iterator[tuple[str, Row | None]]:
    for where, row in data_set.rows():
        if row is not None:
            fit.check(row, where, data_set.why_no_answer)
        yield where, row


def _write_splits(
    config: Config, parts: list[_Part], preparation: _Preparation, target: Path
) -> dict[str, int]:
    train = [part for part in parts if part.data_set.split == "train"]
    evals = parts[len(train) :]
    for part in train if config.data.eval_fraction else ():
        part.hold_out(config.data.eval_fraction)
    sets = [(part.data_set.name, part.rows) for part in evals]
    if held_out := sum(part.counts["held_out"] for part in train):
        sets.append((HELD_OUT, held_out))
    preparation.writer.write_split("train", chain(*(part.places() for part in train)))
    held = [*(part.places() for part in evals), *(part.places(held_out=True) for part in train)]
    preparation.writer.write_split("eval", chain(*held))
    rows = {"train": sum(part.rows for part in train), "eval": sum(count for _, count in sets)}
    mixture = [(part.rows, weight) for part in train if (weight := part.data_set.source.weight)]
    notes = {
        "dropped": "are dropped as too long",
        "cut": "are cut as too long",
        "unlike": "are not in the plain chat template, which the reward_model reward will use",
        "prefilled": "end in the assistant's turn, which the model will continue",
    }
    warnings = [
        f"{part.counts[what]:,} prompts of {part.data_set.source.path} {note}"
        for part in parts
        for what, note in notes.items()
        if part.counts[what]
    ]
    Summary(
        list(preparation.columns),
        mixture or [(rows["train"], 1)],
        sets,
        sorted(preparation.sources) if 1 < len(preparation.sources) <= _MOST_CURVES else [],
        [part.report() for part in parts],
        warnings + preparation.fit.warnings(),
    ).write(target)
    return {split: count for split, count in rows.items() if count}

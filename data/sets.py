"""A config's data sets, and how a stored row becomes a prompt, an answer and columns."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.limits import TURNS
from ..config.schema import Data, Source
from ..models.chat.messages import as_parts
from ..models.images import Picture, image_names, is_image
from ..models.vision.video import VideoSource
from ..runtime.user_code import explain, load_function
from . import known_columns
from .columns import Columns, fold, is_empty, look_up, optional, spelling
from .conversations import without_repeats
from .messages import drop_undeclared_nulls, plain_message
from .readers.files import uncompressed
from .readers.json_rows import FIELD_ADVICE
from .readers.reading import parsed_cell, plain_row, read_rows
from .readers.sheets import AmbiguousCell
from .row_images import RowImages, refuse_images, without_images
from .store import Prompt, Row
from .template import fields, fill

_PAIR = ["chosen", "rejected"]
_CONVERSATIONS = ["messages", "conversations", "conversation"]
_REPLY_COLUMNS = {
    "sft": ["completion", *_CONVERSATIONS, "text"],
    "dpo": _PAIR,
    "reward_model": _PAIR,
}
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(eq=False)
class DataSet:
    """One entry of `data.train` or `data.eval`, which reads its source and yields `Row`s."""

    data: Data
    source: Source
    split: str
    """Either "train" or "eval"."""
    key: str
    """Where it is in the config, such as `data.train.1`, for messages."""
    name: str
    method: str
    """The config's `algorithm.name`, which decides what columns a row needs."""
    accepts_images: bool
    skips_images: bool = False
    """Whether images are neither read nor refused, for a caller that needs only the text."""
    sample_video: Callable[[VideoSource], Picture] | None = None
    """Chooses a video's frames. Without it, videos are found but not decoded."""

    def __post_init__(self) -> None:
        data, source = self.data, self.source
        self.prompt_key = source.prompt_key or data.prompt_key
        self.answer_key = source.answer_key or data.answer_key
        self.template = source.prompt_template or data.prompt_template
        self.transform = source.transform or data.transform
        if self.template and not fields(self.template):
            raise BadInput("data.prompt_template names no column. Write one as {prompt}.")

    def rows(self) -> Iterator[tuple[str, Row | None]]:
        """Yield each row after its place in the source, or None if the transform drops it."""
        for index, (where, columns) in enumerate(self.stored_rows()):
            try:
                rows = [self.shape(result) for result in self.transformed(columns, index)]
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            yield from [(where, row) for row in rows] if rows else [(where, None)]

    def stored_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return read_rows(self.source, self.key, self.split == "train", self.header_names())

    @property
    def reads_files(self) -> bool:
        """Whether its path names files of rows, among which `find_files` chooses."""
        return os.path.isabs(self.source.path)

    def header_names(self) -> set[str]:
        """Return the folded names that identify a table's header. A transform may read any others,
        so with one the set is empty."""
        names = [self.prompt_key, self.answer_key, *fields(self.template or "")]
        names += _REPLY_COLUMNS.get(self.method, ())
        return set() if self.transform else set(map(fold, names))

    def transformed(self, columns: dict[str, Any], index: int) -> list[dict[str, Any]]:
        """Return the rows, from none to several, that the transform makes of one stored row."""
        row = Columns((name.strip(), value) for name, value in columns.items())
        if len(row) < len(columns):
            raise BadInput("two columns have the same name, apart from spaces")
        if not self.transform:
            return [row]
        stored = known_columns.answers(row)  # the transform may change the row in place
        try:
            result = self._function(row, index)
        except (Exception, SystemExit) as error:
            raise BadInput(f"the transform {self.transform} failed:\n{explain(error)}") from None
        results = [] if result is None else result if isinstance(result, list) else [result]
        if not all(isinstance(new, dict) for new in results):
            raise BadInput(f"a transform must return a dict, a list or None: {result!r:.80}")
        if self.method == "sft":
            return [known_columns.with_messages_of(new, row | new) for new in results]
        if self.answer_key != "answer":
            return [row | new for new in results]
        return [known_columns.with_answer_of(new, row | new, stored) for new in results]

    def shape(self, stored: dict[str, Any], prompt: Prompt | None = None) -> Row:
        """Make a `Row` of a transformed row's columns. A given `prompt` is taken as it is."""
        if self.skips_images or self.accepts_images:
            stored = {name: _with_image_parts(value) for name, value in stored.items()}
        if self.skips_images:
            return self._as_row(without_images(stored, self.data), prompt)
        if not self.accepts_images:
            refuse_images(stored)
            return self._as_row(stored, prompt)
        images = RowImages(self.data, self._folder, self.sample_video)
        row = self._as_row(images.take_out(stored), prompt)
        images.put_into(row, has_replies=self.method in _REPLY_COLUMNS)
        return row

    @cached_property
    def _folder(self) -> Path:
        """The folder that the paths of images are relative to."""
        path = Path(self.source.path)
        return next((folder for folder in (path, *path.parents) if folder.is_dir()), path)

    def _as_row(self, stored: dict[str, Any], prompt: Prompt | None) -> Row:
        columns = plain_row(stored)
        for name in (self.prompt_key, self.answer_key):
            if isinstance(value := optional(stored, name), AmbiguousCell):
                raise BadInput(value.explain(name))
        columns |= known_columns.parsed_verl_cells(columns)
        for name in (self.prompt_key, self.answer_key, "data_source"):
            if (found := spelling(columns, name)) not in (name, None):
                columns = {name if old == found else old: v for old, v in columns.items()}
        if self.method in _REPLY_COLUMNS:
            row = Row(*self._example(columns), columns, self.name)
        else:
            answer = known_columns.answer(columns, self.answer_key)
            prompt = self._prompt(columns) if prompt is None else prompt
            row = Row(prompt, answer, columns, self.name)
        used = [self.prompt_key, self.answer_key, *fields(self.template or "")]
        row.system = known_columns.system_prompt(columns, used) or self.source.system_prompt
        row.template_args = known_columns.template_args(columns, self.method in _REPLY_COLUMNS)
        for turns in (row.prompt, *(row.answer if self.method in _REPLY_COLUMNS else ())):
            drop_undeclared_nulls(turns, row.template_args.get("tools", []))
        return row

    def why_no_answer(self, row: Row) -> str:
        """Explain, for an error message, why the row has no answer that a reward could use."""
        try:
            _required(row.columns, self.answer_key, "data.answer_key")
        except BadInput as error:
            return str(error)
        return f"column {self.answer_key!r} must be text or a number"

    def _example(self, columns: dict[str, Any]) -> tuple[Prompt, list[Prompt]]:
        """For an offline method, return the prompt, which may be empty, and the replies."""
        has_prompt = self.template or not is_empty(optional(columns, self.prompt_key))
        names = _PAIR
        whole = [name for name in _CONVERSATIONS if _is_conversation(name, optional(columns, name))]
        if self.method == "sft":
            names = ["completion", *whole, "answer"] if has_prompt else [*whole, "text"]
            if has_prompt and self.answer_key != "answer":
                names.insert(0, self.answer_key)
            if not (names := [n for n in names if optional(columns, n) is not None][:1]):
                raise BadInput(
                    f"sft needs `messages`, `text`, or {self.prompt_key!r} with `completion` or "
                    f"{self.answer_key!r}. The row has: {', '.join(columns)}."
                )
            has_prompt = has_prompt and names[0] not in whole
        values = [_required(columns, name, f"algorithm.name={self.method}") for name in names]
        replies = [as_prompt(str(v) if isinstance(v, int | float) else v) for v in values]
        prompt = self._prompt(columns) if has_prompt else ""
        if not has_prompt and names is _PAIR and "conversations" in whole:  # ShareGPT's prompt
            prompt = as_prompt(look_up(columns, "conversations"))
        start, replies = without_repeats(prompt, replies)
        if self.template and (start is not prompt or not has_prompt):
            raise BadInput("data.prompt_template cannot apply: the prompt is part of the reply")
        return start, replies

    def _prompt(self, columns: dict[str, Any]) -> Prompt:
        """Return the row's prompt. In messages, the template applies to the last user turn."""
        key = "data.prompt_template"
        if self.template and not {"prompt", self.prompt_key} & set(fields(self.template)):
            if all(is_empty(optional(columns, name)) for name in fields(self.template)):
                _required(columns, fields(self.template)[0], key)
            return fill(self.template, columns, key)
        prompt = as_prompt(_required(columns, self.prompt_key, "data.prompt_key"))
        if not self.template:
            return known_columns.with_alpacas_input(prompt, self.prompt_key, columns)

        def filled(text: str) -> str:
            values = {"prompt": text} | columns | {self.prompt_key: text}
            return fill(self.template or "", values, key)

        if isinstance(prompt, str):
            return filled(prompt)
        turns = [message for message in prompt if message["role"] == "user"]
        if not turns:
            raise BadInput(f"the prompt has no user turn for {key}")
        if isinstance(content := turns[-1]["content"], str):
            turns[-1]["content"] = filled(content)
        else:
            text = filled("".join(part.get("text", "") for part in content))
            turns[-1]["content"] = [*filter(is_image, content), *as_parts(text)]
        return prompt

    @cached_property
    def _function(self) -> Callable[[Columns, int], Any]:
        """The transform, made to take `(row, index)` even if it names only the row."""
        function = load_function(self.transform or "")
        parameters = inspect.signature(function).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        return function if len(needed) > 1 else lambda row, _: function(row)


def data_sets(data: Data, method: str = "grpo", accepts_images: bool = False) -> list[DataSet]:
    """Return the config's data sets, those for training first. Nothing is read yet."""
    sets = []
    for split, sources in (("train", data.train), ("eval", data.eval)):
        for index, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
            key = f"data.{split}.{index}" if len(sources) > 1 else f"data.{split}"
            sets.append(DataSet(data, source, split, key, name, method, accepts_images))
    return sets


def as_prompt(value: Any) -> Prompt:
    """Return a cell's value as text or as a list of messages, or raise BadInput."""
    if isinstance(value, str):
        if not _MESSAGES.match(value):
            return value
        value = parsed_cell(value)  # a table's cell can hold messages only as text
    if isinstance(value, list) and len(value) > TURNS:
        raise BadInput(f"the conversation has more than {TURNS:,} turns")
    listed = [value] if isinstance(value, dict) else value  # as ShareGPT's `chosen` is
    if isinstance(listed, list) and all(isinstance(message, dict) for message in listed):
        messages = list(filter(None, map(plain_message, listed)))
        if len(messages) == len(listed):
            return messages
    raise BadInput(
        "a prompt must be a string, or a list of messages such as "
        '[{"role": "user", "content": "..."}]'
    )


def _is_conversation(name: str, value: Any) -> bool:
    """`messages` always is one. Under the other names, a data set may keep something else."""
    if isinstance(value, list) and value:
        return name == "messages" or isinstance(value[0], dict)
    return value is not None if name == "messages" else bool(_MESSAGES.match(str(value)))


def _with_image_parts(value: Any) -> Any:
    """Parse a table's cell of messages early if it holds images, so that they can be found."""
    parsed = parsed_cell(value) if isinstance(value, str) and _MESSAGES.match(value) else None
    return parsed if image_names(parsed) else value


def _required(columns: dict[str, Any], name: str, key: str) -> Any:
    """Return a column's value, or raise BadInput. `key` is the setting that asks for it."""
    try:
        value = look_up(columns, name)
    except KeyError:
        firsts = (value[0] for value in columns.values() if isinstance(value, list) and value)
        wraps_rows = any(isinstance(first, dict) and name in first for first in firsts)
        advice = FIELD_ADVICE if wraps_rows else suggest(name, columns)
        raise BadInput(f"no column {name!r}, which {key} asks for. {advice}") from None
    if is_empty(value):
        raise BadInput(f"column {name!r} is empty")
    return value


def _names(sources: list[Source]) -> list[str]:
    """Return the shortest names that tell the sources apart. The file's stem may not be enough,
    since verl's sets are `gsm8k/test.parquet`, `math/test.parquet`, and so on."""

    def choices(place: int, source: Source) -> list[str]:
        if source.name:
            return [source.name] * 4
        if source.tasks and not source.path:
            stem = source.tasks[0] if len(source.tasks) == 1 else "tasks"
            return [stem] * 3 + [f"{stem}.{place + 1}"]
        path = PurePath(re.sub(r"/[^/]*[*?].*", "", source.path) or "data")
        stem = uncompressed(path.name).stem if path.is_absolute() else path.name
        part = "/".join(filter(None, [stem, source.subset, source.split]))
        return [stem, part, f"{path.parent.name}/{part}", f"{part}.{place + 1}"]

    listed = [choices(*entry) for entry in enumerate(sources)]
    uses = Counter(choice for options in listed for choice in enumerate(options))
    return [
        next((name for rank, name in enumerate(options) if uses[rank, name] == 1), options[-1])
        for options in listed
    ]

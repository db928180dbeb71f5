"""`score` for a language model: saved completions, as a worker would give them to the rewards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from ...config.errors import BadInput, suggest
from ...config.references import transforms
from ...config.schema import BUILTIN_REWARDS, Config
from ...data.columns import is_empty, spelling
from ...data.preparation.lengths import Lengths
from ...data.prompts import Decoder, Encoder
from ...data.readers.reading import plain_row
from ...data.sets import as_prompt
from ...data.store import Prompt, Row
from ...models import files as model_files
from ...models.chat.formats import MENTIONS_THOUGHTS
from ...models.images import Message, text_only
from ...rewards.batch import Batch
from ...tracking.history import is_joined
from ..login_node import log
from ..login_node.initial_adapter import with_base_model
from .saved import SavedFile


@dataclass(frozen=True)
class _Saved:
    """One completion of the file."""

    row: Row
    text: str
    truncated: bool
    conversation: list[Message]
    """An episode's, which ends with `text`."""


def saved_completions(
    config: Config, file: SavedFile, hide_torch: bool
) -> tuple[Config, Iterator[Batch]]:
    tokenizer, config = _tokenizer_if_needed(config, hide_torch)
    completions = (_Saved(row, *rest) for row, rest in file.samples(config, _take_sample))
    return config, _batches(config, completions, file.path, tokenizer)


def _batches(
    config: Config, completions: Iterable[_Saved], path: Path, tokenizer: Any
) -> Iterator[Batch]:
    number, encoder = 0, tokenizer and Encoder(tokenizer, config.data)
    decoder = tokenizer and Decoder(tokenizer)
    size = max(config.rollout.group_size, config.samples_per_prompt)
    for row, same in groupby(completions, lambda saved: saved.row):
        while group := list(islice(same, size)):
            texts, truncated = [each.text for each in group], [each.truncated for each in group]
            numbered = Row(**vars(row) | {"number": number})
            try:
                of_row = encoder and encoder.with_defaults(row.system, row.template_args)
                rendered = of_row.render(text_only(row.prompt)) if of_row and row.prompt else ""
            except Exception as error:  # a chat template can raise anything
                raise BadInput(
                    f"{path}, row {number + 1}: cannot use this prompt: {error}"
                ) from None
            numbered.is_thinking = bool(encoder and encoder.ends_in_thought(row.prompt, rendered))
            ids = tokenizer(texts, add_special_tokens=False)["input_ids"] if tokenizer else []
            texts = [*map(encoder.chat.for_rewards, texts)] if encoder else texts
            batch = Batch(numbered, texts, ids, truncated=truncated)
            if all(conversations := [each.conversation for each in group]):
                starts = [_first_reply(row.prompt, messages) for messages in conversations]
                yield replace(batch, conversations=conversations, starts=starts)
            else:
                yield replace(batch, calls=[decoder.calls(each, numbered) for each in ids])
            number += len(texts)


def _first_reply(prompt: Prompt, conversation: list[Message]) -> int:
    """The index of the model's first message, which follows any replies that the prompt shows."""
    shown = 0 if isinstance(prompt, str) else sum(m["role"] == "assistant" for m in prompt)
    replies = [i for i, message in enumerate(conversation) if message["role"] == "assistant"]
    return replies[min(shown, len(replies) - 1)]


def _take_sample(stored: dict[str, Any]) -> tuple[str, bool, list[Message]]:
    text, truncated = _take_completion(stored), _take_truncated(stored)
    if not is_joined(stored) or "turn_rewards" not in stored:
        return text, truncated, []
    # The limit on turns leaves the last reply whole.
    is_cut = truncated and not str(stored.get("cut_by")).endswith("max_turns")
    return text, is_cut, stored.get("conversation") or []


def _take_completion(stored: dict[str, Any]) -> str:
    if (name := spelling(stored, "completion")) is None:
        raise BadInput(f"no column 'completion'. {suggest('completion', stored)}")
    value = stored.pop(name)
    if isinstance(value, list) and value:
        value = as_prompt(value)[-1]["content"]  # type: ignore[index]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadInput("column 'completion' must be text, or a list of messages")
    return plain_row({"completion": str(value)})["completion"]


def _take_truncated(stored: dict[str, Any]) -> bool:
    """Remove the column `truncated` and parse it. CSV and spreadsheets spell it in many ways."""
    name = spelling(stored, "truncated")
    value = stored.pop(name) if name else None
    word = "false" if is_empty(value) else str(value).strip().lower().removesuffix(".0")
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise BadInput(f"column 'truncated' must be true or false, not {value!r:.60}")
    return word in ("true", "yes", "1")


def _tokenizer_if_needed(config: Config, hide_torch: bool) -> tuple[Any, Config]:
    """Return the tokenizer or None, and the config with the lengths that follow from the model.

    A tokenizer takes seconds to load, and only counts tokens and finds a prefilled thought.
    """
    counts = any(r.fn == "length" or r.fn not in BUILTIN_REWARDS for r in config.rewards)
    try:
        config = with_base_model(config)
        model_files.check_model_path(config.model.path)
        model = model_files.locate_model(config.model.path, weights=False)
    except BadInput as error:
        if any(reward.fn == "length" for reward in config.rewards):
            raise
        log.warning(f"{error}\nScoring without its tokenizer and chat template.")
        return None, config
    templates = [*model.glob("*.jinja"), *model.glob("tokenizer_config.json")]
    if not counts and not any(MENTIONS_THOUGHTS.search(file.read_text()) for file in templates):
        return None, config
    if hide_torch and not transforms(config):
        model_files.hide_torch()
    tokenizer, settings = model_files.load_tokenizer_and_config(model)
    context = getattr(settings, "max_position_embeddings", None)
    # The `length` reward's limit is that of a completion, as a run would derive it.
    lengths = Lengths(config, Encoder(tokenizer, config.data), context)
    return tokenizer, lengths.settle(0, None)

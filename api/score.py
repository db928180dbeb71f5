"""Scoring saved completions as a worker would, on this machine."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.references import transforms
from ..config.schema import BUILTIN_REWARDS, Algorithm, Config, Distill, Source
from ..data.columns import is_empty, look_up, spelling
from ..data.preparation.lengths import Lengths
from ..data.prompts import Decoder, Encoder
from ..data.readers.reading import plain_row, read_rows
from ..data.sets import DataSet, as_prompt, data_sets
from ..data.store import Prompt, Row
from ..models import files as model_files
from ..models.chat.formats import MENTIONS_THOUGHTS
from ..models.images import Message, text_only
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scoring
from ..rewards.row_check import RewardCheck
from ..tracking.history import columns_of, is_joined
from .kinds import require_text
from .login_node import checks, log, trials
from .login_node.initial_adapter import with_base_model

_BATCHES_AHEAD = 256


@dataclass(frozen=True)
class _Saved:
    """One completion of the file."""

    row: Row
    text: str
    truncated: bool
    conversation: list[Message] = field(default_factory=list)
    """An episode's, which ends with `text`."""


def score(config: Config, path: Path, hide_torch: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the rewards of each completion in a file of rows, in the file's order.

    Neighbours with the same row are scored in one call, as a group is. The samples of an evaluation
    get its rewards. `hide_torch` loads the tokenizer sooner, but the calling process can never
    import torch afterwards.
    """
    require_text(config, "score")
    first = list(islice(rows := _read(config, path), 1))
    if first and _is_evaluated(first[0][1]):
        config = config.evaluation
        log.info(f"These are an evaluation's samples, so {config.rewards_key} grade them.")
    else:
        config = config.with_values({"eval.rewards": []})
    if not config.rewards:
        raise BadInput("the config has no rewards")
    config = config.with_values({"checkpoint.hook": None, "cluster.backend": "local"})
    config = replace(config, algorithm=Algorithm(), distill=Distill()).without_environments()
    checks.check_function_files(config)
    trials.load_functions(config)
    tokenizer, config = _tokenizer_if_needed(config, hide_torch)
    pool, waiting = RewardPool(config, len(os.sched_getaffinity(0))), deque[Scoring]()
    try:
        for batch in _batches(config, _completions(config, chain(first, rows)), path, tokenizer):
            waiting.append(pool.submit(batch))
            if len(waiting) > _BATCHES_AHEAD:
                yield from _scored(waiting.popleft())
        if not waiting:
            raise BadInput(f"{path} has no rows")
        for scoring in waiting:
            yield from _scored(scoring)
    finally:
        pool.close()


def _scored(scoring: Scoring) -> Iterator[dict[str, Any]]:
    scores = scoring.result()
    for place in range(len(scores.totals)):
        yield scores.of(place) | {"error": scores.errors.get(place)}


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


def _read(config: Config, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    wanted = {"completion", "truncated", *data_sets(config.data)[0].header_names()}
    return read_rows(Source(os.path.abspath(path)), "FILE", True, wanted)


def _is_evaluated(stored: dict[str, Any]) -> bool:
    return is_joined(stored) and "set_key" in stored


def _completions(config: Config, rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[_Saved]:
    sets, reward_check = data_sets(config.data), RewardCheck(config)
    for data_set in sets:
        data_set.skips_images = True
    for index, (where, stored) in enumerate(rows):
        try:
            text, data_set = _take_completion(stored), _data_set_of(stored, sets)
            truncated = _take_truncated(stored)
            if is_joined(stored):
                saved = _logged(data_set, stored, text, truncated)
            else:
                with redirect_stdout(sys.stderr):  # a transform's prints
                    saved = _Saved(_shape(data_set, stored, index), text, truncated)
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
        reward_check.check(saved.row, where, data_set.why_no_answer)
        yield saved


def _data_set_of(stored: dict[str, Any], sets: list[DataSet]) -> DataSet:
    name = stored.get("data_set") or sets[0].name
    if _is_evaluated(stored):  # its set may have a training set's name, or have been an override
        sets = [each for each in sets if f".{each.split}." in str(stored["set_key"])] or sets
        found = next((each for each in sets if each.name == name), None)
        return found or replace(sets[0], name=str(name))
    named = {each.name: each for each in reversed(sets)}
    if name not in named and len(named) > 1:
        raise BadInput(f"there is no data set {name!r}. {suggest(str(name), named)}")
    return named.get(name, sets[0])


def _logged(data_set: DataSet, sample: dict[str, Any], text: str, truncated: bool) -> _Saved:
    """A sample of `samples --json` or of `eval` has been through the transform and the template."""
    row = data_set.shape(columns_of(sample), as_prompt(sample.get("prompt")))
    if "turn_rewards" not in sample:
        return _Saved(row, text, truncated)
    # The limit on turns leaves the last reply whole.
    is_cut = truncated and not str(sample.get("cut_by")).endswith("max_turns")
    return _Saved(row, text, is_cut, sample.get("conversation") or [])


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


def _shape(data_set: DataSet, stored: dict[str, Any], index: int) -> Row:
    """Make a row as training would."""
    if len(rows := data_set.transformed(stored, index)) != 1:
        raise BadInput(f"the transform makes {len(rows)} rows of this one, and score needs one")
    try:
        if not data_set.template:
            look_up(rows[0], data_set.prompt_key)
    except KeyError:  # most rewards never look at it
        return data_set.shape(rows[0], as_prompt(rows[0].get("prompt") or ""))
    return data_set.shape(rows[0])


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

"""Scoring saved completions as a worker would, on this machine."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.references import transforms
from ..config.schema import BUILTIN_REWARDS, Algorithm, Config, Distill, Environment, Source
from ..data.columns import is_empty, look_up, spelling
from ..data.preparation.lengths import Lengths
from ..data.prompts import Encoder, ends_in_thought
from ..data.readers.reading import plain_row, read_rows
from ..data.sets import DataSet, as_prompt, data_sets
from ..data.store import Row
from ..models import files as model_files
from ..models.chat import thoughts
from ..models.images import text_only
from ..rewards.batch import Batch
from ..rewards.pool import RewardPool, Scoring
from ..rewards.row_check import RewardCheck
from . import preflight

_OF_A_SAMPLE = ("step", "row", "data_set", "reward", "rewards")
_BATCHES_AHEAD = 256


def score_file(config: Config, path: Path) -> Iterator[dict[str, Any]]:
    """In the file's order. Neighbours with the same row are one call, as a group is."""
    if not config.rewards:
        raise BadInput("the config has no rewards")
    config = config.with_values({"checkpoint.hook": None, "cluster.backend": "local"})
    config = replace(config, algorithm=Algorithm(), distill=Distill(), environment=Environment())
    preflight.check_function_files(config)
    preflight.check_functions_load(config)
    tokenizer, config = _tokenizer_if_needed(config)
    pool, waiting = RewardPool(config, len(os.sched_getaffinity(0))), deque[Scoring]()
    try:
        for batch in _batches(config, path, tokenizer):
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


def _batches(config: Config, path: Path, tokenizer: Any) -> Iterator[Batch]:
    number = 0
    encoder = tokenizer and Encoder(tokenizer, config.data)
    for row, same in groupby(_completions(config, path), lambda each: each[0]):
        while group := list(islice(same, config.rollout.group_size)):
            texts, truncated = [each[1] for each in group], [each[2] for each in group]
            own = Row(**vars(row) | {"number": number})
            try:
                of_row = encoder and encoder.with_defaults(row.system, row.template_args)
                rendered = of_row.render(text_only(row.prompt)) if of_row and row.prompt else ""
            except Exception as error:  # a chat template can raise anything
                raise BadInput(
                    f"{path}, row {number + 1}: cannot use this prompt: {error}"
                ) from None
            own.is_thinking = ends_in_thought(row.prompt, rendered)
            ids = tokenizer(texts, add_special_tokens=False)["input_ids"] if tokenizer else []
            yield Batch(own, texts, ids, truncated=truncated)
            number += len(texts)


def _completions(config: Config, path: Path) -> Iterator[tuple[Row, str, bool]]:
    """Each with its row, and whether a limit cut it off."""
    sets, fit = data_sets(config.data), RewardCheck(config)
    for each in sets:
        each.skips_images = True
    named = {each.name: each for each in reversed(sets)}
    wanted = {"completion", "truncated", *sets[0].header_names()}
    rows = read_rows(Source(os.path.abspath(path)), "FILE", True, wanted)
    for index, (where, stored) in enumerate(rows):
        try:
            text, name = _take_completion(stored), stored.get("data_set") or sets[0].name
            truncated = _take_truncated(stored)
            if name not in named and len(named) > 1:
                raise BadInput(f"there is no data set {name!r}. {suggest(str(name), named)}")
            with redirect_stdout(sys.stderr):  # a transform's prints
                row = _shape(data_set := named.get(name, sets[0]), stored, index)
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
        fit.check(row, where, data_set.why_no_answer)
        yield row, text, truncated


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
    """CSV and spreadsheets spell a boolean in several ways."""
    name = spelling(stored, "truncated")
    value = stored.pop(name) if name else None
    word = "false" if is_empty(value) else str(value).strip().lower().removesuffix(".0")
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise BadInput(f"column 'truncated' must be true or false, not {value!r:.60}")
    return word in ("true", "yes", "1")


def _shape(data_set: DataSet, stored: dict[str, Any], index: int) -> Row:
    """What `samples --json` prints has been through the transform and the template already."""
    if all(name in stored for name in _OF_A_SAMPLE):
        columns = {k: v for k, v in stored.items() if k not in (*_OF_A_SAMPLE, "details")}
        return data_set.shape(columns, as_prompt(columns.get("prompt")))
    if len(rows := data_set.transformed(stored, index)) != 1:
        raise BadInput(f"the transform makes {len(rows)} rows of this one, and score needs one")
    try:
        if not data_set.template:
            look_up(rows[0], data_set.prompt_key)
    except KeyError:  # most rewards never look at it
        return data_set.shape(rows[0], as_prompt(rows[0].get("prompt") or ""))
    return data_set.shape(rows[0])


def _tokenizer_if_needed(config: Config) -> tuple[Any, Config]:
    """It takes seconds to load, and only serves to count tokens and to find a prefilled thought."""
    counts = any(each.fn == "length" or each.fn not in BUILTIN_REWARDS for each in config.rewards)
    try:
        model_files.check_model_path(config.model.path)
        model = model_files.locate_model(config.model.path, weights=False)
    except BadInput as error:
        if any(each.fn == "length" for each in config.rewards):
            raise
        preflight.warn([f"{error}\nScoring without its tokenizer and chat template."])
        return None, config
    templates = [*model.glob("*.jinja"), *model.glob("tokenizer_config.json")]
    if not counts and not any(thoughts.OPEN.encode() in each.read_bytes() for each in templates):
        return None, config
    if not transforms(config):
        model_files.hide_torch()
    tokenizer, settings = model_files.load_tokenizer_and_config(model)
    context = getattr(settings, "max_position_embeddings", None)
    # The `length` reward's limit is that of a completion, as a run would derive it.
    lengths = Lengths(config, Encoder(tokenizer, config.data), context)
    return tokenizer, lengths.settle(0, None)

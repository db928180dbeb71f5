"""The `LoginKind` of a language model: its rows are tokenized, and its episodes rehearsed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...cluster.stages import check_can_wait
from ...config.errors import BadInput
from ...config.references import all_reward_names
from ...config.schema import Algorithm, Config, Critic, Distill
from ...data.preparation.earlier import EarlierData
from ...data.preparation.prepare import check_first_rows, prepare
from ...data.store import Row, Rows
from ...episodes.rows import RowHooks
from ...models.checks import longest_sequence
from ...models.files import check_model_path, locate_model
from ...protocol.run.directory import Facts, Run
from ...protocol.run.stages import ParentWeights
from ...rewards.batch import Batch
from ...rewards.row_check import RewardCheck
from ..login_node.initial_adapter import (
    check_local_adapter,
    settle_adapter,
    with_adapters_tokenizer,
    with_base_model,
)
from .base import Prepared, Trial

if TYPE_CHECKING:  # they are slow to import, and most commands need neither
    from .saved import SavedFile
    from .trying import KindTrial, TrialRequest


class TextLogin:
    def check_model(self, config: Config) -> Config:
        config = with_base_model(config, asks_hub=False)
        check_model_path(config.model.path)
        if parent := ParentWeights.named_by(config.model.path):
            _check_parent(config, parent)
            config = config.with_values({"model.path": str(parent.run.model)})
        check_local_adapter(config)
        return config

    def check_first_rows(self, config: Config) -> None:
        check_first_rows(config, RewardCheck)

    def prepare(
        self, config: Config, rows: Path, run: Run | None, trial: int, earlier: EarlierData | None
    ) -> Prepared:
        hooks = RowHooks(config, checks_rows=trial >= Trial.ROWS)
        if run:
            of_run = None if earlier else run.data
            _, facts, config = prepare(config, run.model, rows, RewardCheck, of_run, hooks, earlier)
            return Prepared(rows, config, run.model, facts)
        config = with_base_model(config)
        config, adapter = settle_adapter(config, model := locate_model(config.model.path))
        shown = (
            with_adapters_tokenizer(model, adapter, rows.with_name("model")) if adapter else model
        )
        tokenizer, facts, config = prepare(config, shown, rows, RewardCheck, hooks=hooks)
        first = Rows(rows, "train" if config.data.train else "eval")[0]
        prepared = Prepared(rows, config, model, facts, row_as_text(tokenizer, first), adapter)
        if trial < Trial.EPISODES or not config.environments:
            return prepared
        from ..login_node.rehearsal import rehearse  # the caller needs no transformers

        found = rehearse(config, shown, facts, tokenizer, rows)
        prompts = {
            key: row_as_text(tokenizer, Row("", token_ids=ids))
            for key, ids in found.first_prompts.items()
        }
        return prepared._replace(
            first_prompt=prompts.get(first.set_key, prepared.first_prompt),
            episodes=tuple(
                each | {"first_prompt": prompts.get(key)} for key, each in found.reports.items()
            ),
            warnings=tuple(found.warnings),
        )

    def check_kept_rows(self, config: Config, run: Run) -> list[str]:
        return []

    def sampling_report(self, config: Config, facts: Facts) -> dict[str, Any]:
        most = None if config.algorithm.is_offline else config.rollout.max_new_tokens
        return {"max_new_tokens": most, "evaluation": _evaluation(config, facts)}

    def without_method(self, config: Config) -> Config:
        config = replace(config, algorithm=Algorithm(), critic=Critic(), distill=Distill())
        return config.with_values({"rollout.fp8_weights": False, "rollout.fp8_cache": False})

    def evaluation_settings(self, config: Config) -> dict[str, Any]:
        own = config.rollout
        return {"temperature": own.temperature, "top_p": own.top_p, "top_k": own.most_kept or None}

    def trial(self, config: Config, request: "TrialRequest", rows: Path) -> "KindTrial":
        from .text_try import TextTrial

        return TextTrial(config, request, rows)

    def saved_samples(
        self, config: Config, file: "SavedFile", hide_torch: bool
    ) -> tuple[Config, Iterator[Batch]]:
        from .text_score import saved_completions

        return saved_completions(config, file, hide_torch)


def row_as_text(tokenizer: Any, row: Row) -> str:
    """Decode a row's prompt, or its sequences with the tokens that count between « and »."""

    def decode(ids: list[int]) -> str:
        stretches = ((is_image, list(part)) for is_image, part in groupby(ids, lambda i: i < 0))
        return "".join(
            f"[{len(part)} of an image]" if is_image else tokenizer.decode(part)
            for is_image, part in stretches
        )

    texts = [] if row.sequences else [decode(row.token_ids)]
    for sequence in row.sequences:
        shared = sequence.get("shared", 0)
        bounds = pairwise([0, *(place - shared for span in sequence["spans"] for place in span)])
        parts = [decode(sequence["token_ids"][start:end]) for start, end in bounds]
        text = "".join(f"«{part}»" if i % 2 else part for i, part in enumerate(parts))
        texts.append(f"[{shared} tokens as above]{text}" if shared else text)
    return "\n".join(texts)


def _check_parent(config: Config, parent: ParentWeights) -> None:
    if parent.run.first_config().algorithm.name == "reward_model":
        raise BadInput(
            f"model.path: {parent.run.root} trains a reward model, which cannot write text. "
            "To train it further, use `dispatch_job fork`."
        )
    if not parent.are_saved():
        check_can_wait(config, parent)


def _evaluation(config: Config, facts: Facts) -> dict[str, Any] | None:
    if config.algorithm.is_offline or not config.data.evaluates:
        return None
    own = config.evaluation
    return {
        "samples": own.samples_per_prompt,
        "temperature": own.rollout.temperature,
        "longest_sequence": longest_sequence(own, facts.of_split(config, "eval")),
        "rewards": all_reward_names(own),
    }

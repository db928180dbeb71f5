"""The `LoginKind` of a diffusers pipeline, whose rows are prompts, and for SFT their images."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config.errors import BadInput
from ...config.schema import PIPELINE_INDEX, Algorithm, Config, LaterJob, may_change
from ...config.schema.diffusion import FLOW_METHODS
from ...data.preparation.captions import Captioning, captioned_sets
from ...data.preparation.earlier import EarlierData
from ...data.preparation.storing import check_first_of, evaluated_sets
from ...data.store import Rows
from ...models.diffusion import Canvas, DiffusionFamily, is_pipeline, read_pipeline
from ...models.diffusion.stored import ADAPTER, adapted_modules, describe_pipeline, linear_modules
from ...models.files import locate_model
from ...models.hub import fetch_pipeline
from ...models.lora.initial import SETTINGS
from ...protocol.run.directory import Facts, Run
from ...rewards.batch import Batch
from ...rewards.row_check import RewardCheck
from ..login_node.initial_adapter import settle_pipeline_adapter
from .base import Prepared, check_folder_or_parent

if TYPE_CHECKING:  # they are slow to import, and most commands need neither
    from .saved import SavedFile
    from .trying import KindTrial, TrialRequest


class DiffusionLogin:
    def check_model(self, config: Config) -> Config:
        check_folder_or_parent(config, partial(_check_folder, config))
        return config

    def check_first_rows(self, config: Config) -> None:
        check_first_of(captioned_sets(config), RewardCheck(config))

    def prepare(
        self,
        config: Config,
        rows: Path,
        run: Run | None,
        trial: int,
        earlier: EarlierData | None,
        most_rows: int | None = None,
    ) -> Prepared:
        model, adapter = run.model if run else _locate(config), None
        family, weights = read_pipeline(model), describe_pipeline(model)
        if config.lora.path and not run:
            config, adapter = settle_pipeline_adapter(config, model)
        config = _with_targets(config, family) if config.lora.is_on else config
        storing = Captioning(config, rows, RewardCheck(config), None, family, _tokenizer(model))
        sets, of_run = captioned_sets(config), run.data if run and not earlier else None
        sets = evaluated_sets(config, sets) if of_run else sets
        parts, counts = storing.store_all(sets, of_run, earlier, most_rows)
        facts = Facts(
            config.model.path,
            weights.parameters,
            weights.dtype,
            stop_token_ids=[],
            context_length=None,
            longest_prompt=max(max(part.lengths) for part in parts),
            rows=counts,
            unloaded_parameters=weights.unloaded_parameters,
            model_bytes=weights.file_bytes,
        )
        first = Rows(rows, "train" if "train" in counts else "eval")[0]
        return Prepared(rows, config, model, facts, str(first.prompt), adapter)

    def check_kept_rows(self, config: Config, run: Run) -> list[str]:
        return []

    def sampling_report(self, config: Config, facts: Facts) -> dict[str, Any]:
        noisy = {"noisy_steps": config.noisy_steps}
        own = None if config.algorithm.is_offline else vars(config.diffusion) | noisy
        return {"diffusion": own}

    def without_method(self, config: Config) -> Config:
        keys = {f"diffusion.{key}" for method in FLOW_METHODS.values() for key in method.keys}
        usual = {key: Config().value(key) for key in keys if not may_change(LaterJob.EVAL, key)}
        return config.with_values(usual | {"algorithm": Algorithm("flow_grpo")})

    def evaluation_settings(self, config: Config) -> dict[str, Any]:
        own = config.diffusion
        return {"denoising_steps": own.eval_steps, "guidance": own.guidance}

    def trial(self, config: Config, request: "TrialRequest", rows: Path) -> "KindTrial":
        from .diffusion_try import DiffusionTrial

        return DiffusionTrial(config, request, rows)

    def saved_samples(
        self, config: Config, file: "SavedFile", hide_torch: bool
    ) -> tuple[Config, Iterator[Batch]]:
        from .diffusion_score import saved_pixels

        return config, saved_pixels(config, file)


def _check_folder(config: Config, folder: Path) -> None:
    if is_pipeline(folder):
        return _check_pipeline(config, folder)
    if (folder / ADAPTER).exists() or (folder / SETTINGS).exists():
        raise BadInput(
            f"model.path: {folder} is an adapter, which names no model. Give "
            f"model.path=THE_MODEL lora.path={folder}, or the run that made it."
        )
    raise BadInput(
        f"model.path: {folder} has no {PIPELINE_INDEX}, and so is no diffusers pipeline. Many "
        "generators are published twice, and Wan's pipelines have names that end in -Diffusers."
    )


def _locate(config: Config) -> Path:
    if os.path.isabs(config.model.path):
        return locate_model(config.model.path)
    return fetch_pipeline(config.model.path, partial(_check_pipeline, config))


def _check_pipeline(config: Config, folder: Path) -> None:
    """Refuse a pipeline that cannot train as the config asks. Its weights need not be there."""
    try:
        family = read_pipeline(folder)
    except BadInput as error:
        raise BadInput(f"model.path: {error}") from None
    try:
        family.latent_shape(Canvas.of(config.diffusion))
    except BadInput as error:
        raise BadInput(f"diffusion.height, width and frames: {error}") from None
    own, data = config.diffusion, config.data
    begins = own.first_frame or family.first_frame == "required"
    refusals = {
        "diffusion.first_frame: this model cannot begin from a frame": (
            own.first_frame and family.first_frame == "never"
        ),
        "diffusion.first_frame=false, but this model needs one": begins
        and own.first_frame is False,
        "a video from a first frame needs diffusion.frames above 1": begins and own.frames == 1,
        "data.video_key and data.video_args need diffusion.frames above 1": (
            own.frames == 1 and (data.video_key or data.video_args)
        ),
        "diffusion.skip_guardrail does nothing, since this model has no guardrail": (
            own.skip_guardrail and not family.guardrail
        ),
        f"{family.guardrail} Then set diffusion.skip_guardrail=true.": (
            family.guardrail and not own.skip_guardrail
        ),
    }
    for refusal in (text for text, applies in refusals.items() if applies):
        raise BadInput(refusal)


def _with_targets(config: Config, family: DiffusionFamily) -> Config:
    """Settle `lora.targets`. A model may lack some of its family's, but none of the user's."""
    if config.lora.targets:
        adapted_modules(family.folder.path, config.lora.targets)
        return config
    names = [f".{name}" for name in linear_modules(family.folder.path)]
    found = [end for end in family.lora_targets if any(n.endswith(f".{end}") for n in names)]
    return config.with_derived({"lora.targets": found})


def _tokenizer(model: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model / "tokenizer", trust_remote_code=False)
    except Exception as error:
        raise BadInput(f"model.path: cannot read {model / 'tokenizer'}: {error}") from None

"""Whether a method fits the model, from its small files and its tensors' names."""

import json
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.schema import Config
from ..protocol.run.directory import Facts
from .families import NO_VIDEO, NO_VISION, can_see, family_of, read_family
from .files import load_tokenizer_and_config, locate_model
from .shape import read_shape
from .tensors.headers import describe_weights, head_shapes, tensor_shapes
from .trained_weights import check_patterns, trained_weights

_EPISODE_TOKENS = 8192


def check_method_fits(config: Config, model: Path, model_config: Any) -> None:
    """Raises BadInput if the config asks for something that this model cannot do."""
    from transformers.models.auto import modeling_auto

    algorithm, text_family = config.algorithm, family_of(model_config)
    kind = read_family(model).name
    scorers = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if _has_scoring_head(config) and kind not in scorers:
        raise BadInput(f"algorithm.name={algorithm.name} needs a scoring head, and {kind} has none")
    wants_images = config.model.images or config.data.image_key or config.data.image_args
    if wants_images and not may_show_images(config, model):
        raise BadInput(f"model.images, data.image_key or data.image_args is set: {NO_VISION}")
    if (config.data.video_key or config.data.video_args) and not may_show_images(config, model):
        raise BadInput(f"data.video_key or data.video_args is set: {NO_VIDEO}")
    if config.trainer.router_balance and not text_family.experts_per_token:
        raise BadInput(f"trainer.router_balance: a {kind} has no experts")
    if config.rollout.router_replay and not text_family.experts_per_token:
        raise BadInput(f"rollout.router_replay: a {kind} has no experts")
    if algorithm.score_centering > model_config.vocab_size:
        raise BadInput("algorithm.score_centering exceeds the model's vocabulary")
    if config.mtp.train:
        _check_mtp(config, model)
    _check_patterns(config, model)


def may_show_images(config: Config, model: Path) -> bool:
    """Whether the rows may hold images, while `model.images` is not yet settled."""
    return config.model.images is not False and can_see(model)


def settle_images(config: Config, model: Path, data_has_images: bool) -> Config:
    """Decides `model.images`, once for the whole run, when all its rows have been read."""
    needs_text = _has_scoring_head(config) or bool(config.distill.teachers) or config.mtp.train
    if config.model.images is None:
        could_come = bool(config.environments) and may_show_images(config, model) and not needs_text
        config = config.with_derived({"model.images": data_has_images or could_come})
    if config.model.images and needs_text:
        raise BadInput("a run that shows images can have no critic, scoring head, teacher or mtp")
    return config


def _has_scoring_head(config: Config) -> bool:
    return config.algorithm.has_critic or config.algorithm.name == "reward_model"


def _check_mtp(config: Config, model: Path) -> None:
    family, rollout, method = read_family(model), config.rollout, config.algorithm.name
    if not (layout := family.text.mtp):
        raise BadInput(f"mtp.train: slurmrl knows no MTP head for a {family.name}")
    if "projection.weight" not in head_shapes(model) or not layout.depth:
        raise BadInput(f"mtp.train: this {family.name} comes without its MTP head")
    refusals = {
        f"the model has {layout.depth} heads in a row, and slurmrl trains one": layout.depth > 1,
        "under lora the head would be frozen too": config.lora.is_on,
        f"it needs RL or SFT, and the method is {method}": method in ("dpo", "reward_model"),
        "workers cannot hold the head with rollout.fp8_weights": rollout.fp8_weights,
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(f"mtp.train: {message}")
    has_mask = rollout.most_kept or config.evaluation.rollout.most_kept
    if config.mtp.drafts and (has_mask or rollout.router_replay):
        raise BadInput(
            "mtp: a worker that speculates cannot report what top_p, top_k or "
            "router_replay need. With mtp.draft_tokens=0, the head only trains."
        )


def _check_patterns(config: Config, model: Path) -> None:
    """Each pattern of parameters must match one, given the names in the model's files."""
    names = trained_weights(config).parameter_names(
        list(tensor_shapes(model, images=True)), read_shape(model)
    )
    if config.algorithm.name == "reward_model":
        names.append("score.weight")
    check_patterns(config.trainer, names)


def episode_limit(config: Config, context: int | None) -> int | None:
    """The most tokens that one conversation may have, or None in a run without episodes."""
    if not config.environment.is_on:
        return None
    limit = config.environment.max_tokens or min(context or _EPISODE_TOKENS, _EPISODE_TOKENS)
    if context and limit > context:
        raise BadInput(f"environment.max_tokens={limit} exceeds the model's {context} positions")
    return limit


def longest_sequence(config: Config, facts: Facts) -> int:
    """The most tokens that a prompt of any data set and its completion or episode can have."""
    if config.algorithm.is_offline:
        return facts.longest_prompt
    prompts = facts.prompts_by_set(config).items()
    return max(_sequence_limit(config, key, prompt, facts) for key, prompt in prompts)


def longest_generated(config: Config, facts: Facts) -> int:
    """Like `longest_sequence`, for a worker, which also generates the evaluations."""
    if config.algorithm.is_offline:
        return facts.longest_prompt
    prompts = facts.prompts_by_set(config).items()
    return max(_sequence_limit(use, k, n, facts) for k, n in prompts for use in config.uses_of(k))


def check_context(config: Config, facts: Facts) -> None:
    """Refuses completions or episodes that would not fit the model, given the prepared prompts."""
    for key, prompt in () if config.algorithm.is_offline else facts.prompts_by_set(config).items():
        for use in config.uses_of(key):
            tokens = _sequence_limit(use, key, prompt, facts)
            is_own = use.length_key(key) == "eval.max_new_tokens"
            if is_own and tokens <= use.for_set(key).rollout.max_new_tokens:
                advice = "Raise eval.max_tokens too."
                raise BadInput(f"eval.max_new_tokens fills an episode's {tokens} tokens. {advice}")
            if facts.context_length and tokens > facts.context_length:
                raise BadInput(
                    f"{use.length_key(key)}={tokens - prompt} and the longest prompt's {prompt} "
                    f"tokens exceed the model's {facts.context_length} positions"
                )


def _sequence_limit(config: Config, set_key: str, prompt: int, facts: Facts) -> int:
    view = config.for_set(set_key)
    try:
        return episode_limit(view, facts.context_length) or prompt + view.rollout.max_new_tokens
    except BadInput as error:
        raise BadInput(config.in_terms_of(set_key, str(error))) from None


def check_teachers(config: Config, tokenizer: Any, model_config: Any, longest: int) -> int:
    """Checks that each teacher can read the policy's tokens. Returns their total parameters."""
    parameters = 0
    for index, teacher in enumerate(config.distill.teachers):
        key = f"distill.teachers.{index}.path"
        try:
            folder = locate_model(teacher.path)
            its_tokenizer, its_config = load_tokenizer_and_config(folder)
            parameters += describe_weights(folder, images=False).parameters
        except BadInput as error:
            raise BadInput(str(error).replace("model.path", key)) from None
        if differing := its_tokenizer.get_vocab().items() ^ tokenizer.get_vocab().items():
            raise BadInput(
                f"{key}: its tokenizer differs from that of model.path, as in the token "
                f"{min(differing)[0]!r}. A teacher must read the very tokens that were sampled."
            )
        if its_config.vocab_size < model_config.vocab_size:
            raise BadInput(f"{key}: its vocabulary is smaller than that of model.path")
        if longest > (getattr(its_config, "max_position_embeddings", None) or longest):
            raise BadInput(f"{key}: its context is shorter than a prompt and its completion")
    return parameters


def describe_as_scorer(model: Path, stops: list[int]) -> None:
    """Makes the run's copy of the config that of a reward model, which its export then inherits."""
    settings = json.loads((model / "config.json").read_bytes())
    names = [name.removesuffix("LMHeadModel") for name in settings.get("architectures") or [""]]
    settings["architectures"] = [n.partition("For")[0] + "ForSequenceClassification" for n in names]
    settings |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    if settings.get("pad_token_id") in stops:  # transformers would score the token before it
        settings["pad_token_id"] = None
    (model / "config.json").write_text(json.dumps(settings, indent=2))

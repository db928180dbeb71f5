"""Settings of a method that cannot work together, or that would do nothing."""

import math
from dataclasses import is_dataclass, replace

from ..errors import BadInput, suggest
from ..kinds import KINDS, foreign_keys
from ..references import EPISODE_REWARDS, is_function
from ..schema import POLICY_LOSSES, Config, Data, LaterJob, Source, may_change
from ..schema.diffusion import FLOW_METHODS
from ..schema.rollout import LEAST_TEMPERATURE
from .robots import check_robot

_OFFLINE_KEYS = {
    "sft": ("aggregation",),
    "dpo": ("beta", "preference_loss"),
    "reward_model": (),
}


def check_method(config: Config, trains: bool = True) -> None:
    """Refuse the first such setting, with a message that names its keys."""
    algorithm = config.algorithm
    _check_kind(config)
    if not algorithm.has_critic:
        _refuse_unused("critic", config.critic, "algorithm.baseline=critic")
    if not config.distill.teachers:
        _refuse_unused("distill", config.distill, "distill.teachers")
    if not config.lora.is_on:
        _refuse_unused("lora", config.lora, "lora.rank")
    if config.data.order != "pass_rate":
        _refuse_unused("data.pass_rate", config.data.pass_rate, "data.order=pass_rate")
    elif algorithm.is_offline or not config.has_rewards or config.rollout.group_size < 2:
        raise BadInput(
            "data.order=pass_rate compares the rewards of a prompt's samples, so it needs "
            "rollouts, rewards, and a rollout.group_size of at least 2"
        )
    if not config.mtp.train:
        _refuse_unused("mtp", config.mtp, "mtp.train")
    for key in ("environment", *(f"{key}.environment" for key in config.data.sources)):
        if not (environment := config.value(key)).is_on:
            _refuse_unused(key, replace(environment, fn=None), f"{key}.fn, tools or agent")
    for key in config.data.sources:
        for use in config.uses_of(key):
            _check_data_set(use, key)
    check_evaluation(config)
    if config.trainer.early_backward and (setting := need_for_whole_batch(config)):
        raise BadInput(f"trainer.early_backward cannot be used with {setting}")
    if config.trainer.early_backward and config.rollout.sleep:
        raise BadInput("trainer.early_backward needs the roles to run at once, not rollout.sleep")
    if config.trainer.shard_within_node and config.trainer.zero_stage in (1, 2):
        raise BadInput("trainer.shard_within_node needs trainer.zero_stage=3")
    if config.trainer.shard_within_node and config.trainer.degrees.cuts_weights:
        raise BadInput(
            "trainer.shard_within_node cannot be used with trainer.tensor_parallel or "
            "expert_parallel, since DeepSpeed would gather a node's different pieces as one"
        )
    if algorithm.is_offline:
        _check_offline(config)
    else:
        _check_online(config)
    if check := {"diffusion": _check_diffusion, "robot": check_robot}.get(config.model.kind):
        check(config, trains)


def need_for_whole_batch(config: Config) -> str | None:
    """Name the first setting under which a group's gradient depends on the rest of its batch."""
    algorithm, kind = config.algorithm, KINDS[config.model.kind]
    needs = {
        f"algorithm.name={algorithm.name}": algorithm.is_offline,
        kind.title: not kind.updates_in_parts,
        f"algorithm.baseline={algorithm.baseline}": algorithm.baseline in ("batch", "critic"),
        "algorithm.scale=batch": algorithm.scale == "batch",
        "algorithm.advantage": algorithm.advantage,
        "algorithm.correction=m2po": algorithm.correction == "m2po",
        "algorithm.minibatches or epochs": algorithm.updates > 1,
        # These are means over other things than the policy's loss, so no one factor fits the sum.
        "algorithm.extra_losses": algorithm.extra_losses,
        "trainer.router_balance": config.trainer.router_balance,
        "trainer.zero_stage=1": config.trainer.zero_stage == 1,  # its optimizer has no loss scale
    }
    return next((setting for setting, applies in needs.items() if applies), None)


def _check_kind(config: Config) -> None:
    kind, name, data = KINDS[config.model.kind], config.algorithm.name, config.data
    usual = Config(data=Data([Source()] * len(data.train), [Source()] * len(data.eval)))
    what = f"model.path is {kind.title}"
    if name not in kind.methods:
        other = next(each for each in KINDS.values() if name in each.methods)
        mark = f", whose folder has a {other.file}" if other.file != kind.file else ""
        raise BadInput(
            f"{what}, so algorithm.name must be one of {', '.join(kind.methods)}. "
            f"{name} is for {other.title}{mark}."
        )
    for key in foreign_keys(config):
        if (value := config.value(key)) not in (usual.value(key), config.derived.get(key, ...)):
            key += f".{_changed(value)[0]}" if is_dataclass(value) else ""
            raise BadInput(f"{key} does nothing here, since {what}")


def _check_diffusion(config: Config, trains: bool) -> None:
    own, name = config.diffusion, config.algorithm.name
    for key in _changed(own):
        readers = [each for each, method in FLOW_METHODS.items() if key in method.keys]
        is_given = config.derived.get(f"diffusion.{key}") != getattr(own, key)
        is_for_eval = not trains and may_change(LaterJob.EVAL, f"diffusion.{key}")
        if is_given and readers and name not in readers and not is_for_eval:
            raise BadInput(
                f"diffusion.{key} does nothing in {name}. It is for {', '.join(readers)}."
            )
    refusals = {
        "diffusion.window must not exceed diffusion.steps": (own.window or 0) > own.steps,
        "diffusion.noise=cps needs a diffusion.noise_level of at most 1": (
            own.noise == "cps" and own.noise_level > 1
        ),
        "diffusion.negative_prompt does nothing with diffusion.guidance=1": (
            own.negative_prompt and own.guidance == 1
        ),
        "a diffusion model needs algorithm.scale=batch or group": config.algorithm.scale == "none",
        "ddrl has no reference model for algorithm.kl. Its regulariser is diffusion.sft_weight.": (
            name == "ddrl" and config.algorithm.kl
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(message)


def _check_data_set(config: Config, key: str) -> None:
    view, lineage = config.for_set(key), config.data.lineage(key)
    if view.environment.is_on:
        try:
            _check_environment(view)
        except BadInput as error:
            raise BadInput(config.in_terms_of(key, str(error))) from None
    if config.algorithm.is_offline and lineage[key].max_new_tokens:
        raise BadInput(f"{key}.max_new_tokens does nothing in {config.algorithm.name}")
    if config.has_rewards and not (view.has_rewards or config.distill.teachers):
        raise BadInput(f"{key} has no environment, so it needs rewards, such as `[{{fn: math}}]`")
    is_unplaced = key.startswith("data.eval.") and len(lineage) == 1
    if is_unplaced and not lineage[key].environment.is_given and config.data.has_own_environments:
        raise BadInput(
            f"{key} does not say which environment plays it. Give it the `name` of a training set, "
            "an environment of its own, or `environment: none`."
        )


def check_evaluation(config: Config) -> None:
    """Refuse the settings of the `eval` section that cannot work."""
    own, temperature = config.eval, config.evaluation.rollout.temperature
    refusals = {
        f"eval.temperature must be 0, which is greedy, or at least {LEAST_TEMPERATURE}": (
            0 < temperature < LEAST_TEMPERATURE
        ),
        f"eval.temperature=0 is greedy, so all {own.samples} samples would be the same": (
            own.samples > 1 and not temperature
        ),
        "eval.max_tokens limits episodes, and there is no environment. Set eval.max_new_tokens.": (
            own.max_tokens and not config.environments
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(message)


def _changed(section: object) -> list[str]:
    """The fields of a section that differ from their defaults, apart from the method's name."""
    given, defaults = vars(section), vars(type(section)())
    return [name for name in given if given[name] != defaults[name] and name != "name"]


def _refuse_unused(key: str, section: object, switch: str) -> None:
    for name in _changed(section):
        raise BadInput(f"{key}.{name} does nothing without {switch}")


def _check_environment(config: Config) -> None:
    env, algorithm = config.environment, config.algorithm
    loops = [env.agent, env.command, env.fn or env.tools or env.mcp]
    refusals = {
        f"an environment needs rollouts, and {algorithm.name} has none": algorithm.is_offline,
        "an agent brings its own loop and tools. Keep one of environment.agent, "
        "environment.command, and environment.fn, tools or mcp.": (
            len([loop for loop in loops if loop]) > 1
        ),
        f"{env.fn} brings its own loop and tools. Remove environment.tools and mcp.": (
            env.has_loop and (env.tools or env.mcp)
        ),
        "environment.mcp: each server needs a command": not all(s.command for s in env.mcp),
        "environment.args does nothing without environment.fn or environment.agent": (
            env.args and not (env.fn or env.agent)
        ),
        "environment.policy_names does nothing without environment.agent or command": (
            env.policy_names and not env.has_agent
        ),
        "environment.python does nothing without `python` in environment.tools": (
            env.python and "python" not in env.tools
        ),
        "environment.python.seconds must be under half of environment.step_timeout_seconds": (
            "python" in env.tools
            and isinstance(seconds := env.python.get("seconds", 10), int | float)
            and 2 * seconds >= env.step_timeout_seconds
        ),
        "environment.tools alone give no reward. Add rewards, such as `[{fn: math}]`.": (
            not (env.scores_itself or config.rewards or config.distill.teachers)
        ),
        "environment.discount does nothing with a critic or algorithm.advantage": (
            env.discount != 1 and (algorithm.has_critic or algorithm.advantage)
        ),
        "environment.max_tokens must exceed rollout.max_new_tokens": (
            (env.max_tokens or math.inf) <= config.rollout.max_new_tokens
        ),
        f"{config.rewards_key}: the names {' and '.join(EPISODE_REWARDS)} are the episode's own": (
            any(reward.name in EPISODE_REWARDS for reward in config.rewards)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(message)


def _check_offline(config: Config) -> None:
    name = config.algorithm.name
    for key in _changed(config.algorithm):
        if key not in _OFFLINE_KEYS[name]:
            raise BadInput(f"algorithm.{key} does nothing in {name}, which has no rollouts")
    for key in {"top_p", "top_k", "router_replay"}.intersection(_changed(config.rollout)):
        raise BadInput(f"rollout.{key} does nothing in {name}, which has no rollouts")
    if config.algorithm.aggregation == "constant":
        raise BadInput("algorithm.aggregation=constant needs rollouts, for their max_new_tokens")
    if config.distill.teachers:
        raise BadInput(f"distill.teachers need rollouts, and {name} has none")


def _check_online(config: Config) -> None:
    algorithm, distill, size = config.algorithm, config.distill, config.rollout.group_size
    has_own_advantage, has_critic = bool(algorithm.advantage), algorithm.has_critic
    centres = bool(algorithm.score_centering)
    if algorithm.loss not in POLICY_LOSSES and not is_function(algorithm.loss):
        advice = suggest(algorithm.loss, [*POLICY_LOSSES, "file.py:function"])
        raise BadInput(f"algorithm.loss: unknown loss {algorithm.loss!r}. {advice}")
    by_group = algorithm.baseline in ("group", "leave_one_out") or algorithm.scale == "group"
    scorer, example = KINDS[config.model.kind].scored_by
    names = [loss.label for loss in algorithm.extra_losses]
    refusals = {
        f"{scorer} is required, such as `{scorer}={example}`": (
            not config.has_rewards and not distill.teachers and algorithm.name != "distill"
        ),
        "algorithm.name=distill needs distill.teachers": (
            algorithm.name == "distill" and not distill.teachers
        ),
        "data.eval needs rewards, such as `eval.rewards: [{fn: math}]`": (
            not config.evaluation.has_rewards and config.data.evaluates
        ),
        "algorithm.baseline=critic and algorithm.replace_flat need rewards": (
            not config.has_rewards and (has_critic or algorithm.replace_flat)
        ),
        "rollout.group_size must be at least 2, since samples are compared within a group": (
            size < 2
            and config.has_rewards
            and (algorithm.replace_flat or (by_group and not has_own_advantage))
        ),
        "algorithm.minibatches must not exceed trainer.prompts_per_step": (
            algorithm.minibatches > config.trainer.prompts_per_step
        ),
        "algorithm.advantage takes the place of algorithm.baseline=critic. Keep one.": (
            has_own_advantage and has_critic
        ),
        "algorithm.baseline=critic needs algorithm.scale=batch or none": (
            has_critic and algorithm.scale == "group"
        ),
        "critic.warmup_steps leaves the policy no step to train in": (
            config.critic.warmup_steps >= config.trainer.steps and not config.trainer.epochs
        ),
        "algorithm.score_centering needs one update per batch: minibatches=1 and epochs=1": (
            centres and algorithm.updates > 1
        ),
        "algorithm.score_centering needs algorithm.correction=cap, band or none": (
            centres and algorithm.correction in ("sequence", "m2po")
        ),
        "algorithm.score_centering needs algorithm.loss=ppo, cispo or sapo": (
            centres and algorithm.loss not in ("ppo", "cispo", "sapo")
        ),
        "algorithm.dual_clip needs algorithm.loss=ppo or gspo": (
            algorithm.dual_clip is not None and algorithm.loss not in ("ppo", "gspo")
        ),
        "algorithm.sapo_temperatures must be two numbers": len(algorithm.sapo_temperatures) != 2,
        "algorithm.beta and algorithm.preference_loss are for dpo. A KL term is algorithm.kl.": (
            bool({"beta", "preference_loss"} & set(_changed(algorithm)))
        ),
        "algorithm.extra_losses: each needs a name of its own": (
            len({"policy", "kl", "entropy", "value", "distill", *names}) < 5 + len(names)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise BadInput(message)

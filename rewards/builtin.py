"""The built-in rewards by name, and checking their arguments."""

from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ..config.errors import BadInput, suggest
from ..config.schema import Config, Reward
from . import text
from .batch import Batch, Builtin, Medium
from .code import Code
from .model import RewardModel
from .served import Judge, Remote
from .visual.clip import Clip
from .visual.cosmos import CosmosRemote
from .visual.geneval import GenEval
from .visual.judge import VisionJudge
from .visual.ocr import Ocr

BUILTINS: dict[str, Any] = {
    "math": text.Math,
    "exact": text.Exact,
    "regex": text.Regex,
    "multiple_choice": text.MultipleChoice,
    "format": text.Format,
    "length": text.Length,
    "code": Code,
    "reward_model": RewardModel,
    "judge": Judge,
    "remote": Remote,
    "clip": Clip,
    "geneval": GenEval,
    "ocr": Ocr,
    "vision_judge": VisionJudge,
}


def make_builtin(reward: Reward, max_new_tokens: int) -> Builtin:
    """Make the built-in that `reward.fn` names, after checking its `args`."""
    is_cosmos = reward.fn == "remote" and "cosmos" in reward.args
    kind: Any = CosmosRemote if is_cosmos else BUILTINS[reward.fn]
    hints = get_type_hints(kind)
    arguments = ({"limit": max_new_tokens} if kind is text.Length else {}) | reward.args
    known = {field.name: field for field in fields(kind)}
    for name, value in arguments.items():
        if name not in known:
            advice = suggest(name, known) if known else "It takes none."
            raise BadInput(f"{reward.fn} has no argument {name!r}. {advice}")
        if not _has_type(value, hint := hints[name]):
            wanted = hint.__name__ if isinstance(hint, type) else hint
            advice = " Quote it." if _has_type("", hint) else ""
            raise BadInput(f"{name} must be of type {wanted}, not {value!r}.{advice}")
    for name, field in known.items():
        if name not in arguments and field.default is field.default_factory is MISSING:
            raise BadInput(f"{reward.fn} needs the argument {name!r}")
    return kind(**arguments)


def builtins_of(config: Config) -> list[Builtin | None]:
    """Return an entry for each of the config's rewards: the built-in, or None for a user's."""
    made: list[Builtin | None] = []
    for index, reward in enumerate(config.rewards):
        try:
            is_builtin = reward.fn in BUILTINS
            made.append(make_builtin(reward, config.rollout.max_new_tokens) if is_builtin else None)
        except BadInput as error:
            raise BadInput(f"{config.rewards_key}.{index}.args: {error}") from None
    return made


def time_limit(reward: Reward, builtin: Builtin | None, batch: Batch) -> float:
    """Return the seconds after which a call for this batch is killed."""
    return reward.timeout_seconds + (builtin.extra_seconds(batch.size) if builtin else 0)


def check_medium(config: Config, medium: Medium) -> None:
    """Refuse the built-in rewards, of training or evaluation, that cannot score this medium."""
    for key, each in config.reward_lists.items():
        for index, builtin in enumerate(builtins_of(each)):
            try:
                if builtin:
                    builtin.check_medium(medium)
            except BadInput as error:
                raise BadInput(f"{key}.{index}.fn={each.rewards[index].fn}: {error}") from None


def _has_type(value: Any, hint: Any) -> bool:
    if isinstance(hint, UnionType):
        return any(_has_type(value, option) for option in get_args(hint))
    if get_origin(hint) is list:
        return isinstance(value, list) and all(_has_type(item, get_args(hint)[0]) for item in value)
    return type(value) is (get_origin(hint) or hint) or (hint is float and type(value) is int)

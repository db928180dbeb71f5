"""The default for `rollout.max_new_tokens`, from the model's context and from whether its chat
template has it think first."""

from ...config.schema import Config
from ...models.checks import episode_limit
from ...models.files import load_tokenizer_and_config, locate_model
from ..prompts import Encoder

_KEY = "rollout.max_new_tokens"
_UNKNOWN_CONTEXT = 8192
_LONGEST_ANSWER, _LONGEST_THOUGHT = 4096, 32768
_LEAST_ROOM_TO_THINK = 4096


class Lengths:
    """Derives the completions' limit in two steps, unless the user has set it.

    Before the rows are read, completions get a minimum, which every prompt must leave room for.
    Afterwards, `settle` raises it to what the longest prompt leaves.
    """

    def __init__(self, config: Config, encoder: Encoder, context: int | None):
        self.config, self._wanted = config, 0
        """The config to prepare the prompts with, which has that minimum."""
        if _KEY not in config.derived:
            return
        self._model_context = context
        self._context = min([context or _UNKNOWN_CONTEXT, *_teachers_contexts(config)])
        thinks = config.data.chat_template and encoder.chat.lets_think()
        for key, environment in config.environments.items() if thinks else ():
            if environment.max_tokens is None:
                longest = min(self._context, _LONGEST_THOUGHT)
                config = config.with_derived({f"{key}.max_tokens": longest})
        # `Config.for_set` lowers the default for a set whose episodes are shorter than the others'.
        most = max(
            view.environment.max_tokens or self._context for view in _sharing(config).values()
        )
        half = min(self._context, most) // 2
        least = max(config.rollout.max_new_tokens, _LEAST_ROOM_TO_THINK if thinks else 0)
        self.config = config.with_derived({_KEY: min(least, half)})
        plain = min(self._context // 8, _LONGEST_ANSWER)
        self._wanted = min(half, _LONGEST_THOUGHT if thinks else plain)

    def settle(self, longest_prompt: int, by_set: dict[str, int] | None) -> Config:
        """Return the config with the final `rollout.max_new_tokens`. `by_set` has the longest
        prompt of each data set, where that is known."""
        if not self._wanted:
            return self.config
        most = self._wanted
        for key, view in _sharing(self.config).items():
            limit = min(self._context, episode_limit(view, self._model_context) or self._context)
            room, ceiling = (
                limit - (by_set or {}).get(key, longest_prompt),
                view.environment.max_tokens,
            )
            if not ceiling or room < ceiling // 2:
                most = min(most, room)
        return self.config.with_derived({_KEY: max(self.config.rollout.max_new_tokens, most)})


def _sharing(config: Config) -> dict[str, Config]:
    """The views of the data sets without a limit of their own, or else the top level's."""
    views = {key: v for key, v in config.for_sets().items() if config.length_key(key) == _KEY}
    return views or {"": config.for_set("")}


def _teachers_contexts(config: Config) -> list[int]:
    folders = (locate_model(each.path, weights=False) for each in config.distill.teachers)
    settings = (load_tokenizer_and_config(folder)[1] for folder in folders)
    return [size for c in settings if (size := getattr(c, "max_position_embeddings", None))]

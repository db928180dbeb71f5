"""The `model` and `data` sections."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import PurePath
from typing import Annotated, Any, Literal

from .environment import Environment
from .keys import EVAL, REQUIRED, RESUME, TOKENS, Bounds


@dataclass(frozen=True)
class Model:
    """The model that the run begins with."""

    path: str = REQUIRED
    """A folder in Hugging Face format, or a name on the hub. The weights must be safetensors.
    It may be [a LoRA adapter](lora.md#beginning-from-an-adapter), or
    [another run](stages.md#stages) as `RUN` or `RUN@STEP`, even one that is unfinished.
    Or it is [a diffusers pipeline](diffusion.md#where-a-run-begins), or
    [a LeRobot policy](robots.md)."""
    kind: Literal["text", "diffusion", "robot"] = "text"
    """The kind of policy, which follows from `model.path`, or for a name on the hub from the other
    keys. Give it only where those do not tell."""
    images: bool | None = None
    """Whether the run may show images. If not, [no GPU holds the vision
    tower](training.md#towers-and-other-parts-that-do-not-train). Default: if the data has images,
    or an environment or an agent could send one."""


@dataclass(frozen=True)
class Source:
    """One data set: an entry of `data.train` or `data.eval`."""

    path: str = ""
    """A file, a folder, a glob, or a data set on the hub. It is required, unless the environment
    [brings its own rows](adapters.md#verifiers), or `tasks` are named."""
    name: str | None = None
    """Its name in `rewards.N.sources`, and that of an evaluation set's curve. Default: from the
    path."""
    weight: Annotated[float | None, Bounds(ge=0)] = None
    """Its share of the prompts, against the others' weights. With none, rows count alike."""
    weight_at: Annotated[dict[str, float | None], Bounds(ge=0)] = field(default_factory=dict)
    """Its weight at later steps, such as `{100: 1, 300: 0}`. The weight
    [moves in a straight line](curricula.md#weights-that-change) from each to the next."""
    subset: str | None = None
    """A configuration of a hub data set or of a folder's README.md, or a subfolder."""
    split: str | None = None
    """The split of a hub data set or of [a folder](data.md#splits-and-subsets). Default: `train`;
    for evaluation, the only other one."""
    args: dict[str, Any] = field(default_factory=dict)
    """[How to read the files](data.md#formats), or more arguments for `load_dataset`."""
    transform: str | None = None
    """Replaces `data.transform` for this data set."""
    prompt_key: str | None = None
    """Replaces `data.prompt_key` for this data set."""
    answer_key: str | None = None
    """Replaces `data.answer_key` for this data set."""
    prompt_template: str | None = None
    """Replaces `data.prompt_template` for this data set."""
    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this data set."""
    pass_rates: str | None = None
    """A file of pass rates from `eval`. [Only the rows within the two bounds
    below](evaluation.md#training-on-prompts-of-the-right-difficulty) are trained on."""
    min_pass_rate: Annotated[float | None, Bounds(ge=0, le=1)] = None
    """The lowest pass rate to train on. Default: any above 0."""
    max_pass_rate: Annotated[float | None, Bounds(ge=0, le=1)] = None
    """The highest pass rate to train on. Default: any below 1."""
    tasks: list[str] = field(default_factory=list)
    """A robot's [tasks](robots.md#tasks-and-initial-states) in the simulator, in place of a path.
    With a path, only the rows of these tasks are read."""
    initial_states: Annotated[int | None, Bounds(ge=1, le=10**6)] = None
    """From how many initial states each of those tasks is played."""
    first_state: Annotated[int | None, Bounds(ge=0, le=2 * 10**9)] = None
    """The first of them. Default: 0, or in `data.eval` the first after those that are trained
    on."""
    max_new_tokens: Annotated[int | None, TOKENS, RESUME | EVAL] = None
    """Replaces `rollout.max_new_tokens` for this data set."""
    environment: Annotated[Environment, RESUME] = field(default_factory=Environment)
    """[Replaces `environment`](environments.md#mixtures) for this data set, and has the same keys.
    With `none`, its samples are plain completions."""

    @property
    def states(self) -> range:
        """The initial states of each of `tasks`."""
        return range(first := self.first_state or 0, first + (self.initial_states or 0))

    @property
    def schedule(self) -> dict[int, float]:
        """Its weights by step, in order. `weight` is that of the first step."""
        points = {1: self.weight} | {
            int(step): w for step, w in self.weight_at.items() if w is not None
        }
        return {step: w for step in sorted(points) if (w := points[step]) is not None}

    def weight_in(self, step: int) -> float:
        points = list(self.schedule.items())
        for (start, first), (end, last) in pairwise(points):
            if start < step < end:
                return first + (last - first) * (step - start) / (end - start)
        return next((weight for at, weight in points if at >= step), points[-1][1])


@dataclass(frozen=True)
class PassRate:
    """The settings of `data.order=pass_rate`."""

    least_chance: Annotated[float, Bounds(ge=0.01, le=1)] = 0.1
    """The chance, in each epoch, of drawing a prompt whose samples have all scored alike. It lets a
    hopeless prompt be found again once it is learnable."""
    returns: Annotated[int, Bounds(ge=0, le=16)] = 0
    """The most times that a useful prompt returns within one epoch. It is for data that is
    [too large for a second epoch](curricula.md#large-data-sets)."""


@dataclass(frozen=True)
class Data:
    """The data sets, and how their rows become prompts."""

    train: Annotated[list[Source], RESUME] = field(default_factory=list)
    """What to train on: a path, a data set with the keys below, or a list of either."""
    eval: Annotated[list[Source], RESUME | EVAL] = field(default_factory=list)
    """Held-out prompts in the same form, for [evaluation](evaluation.md)."""
    eval_fraction: Annotated[float, Bounds(ge=0, lt=1)] = 0.0
    """The share of `data.train` to hold out for evaluation."""
    order: Annotated[Literal["shuffled", "file", "pass_rate"], RESUME] = "shuffled"
    """How each training set's rows [are drawn](curricula.md): in a new order each epoch, as the
    files have them, or by how often their samples have passed of late."""
    pass_rate: Annotated[PassRate, RESUME] = field(default_factory=PassRate)
    transform: Annotated[str | None, RESUME | EVAL] = None
    """A `file.py:function` that [changes, drops or splits](data.md#transform) each row."""
    prompt_key: Annotated[str, RESUME | EVAL] = "prompt"
    """The column with the prompt: a string, or a list of messages."""
    answer_key: Annotated[str, RESUME | EVAL] = "answer"
    """The column that rewards compare with. `a.b` looks inside a column. By default, verl's
    `reward_model.ground_truth` comes first, unless a transform sets `answer`."""
    prompt_template: Annotated[str | None, RESUME | EVAL] = None
    """Text in which `{column}` stands for a row's value. It becomes the prompt."""
    system_prompt: Annotated[str | None, EVAL] = None
    """The system turn of each prompt that has none of its own, nor a column `system`."""
    chat_template: Annotated[bool, EVAL] = True
    """Make a string prompt the user turn, where the model has a chat template."""
    chat_template_args: Annotated[dict[str, Any], EVAL] = field(default_factory=dict)
    """Variables of the chat template, such as `{enable_thinking: false}`."""
    image_key: str | None = None
    """The column with a row's [images](images.md). Default: `image` or `images`, if the model
    takes images."""
    image_args: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's image processor, such as `{do_image_splitting: false}`."""
    video_key: str | None = None
    """The column with a row's [videos](images.md#video). Default: `video` or `videos`."""
    video_args: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's video processor, such as `{fps: 1, max_frames: 64}`. A diffusion
    model takes only `fps`."""
    max_prompt_tokens: Annotated[int | None, Bounds(ge=1), RESUME | EVAL] = None
    """The longest prompt, after templating. Default, and at most: the model's context less
    `rollout.max_new_tokens`."""
    overlong: Annotated[Literal["refuse", "drop", "cut"], RESUME | EVAL] = "refuse"
    """What happens to a longer prompt. `cut` removes the start of its longest message."""

    @property
    def evaluates(self) -> bool:
        return bool(self.eval or self.eval_fraction)

    @cached_property
    def has_weights(self) -> bool:
        return any(source.schedule for source in self.train)

    @cached_property
    def has_own_environments(self) -> bool:
        """Whether some training set does not follow the top level's `environment`."""
        return any(source.environment.is_given for source in self.train)

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Every data set by its key, such as `data.train.1`, those for training first."""
        splits = {"train": self.train, "eval": self.eval}
        return {f"data.{s}.{i}": each for s in splits for i, each in enumerate(splits[s])}

    def lineage(self, key: str) -> dict[str, Source]:
        """The data sets whose environment, length limit and system prompt apply to the one at
        `key`, by precedence. An evaluation set follows the training set of its name, or the only
        one."""
        found = {key: self.sources[key]} if key in self.sources else {}
        if found and key.startswith("data.eval."):
            name = found[key].name or PurePath(found[key].path).stem
            same = [0] if len(self.train) == 1 else self._training_sets_by_name.get(name, [])
            if len(same) == 1:
                found[f"data.train.{same[0]}"] = self.train[same[0]]
        return found

    @cached_property
    def _training_sets_by_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, source in enumerate(self.train):
            indices.setdefault(source.name or PurePath(source.path).stem, []).append(index)
        return indices

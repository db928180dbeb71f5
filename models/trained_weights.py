"""The trained-weights seam: what trains, and so is published, saved and exported.

That is either all weights or a LoRA adapter, and `trained_weights` chooses. The login node and the
memory plan use this module, so torch is imported only inside the methods that are given tensors.
"""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ..config.errors import BadInput, suggest
from ..config.references import matches
from ..config.schema import Config, Trainer
from ..protocol.run.directory import Run
from .lora.initial import InitialAdapter
from .shape import Shape

CRITIC = "critic."
"""In a checkpoint, the names of the critic's parameters begin with this."""
EMA, LAGGING = "ema", "lagging"
"""The averages of the weights that a run may keep, as a checkpoint names them. The first is what
is evaluated and exported, and the second what samples."""
_SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

_Tensors = dict[str, Any]


class TrainedWeights(Protocol):
    """The part of a model that a run trains."""

    trains_everything: bool
    """No parameter is frozen."""
    needs_reference_copy: bool
    """The loss compares with the initial model, and only a second copy can stand for that."""
    publishes_whole_model: bool
    """A version is all that a worker needs. Otherwise the worker loads the run's model itself."""
    publishes_deltas: bool
    """A step changes few enough elements that a version is worth sending as a delta."""
    adapter_rank: int
    adapter_slots: int
    """How many adapters an engine holds at once."""

    def exports_last_version(self, stored_dtype: str) -> bool:
        """Whether the last version's files are the finished model, which an export can link to."""

    def parameters(self, shape: Shape) -> int:
        """How many parameters of one network train, ignoring `trainer.freeze`."""

    def added_parameters(self, shape: Shape) -> int:
        """How many of those come on top of the model's."""

    def served_parameters(self, shape: Shape) -> int:
        """How many an engine holds on top of the model's."""

    def adapts_experts(self, shape: Shape) -> bool:
        """Whether an engine adds an adapter to experts, whose outputs it then keeps in float32."""

    def reference_parameters(self, shape: Shape) -> int:
        """How many of its first values each rank keeps whole, for the reference's sake."""

    def largest_tensor(self, shape: Shape) -> int:
        """The elements of the largest tensor that trains, or 0 if all are too small to count."""

    def parameter_names(self, stored: list[str], shape: Shape) -> list[str]:
        """The names that `trainer.lr_scales` may match, given those in the model's files.

        Raises BadInput if the config asks to train something that this model lacks.
        """

    def prepare(self, model: Any) -> Any:
        """Readies a loaded model for training, in place, and returns it."""

    def is_published(self, name: str, trains: bool) -> bool:
        """Whether this entry of a prepared model's state dict belongs in a version."""

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        """A prepared model's tensors, under the names and in the layout of a version's files."""

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        """The model's weights that a checkpoint's `saved` tensors replace, a few at a time.

        `load` gives the initial model as `load_hollow` does, for an implementation that needs it.
        """

    def initial(self, load: Callable[[], Any]) -> Iterator[_Tensors]:
        """Like `merged`, for the weights in which step 0 differs from the run's model."""

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        """What an engine without an adapter loads, to sample as a checkpoint's export would."""

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        """Writes what a checkpoint has trained, in the format in which such weights are shared.

        `export.write_model` explains the arguments.
        """


def trained_weights(config: Config) -> TrainedWeights:
    """Picks the implementation that the config asks for."""
    whole, adapter = _KINDS[config.model.kind]
    return adapter(config) if config.lora.is_on else whole(config)


def needs_model_to_export(run: Run, merge: bool = False) -> bool:
    """Whether an export takes tensors from the model that the run began with."""
    weights = trained_weights(run.first_config())
    if weights.publishes_whole_model:
        return not weights.trains_everything or run.facts.unloaded_parameters > 0
    return merge


def check_patterns(trainer: Trainer, names: list[str]) -> None:
    """Refuses a pattern that matches none of these parameters, and the freezing of them all."""
    for key, patterns in (("freeze", trainer.freeze), ("lr_scales", trainer.lr_scales)):
        for pattern in patterns:
            if not any(matches(pattern, name) for name in names):
                advice = suggest(pattern, sorted({p for n in names for p in n.split(".")}))
                raise BadInput(f"trainer.{key}: {pattern!r} matches no parameter. {advice}")
    if all(any(matches(pattern, name) for pattern in trainer.freeze) for name in names):
        raise BadInput("trainer.freeze leaves nothing to train")


def slot_rank(rank: int) -> int:
    """The rank for which vLLM makes room, in order to hold an adapter of this one."""
    return next(each for each in _SLOT_RANKS if each >= rank)


def expert_slot_rank(rank: int) -> int:
    """The same for experts, whose slots are far larger and so are cut more closely."""
    return 1 << (rank - 1).bit_length()


class AllWeights:
    """The model's own weights train, apart from those that `trainer.freeze` names."""

    publishes_whole_model = publishes_deltas = True
    adapter_rank = adapter_slots = 0

    def __init__(self, config: Config) -> None:
        self.trains_everything = not config.trainer.freeze
        self.needs_reference_copy = config.algorithm.needs_reference
        self._is_quantized = config.rollout.fp8_weights

    def exports_last_version(self, stored_dtype: str) -> bool:
        # A frozen weight must be exported as it came, and a version may hold it rounded.
        return not self._is_quantized and (self.trains_everything or stored_dtype == "bfloat16")

    def parameters(self, shape: Shape) -> int:
        return shape.parameters

    def added_parameters(self, shape: Shape) -> int:
        return 0

    served_parameters = reference_parameters = added_parameters

    def adapts_experts(self, shape: Shape) -> bool:
        return False

    def largest_tensor(self, shape: Shape) -> int:
        return shape.largest_tensor

    def parameter_names(self, stored: list[str], shape: Shape) -> list[str]:
        return stored

    def prepare(self, model: Any) -> Any:
        return model

    def is_published(self, name: str, trains: bool) -> bool:
        return True

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        from .loading import as_stored

        return as_stored(model, tensors)

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        return saved

    def initial(self, load: Callable[[], Any]) -> Iterator[_Tensors]:
        return iter(())

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        from .export import read_weights

        return read_weights(run, checkpoint)

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        from .export import write_whole_model
        from .export_settings import add_training_settings

        write_whole_model(run, checkpoint, folder, quantized)
        add_training_settings(run, folder)


class LoraAdapter:
    """A LoRA adapter trains on the frozen model, which with its first adapter is the reference."""

    trains_everything = needs_reference_copy = publishes_whole_model = False
    publishes_deltas = False  # every element of an adapter changes in each step

    def __init__(self, config: Config) -> None:
        self._lora, self._freeze = config.lora, config.trainer.freeze
        self._keeps_initial = bool(config.lora.path) and config.algorithm.needs_reference
        self._sides = cache(lambda matrices: matrices.sides(config.lora))
        self.adapter_rank = config.lora.rank or 0
        # One for each version of the staleness window, and one for an evaluation.
        self.adapter_slots = config.rollout.max_staleness + 2

    def exports_last_version(self, stored_dtype: str) -> bool:
        return False

    def parameters(self, shape: Shape) -> int:
        linear, experts = self._sides(shape.matrices)
        return self.adapter_rank * linear + self._lora.rank_of_experts * experts

    def added_parameters(self, shape: Shape) -> int:
        return self.parameters(shape)

    def served_parameters(self, shape: Shape) -> int:
        linear, experts = self._sides(shape.matrices)
        # vLLM may hold the factor that an expert's gate and up-projection share once for each.
        of_experts = expert_slot_rank(self._lora.rank_of_experts) * experts * 3 // 2
        return self.adapter_slots * (slot_rank(self.adapter_rank) * linear + of_experts)

    def adapts_experts(self, shape: Shape) -> bool:
        return self._sides(shape.matrices)[1] > 0

    def reference_parameters(self, shape: Shape) -> int:
        return self.parameters(shape) if self._keeps_initial else 0

    def largest_tensor(self, shape: Shape) -> int:
        return 0

    def parameter_names(self, stored: list[str], shape: Shape) -> list[str]:
        if not shape.matrices.chosen(self._lora):
            raise BadInput("lora: this model has no module that an adapter could go on")
        modules = [name.removesuffix(".weight") for name in stored]
        if self._freeze:
            raise BadInput(
                "trainer.freeze: under lora all else is frozen. Choose with lora.targets."
            )
        return stored + [f"{module}.lora_{part}.weight" for module in modules for part in "AB"]

    def prepare(self, model: Any) -> Any:
        from .adapters import add_adapter, begin_from
        from .lora.layers import keep_as_reference

        add_adapter(model, self._lora)
        if self._lora.path:
            begin_from(model, InitialAdapter(Path(self._lora.path)))
        if self._keeps_initial:
            keep_as_reference(model)
        return model

    def is_published(self, name: str, trains: bool) -> bool:
        from .adapters import is_of_adapter

        return is_of_adapter(name)

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        from .adapters import with_file_names

        return with_file_names([tensors])

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        from .adapters import add_adapter, merged, set_adapter, with_file_names

        set_adapter(model := add_adapter(load(), self._lora), with_file_names(saved))
        return merged(model)

    def initial(self, load: Callable[[], Any]) -> Iterator[_Tensors]:
        from .adapters import merged

        return merged(self.prepare(load())) if self._lora.path else iter(())

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        from .export import read_weights

        return read_weights(run, checkpoint)

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        from .export import write_peft_adapter, write_whole_model
        from .export_settings import add_training_settings

        if checkpoint and not merge and not quantized:
            write_peft_adapter(run, checkpoint, folder)
        else:
            write_whole_model(run, checkpoint, folder, quantized)
        add_training_settings(run, folder)


class PipelineWeights(AllWeights):
    """All weights of a diffusers pipeline's transformer train. The other networks never do."""

    def exports_last_version(self, stored_dtype: str) -> bool:
        return False

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        return tensors

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        from .diffusion.export import transformer_at

        return transformer_at(run, checkpoint)

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        from .diffusion.export import write_pipeline

        write_pipeline(run, checkpoint, folder)


class PipelineAdapter(LoraAdapter):
    """A LoRA adapter trains on a diffusers pipeline's transformer."""

    def prepare(self, model: Any) -> Any:
        from .diffusion.loaded import add_linear_adapter
        from .lora.layers import keep_as_reference

        add_linear_adapter(model, self._lora)
        if self._keeps_initial:
            keep_as_reference(model)
        return model

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        from .diffusion.export import transformer_at

        return transformer_at(run, checkpoint)

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        from .diffusion.export import write_pipeline, write_pipeline_adapter

        if checkpoint and not merge:
            write_pipeline_adapter(run, checkpoint, folder)
        else:
            write_pipeline(run, checkpoint, folder)


class RobotWeights(AllWeights):
    """The head of a robot policy trains, and perhaps its backbone or an adapter on that.

    A version holds what trains, under the policy's own names, and a worker has the rest from the
    run's model. An export is always a whole policy, since the head is in no adapter.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.trains_everything = False
        self.publishes_deltas = not config.lora.is_on

    def exports_last_version(self, stored_dtype: str) -> bool:
        return False

    def is_published(self, name: str, trains: bool) -> bool:
        return trains and not name.startswith(CRITIC)

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        return tensors

    def read(self, run: Run, checkpoint: Path | None) -> Iterator[tuple[str, Any]]:
        from .robots.export import trained_at

        return trained_at(run, checkpoint)

    def export(
        self, run: Run, checkpoint: Path | None, folder: Path, merge: bool, quantized: bool
    ) -> None:
        from .robots.export import write_policy

        write_policy(run, checkpoint, folder)


_KINDS: dict[str, tuple[Callable[[Config], TrainedWeights], ...]] = {
    "text": (AllWeights, LoraAdapter),
    "diffusion": (PipelineWeights, PipelineAdapter),
    "robot": (RobotWeights, RobotWeights),
}

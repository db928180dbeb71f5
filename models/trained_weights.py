"""The trained-weights seam: what trains, and so is published, saved and exported.

That is either all weights or a LoRA adapter, and `trained_weights` chooses. The login node and the
memory plan use this module, so torch is imported only inside the methods that are given tensors.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ..config.errors import BadInput, suggest
from ..config.schema import Config
from ..protocol.run.directory import Run
from .shape import Shape

CRITIC = "critic."
"""In a checkpoint, the names of the critic's parameters begin with this."""
_NOT_LINEAR = ("embed", "lm_head", "norm", "wte", "wpe")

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
    exports_from_checkpoint_alone: bool
    """An export needs none of the tensors of the model that the run began with."""
    adapter_rank: int
    adapter_slots: int
    """How many adapters an engine holds at once."""

    def exports_last_version(self, stored_dtype: str) -> bool:
        """Whether the last version's files are the finished model, which an export can link to."""

    def parameters(self, shape: Shape) -> int:
        """How many parameters of one network train, ignoring `trainer.freeze`."""

    def added_parameters(self, shape: Shape) -> int:
        """How many of those come on top of the model's."""

    def largest_tensor(self, shape: Shape) -> int:
        """The elements of the largest tensor that trains, or 0 if all are too small to count."""

    def parameter_names(self, stored: list[str]) -> list[str]:
        """The names that `trainer.lr_scales` may match, given those in the model's files.

        Raises BadInput if the config asks to train something that this model lacks.
        """

    def prepare(self, model: Any) -> Any:
        """Readies a loaded model for training, in place, and returns it."""

    def is_published(self, name: str) -> bool:
        """Whether this entry of a prepared model's state dict belongs in a version."""

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        """A prepared model's tensors, under the names and in the layout of a version's files."""

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        """The model's weights that a checkpoint's `saved` tensors replace, a few at a time.

        `load` gives the initial model, for an implementation that needs it.
        """

    def export(self, run: Run, checkpoint: Path, folder: Path) -> None:
        """Writes what a checkpoint has trained, in the format in which such weights are shared."""


def trained_weights(config: Config) -> TrainedWeights:
    """Picks the implementation that the config asks for."""
    return LoraAdapter(config) if config.lora.is_on else AllWeights(config)


class AllWeights:
    """The model's own weights train, apart from those that `trainer.freeze` names."""

    publishes_whole_model = publishes_deltas = True
    adapter_rank = adapter_slots = 0

    def __init__(self, config: Config) -> None:
        self.trains_everything = self.exports_from_checkpoint_alone = not config.trainer.freeze
        self.needs_reference_copy = config.algorithm.needs_reference

    def exports_last_version(self, stored_dtype: str) -> bool:
        # A frozen weight must be exported as it came, and a version may hold it rounded.
        return self.trains_everything or stored_dtype == "bfloat16"

    def parameters(self, shape: Shape) -> int:
        return shape.parameters

    def added_parameters(self, shape: Shape) -> int:
        return 0

    def largest_tensor(self, shape: Shape) -> int:
        return shape.largest_tensor

    def parameter_names(self, stored: list[str]) -> list[str]:
        return stored

    def prepare(self, model: Any) -> Any:
        return model

    def is_published(self, name: str) -> bool:
        return True

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        from .loading import as_stored

        return as_stored(model, tensors)

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        return saved

    def export(self, run: Run, checkpoint: Path, folder: Path) -> None:
        from .export import write_whole_model

        write_whole_model(run, checkpoint, folder)


class LoraAdapter:
    """A LoRA adapter trains on the frozen model, which with the adapter off is the reference."""

    trains_everything = needs_reference_copy = publishes_whole_model = False
    exports_from_checkpoint_alone = True
    publishes_deltas = False  # every element of an adapter changes in each step

    def __init__(self, config: Config) -> None:
        self._lora, self._freeze = config.lora, config.trainer.freeze
        self.adapter_rank = config.lora.rank or 0
        # One for each version of the staleness window, and one for an evaluation.
        self.adapter_slots = config.rollout.max_staleness + 2

    def exports_last_version(self, stored_dtype: str) -> bool:
        return False

    def parameters(self, shape: Shape) -> int:
        targets = tuple(f".{target}" for target in self._lora.targets) or ("",)
        sides = shape.linear_sides
        # A target that names single layers matches none of these, and then all are counted.
        chosen = sum(size for name, size in sides.items() if f".{name}".endswith(targets))
        return self.adapter_rank * (chosen or sum(sides.values()))

    def added_parameters(self, shape: Shape) -> int:
        return self.parameters(shape)

    def largest_tensor(self, shape: Shape) -> int:
        return 0

    def parameter_names(self, stored: list[str]) -> list[str]:
        modules = [name.removesuffix(".weight") for name in stored]
        for target in self._lora.targets:
            found = [name for name in modules if f".{name}".endswith(f".{target}")]
            if not found or any(word in found[0] for word in _NOT_LINEAR):
                advice = suggest(target, {name.rpartition(".")[2] for name in modules} - {target})
                raise BadInput(f"lora.targets: {target!r} is no linear module of a layer. {advice}")
        if self._freeze:
            raise BadInput(
                "trainer.freeze: under lora all else is frozen. Choose with lora.targets."
            )
        return stored + [f"{module}.lora_{part}.weight" for module in modules for part in "AB"]

    def prepare(self, model: Any) -> Any:
        from .adapters import add_adapter

        return add_adapter(model, self._lora)

    def is_published(self, name: str) -> bool:
        from .adapters import is_of_adapter

        return is_of_adapter(name)

    def with_file_names(self, model: Any, tensors: _Tensors) -> _Tensors:
        from .adapters import with_file_names

        return with_file_names([tensors])

    def merged(self, saved: Iterator[_Tensors], load: Callable[[], Any]) -> Iterator[_Tensors]:
        from .adapters import merged, with_file_names

        return merged(self.prepare(load()), with_file_names(saved))

    def export(self, run: Run, checkpoint: Path, folder: Path) -> None:
        from .export import write_peft_adapter

        write_peft_adapter(run, checkpoint, folder)

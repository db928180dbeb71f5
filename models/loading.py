"""Loading a model with transformers, and mapping its tensors to those of its files."""

from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from ..protocol.weights.tensors import Tensors


def as_stored(model: Any, tensors: Tensors) -> Tensors:
    """Tensors of `model`, under the names and in the layout that its files use.

    transformers renames tensors as it loads them, and fuses some, such as a layer's experts.
    """
    return revert_weight_conversion(model, tensors)

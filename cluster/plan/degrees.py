"""Which degrees of the trainer's parallelism a job allows, and which its plan should consider."""

import itertools
import math
from collections.abc import Sequence

from ...config.errors import BadInput
from ...config.schema import Degrees
from ...models.shape import Shape
from .workload import Workload

_SEQUENCE = "trainer.sequence_parallel"
_TENSOR = "trainer.tensor_parallel"
_EXPERTS = "trainer.expert_parallel"
KEYS = _SEQUENCE, _TENSOR, _EXPERTS
"""In the order of `Degrees`."""


def check_degrees(work: Workload) -> None:
    """Raises BadInput if a model does not allow the degrees that the config sets."""
    if work.placement.ranks and (reason := _obstacle(work, work.config.trainer.degrees)):
        raise BadInput(reason)


def possible_degrees(work: Workload) -> list[Degrees]:
    """Those that keep what the config sets. A group that is chosen for it lies within one node, or
    is made of whole nodes. Tensor parallelism, the busiest, is never chosen across nodes."""
    trainer, ranks, node = work.config.trainer, work.placement.ranks, work.placement.node_ranks
    if not work.on_gpu:
        return [trainer.degrees]
    aligned = [n for n in range(1, ranks + 1) if ranks % n == 0 and not (node % n and n % node)]
    may_cut = not trainer.shard_within_node
    choices = itertools.product(
        unless_given(trainer.sequence_parallel, aligned),
        unless_given(
            trainer.tensor_parallel, [n for n in aligned if n <= node] if may_cut else [1]
        ),
        unless_given(trainer.expert_parallel, aligned if may_cut else [1]),
    )
    return [
        degrees
        for degrees in itertools.starmap(Degrees, choices)
        if (degrees.row in aligned or degrees.row == trainer.degrees.row)
        and not _obstacle(work, degrees)
    ]


def unless_given(value: object, choices: Sequence) -> Sequence:
    """What a plan may choose for a key that has this value in the config."""
    return choices if value is None else (value,)


def _obstacle(work: Workload, degrees: Degrees) -> str | None:
    """Says why the policy, or a teacher on the trainer's ranks, cannot be divided like this."""
    if degrees.experts > 1 and not work.model.experts:
        return f"{_EXPERTS}={degrees.experts} needs a mixture of experts, and this model is dense"
    heads = math.gcd(*(mixer.heads for mixer in work.mixers))
    key_heads = math.gcd(*(mixer.key_heads for mixer in work.mixers if not mixer.is_recurrent))
    models = [("this model", work.model, heads, key_heads)]
    if not work.config.distill.nodes:
        models += [("a teacher", each, each.heads, each.key_heads) for each in work.teachers]
    return next(filter(None, (_of_model(degrees, *model) for model in models)), None)


def _of_model(degrees: Degrees, who: str, shape: Shape, heads: int, key_heads: int) -> str | None:
    spelled = [f"{key}={n}" for key, n in zip(KEYS, degrees, strict=True) if n > 1]
    if spelled and not shape.packs:
        return f"{spelled[0]} needs a family that packs its batches, and {who} is of another"
    if degrees.tensor > 1 and not shape.divides_attention:
        return (
            f"{_TENSOR} cannot divide the attention of {who}, which joins its projections or "
            f"normalizes all heads together. Use {_SEQUENCE}."
        )
    if heads % degrees.row:
        both = " times ".join(each for each in spelled if not each.startswith(_EXPERTS))
        return f"{both} must divide the heads of every layer. For {who}, {_divisors(heads)}."
    if key_heads % degrees.tensor and not shape.has_latent_attention:
        return (
            f"{_TENSOR}={degrees.tensor} must divide the heads of keys. "
            f"For {who}, {_divisors(key_heads)}. {_SEQUENCE} has no such limit."
        )
    if shape.common_width % degrees.tensor:
        return (
            f"{_TENSOR}={degrees.tensor} must divide the widths of the MLPs. "
            f"For {who}, {_divisors(math.gcd(shape.common_width, heads))}."
        )
    if shape.experts % degrees.experts:
        return f"{spelled[-1]} must divide the experts. For {who}, {_divisors(shape.experts)}."
    return None


def _divisors(number: int) -> str:
    found = [str(n) for n in range(2, number + 1) if number % n == 0]
    return f"these do: {', '.join(found)}" if found else "only 1 does"

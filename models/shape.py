"""The sizes of a model that decide its memory, read without torch or transformers.

They come from the tensors' shapes wherever they can, since every family names its config's keys in
its own way, and a published config leaves out those that have their default.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config.schema import Degrees
from .families import read_family
from .families.mtp import HEAD
from .lora.targets import DOWNS, Matrices
from .tensors.headers import head_shapes, tensor_shapes
from .tensors.splits import find_splits

_IN_LAYER = re.compile(r"(.*?)\.?(\d+)\.(.*)")
_OF_EXPERT = re.compile(r"(?:.*\.)?experts\.(?:(\d+)\.)?(\w+).*")
_OF_MLP = re.compile(r"mlp|feed_forward|ffn|fc|moe|expert|router|up_proj|down_proj|\.gate\.")
_NORM = re.compile(r"(norm\w*|ln_?\w*)\.weight$")
_HEAD_NORM = re.compile(r"\b[qk]_norm")

_Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class LayerShape:
    """What a token passes through in one layer. A width is summed over the projections."""

    attention_width: int
    """Queries, keys, values and the output."""
    recurrent_width: int
    mlp_width: int
    """With those experts that one token passes through."""
    experts_per_token: int
    norms: int
    """How often it normalizes the hidden state."""
    normalizes_heads: bool
    has_expert_biases: bool = False
    """As gpt-oss's have, which also clamp, and so keep more."""


class LayerSize(NamedTuple):
    """A layer's elements: all, and those that tensor and expert parallelism divide."""

    whole: int
    tensor: int
    experts: int

    def held(self, degrees: Degrees) -> int:
        divided = self.tensor // degrees.tensor + self.experts // degrees.experts
        return self.whole - self.tensor - self.experts + divided


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in elements."""

    parameters: int
    largest_tensor: int
    """With a layer's experts as one, as transformers holds them."""
    kinds: dict[LayerShape, int]
    """How many layers it has of each shape."""
    pieces: tuple[int, ...]
    """The elements of each layer, and of each tensor outside one. No file of a run cuts these."""
    layer_parameters: int
    """Of the largest layer."""
    expert_parameters: int
    """The total over all layers."""
    experts: int
    """In a layer that has any."""
    hidden: int
    vocabulary: int
    more_embeddings: int
    """What a token looks up beside its hidden state, such as Gemma 4's input to each layer."""
    heads: int
    key_heads: int
    matrices: Matrices
    """Those on which an adapter could go."""
    packs: bool
    """See `Family.packs`."""
    feature_tokens: int
    """See `Family.feature_tokens`."""
    layer_sizes: dict[LayerSize, int]
    """How many layers it has of each size."""
    divided_embeddings: int
    """The elements outside the layers that tensor parallelism divides."""
    largest_dense_tensor: int
    divides_attention: bool
    """Whether tensor parallelism can give each rank heads of its own."""
    common_width: int
    """The greatest number that divides every width which tensor parallelism cuts."""
    has_latent_attention: bool

    def held(self, degrees: Degrees) -> "Shape":
        """The sizes of the weights that one rank holds. The widths stay those of the whole."""
        if not degrees.cuts_weights:
            return self
        sizes = self.layer_sizes
        spared = sum(count * (size.whole - size.held(degrees)) for size, count in sizes.items())
        spared += self.divided_embeddings - self.divided_embeddings // degrees.tensor
        return replace(
            self,
            parameters=self.parameters - spared,
            layer_parameters=max(size.held(degrees) for size in sizes),
            largest_tensor=max(self.largest_dense_tensor, self.largest_tensor // degrees.experts),
        )

    @property
    def active_parameters(self) -> float:
        """Those that one token computes with."""
        chosen = max(layer.experts_per_token for layer in self.kinds)
        return self.parameters - self.expert_parameters * (1 - chosen / max(1, self.experts))

    @property
    def layers(self) -> int:
        return sum(self.kinds.values())

    @property
    def widest_mlp(self) -> int:
        return max(layer.mlp_width for layer in self.kinds)


def read_shape(folder: Path, images: bool = False, mtp: bool = False) -> Shape:
    """Reads the sizes from a model's config.json and the headers of its weights.

    With `mtp`, the model's MTP head counts as one more layer."""
    whole = json.loads((folder / "config.json").read_bytes())
    family, settings = read_family(folder), whole.get("text_config") or whole
    tensors = tensor_shapes(folder, images)
    if whole.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)  # some files repeat the embeddings under this name

    stacks: dict[str, dict[str, _Shapes]] = defaultdict(lambda: defaultdict(dict))
    matrices: _Shapes = {}
    for name, shape in tensors.items():
        if found := _IN_LAYER.fullmatch(name):
            stacks[found[1]][found[2]][found[3]] = shape
        elif len(shape) == 2:
            matrices[name] = shape
    # A vision tower is a stack of layers too, but a smaller one.
    lists: list[dict[str, _Shapes]] = [*stacks.values()] or [{"0": {}}]
    stack = max(lists, key=lambda layers: sum(map(_elements, layers.values())))
    adaptable = Matrices.of(family, tensors)
    if mtp:
        head = stack[str(len(stack))] = head_shapes(folder)
        tensors |= {f"{HEAD}.{name}": shape for name, shape in head.items()}
    embeddings = max(matrices.values(), key=math.prod, default=[1, 1])
    hidden = settings.get("hidden_size") or embeddings[1]
    vocabulary = settings.get("vocab_size") or embeddings[0]
    tables = [shape for name, shape in matrices.items() if "embed_tokens_" in name]
    divided = find_splits(matrices, is_tied=not any("lm_head" in name for name in matrices))

    layers = [_Layer(each) for each in stack.values()]
    sizes = [_elements(stack[number]) for number in sorted(stack, key=int)]
    outside = sorted(map(math.prod, matrices.values()), reverse=True)
    outside.append(_elements(tensors) - sum(sizes) - sum(outside))  # norms, and any tower
    heads = _first(settings, "num_attention_heads", "n_head")
    return Shape(
        parameters=_elements(tensors),
        largest_tensor=max(*(each.fused for each in layers), *map(math.prod, tensors.values())),
        kinds=dict(Counter(each.shape(hidden, family.experts_per_token) for each in layers)),
        pieces=(*outside[:1], *sizes, *outside[1:]),
        layer_parameters=max(sizes),
        expert_parameters=sum(each.expert_elements.total() for each in layers),
        experts=max(each.experts for each in layers),
        hidden=hidden,
        vocabulary=vocabulary,
        more_embeddings=sum(width for _, width in tables),
        heads=heads,
        key_heads=settings.get("num_key_value_heads") or heads,
        matrices=adaptable,
        packs=family.packs,
        feature_tokens=family.feature_tokens if images else 0,
        layer_sizes=dict(Counter(each.size for each in layers)),
        divided_embeddings=sum(math.prod(matrices[name]) for name in divided),
        largest_dense_tensor=max(
            math.prod(shape) for name, shape in tensors.items() if not _OF_EXPERT.fullmatch(name)
        ),
        divides_attention=any(each.divides_attention for each in layers),
        common_width=math.gcd(hidden, *(width for each in layers for width in each.cut_widths)),
        has_latent_attention=any(".kv_b_proj." in name for name in tensors),
    )


class _Layer:
    """One layer's tensors, sorted by what they are for."""

    def __init__(self, tensors: _Shapes) -> None:
        self._tensors, self._splits = tensors, find_splits(tensors)
        self._linear: _Shapes = {}
        self._one_expert: _Shapes = {}
        self.expert_elements = Counter[str]()
        for name, shape in tensors.items():
            if len(shape) < 2 or name.endswith("bias"):
                continue
            # Files hold a matrix for each expert, or one tensor for all.
            if expert := _OF_EXPERT.fullmatch(name):
                self._one_expert[expert[2]] = shape[-2:]
                self.expert_elements[expert[2]] += math.prod(shape)
            elif len(shape) == 2:
                self._linear[name] = shape

    @property
    def experts(self) -> int:
        return self.expert_elements.total() // max(1, _elements(self._one_expert))

    @property
    def fused(self) -> int:
        """The elements of all experts' gates and up-projections, which become one tensor."""
        return sum(n for name, n in self.expert_elements.items() if name not in DOWNS)

    @property
    def size(self) -> LayerSize:
        divided = Counter[str]()
        for name, split in self._splits.items():
            divided[split.over] += math.prod(self._tensors[name])
        return LayerSize(_elements(self._tensors), divided["tensor"], divided["experts"])

    @property
    def cut_widths(self) -> list[int]:
        splits = self._splits.items()
        return [self._tensors[name][each.dim] for name, each in splits if each.over == "tensor"]

    @property
    def divides_attention(self) -> bool:
        """OLMo's norm of the queries spans all heads, and so would need all ranks."""
        outputs = [self._tensors[name] for name in self._splits if name.endswith("o_proj.weight")]
        norms = [shape for name, shape in self._tensors.items() if _HEAD_NORM.search(name)]
        return any(shape[1:] not in norms for shape in outputs)

    def shape(self, hidden: int, experts_per_token: int) -> LayerShape:
        def width(matrix: list[int]) -> int:
            """Its side that is not the hidden state. Between two latents, the wider one."""
            return math.prod(matrix) // hidden if hidden in matrix else max(matrix)

        chosen = max(1, experts_per_token) if self._one_expert else 0
        mlp = sum(width(shape) for name, shape in self._linear.items() if _OF_MLP.search(name))
        mixing = sum(map(width, self._linear.values())) - mlp
        is_recurrent = any("conv" in name for name in self._tensors)
        vectors = [name for name, shape in self._tensors.items() if shape == [hidden]]
        norms = sum(bool(_NORM.search(name) and not _HEAD_NORM.search(name)) for name in vectors)
        return LayerShape(
            attention_width=0 if is_recurrent else mixing,
            recurrent_width=mixing if is_recurrent else 0,
            mlp_width=mlp + chosen * sum(map(width, self._one_expert.values())),
            experts_per_token=chosen,
            norms=norms or 2,  # some have no weights
            normalizes_heads=any(map(_HEAD_NORM.search, self._tensors)),
            has_expert_biases=any(name.endswith("_proj_bias") for name in self._tensors),
        )


def _elements(tensors: _Shapes) -> int:
    return sum(map(math.prod, tensors.values()))


def _first(settings: Mapping[str, Any], *names: str) -> int:
    """The value of the first of these keys that the config has, or else 1."""
    return next((value for name in names if isinstance(value := settings.get(name), int)), 1) or 1

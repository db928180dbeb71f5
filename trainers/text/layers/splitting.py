"""Tensor and expert parallelism: cutting a model's weights, and the layers that then compute.

A block of attention or an MLP joins the tokens of its `tensor` group, computes with its share of
the heads or features, and keeps its own tokens of the group's sum. A layer of experts sends each
token to the ranks that hold the experts it chose.

Shapes: T tokens, each of which chooses K experts; S = T x K rows; R rows come in; H hidden.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....config.errors import Fatal
from ....models.experts import sort_by_expert
from ....models.families import family_of
from ....models.loading import read_later
from ....models.lora.layers import has_grouped_experts
from ....models.tensors.splits import Split, find_splits
from ...parallel import zero
from ...parallel.cuts import Cut
from ...parallel.groups import Groups, ProcessGroup
from .experts import Collect, Spread

_FEWEST_ROWS = 2  # kernels refuse an empty input, and a single row would be compiled anew


def splits_of(groups: Groups, model: Any) -> dict[str, Split]:
    """The language model's parameters that these groups divide, by their names in `model`."""
    in_decoder = set(family_of(model.config).decoder(model).parameters())
    names = (name for name, parameter in model.named_parameters() if parameter in in_decoder)
    splits = find_splits(names, is_tied=bool(model.all_tied_weights_keys))
    return {name: each for name, each in splits.items() if getattr(groups, each.over).size > 1}


def cut_weights(groups: Groups, model: Any) -> Any:
    """Give a model its pieces of the weights that `load_model` deferred, and return it.

    Any adapter must be in place, since it is made whole, and alike on all ranks, before it is cut.
    """
    for name, (over, dim, path) in splits_of(groups, model).items():
        group, block = getattr(groups, over), model.get_submodule(path)
        holder, leaf = model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        whole = holder.get_parameter(leaf)
        # peft gives B a column for each rank and expert, in that order.
        stripes = whole.shape[1] // block.num_experts if over == "experts" and dim else 1
        cut = Cut(group, dim, stripes)
        if ".k_proj." in name and ".lora_" not in name:
            _require_whole_heads(name, zero.whole_shape(whole)[0] // block.head_dim, group)
        piece = read_later(model, name, dim, group.index, group.size)
        setattr(holder, leaf, zero.piece_of(whole, cut, piece))
        if hasattr(holder, "reference"):  # the adapter that the run began with
            holder.reference = cut.piece(holder.reference).clone()
    return model


class SplitLayers:
    """Takes over the forward passes of the modules whose weights `cut_weights` has cut."""

    def __init__(self, groups: Groups, model: Any) -> None:
        self._has_whole_rows = False
        modules = {split.module: split.over for split in splits_of(groups, model).values()}
        for path, over in modules.items():
            module = model.get_submodule(path)
            if over == "experts":
                _split_experts(module, groups.experts)
            elif isinstance(module, torch.nn.Embedding):
                self._split_embeddings(module, groups.tensor)
            else:
                self._split_block(module, groups.tensor)

    @contextmanager
    def on_whole_rows(self) -> Iterator[None]:
        """For a pass in which the ranks of a `tensor` group all hold the same tokens."""
        self._has_whole_rows = True
        yield
        self._has_whole_rows = False

    def _split_embeddings(self, table: Any, group: ProcessGroup) -> None:
        plain = table.forward

        def forward(ids_BL: Tensor) -> Tensor:
            if self._has_whole_rows:
                return group.join(plain(ids_BL), 2)
            return group.exchange(plain(group.join(ids_BL, 1)), cut=1, joined=2)

        table.forward = forward

    def _split_block(self, block: Any, group: ProcessGroup) -> None:
        plain, last = block.forward, getattr(block, "o_proj", None) or block.down_proj
        last = getattr(last, "base_layer", last)
        if last.bias is not None:
            last.__class__ = _adding_share_of_bias(last.__class__, group.size)

        def forward(hidden_states: Tensor, *inputs: Any, **options: Any) -> Any:
            tokens = hidden_states.dim() - 2
            if not self._has_whole_rows:
                hidden_states = group.join(hidden_states, tokens)
                if rotations := options.get("position_embeddings"):
                    options["position_embeddings"] = [group.join(t, t.dim() - 2) for t in rotations]
            result = plain(hidden_states, *inputs, **options)
            term, *others = result if isinstance(result, tuple) else (result,)
            total = group.sum(term) if self._has_whole_rows else group.sum_own(term, tokens)
            return (total, *others) if others else total

        block.forward = forward


def _require_whole_heads(name: str, heads: int, group: ProcessGroup) -> None:
    """The login node has checked the policy, but knows less of a teacher."""
    if heads % group.size:
        raise Fatal(f"trainer.tensor_parallel={group.size} does not divide {name}'s {heads} heads")


@cache
def _adding_share_of_bias(base: type, ranks: int) -> type:
    """The class of a linear module whose outputs are summed over so many ranks."""
    bias = property(lambda module: module._parameters["bias"] / ranks)
    return type(base.__name__, (base,), {"bias": bias, "__module__": base.__module__})


def _split_experts(outermost: Any, group: ProcessGroup) -> None:
    """An adapter's layers are wrapped around the experts, and call them."""
    count = outermost.num_experts
    for module in outermost.modules():
        if "num_experts" in vars(module):
            module.num_experts //= group.size
    experts: Any = [*filter(has_grouped_experts, outermost.modules())][-1]
    plain = experts.forward

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _, order_S, ends_E, rows_TK = sort_by_expert(top_k_index, count)
        tokens_S = order_S // top_k_index.shape[1]
        rows_SH = Spread.apply(hidden_states, tokens_S, rows_TK)
        route, inputs = _send(group, ends_E, rows_SH, top_k_weights.flatten()[order_S, None])
        return Collect.apply(route.back(plain(*inputs)), tokens_S, rows_TK)

    experts.forward = forward


class _Route:
    """How many rows this rank sends to each of its group, and how many it gets from each."""

    def __init__(self, group: ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received

    def there(self, tensor_SX: Tensor) -> Tensor:
        return _filled_up(self._group.send_rows(tensor_SX, self._sent, self._received))

    @torch.compiler.disable
    def back(self, tensor_RX: Tensor) -> Tensor:
        return self._group.send_rows(tensor_RX[: sum(self._received)], self._received, self._sent)


@torch.compiler.disable
def _send(
    group: ProcessGroup, ends_E: Tensor, rows_SH: Tensor, weights_S1: Tensor
) -> tuple[_Route, tuple[Tensor, Tensor, Tensor]]:
    """Return the route, and the rows that come in as tokens of which each chooses one expert."""
    outgoing_E = ends_E.diff(prepend=ends_E.new_zeros(1))
    incoming_E = group.exchange(outgoing_E, 0, 0)  # by sender, and then by this rank's expert
    counts = torch.stack([outgoing_E, incoming_E]).view(2, group.size, -1).sum(2)
    sent, received = counts.tolist()  # the one wait for the GPU in a layer
    route, own = _Route(group, sent, received), len(ends_E) // group.size
    chosen_R1 = torch.repeat_interleave(incoming_E, output_size=sum(received))[:, None].long() % own
    return route, (route.there(rows_SH), _filled_up(chosen_R1), route.there(weights_S1))


def _filled_up(tensor_RX: Tensor) -> Tensor:
    missing = _FEWEST_ROWS - len(tensor_RX)
    return pad(tensor_RX, (0, 0, 0, missing)) if missing > 0 else tensor_RX

"""The check, before any update, that a network computes what transformers' own pass does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from ...config.errors import Fatal
from .batching import MicroBatch, Tree, TreeCompletion
from .policy import Network

log = logging.getLogger("slurmrl")

# Relative errors. Rounding to bfloat16 gives a few percent, and unrelated outputs 140%.
_FLOAT32_ERROR, _BFLOAT16_ERROR, _BFLOAT16_HOPELESS = 1e-3, 0.15, 0.5
_COMPLETION, _OPENING, _NARROW_WINDOW = 9, 3, 6
_LONG_PROMPT = 80
"""Longer than the 64 tokens that a recurrent kernel takes at a time."""


def confirm(network: Network, anywhere: Callable[[bool], bool] = bool) -> None:
    """Falls back from packed to padded batches if it must. Raises Fatal if those are wrong too.

    Ranks call this together, and `anywhere` says whether a condition holds on any of them.
    """
    name, is_exact = network.family.name, network.model.dtype == torch.float32
    if network.packs:
        fault = _find_fault(network, _FLOAT32_ERROR if is_exact else _BFLOAT16_ERROR)
        if not anywhere(bool(fault)):
            return
        if network.groups.row.size > 1:
            raise Fatal(
                f"packing is wrong for this {name}: {fault}. It can train in padded batches, with "
                "trainer.sequence_parallel=1 and trainer.tensor_parallel=1."
            )
        log.warning("packing is wrong for this %s, so batches are padded: %s", name, fault)
        network.stop_packing()
    fault = _find_fault(network, _FLOAT32_ERROR if is_exact else _BFLOAT16_HOPELESS)
    if anywhere(bool(fault)):
        raise Fatal(f"this {name} cannot be trained, since even in padded batches {fault}")


def _find_fault(network: Network, limit: float) -> str:
    """Says what is wrong, if anything. It runs the same passes whatever it finds."""
    random, vocabulary = np.random.default_rng(0), network.ordinary_ids

    def completion(length: int) -> TreeCompletion:
        return TreeCompletion(random.integers(vocabulary, size=length), np.zeros(length), 0.0)

    def tree(prompt: int, *lengths: int) -> Tree:
        return Tree(random.integers(vocabulary, size=prompt), [*map(completion, lengths)])

    batch = [tree(5, 6), last := tree(6, 7, _COMPLETION)]
    errors = _errors(network, batch, outputs := _outputs(network, batch))
    leak = 0.0
    if network.packs:
        # The last completion stays, while its sibling and the tree before it are replaced.
        others = [tree(5, 6), replace(last, completions=[completion(7), last.completions[1]])]
        opening = slice(-_COMPLETION, _OPENING - _COMPLETION)
        leak = _error(_outputs(network, others)[opening], outputs[opening])
        batch = [tree(_LONG_PROMPT, 5, _COMPLETION)]
        with _narrow_windows(network):
            errors += _errors(network, batch, _outputs(network, batch))
    error = float(np.max(errors))
    log.info(
        "the error against transformers' own pass is %.2g, and from other sequences %.2g",
        error,
        leak,
    )
    # A dense model rounds alike in batches of one shape, but an expert's share of tokens changes.
    if not leak <= (limit if network.routing.layers else _FLOAT32_ERROR / 10):
        return f"a sequence's outputs move by {leak:.2%} when its neighbours change"
    if not error <= limit:
        return f"a sequence's outputs differ by {error:.2%} from those of transformers' own pass"
    return ""


@contextmanager
def _narrow_windows(network: Network) -> Iterator[None]:
    """A real window shows only after thousands of tokens, so for one pass it is made narrow."""
    decoder = network.family.decoder(network.model)
    holders = [each for each in (decoder.config, *decoder.modules()) if _window_of(each)]
    windows = [*map(_window_of, holders)]
    for holder in holders:
        holder.sliding_window = _NARROW_WINDOW
    # Compiled layers would be compiled again for another window.
    with network.stack.uncompiled() if holders else nullcontext():
        yield
    for holder, window in zip(holders, windows, strict=True):
        holder.sliding_window = window


def _window_of(holder: object) -> int | None:
    return getattr(holder, "sliding_window", None)


def _outputs(network: Network, batch: MicroBatch) -> torch.Tensor:
    # Compiled layers would be compiled a second time for a pass without gradients.
    with nullcontext() if network.compiles else torch.no_grad():
        return network.outputs(batch).detach().float()


def _errors(network: Network, batch: MicroBatch, outputs: torch.Tensor) -> list[float]:
    """The error of each completion."""
    pairs = [(tree.prompt_ids, each.token_ids) for tree in batch for each in tree.completions]
    parts = outputs.split([len(ids) for _, ids in pairs])
    return [
        _error(part, network.plain_outputs(np.append(prompt, ids[:-1]), len(ids)).float())
        for (prompt, ids), part in zip(pairs, parts, strict=True)
    ]


def _error(found_TD: torch.Tensor, expected_TD: torch.Tensor) -> float:
    """The error over the outputs' spread, since a shift of all logits changes nothing. It is the
    tokens' median, since rounding can send a few of them to other experts."""
    return ((found_TD - expected_TD).std(1) / expected_TD.std(1).clamp(min=1e-12)).median().item()

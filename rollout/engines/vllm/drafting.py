"""Speculating with the model's MTP head while the batch is small.

vLLM's scheduler can stop asking for drafts above a batch size. Its GPU runner needs help to follow:
it goes on drafting in a full batch, lacks CUDA graphs for most of the batches that result, and
loses a DeltaNet's state when the drafts stop. tests/unit/rollout/test_engines.py fails when one of
the private parts that are used here moves.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import CUDAGraphMode, SpeculativeConfig
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from ....config.schema.mtp import Mtp
from ....models.families import family_of

_FULL = CUDAGraphMode.FULL


def add_drafter(arguments: Any, mtp: Mtp) -> None:
    """Changes vLLM's `EngineArgs` so that it speculates, if the run does."""
    if not mtp.drafts:
        return
    limit = min(mtp.max_sequences, arguments.max_num_seqs)
    arguments.speculative_config = {
        "method": "mtp",
        "num_speculative_tokens": mtp.drafts,
        "num_speculative_tokens_per_batch_size": [(1, limit, mtp.drafts), (limit + 1, 1 << 30, 0)],
        # A greedy draft is accepted only as often as the policy samples that very token.
        "draft_sample_method": "probabilistic",
    }
    # vLLM sizes its buffers by the largest of these, which counts tokens.
    graphs = arguments.compilation_config
    sizes = {*(graphs.cudagraph_capture_sizes or ()), limit, limit * (1 + mtp.drafts)}
    graphs.cudagraph_capture_sizes = sorted(sizes)


def largest_drafted(settings: Any) -> int:
    """The largest batch that gets drafts, or 0 if none does. `settings` is vLLM's `VllmConfig`."""
    speculation = settings.speculative_config
    return speculation.num_speculative_tokens_per_batch_size[0][1] if speculation else 0


class DraftCounter:
    """Counts the drafted tokens that vLLM's scheduler has had verified, and the accepted ones."""

    def __init__(self, scheduler: Any) -> None:
        self._drafted = self._accepted = 0
        scheduler.make_spec_decoding_stats = self._count

    def take(self) -> dict[str, float]:
        """Returns the counts, and starts again from zero."""
        counts: dict[str, float] = {
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }
        self._drafted = self._accepted = 0
        return counts

    def _count(
        self, _: Any, num_draft_tokens: int, num_accepted_tokens: int, **unused: Any
    ) -> None:
        self._drafted += num_draft_tokens
        self._accepted += num_accepted_tokens


def with_drafter(runner: Any) -> Any:
    """All of a model runner's weights, as one model that loads a version."""
    if not runner.vllm_config.speculative_config:
        return runner.get_model()
    if runner.model_config.is_hybrid:
        _reject_last_drafts(runner)
    return _PolicyAndHead(runner.get_model(), runner.get_draft_model(), runner.model_config)


class _PolicyAndHead(torch.nn.Module):
    """vLLM holds the head as a model of its own, with the policy's embeddings and output layer."""

    def __init__(self, policy: Any, head: Any, settings: Any) -> None:
        super().__init__()
        self.policy, self.head = policy, head
        self._family = family_of(settings.hf_config)

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """Passes each tensor on as it comes, and returns the names of the parameters it filled."""
        loaded = set[str]()
        for is_of_head, run in groupby(tensors, lambda pair: self._family.is_of_mtp(pair[0])):
            part = "head" if is_of_head else "policy"
            loaded.update(f"{part}.{name}" for name in getattr(self, part).load_weights(run) or ())
        return loaded


def _reject_last_drafts(runner: Any) -> None:
    """Rejects a sequence's drafts if its next step will have none, which only costs their tokens.

    A recurrent layer keeps a state after each draft. In a step without drafts, vLLM's DeltaNet goes
    on from the first of those, however many drafts were accepted."""
    sampler, speculation = runner.rejection_sampler, runner.vllm_config.speculative_config
    verify, limit = sampler._verify_in_chunks, largest_drafted(runner.vllm_config)
    # The scheduler also cuts drafts that would pass the greatest length.
    longest = runner.model_config.max_model_len - speculation.num_speculative_tokens - 2

    def verify_or_reject(logits: Any, batch: Any, scores: Any, drafts: Any, *others: Any) -> Any:
        lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs]
        if batch.num_reqs > limit or lengths.max() > longest:
            drafts = drafts.masked_fill(batch.expanded_local_pos > 0, -1)  # vLLM's mark for none
        return verify(logits, batch, scores, drafts, *others)

    sampler._verify_in_chunks = verify_or_reject


def patch_runner() -> None:
    """Call this before vLLM records its CUDA graphs. A run without a drafter is not affected."""
    _choose_graphs_for_both_widths()
    _let_mamba_record_plain_steps()
    _skip_unwanted_drafts()


def _choose_graphs_for_both_widths() -> None:
    """A decoding step has one token of each sequence, or in a small batch the drafts too."""
    manager: Any = CudaGraphManager
    choose = manager._init_candidates

    def choose_graphs(self: Any) -> None:
        # Knowing of the limit, vLLM would ask for graphs of the head with 0 tokens or fewer.
        with patch.object(SpeculativeConfig, "uses_dynamic_speculative_decoding", lambda _: False):
            choose(self)
        if self.vllm_config.speculative_config and self.cudagraph_mode.decode_mode() == _FULL:
            _replace_decoding_graphs(self)

    manager._init_candidates = choose_graphs


def _replace_decoding_graphs(manager: Any) -> None:
    graphs, sizes = manager._capture_descs, manager.compilation_config.cudagraph_capture_sizes
    limit = largest_drafted(manager.vllm_config)
    # The largest batch, by its tokens for each sequence. The head's later steps have only one.
    widths = {1: manager.max_num_reqs} | {manager.decode_query_len: limit}
    decoding = [
        BatchExecutionDescriptor(_FULL, size * width, size, uniform_token_count=width)
        for width, most in widths.items()
        for size in sizes
        if size <= most and size * width <= max(sizes)
    ]
    graphs[_FULL] = sorted(decoding, key=lambda graph: -graph.num_tokens)
    ascending = [*graphs[_FULL][::-1], *graphs.get(CUDAGraphMode.PIECEWISE, [])[::-1]]
    manager._candidates = {
        (tokens, 0): [graph for graph in ascending if graph.num_tokens >= tokens]
        for tokens in range(1, max(sizes) + 1)
    }


def _let_mamba_record_plain_steps() -> None:
    """Its kernels take a step without drafts, but vLLM refuses to record one."""
    builder: Any = BaseMambaAttentionMetadataBuilder
    build = builder.build_for_cudagraph_capture

    def build_for_capture(self: Any, batch: Any) -> Any:
        if self.num_spec_tokens and batch.max_query_len == 1:
            return self.build(0, batch, num_accepted_tokens=batch.query_start_loc.diff())
        return build(self, batch)

    builder.build_for_cudagraph_capture = build_for_capture


def _skip_unwanted_drafts() -> None:
    """In a large batch the head only fills its cache, from which it will draft in the tail."""
    speculator: Any = MTPSpeculator
    sample = speculator.sample_draft

    def sample_draft(self: Any, hidden_BD: torch.Tensor, *others: Any) -> torch.Tensor:
        if len(hidden_BD) > largest_drafted(self.vllm_config):
            return hidden_BD.new_zeros(len(hidden_BD), dtype=torch.int64)
        return sample(self, hidden_BD, *others)

    def only_in_small_batches(draft_further: Any) -> Any:
        def draft(self: Any, sequences: int, *others: Any) -> None:
            if sequences <= largest_drafted(self.vllm_config):
                draft_further(self, sequences, *others)

        return draft

    speculator.sample_draft = sample_draft
    for name in ("_multi_step_decode", "_fused_multi_step_decode"):
        setattr(speculator, name, only_in_small_batches(getattr(speculator, name)))

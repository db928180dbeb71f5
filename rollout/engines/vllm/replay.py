"""What the trainer replays of vLLM's sampling: the experts, and what top-p and top-k kept.

The kept tokens are read from the likeliest tokens' log-probs, in which the others have minus
infinity. vLLM's `return_sampling_mask` would refuse greedy evaluations and speculation.
"""

from typing import Any

import numpy as np

from ....config.schema import Config
from ....data.group import EXPERTS
from ..base import Completion, Request


def replay_settings(config: Config) -> dict[str, Any]:
    """Arguments for `EngineArgs`. A request may ask for any number of log-probs."""
    return {"max_logprobs": -1, "enable_return_routed_experts": config.rollout.router_replay}


class Replay:
    """Asks a running `LLMEngine` for what a request wants recorded, and records it."""

    def __init__(self, engine: Any, config: Config) -> None:
        self._vocabulary = engine.model_config.get_vocab_size()
        replays = config.rollout.router_replay
        self._layers = engine.apply_model(_layers_with_experts)[0] if replays else []

    def parameters(self, request: Request) -> dict[str, Any]:
        """Arguments for `SamplingParams`."""
        first = (
            len(request.prompt_ids) - 1 if request.experts_from is None else request.experts_from
        )
        return {
            "logprobs": min(max(request.top, request.top_k), self._vocabulary),
            "top_k": request.top_k,
            "top_p": request.top_p,
            "routed_experts_prompt_start": first,
        }

    def record(
        self, output: Any, request: Request, completion: Completion, before: int, is_first: bool
    ) -> None:
        """Call it once the completion, which had `before` tokens, has taken an output's tokens.
        `is_first` says whether it is the first completion of its request."""
        count = len(completion.token_ids) - before
        if request.top or request.top_k:
            # In each row, the sampled token comes before the likeliest.
            ids_TK = output.new_logprobs.logprob_token_ids[:count]
            logprobs_TK = output.new_logprobs.logprobs[:count]
            if 0 < request.top_k < self._vocabulary:
                ids_TK, logprobs_TK = _without_ties(ids_TK, logprobs_TK, request.top_k)
                completion.logprobs[before:] = logprobs_TK[:, 0].tolist()
            completion.record_top(ids_TK[:, 1:], logprobs_TK[:, 1:], request)
        if request.experts_from is not None:
            # The first output begins in the prompt. After a preemption none is repeated.
            experts_NLK = output.routed_experts
            start = 0 if before else len(request.prompt_ids) - 1 - request.experts_from
            if experts_NLK is None or len(experts_NLK) != start + len(output.new_token_ids):
                raise RuntimeError("vLLM did not return the experts of each token")
            completion.record(EXPERTS, experts_NLK[start : start + count].take(self._layers, 1))
            if is_first and not before:
                completion.prompt_experts = experts_NLK[:start].take(self._layers, 1)


def _without_ties(
    ids_TK: np.ndarray, logprobs_TK: np.ndarray, top_k: int
) -> tuple[np.ndarray, np.ndarray]:
    """vLLM may keep more than `top_k` tokens where the last ones tie. This breaks such a tie in
    favour of the sampled token, and normalizes over the tokens that are left."""
    if logprobs_TK[:, top_k].max() == -np.inf:
        return ids_TK, logprobs_TK
    ids_TK, logprobs_TK, kept = ids_TK.copy(), logprobs_TK.copy(), slice(1, 1 + top_k)
    is_beyond_T = (ids_TK[:, kept] != ids_TK[:, :1]).all(1)
    for array in (ids_TK, logprobs_TK):
        array[is_beyond_T, top_k] = array[is_beyond_T, 0]
    logprobs_TK[:, kept.stop :] = -np.inf
    return ids_TK, logprobs_TK - np.log(np.exp(logprobs_TK[:, kept]).sum(1, keepdims=True))


def _layers_with_experts(model: Any) -> list[int]:
    """vLLM reports on every layer, with zeros for those that have no experts."""
    from vllm.model_executor.layers.fused_moe.layer import MoERunner

    return sorted({each.layer_id for each in model.modules() if isinstance(each, MoERunner)})

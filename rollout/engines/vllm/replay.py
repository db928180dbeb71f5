"""What the trainer replays of vLLM's sampling: the experts, and what top-p and top-k kept.

The kept tokens are read from the likeliest tokens' log-probs, in which the others have minus
infinity. vLLM's `return_sampling_mask` would refuse greedy evaluations and speculation.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ....config.schema import Config
from ....data.group import EXPERTS
from ..base import Completion, Request

_OUTPUTS_AT_ONCE = 64


def replay_settings(config: Config) -> dict[str, Any]:
    """Arguments for `EngineArgs`. A request may ask for any number of log-probs."""
    return {"max_logprobs": -1, "enable_return_routed_experts": config.rollout.router_replay}


class Replay:
    """Asks a running `LLMEngine` for what each request wants recorded."""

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

    def recorder(self, request: Request, completions: list[Completion]) -> "GroupRecorder":
        return GroupRecorder(request, completions[0], self._layers, self._vocabulary)


class GroupRecorder:
    """Records for the completions of one request, of which the `first` gets the prompt's experts.

    It takes many outputs at once, since NumPy's calls for each token would slow decoding. But it
    holds no more than that, since each is a view that keeps a whole batch's arrays alive."""

    def __init__(
        self, request: Request, first: Completion, layers: list[int], vocabulary: int
    ) -> None:
        self._request, self._first, self._layers = request, first, layers
        self._may_tie = 0 < request.top_k < vocabulary
        self._is_wanted = bool(request.top or request.top_k) or request.experts_from is not None
        self._held = defaultdict[str, list[Any]](list)
        self._recorded = Counter[str]()
        """Outputs and tokens, by the id of a request to vLLM."""

    def add(self, output: Any, completion: Completion, has_ended: bool) -> None:
        """Call it once the completion has taken the output's tokens, or those up to its end."""
        if not self._is_wanted:
            return
        name = output.request_id
        (held := self._held[name]).append(output)
        if has_ended or len(held) == _OUTPUTS_AT_ONCE:
            before, self._recorded[name] = self._recorded[name], len(completion.token_ids)
            if self._request.top or self._request.top_k:
                self._record_top([each.new_logprobs for each in held], completion, before)
            self._record_experts(self._held.pop(name), completion, before)

    def _record_top(self, scores: list[Any], completion: Completion, before: int) -> None:
        """In each row of the scores, the sampled token comes before the likeliest."""
        count = len(completion.token_ids) - before
        width = min(each.logprobs.shape[1] for each in scores)  # other requests may have widened it
        ids_TK = np.concatenate([each.logprob_token_ids[:, :width] for each in scores])[:count]
        logprobs_TK = np.concatenate([each.logprobs[:, :width] for each in scores])[:count]
        if self._may_tie:
            _break_ties(ids_TK, logprobs_TK, self._request.top_k)
            completion.logprobs[before:] = logprobs_TK[:, 0].tolist()
        completion.record_top(ids_TK[:, 1:], logprobs_TK[:, 1:], self._request)

    def _record_experts(self, outputs: list[Any], completion: Completion, before: int) -> None:
        """A completion's first output begins in the prompt. A preemption repeats no token."""
        if (first := self._request.experts_from) is None:
            return
        experts_NLK = np.concatenate([output.routed_experts for output in outputs])
        start = 0 if before else len(self._request.prompt_ids) - 1 - first
        if len(experts_NLK) != start + sum(len(output.new_token_ids) for output in outputs):
            raise RuntimeError("vLLM did not return the experts of each token")
        end = start + len(completion.token_ids) - before
        completion.record(EXPERTS, experts_NLK[start:end].take(self._layers, 1))
        if completion is self._first and not before:
            completion.prompt_experts = experts_NLK[:start].take(self._layers, 1)


def _break_ties(ids_TK: np.ndarray, logprobs_TK: np.ndarray, top_k: int) -> None:
    """vLLM may keep more than `top_k` tokens where the last ones tie. This breaks such a tie in
    favour of the sampled token, and normalizes over the tokens that are left, in place."""
    kept = slice(1, 1 + top_k)
    is_beyond_T = (ids_TK[:, kept] != ids_TK[:, :1]).all(1)
    for array in (ids_TK, logprobs_TK):
        array[is_beyond_T, top_k] = array[is_beyond_T, 0]
    logprobs_TK[:, kept.stop :] = -np.inf
    logprobs_TK -= np.log(np.exp(logprobs_TK[:, kept]).sum(1, keepdims=True))


def _layers_with_experts(model: Any) -> list[int]:
    """vLLM reports on every layer, with zeros for those that have no experts."""
    from vllm.model_executor.layers.fused_moe.layer import MoERunner

    return sorted({each.layer_id for each in model.modules() if isinstance(each, MoERunner)})

"""Several decoding steps for each pass of vLLM's scheduler.

The scheduler's Python takes some 30 microseconds for each sequence, which for a small model is
longer than the GPU's step. But while a batch only decodes, one step is like the next. So the runner
repeats it, and the scheduler gets all the tokens at once, as it does under speculation.

A sequence that ends is noticed up to two bursts later, and its further tokens are thrown away.
Bursts are therefore only as long as it takes to keep the GPU busy.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec

from ....protocol.clock import awake_time
from .drafting import largest_drafted

MOST_STEPS, FEWEST_SEQUENCES = 8, 24
# Bursts grow while the engine waits for the GPU less than the first share of its time, and shrink
# while it waits more than the second.
_LITTLE_WAITING, _MUCH_WAITING = 0.15, 0.4


def decode_in_bursts(core: Any) -> None:
    """Patches an `EngineCore`, unless its steps need the scheduler between them."""
    scheduler, settings = core.scheduler, core.vllm_config
    caches = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
    if (
        all(isinstance(cache, AttentionSpec) for cache in caches)  # it moves recurrent states
        and settings.parallel_config.world_size == 1
        and not settings.aux_output_config.enable_return_routed_experts
    ):
        _Bursts(scheduler, core.model_executor, settings.scheduler_config.async_scheduling)


class _Bursts:
    """Stands between vLLM's core and its executor, which launches a step in two calls."""

    def __init__(self, scheduler: Any, executor: Any, runs_ahead: bool) -> None:
        self._scheduler, self._runs_ahead = scheduler, runs_ahead
        self._execute, executor.execute_model = executor.execute_model, self._execute_model
        self._sample, executor.sample_tokens = executor.sample_tokens, self._sample_tokens
        self._append = scheduler._update_request_with_output
        scheduler._update_request_with_output = self._append_tokens
        # So that the cache has room for a burst's tokens, as it has for drafts.
        scheduler.num_lookahead_tokens = max(scheduler.num_lookahead_tokens, MOST_STEPS - 1)
        self._largest_drafted = largest_drafted(scheduler.vllm_config)
        self._batch: Any = None
        self._in_flight = deque[Future[Any]]()
        self._steps, self._waited, self._since = 1, 0.0, awake_time()

    def _execute_model(self, batch: Any, non_block: bool = False) -> Any:
        # The runner has two sets of input buffers, so only one earlier step may still be running.
        while len(self._in_flight) > 1:
            self._wait(self._in_flight.popleft().result)
        self._batch = batch
        return self._execute(batch, non_block=non_block)

    def _sample_tokens(self, grammar: None, non_block: bool = False) -> Any:
        """Ends the step that the scheduler has planned, and launches the rest of a burst."""
        first = self._batch
        requests = [self._scheduler.requests[name] for name in first.num_scheduled_tokens]
        more = min(self._wanted_steps() - 1, self._room(first, requests))
        steps: list[Future[Any]] = []
        for step in range(1 + more):
            if step:
                self._execute_model(_repeated(first, step), non_block=True)
            steps.append(self._sample(grammar, non_block=True))
            self._in_flight.append(steps[-1])
        if more:
            first.num_scheduled_tokens = dict.fromkeys(first.num_scheduled_tokens, 1 + more)
            for request in requests:
                request.num_computed_tokens += more
                request.num_in_flight_tokens += more
                if self._runs_ahead:
                    request.num_output_placeholders += more

        def result() -> Any:
            return _joined([self._wait(step.result) for step in steps])

        return SimpleNamespace(result=result) if non_block else result()

    def _append_tokens(self, request: Any, token_ids: list[int], is_stale: bool = False) -> Any:
        """vLLM would look for the end after each token. Only drafts can pass the length limit."""
        earlier, stops = token_ids[:-1], request.sampling_params.all_stop_token_ids
        is_too_long = request.num_output_tokens + len(token_ids) > request.max_tokens
        if not earlier or is_stale or is_too_long or stops & {*earlier}:
            return self._append(request, token_ids, is_stale)
        request.append_output_token_ids(earlier)
        if self._runs_ahead:
            request.num_output_placeholders -= len(earlier)
        return token_ids, self._append(request, token_ids[-1:])[1]

    def _room(self, batch: Any, requests: list[Any]) -> int:
        """How many more times a batch can be repeated. That is never, if it holds a prompt."""
        running = batch.scheduled_cached_reqs
        only_decodes = len(running.req_ids) == batch.total_num_scheduled_tokens == len(requests)
        if len(requests) < FEWEST_SEQUENCES or len(requests) <= self._largest_drafted:
            return 0
        if not only_decodes or running.resumed_req_ids or any(r.is_prefill_chunk for r in requests):
            return 0
        longest = self._scheduler.max_model_len
        left = (
            min(r.num_prompt_tokens + r.max_tokens, longest) - r.num_computed_tokens
            for r in requests
        )
        return max(0, min(left) - 1)

    def _wanted_steps(self) -> int:
        now = awake_time()
        if self._waited < _LITTLE_WAITING * (now - self._since):
            self._steps = min(2 * self._steps, MOST_STEPS)
        elif self._waited > _MUCH_WAITING * (now - self._since):
            self._steps = max(self._steps - 1, 1)
        self._waited, self._since = 0.0, now
        return self._steps

    def _wait(self, result: Callable[[], Any]) -> Any:
        began, output = awake_time(), result()
        self._waited += awake_time() - began
        return output


def _repeated(first: Any, step: int) -> Any:
    """The same sequences, `step` tokens further on. They have their blocks of the cache already."""
    running = first.scheduled_cached_reqs
    further = replace(
        running,
        new_block_ids=[None] * len(running.req_ids),
        num_computed_tokens=[count + step for count in running.num_computed_tokens],
        num_output_tokens=[count + step for count in running.num_output_tokens],
    )
    return replace(
        SchedulerOutput.make_empty(),
        scheduled_cached_reqs=further,
        num_scheduled_tokens=first.num_scheduled_tokens,
        total_num_scheduled_tokens=first.total_num_scheduled_tokens,
    )


def _joined(outputs: list[Any]) -> Any:
    """One `ModelRunnerOutput`, with each sequence's tokens and log-probs from all the steps."""
    first, count = outputs[0], len(outputs)
    if count == 1:
        return first
    if any(output.req_ids != first.req_ids for output in outputs):
        raise RuntimeError("vLLM changed the order of its batch within a burst")
    by_sequence = zip(*(output.sampled_token_ids for output in outputs), strict=True)
    token_ids = [[token_id for (token_id,) in steps] for steps in by_sequence]
    columns = zip(*(output.logprobs[:3] for output in outputs), strict=True)
    arrays = [np.stack(steps, 1).reshape(-1, *steps[0].shape[1:]) for steps in columns]
    starts = list(range(0, count * len(token_ids) + 1, count))
    logprobs = type(first.logprobs)(*arrays, starts)
    return replace(first, sampled_token_ids=token_ids, logprobs=logprobs)

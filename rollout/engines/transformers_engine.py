"""Generation with transformers: slow, but it runs anywhere and gives the same bytes every time."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from ...config.schema import Config
from ...data.group import EXPERTS
from ...models import adapters
from ...models.families import family_of
from ...models.loading import as_stored, keep_logits_in_fp32, load_for_sampling
from ...models.tensors.float32 import float32_copies
from ...models.tensors.quantized import Stored
from ...models.vision import vision_of_run
from ...models.vision.embedding import Embedder
from ..weights.placement import Placement, held_by, pieces_of
from ..weights.replica import Replica
from .base import Completion, Finished, Request, T

_GREEDY_BATCH = 32


class TransformersEngine:
    """The `Engine` for CPUs and for tests. It decodes one batch to its end before the next."""

    def __init__(
        self, model: Path, config: Config, dtype: str, device: torch.device, stops: list[int]
    ) -> None:
        self._vision = vision_of_run(config, model)
        self._dtype, self._device, self._fp32_head = dtype, device, config.trainer.fp32_head
        self._stops, self._max_new_tokens = set(stops), config.rollout.max_new_tokens
        self._replica = Replica(self._load, device)
        self._model: Any = None
        self._folder, self._lora = model, config.lora
        self._version = 0
        self._queue: deque[Request] = deque()
        self._decoding: Iterator[Finished] | None = None
        self._wanted: list[Any] = []
        """The keys of the batch that is being decoded, less those that were cancelled."""

    def add(self, request: Request) -> None:
        self._queue.append(request)

    @torch.no_grad()
    def step(self) -> Finished:
        if self._decoding is None:
            batch = self._next_batch()
            self._decoding, self._wanted = self._decode(batch), [request.key for request in batch]
        if finished := next(self._decoding):
            self._decoding = None
        return [(key, completions) for key, completions in finished if key in self._wanted]

    def has_room(self) -> bool:
        return not self._queue

    def is_busy(self) -> bool:
        return bool(self._queue or self._decoding)

    def take_usage(self) -> dict[str, float]:
        return {}

    def cancel(self, key: Any) -> None:
        self._queue = deque(request for request in self._queue if request.key != key)
        self._wanted = [other for other in self._wanted if other != key]
        self._decoding = self._decoding if self._wanted else None

    def abort(self) -> None:
        self._queue.clear()
        self._decoding = None

    def on_replicas(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return [method(self._replica, *arguments)]

    def load_first_model(self) -> None:
        """Takes the weights from the model's own files, where there is no run to publish any."""
        self._model = self._build(None)

    def use_adapter(self, folder: Path) -> None:
        if self._model is None:
            self._model = adapters.add_adapter(self._build(None), self._lora).eval()
        adapters.set_adapter(self._model, load_file(folder / adapters.WEIGHTS))

    def set_version(self, name: str, version: int) -> None:
        self._version = version

    def sleep(self) -> bool:
        if self._device.type == "cuda" and self._model is not None:
            self._model = None
            self._replica.forget()
            torch.cuda.empty_cache()
        return self._model is not None

    def wake(self) -> None:
        pass  # on a GPU the weights are loaded afresh

    def _load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Placement:
        """The replica's `Loader`. It builds the model anew."""
        self._model, published = None, dict(tensors)
        self._model = model = self._build(dict(published))
        exact = float32_copies(model)
        held = {n: exact.get(t, t).detach() for n, t in model.state_dict(keep_vars=True).items()}
        pieces = [
            piece
            for name, view in as_stored(model, held).items()
            if name in published
            for piece in pieces_of(name, view, published[name].dtype)
        ]

        def refresh() -> None:
            for rounded, values in exact.items():
                rounded.data.copy_(values)

        return Placement(held_by(model, pieces), frozenset(model.layout.left_out), refresh)

    def _build(self, weights: Stored | None) -> Any:
        """Without `weights`, it is the model that the run began with."""
        images = self._vision is not None
        model = load_for_sampling(self._folder, self._dtype, images, self._device, weights)
        if self._fp32_head:
            keep_logits_in_fp32(model)
        return model

    def _next_batch(self) -> list[Request]:
        """A sampled prompt is a batch of its own, so that its bits depend on no other prompt."""
        pads_safely = "position_ids" in inspect.signature(self._model.forward).parameters
        batch = [self._queue.popleft()]
        while pads_safely and self._queue and len(batch) < _GREEDY_BATCH:
            if batch[0].temperature or self._queue[0].temperature:
                break
            batch.append(self._queue.popleft())
        return batch

    def _decode(self, requests: list[Request]) -> Iterator[Finished]:
        """Generates a token at each `next`. It yields an empty list until the batch is done."""
        temperature = requests[0].temperature
        width = max(len(request.prompt_ids) for request in requests)
        gaps = [width - len(request.prompt_ids) for request in requests]
        # Padded on the left, so that every row's next token is at the same position.
        padded = [[0] * gap + r.prompt_ids for gap, r in zip(gaps, requests, strict=True)]
        ids = torch.tensor(padded, device=self._device)
        mask = torch.tensor([[0] * gap + [1] * (width - gap) for gap in gaps], device=self._device)
        generators = [torch.Generator().manual_seed(s) for r in requests for s in r.seeds]
        completions = [Completion() for _ in generators]
        active = list(range(len(generators)))
        # For each active sample, its row in the batch. At first a group shares one row.
        rows = [row for row, request in enumerate(requests) for _ in request.seeds]
        request_of = [request for request in requests for _ in request.seeds]
        cache, shifts = None, torch.zeros_like(ids[:, :1])
        while True:
            with _choices(self._model, requests[0].experts_from is not None) as choices:
                if self._vision:
                    logits, cache, shifts = self._see(ids, mask, cache, shifts, requests)
                else:
                    logits, cache = self._forward(ids, mask, cache)
            experts_BNLK = _by_row(choices, len(ids)) if choices else None
            logprobs_BV = (logits.float() / (temperature or 1.0)).log_softmax(-1).cpu()
            unfinished = []
            for position, (sample, row) in enumerate(zip(active, rows, strict=True)):
                request, completion = request_of[sample], completions[sample]
                logprobs_V = _penalised(logprobs_BV[row], completion.token_ids, request)
                logprobs_V = _truncated(logprobs_V, request)
                token = _draw(logprobs_V, generators[sample] if temperature else None)
                completion.token_ids.append(token)
                completion.logprobs.append(logprobs_V[token].item())
                completion.versions.append(self._version)
                if count := min(max(request.top, request.top_k), len(logprobs_V)):
                    top = logprobs_V[None].topk(count)
                    completion.record_top(top.indices.numpy(), top.values.numpy(), request)
                if experts_BNLK is not None:
                    experts_NLK = experts_BNLK[row]
                    completion.record(EXPERTS, experts_NLK[-1:].copy())
                    if sample == 0 and len(completion.token_ids) == 1:
                        completion.prompt_experts = experts_NLK[request.experts_from : -1].copy()
                if not self._has_ended(request, completion.token_ids):
                    unfinished.append(position)
            if not unfinished:
                break
            active, kept = [active[i] for i in unfinished], [rows[i] for i in unfinished]
            if kept != list(range(len(ids))):
                index = torch.tensor(kept, device=self._device)
                ids, mask, shifts = ids[index], mask[index], shifts[index]
                if cache is not None:
                    cache.reorder_cache(index)
            new = torch.tensor([completions[s].token_ids[-1:] for s in active], device=self._device)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
            rows = list(range(len(active)))
            yield []
        in_order = iter(completions)
        yield [(request.key, [next(in_order) for _ in request.seeds]) for request in requests]

    def _has_ended(self, request: Request, ids: list[int]) -> bool:
        is_full = len(ids) == (request.max_tokens or self._max_new_tokens)
        return is_full or ids[-1] in self._stops or bool(request.is_done and request.is_done(ids))

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[Any, Any]:
        """Returns the next token's logits, of shape (rows, vocabulary), and the KV cache."""
        new = slice(None) if cache is None else slice(-1, None)
        inputs = {"input_ids": ids[:, new], "attention_mask": mask}
        if not mask.all():
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        if cache is not None:
            inputs["past_key_values"] = cache
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], output.get("past_key_values")

    def _see(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        cache: Any,
        shifts: torch.Tensor,
        requests: list[Request],
    ) -> tuple[Any, Any, torch.Tensor]:
        """`_forward` in a run with images. Under M-RoPE a picture takes fewer positions than
        tokens, so this also returns how far each row's position is from its count of tokens."""
        assert self._vision
        embedder, count = Embedder(self._model, self._vision), mask.sum(1, keepdim=True)
        if cache is None:
            inputs = embedder.padded(ids.cpu().numpy(), [r.pictures for r in requests], mask)
            shifts = inputs["position_ids"].reshape(-1, *ids.shape)[0, :, -1:] - count
        else:
            inputs = {"input_ids": ids[:, -1:], "attention_mask": mask}
            inputs |= {"position_ids": count + shifts, "past_key_values": cache}
        output = embedder.family.decoder(self._model)(**inputs, use_cache=True)
        return embedder.logits(output.last_hidden_state[:, -1]), output.past_key_values, shifts


def _penalised(logprobs_V: torch.Tensor, ids: list[int], request: Request) -> torch.Tensor:
    """Applies the request's penalties as if before the temperature, as vLLM does."""
    if not ids or not any(request.penalties):
        return logprobs_V
    counts_V = torch.bincount(torch.tensor(ids), minlength=len(logprobs_V))
    penalties_V = request.penalties[0] * (counts_V > 0) + request.penalties[1] * counts_V
    return (logprobs_V - penalties_V / (request.temperature or 1.0)).log_softmax(-1)


def _truncated(logprobs_V: torch.Tensor, request: Request) -> torch.Tensor:
    """Applies top-k, and then top-p to what is left, as vLLM does."""
    if not request.top_k:
        return logprobs_V
    logprobs_K, ids_K = logprobs_V.topk(min(request.top_k, len(logprobs_V)))
    if request.top_p < 1:
        shares_K = logprobs_K.softmax(0)
        logprobs_K[shares_K.cumsum(0) - shares_K >= request.top_p] = -torch.inf
    return torch.full_like(logprobs_V, -torch.inf).scatter(0, ids_K, logprobs_K.log_softmax(0))


@contextmanager
def _choices(model: Any, is_wanted: bool) -> Iterator[list[Any]]:
    """Yields a list that collects the outputs of the routers, if they are wanted."""
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for router in family_of(model.config).routers(model) if is_wanted else ():
            hooks.enter_context(router.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs


def _by_row(outputs: list[Any], rows: int) -> np.ndarray:
    """The K experts that each of L routers chose, for N tokens in each row."""
    chosen = torch.stack([chosen_NK for _, _, chosen_NK in outputs], 1).unflatten(0, (rows, -1))
    return chosen.cpu().numpy().astype(np.min_scalar_type(outputs[0][0].shape[-1] - 1))


def _draw(logprobs: torch.Tensor, generator: torch.Generator | None) -> int:
    """Samples one token, or without a generator takes the likeliest."""
    if generator is None:
        return int(logprobs.argmax())
    # torch.multinomial would draw a random number for every token of the vocabulary.
    cumulative = logprobs.exp().cumsum(0, dtype=torch.float64)
    point = (1 - torch.rand((), generator=generator, dtype=torch.float64)) * cumulative[-1]
    if point.isnan():
        raise FloatingPointError("the model's logits are not finite")
    return int(torch.searchsorted(cumulative, point))

"""Generation with transformers: slow, but it runs anywhere and gives the same bytes every time."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from ..protocol.tensors import read_tensors
from .engine import Completion, Request

_GREEDY_BATCH = 32


class TransformersEngine:
    def __init__(
        self, model: Path, dtype: str, device: torch.device, stops: list[int], max_new_tokens: int
    ) -> None:
        self._config = AutoConfig.from_pretrained(model)
        self._class = MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
        if self._class.config_class is not type(self._config):
            self._config = self._config.get_text_config()
        self._dtype, self._device = dtype, device
        self._stops, self._max_new_tokens = set(stops), max_new_tokens
        self._model: Any = None

    def load(self, weights: Path) -> None:
        self._model = None
        # Through from_pretrained, because it knows how each family's files map to its modules.
        model, report = self._class.from_pretrained(
            None,
            config=self._config,
            state_dict=dict(read_tensors(weights)),
            dtype=self._dtype,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise RuntimeError(f"{weights} lacks {sorted(report['missing_keys'])}")
        self._model = model.to(self._device)

    def sleep(self) -> None:
        self._model = None
        torch.cuda.empty_cache()

    def generate(
        self, requests: list[Request], temperature: float, tick: Callable[[], None]
    ) -> list[list[Completion]]:
        # A sampled prompt is a batch of its own, so that its bits depend on no other prompt.
        pads_safely = "position_ids" in inspect.signature(self._model.forward).parameters
        size = _GREEDY_BATCH if temperature == 0 and pads_safely else 1
        completions = (
            completion
            for start in range(0, len(requests), size)
            for completion in self._decode(requests[start : start + size], temperature, tick)
        )
        return [[next(completions) for _ in request.seeds] for request in requests]

    @torch.inference_mode()
    def _decode(
        self, requests: list[Request], temperature: float, tick: Callable[[], None]
    ) -> list[Completion]:
        width = max(len(request.prompt_ids) for request in requests)
        gaps = [width - len(request.prompt_ids) for request in requests]
        padded = [[0] * gap + r.prompt_ids for gap, r in zip(gaps, requests, strict=True)]
        ids = torch.tensor(padded, device=self._device)
        mask = torch.tensor([[0] * gap + [1] * (width - gap) for gap in gaps], device=self._device)
        generators = [torch.Generator().manual_seed(s) for r in requests for s in r.seeds]
        tokens: list[list[int]] = [[] for _ in generators]
        logprobs: list[list[float]] = [[] for _ in generators]
        active = list(range(len(generators)))
        # For each active sample, its row in the batch. At first a group shares one row.
        rows = [row for row, request in enumerate(requests) for _ in request.seeds]
        cache = None
        for _ in range(self._max_new_tokens):
            tick()
            logits, cache = self._forward(ids, mask, cache)
            scores = (logits.float() / (temperature or 1.0)).log_softmax(-1).cpu()
            for sample, row in zip(active, rows, strict=True):
                token = _draw(scores[row], generators[sample] if temperature else None)
                tokens[sample].append(token)
                logprobs[sample].append(scores[row, token].item())
            going = [i for i, sample in enumerate(active) if tokens[sample][-1] not in self._stops]
            if not going:
                break
            active, kept = [active[i] for i in going], [rows[i] for i in going]
            if kept != list(range(len(ids))):
                index = torch.tensor(kept, device=self._device)
                ids, mask = ids[index], mask[index]
                if cache is not None:
                    cache.reorder_cache(index)
            new = torch.tensor([[tokens[sample][-1]] for sample in active], device=self._device)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
            rows = list(range(len(active)))
        pairs = zip(tokens, logprobs, strict=True)
        return [Completion(made, lp, truncated=made[-1] not in self._stops) for made, lp in pairs]

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[Any, Any]:
        new = slice(None) if cache is None else slice(-1, None)
        inputs = {"input_ids": ids[:, new], "attention_mask": mask}
        if not mask.all():
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        if cache is not None:
            inputs["past_key_values"] = cache
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], output.get("past_key_values")


def _draw(logprobs: torch.Tensor, generator: torch.Generator | None) -> int:
    if generator is None:
        return int(logprobs.argmax())
    return int(torch.multinomial(logprobs.exp(), 1, generator=generator))

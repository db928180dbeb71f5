"""The `Engine` of a diffusers pipeline. It denoises one batch to its end before the next."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from ...config.schema import Config, Lora
from ...models.diffusion import Canvas, Conditioning, read_pipeline
from ...models.diffusion.compiled import compile_blocks, compile_decoder
from ...models.diffusion.loaded import PromptEncoder, first_factors
from ...models.diffusion.media import Caption
from ...models.diffusion.policy import load_policy
from ...models.diffusion.sampler import FlowSampler, Trajectory
from ...models.images import Picture
from ...models.lora.initial import WEIGHTS
from ...runtime.device import compiles, send
from ..engines.in_process import InProcessEngine
from .merging import MergedAdapter


class Denoised(NamedTuple):
    """One sample, with the oldest version of the weights that had a part in it."""

    trajectory: Trajectory
    pixels: np.ndarray
    version: int


@dataclass(eq=False)
class DenoisingRequest:
    """One prompt, and how to make its samples. The engine fills in the last two fields."""

    key: Any
    prompt: Caption
    seeds: list[int]
    sampler: FlowSampler
    window: range
    """The steps that add noise."""
    scope: str
    """Only requests of one scope share a batch, and they have the same sampler."""
    example: np.ndarray | None = None
    """For the producer, the latent of the row's own picture."""
    conditioning: Conditioning = field(default_factory=dict)
    samples: list[Denoised] = field(default_factory=list)


class DiffusersEngine(InProcessEngine):
    """It holds the whole pipeline, and while it sleeps, it holds that in host memory."""

    def __init__(self, model: Path, config: Config, dtype: str, device: torch.device) -> None:
        self.family, self._own = read_pipeline(model), config.diffusion
        in_torch = getattr(torch, dtype)
        self._shape = self.family.latent_shape(Canvas.of(self._own))
        self._prompts = PromptEncoder(self.family, Canvas.of(self._own), in_torch, device)
        self._negative = self._prompts.negative(config)
        self._vae = self._prompts.vae
        policy = load_policy(self.family, in_torch, device).requires_grad_(False)
        super().__init__(policy, device, self._prompts.networks)
        self._adapter = MergedAdapter(self._model, config.lora)
        if compiles(config, device):
            compile_blocks(self._model)
            compile_decoder(self._vae)
        self._batch = self._own.sampling_batch or 1
        self._queue: deque[tuple[DenoisingRequest, int]] = deque()
        """Each sample that is yet to be made, with its seed."""
        self._denoising: Iterator[list[DenoisingRequest] | None] | None = None

    def add(self, request: DenoisingRequest) -> None:
        self._queue.extend((request, seed) for seed in request.seeds)

    @torch.no_grad()
    def step(self) -> list[DenoisingRequest]:
        """Takes one denoising step of a batch, and returns the requests that this has finished.

        A GPU goes on with that step while the worker delivers, claims and shows that it is alive.
        """
        self._denoising = self._denoising or self._denoise(self._next_batch())
        if (finished := next(self._denoising)) is not None:
            self._denoising = None
        return finished or []

    def latent_of(self, picture: Picture) -> torch.Tensor:
        return self._prompts.latent(picture)

    def has_room(self) -> bool:
        return len(self._queue) < self._batch

    def is_busy(self) -> bool:
        return bool(self._queue or self._denoising)

    def abort(self) -> None:
        self._queue.clear()
        self._denoising = None

    def use_adapter(self, folder: Path) -> None:
        self._adapter.use(load_file(folder / WEIGHTS))

    def use_first_adapter(self, lora: Lora) -> None:
        """For a caller without a trainer, which would publish it."""
        self._adapter.use(first_factors(self._model, lora))

    def _next_batch(self) -> list[tuple[DenoisingRequest, int]]:
        """A scope's batches differ in size by one at most."""
        scope = self._queue[0][0].scope
        count = sum(1 for _ in takewhile(lambda entry: entry[0].scope == scope, self._queue))
        batches = math.ceil(count / self._batch)
        return [self._queue.popleft() for _ in range(math.ceil(count / batches))]

    def _denoise(
        self, batch: list[tuple[DenoisingRequest, int]]
    ) -> Iterator[list[DenoisingRequest] | None]:
        """Yields None after each step, and at last the requests that have all their samples."""
        requests, seeds = [request for request, _ in batch], [seed for _, seed in batch]
        distinct, version = list(dict.fromkeys(requests)), self._version
        for request in distinct:
            request.conditioning = self._prompts.encode(request.prompt)
        sent = {request: self._sent(request.conditioning) for request in distinct}
        prompts, negative = [sent[request] for request in requests], self._sent(self._negative)
        velocity = self.family.field(self._model, prompts, self._own.guidance, negative)
        sampler, windows = requests[0].sampler, [request.window for request in requests]
        steps = sampler.stepwise(velocity, self._shape, seeds, windows, self._device)
        while not (trajectories := next(steps)):
            version = min(version, self._version)
            yield None
        pixels = self.family.decode(self._vae, torch.stack([t.result for t in trajectories]))
        for request, trajectory, frames in zip(requests, trajectories, pixels.numpy(), strict=True):
            request.samples.append(Denoised(trajectory, frames, version))
        yield [request for request in distinct if len(request.samples) == len(request.seeds)]

    def _sent(self, conditioning: Conditioning) -> Conditioning:
        return {name: send(tensor, self._device) for name, tensor in conditioning.items()}

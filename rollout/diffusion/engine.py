"""The `Engine` of a diffusers pipeline. It denoises one batch to its end before the next."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from ...config.schema import Config
from ...models import adapters
from ...models.diffusion import Canvas, Conditioning, read_pipeline
from ...models.diffusion.loaded import PromptEncoder, load_policy
from ...models.diffusion.media import Caption
from ...models.diffusion.sampler import FlowSampler, Trajectory
from ...models.trained_weights import trained_weights
from ..engines.base import T
from ..weights.placement import Placement, pieces_of
from ..weights.replica import Replica


class Denoised(NamedTuple):
    """One sample, with the version of the weights that made all of it."""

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
    conditioning: Conditioning = field(default_factory=dict)
    samples: list[Denoised] = field(default_factory=list)


class DiffusersEngine:
    """It holds the whole pipeline, and never sleeps."""

    def __init__(self, model: Path, config: Config, dtype: str, device: torch.device) -> None:
        self.family, self._own, self._device = read_pipeline(model), config.diffusion, device
        in_torch = getattr(torch, dtype)
        self._shape = self.family.latent_shape(Canvas.of(self._own))
        self._prompts = PromptEncoder(self.family, Canvas.of(self._own), in_torch, device)
        self._negative = self._prompts.negative(config)
        self._vae = self._prompts.vae
        self._model = trained_weights(config).prepare(load_policy(self.family, in_torch, device))
        self._replica, self._version = Replica(self._load, device), 0
        self._queue: deque[tuple[DenoisingRequest, int]] = deque()
        """Each sample that is yet to be made, with its seed."""

    def add(self, request: DenoisingRequest) -> None:
        self._queue.extend((request, seed) for seed in request.seeds)

    @torch.no_grad()
    def step(self) -> list[DenoisingRequest]:
        """Makes one batch of samples, and returns the requests that this has finished."""
        first = self._queue[0][0]
        alike = takewhile(lambda entry: entry[0].scope == first.scope, self._queue)
        batch = list(islice(alike, self._own.sampling_batch))
        requests, seeds = [request for request, _ in batch], [seed for _, seed in batch]
        for request in requests:
            self._queue.popleft()
            request.conditioning = self._prompts.encode(request.prompt)
        prompts, windows = [r.conditioning for r in requests], [r.window for r in requests]
        velocity = self.family.field(self._model, prompts, self._own.guidance, self._negative)
        trajectories = first.sampler.sample(velocity, self._shape, seeds, windows, self._device)
        pixels = self.family.decode(self._vae, torch.stack([t.result for t in trajectories]))
        for request, trajectory, frames in zip(requests, trajectories, pixels.numpy(), strict=True):
            request.samples.append(Denoised(trajectory, frames, self._version))
        return [each for each in dict.fromkeys(requests) if len(each.samples) == len(each.seeds)]

    def has_room(self) -> bool:
        return len(self._queue) < self._own.sampling_batch

    def is_busy(self) -> bool:
        return bool(self._queue)

    def take_usage(self) -> dict[str, float]:
        return {}

    def abort(self) -> None:
        self._queue.clear()

    def on_replicas(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return [method(self._replica, *arguments)]

    def use_adapter(self, folder: Path) -> None:
        adapters.set_adapter(self._model, load_file(folder / adapters.WEIGHTS))

    def set_version(self, name: str, version: int) -> None:
        self._version = version

    def sleep(self) -> bool:
        return True

    def wake(self) -> None:
        pass

    def _load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Placement:
        """The replica's `Loader`."""
        held, pieces = self._model.state_dict(), []
        for name, tensor in tensors:
            pieces += pieces_of(name, held[name].copy_(tensor), tensor.dtype)
        return Placement(pieces)

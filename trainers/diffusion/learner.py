"""What the learners of all diffusion methods share: the transformer, and the passes through it."""

import gc
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...models.diffusion import Canvas, Conditioning, read_pipeline
from ...models.diffusion.compiled import blocks_of, compile_blocks
from ...models.diffusion.flow import Field
from ...models.diffusion.loaded import PromptEncoder
from ...models.diffusion.policy import load_policy
from ...models.lora.layers import as_reference
from ...models.trained_weights import EMA, trained_weights
from ...runtime.device import compiles
from ..metrics.sums import LossSums
from ..parallel import zero
from ..parallel.learner import Learner, MicroBatch
from . import objectives
from .networks import Denoiser


class DiffusionLearner(Learner):
    """A method adds `_method_loss`. Unless it says otherwise, a rank holds neither text encoders
    nor the VAE, since workers send what it needs of them."""

    _negative: Conditioning

    def _build(self, folder: Path, dtype: str, settings: dict[str, Any], resumes: bool) -> Denoiser:
        config, device, in_torch = self.config, self.device, getattr(torch, dtype)
        self._family = family = read_pipeline(folder)
        self._canvas, weights = Canvas.of(config.diffusion), trained_weights(config)
        self._guidance = config.diffusion.guidance
        self._load_encoders(in_torch)
        self.tick()
        self.model = weights.prepare(load_policy(family, in_torch, device, zero.sharder(settings)))
        self._reference = self._load_reference(dtype) if weights.needs_reference_copy else None
        self._negative = {name: tensor.to(device) for name, tensor in self._negative.items()}
        return Denoiser(self.model, config.trainer, compiles(config, device))

    @property
    def micro_batch(self) -> int:
        return self.config.diffusion.micro_batch or 1

    def describe(self) -> str:
        return f"of up to {self.micro_batch} latents"

    def _load_reference(self, dtype: str) -> Any:
        """A frozen copy of the model, which is sharded if the model is."""
        settings = zero.frozen_settings(dtype)
        shard = zero.sharder(settings) if self.config.trainer.zero_stage == 3 else None
        copy = load_policy(self._family, getattr(torch, dtype), self.device, shard)
        if compiles(self.config, self.device):
            compile_blocks(copy)
        if not shard:
            return copy
        for block in blocks_of(copy):
            zero.gather_as_one(block)
        return zero.shard_frozen(copy.requires_grad_(False), settings)

    def _load_encoders(self, dtype: torch.dtype) -> None:
        """Set `_negative`. Only the first rank loads the encoders, and lets go of them again."""
        found: list[Any] = [None]
        if self.mesh.rank == 0:
            encoder = PromptEncoder(self._family, self._canvas, dtype, self.device)
            found[0] = encoder.negative(self.config)
            del encoder
            gc.collect()  # its cache refers back to it
        dist.broadcast_object_list(found)
        self._negative = found[0]

    def _decays(self) -> dict[str, Callable[[int], float]]:
        most = self.config.diffusion.ema
        return {EMA: lambda step: objectives.ema_decay(step, most)} if most else {}

    def _loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        if batch:
            return self._method_loss(batch, divisor)
        if self.config.algorithm.kl:
            with self._at_start() as network:
                self._idle_pass(network)
        return self._idle_pass(), LossSums()

    @abstractmethod
    def _method_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        """`_loss` of a micro-batch that is not empty. It makes one pass through `engine`, after one
        under `_at_start` if there is a KL term."""

    @contextmanager
    def _at_start(self) -> Iterator[Any]:
        """Give the network that the run began with. Use it before any activations are held."""
        with torch.no_grad(), nullcontext() if self._reference else as_reference(self.model):
            yield self._reference or self.engine

    def _idle_pass(self, network: Any = None) -> torch.Tensor:
        """A small pass, for a rank that must keep in step with the others. Returns 0."""
        size = min(2, self.micro_batch)  # a batch of 1 is compiled apart
        points = torch.zeros(size, *self._family.latent_shape(self._canvas), device=self.device)
        field = self._field(network or self.engine, [self._negative] * size)
        return 0 * field(points, points.new_ones(size)).sum()

    def _field(self, network: Any, prompts: list[Conditioning]) -> Field:
        return self._family.field(network, prompts, self._guidance, self._negative)

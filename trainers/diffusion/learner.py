"""The `Learner` of a diffusion model: its transformer, and the loss of a micro-batch of latents."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...models.diffusion import Canvas, Conditioning, read_pipeline
from ...models.diffusion.compiled import compile_blocks
from ...models.diffusion.flow import Field, Transition, add_noise
from ...models.diffusion.loaded import PromptEncoder, load_policy, training_sampler
from ...models.diffusion.media import Caption
from ...models.images import Picture
from ...models.lora.layers import as_reference
from ...models.trained_weights import trained_weights
from ...protocol.exchange.bulk import StoredArray
from ...runtime.device import compiles
from ..metrics.sums import LossSums
from ..parallel.learner import Learner, MicroBatch
from . import objectives
from .inputs import DeviceInputs
from .networks import Denoiser


@dataclass(frozen=True)
class Captioned:
    """What SFT learns from. The seed fixes its time and its noise."""

    prompt: Caption
    picture: Picture
    seed: int


@dataclass
class Move:
    """One noisy step of one sample, which is what Flow-GRPO learns from."""

    prompt: dict[str, StoredArray]
    step: int
    before: StoredArray
    after: StoredArray
    advantage: float
    sampler_logprob: float
    old_logprob: float | None = None
    """The trainer's, before the batch's first update. In that update it need not be known."""


class DiffusionLearner(Learner):
    """Only for SFT does a rank hold the text encoders and the VAE. Workers send what RL needs."""

    def _build(self, folder: Path, dtype: str, settings: dict[str, Any], resumes: bool) -> Denoiser:
        config, device, in_torch = self.config, self.device, getattr(torch, dtype)
        self._family = family = read_pipeline(folder)
        self._canvas, weights = Canvas.of(config.diffusion), trained_weights(config)
        self._sampler = training_sampler(family, config.diffusion)
        if config.algorithm.is_offline:
            self._prompts = PromptEncoder(family, self._canvas, in_torch, device)
            self._guidance = 1.0
            self._negative = self._prompts.negative(config)
        else:
            self._negative, self._guidance = (
                self._share_negative(in_torch),
                config.diffusion.guidance,
            )
        self.tick()
        self.model = weights.prepare(load_policy(family, in_torch, device))
        needs_copy = weights.needs_reference_copy
        self._reference = load_policy(family, in_torch, device) if needs_copy else None
        if (is_compiled := compiles(config, device)) and self._reference:
            compile_blocks(self._reference)
        self._inputs = DeviceInputs(device)
        self._negative = {name: tensor.to(device) for name, tensor in self._negative.items()}
        return Denoiser(self.model, config.trainer, is_compiled)

    def describe(self) -> str:
        return f"of up to {self.config.diffusion.micro_batch} latents"

    @torch.no_grad()
    def logprobs(self, batch: list[Move]) -> list[float]:
        """Of each move, under the weights as they are."""
        self.tick()
        if not batch:
            self._idle_loss()
            return []
        return self._transition(self.engine, batch).log_prob(self._stack(batch, "after")).tolist()

    def _loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        if not batch:
            return self._idle_loss(with_reference=True), LossSums()
        is_offline = self.config.algorithm.is_offline
        losses, totals = self._flow_matching(batch) if is_offline else self._flow_grpo(batch)
        loss = losses.sum() / divisor
        sums = {name: values.detach().float().sum() for name, values in totals.items()}
        return loss, LossSums({"loss": loss.detach()}, sums, len(batch))

    def _flow_matching(
        self, batch: list[Captioned]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        data = torch.stack([self._prompts.latent(each.picture) for each in batch]).to(self.device)
        generators = [torch.Generator().manual_seed(each.seed) for each in batch]
        normal = torch.stack([torch.randn((), generator=each) for each in generators])
        noise = torch.stack([torch.randn(data.shape[1:], generator=each) for each in generators])
        times, noise = objectives.training_times(normal).to(data), noise.to(data)
        field = self._field(self.engine, [self._prompts.encode(each.prompt) for each in batch])
        return objectives.flow_matching(
            field(add_noise(data, noise, times), times), data, noise
        ), {}

    def _flow_grpo(self, batch: list[Move]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        kl_weight = self.config.algorithm.kl
        reference = self._at_start(batch) if kl_weight else None  # before activations are held
        transition = self._transition(self.engine, batch)
        new = transition.log_prob(self._stack(batch, "after"))
        old = new.detach() if batch[0].old_logprob is None else self._stack(batch, "old_logprob")
        advantages, clip = self._stack(batch, "advantage"), self.config.diffusion.clip
        losses, is_clipped = objectives.clipped(new - old, advantages, clip)
        gap = (old - self._stack(batch, "sampler_logprob")).abs()
        totals = {"clipped_share": is_clipped, "logprob_gap": gap}
        if reference:
            totals["kl"] = transition.kl(reference)
            losses = losses + kl_weight * totals["kl"]
        return losses, totals

    @torch.no_grad()
    def _at_start(self, batch: list[Move]) -> Transition:
        """The steps as the model that the run began with would take them."""
        with nullcontext() if self._reference else as_reference(self.model):
            return self._transition(self._reference or self.engine, batch)

    def _transition(self, network: Any, batch: list[Move]) -> Transition:
        prompts = [self._inputs.conditioning(move.prompt) for move in batch]
        steps = self._stack(batch, "step").long()
        points = self._stack(batch, "before")
        return self._sampler.transition(self._field(network, prompts), points, steps)

    def _idle_loss(self, with_reference: bool = False) -> torch.Tensor:
        """Make the passes that a real micro-batch would, on one latent."""
        points = torch.zeros(1, *self._family.latent_shape(self._canvas), device=self.device)
        field, times = self._field(self.engine, [self._negative]), points.new_ones(1)
        if with_reference and self.config.algorithm.kl and not self._reference:
            with torch.no_grad(), as_reference(self.model):
                field(points, times)
        return 0 * field(points, times).sum()

    def _field(self, network: Any, prompts: list[Conditioning]) -> Field:
        return self._family.field(network, prompts, self._guidance, self._negative)

    def _stack(self, batch: list[Move], name: str) -> torch.Tensor:
        return self._inputs.stack([getattr(move, name) for move in batch])

    def _share_negative(self, dtype: torch.dtype) -> Conditioning:
        """Only the first rank loads the text encoders, and lets go of them again."""
        found: list[Any] = [None]
        if self.mesh.rank == 0:
            encoder = PromptEncoder(self._family, self._canvas, dtype, self.device)
            found[0] = encoder.negative(self.config)
            del encoder
            gc.collect()  # its cache refers back to it
        dist.broadcast_object_list(found)
        return found[0]

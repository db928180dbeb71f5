"""Flow-GRPO on SD3 as one would write it with diffusers and peft alone: sample, score, train.

It has every advantage that takes no engineering: its adapter and optimizer are in bfloat16, nothing
is recomputed or leaves the GPU, and its old log-probs are the sampler's, which saves a pass.
"""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import diffusers
import torch
from peft import LoraConfig
from shapes import ALPHA, CLIP, DEVICE, DTYPE, GUIDANCE, KL, LR, NOISE_LEVEL, ON_GPU, RANK
from torch import Tensor


class Told(NamedTuple):
    """Each sample's conditioning."""

    text: Tensor
    pooled: Tensor

    def of(self, rows: Tensor) -> "Told":
        return Told(self.text[rows], self.pooled[rows])


class PlainLoop:
    def __init__(
        self, model: Path, targets: Sequence[str], reward: Callable, side: int, steps: int
    ) -> None:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(model, dtype=DTYPE).to(DEVICE)
        self.pipeline, self.model, self.reward = pipeline, pipeline.transformer, reward
        self.model.requires_grad_(False)
        self.model.add_adapter(
            LoraConfig(
                r=RANK, lora_alpha=ALPHA, target_modules=list(targets), init_lora_weights="gaussian"
            )
        )
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, LR, fused=True)
        pipeline.scheduler.set_timesteps(steps)
        self.times, self.steps = pipeline.scheduler.sigmas.tolist(), steps
        self.shape = self.model.config.in_channels, *[side // pipeline.vae_scale_factor] * 2
        self.negative = self.encode([""])
        self.batch = self.micro_batch = 1

    def tune(self, batches: Sequence[int], micro_batches: Sequence[int]) -> None:
        """Chooses the fastest sizes that fit, which also warms both up."""

        def seconds_each(size: int, trains: bool) -> float:
            told = self.negative.of(torch.zeros(size, dtype=torch.long))
            points = torch.randn(size, *self.shape, device=DEVICE)
            try:
                with torch.set_grad_enabled(trains):
                    for count in (1, 2):  # the first round is not timed
                        start = _now()
                        for _ in range(count):
                            mean, _ = self.transition(points, 0, told)
                            if trains:
                                mean.sum().backward()
            except torch.OutOfMemoryError:
                return math.inf
            return (_now() - start) / size

        self.batch = min(batches, key=lambda size: seconds_each(size, trains=False))
        self.micro_batch = min(micro_batches, key=lambda size: seconds_each(size, trains=True))
        self.optimizer.zero_grad()

    def step(self, prompts: list[str], group: int, updates: int) -> tuple[float, float]:
        """Returns the seconds that it took to sample and score, and to train."""
        start, samples = _now(), torch.arange(len(prompts) * group, device=DEVICE)
        told = self.encode(prompts).of(samples // group)
        parts = [self.sample(told.of(rows)) for rows in samples.split(self.batch)]
        paths, old, rewards = map(torch.cat, zip(*parts, strict=True))
        groups = rewards.view(-1, group)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten() / (rewards.std() + 1e-4)
        sampled = _now()
        for part in samples.chunk(updates):
            for rows in part.split(self.micro_batch):
                own, weights = told.of(rows), advantages[rows].clamp(-5, 5)
                for step in range(self.steps):
                    ends = paths[rows, step], paths[rows, step + 1]
                    losses = self.losses(*ends, step, own, old[rows, step], weights)
                    (losses.sum() / (len(part) * self.steps)).backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return sampled - start, _now() - sampled

    @torch.no_grad()
    def encode(self, prompts: list[str]) -> Told:
        text, _, pooled, _ = self.pipeline.encode_prompt(
            prompts, None, None, do_classifier_free_guidance=False
        )
        return Told(text, pooled)

    @torch.no_grad()
    def sample(self, told: Told) -> tuple[Tensor, Tensor, Tensor]:
        """The latents, the log-probs and the rewards."""
        path, log_probs = [torch.randn(len(told.text), *self.shape, device=DEVICE)], []
        for step in range(self.steps):
            mean, variance = self.transition(path[-1], step, told)
            path.append(mean + math.sqrt(variance) * torch.randn_like(mean))
            log_probs.append(-_distance(path[-1], mean) / (2 * variance))
        vae = self.pipeline.vae
        raw = (path[-1] / vae.config.scaling_factor + vae.config.shift_factor).to(DTYPE)
        images = self.pipeline.image_processor.postprocess(vae.decode(raw).sample)
        rewards = torch.tensor(self.reward(images), dtype=torch.float32, device=DEVICE)
        return torch.stack(path, 1), torch.stack(log_probs, 1), rewards

    def losses(
        self, before: Tensor, after: Tensor, step: int, told: Told, old: Tensor, advantages: Tensor
    ) -> Tensor:
        self.model.disable_adapters()
        with torch.no_grad():
            reference, _ = self.transition(before, step, told)
        self.model.enable_adapters()
        mean, variance = self.transition(before, step, told)
        ratios = (-_distance(after, mean) / (2 * variance) - old).exp()
        clipped = torch.max(-advantages * ratios, -advantages * ratios.clamp(1 - CLIP, 1 + CLIP))
        length = self.times[step] - self.times[step + 1]
        return clipped + KL * _distance(mean, reference) * length / (2 * variance)

    def transition(self, points: Tensor, step: int, told: Told) -> tuple[Tensor, float]:
        """The mean and the variance of the next points."""
        now, then = self.times[step : step + 2]
        text, pooled = (
            torch.cat([own, other.expand_as(own)])
            for own, other in zip(told, self.negative, strict=True)
        )
        predicted = self.model(
            hidden_states=torch.cat([points, points]).to(DTYPE),
            timestep=points.new_full([len(text)], 1000 * now),
            encoder_hidden_states=text,
            pooled_projections=pooled,
        ).sample
        wanted, unwanted = predicted.float().chunk(2)
        velocity = unwanted + GUIDANCE * (wanted - unwanted)
        squared = NOISE_LEVEL**2 * now / (1 - (now if step else then))
        pull = squared / (2 * now) * (points + (1 - now) * velocity)
        return points - (now - then) * (velocity + pull), squared * (now - then)


def _distance(points: Tensor, others: Tensor) -> Tensor:
    return (points - others).square().flatten(1).mean(1)


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()

"""The bytes that a rank and a worker of a diffusion model need, and about how fast each plan is.

Weights, state and latents are counted from their shapes. `benchmarks/diffusion/step.py` compares
the sums with the peaks on a GPU.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...config import buffers
from ...config.schema import Config, Reward
from ...config.schema.rewards import MODEL_ARGS
from ...models.diffusion import Canvas, read_pipeline
from ...models.diffusion.stored import adapted_modules
from ...models.files import locate_model, weight_files
from ...models.tensors.headers import checked_header
from ...protocol.run.directory import Facts
from ...protocol.run.memory import TrainerPlan, WorkerPlan
from ...runtime.device import compute_dtype
from ..plan.degrees import unless_given
from ..plan.placement import Plan
from ..plan.trainer_needs import CONTEXT_BYTES, PROCESS_BYTES, ZeroSizes
from .batched import RankLoad, falling, rank_plan, rank_settings

# The elements that a token leaves in a block for the backward pass, for each unit of the width,
# with an adapter and without. Wan's blocks save so many, and those of SD3.5 a little less.
_KEPT_COMPILED, _KEPT_PLAIN = (21, 29), (27, 46)
_VAE_ELEMENTS, _VIDEO_VAE_ELEMENTS = 1024, 8192  # for each pixel of one frame
_AVERAGE_BYTES = 4  # for each parameter that trains
_SCORER_ACTIVATION_BYTES = 2 << 30
_PROMPT_CACHE_BYTES = 2 << 30
# Beyond so many tokens in one pass of a rank, or twice as many in a worker's, a GPU gains nothing.
_MOST_TOKENS = 32768
_OVERHEAD_TOKENS = 2048  # a pass's fixed cost is that of so many more tokens


class DiffusionRoles:
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        self._config, self._facts, self._placement = config, facts, placement
        family, canvas = read_pipeline(model), Canvas.of(config.diffusion)
        keys, self._on_gpu = family.config, placement.gpus_per_node > 0
        self.latent_bytes = 4 * math.prod(family.latent_shape(canvas))
        self.prompt_bytes = 4 * family.text_tokens * family.text_width
        if family.first_frame == "required":  # it comes as a latent with a few more channels
            self.prompt_bytes += self.latent_bytes * 5 // 4
        self.stored_itemsize = 4 if facts.stored_dtype == "float32" else 2
        self._itemsize = 4 if compute_dtype(config, self._on_gpu) == "float32" else 2
        self._width = keys["num_attention_heads"] * keys["attention_head_dim"]
        self._layers = keys["num_layers"] + keys.get("num_single_layers", 0)
        is_guided = family.needs_negative(config.diffusion.guidance)
        passes = 2 if is_guided and not config.algorithm.is_offline else 1
        self._tokens = passes * (family.tokens(canvas) + family.text_tokens)
        self._pixel_bytes = 3 * canvas.height * canvas.width * canvas.frames
        vae = _VIDEO_VAE_ELEMENTS if canvas.frames > 1 else _VAE_ELEMENTS
        vae_itemsize = 4 if family.has_float32_vae else self._itemsize
        self._vae_bytes = vae * canvas.height * canvas.width * vae_itemsize
        self._encoder_bytes = facts.unloaded_parameters * self._itemsize
        adapted = adapted_modules(model, config.lora.targets).values() if config.lora.is_on else ()
        self.adapter = sum(map(sum, adapted)) * (config.lora.rank or 0)
        self._adapted_bytes = sum(map(math.prod, adapted)) * self._itemsize
        self.trained = self.adapter or facts.parameters
        averages = config.flow_method.has_lagging_copy + bool(config.diffusion.ema)
        self.average_bytes = averages * _AVERAGE_BYTES * self.trained
        rewards = config.all_rewards.values() if placement.workers else ()
        here = (each for each in rewards if not (each.service and placement.reward_nodes))
        self._scorer_bytes = sum(map(_scorer_bytes, here))

    def trainers(self) -> Iterator[tuple[float, TrainerPlan]]:
        """Each plan that the config allows, after how much longer than the best its update is."""
        batches = unless_given(self._config.diffusion.micro_batch, self._batches(1))
        for slowdown, stage, offloads, recomputes in rank_settings(
            self._config, self._placement.ranks
        ):
            for batch in batches:
                plan = self._trainer(stage, offloads, recomputes, batch)
                yield slowdown * self._overhead(batch), plan

    def workers(self, sleeps: bool) -> Iterator[tuple[float, WorkerPlan]]:
        """Likewise."""
        for batch in unless_given(self._config.diffusion.sampling_batch, self._batches(2)):
            yield self._overhead(batch), self._worker(batch, sleeps)

    def _batches(self, factor: int) -> Sequence[int]:
        """From the largest that is any faster down to one sample."""
        tokens = _MOST_TOKENS if self._on_gpu else buffers.USUAL_TOKENS
        return falling(factor * tokens // self._tokens)

    def _overhead(self, batch: int) -> float:
        return 1 + _OVERHEAD_TOKENS / (batch * self._tokens)

    def _trainer(self, stage: int, offloads: bool, recomputes: float, batch: int) -> TrainerPlan:
        config, ranks, size = self._config, self._placement.ranks, self._itemsize
        block = self._facts.parameters // self._layers
        zero = ZeroSizes(stage, offloads, ranks, size, self.trained, 0 if self.adapter else block)
        weights = self._facts.parameters * size / (ranks if stage == 3 else 1)
        averages, is_offline = self.average_bytes / ranks, config.algorithm.is_offline
        resting = {
            "averages": 0 if offloads else averages,
            "reference": weights if config.algorithm.needs_reference and not self.adapter else 0,
            "encoders": self._encoder_bytes if is_offline else 0,
        }
        again = math.ceil(self._layers * recomputes)
        inputs = again * batch * self._tokens * self._width * size
        # The block in hand has gradients too, and if it is recomputed, all its activations.
        activations = inputs + (self._layers - again + bool(again) + 0.5) * self._block_bytes(batch)
        host = self._lagging_velocity_bytes() / ranks + (averages if offloads else 0)
        # An evaluation's weights pass through on their way to disk.
        host += self.trained * self.stored_itemsize / ranks if averages else 0
        load = RankLoad(
            self._facts.parameters + self.adapter,
            block,
            activations,
            self.stored_itemsize,
            host + (_PROMPT_CACHE_BYTES if is_offline else 0),
            resting,
            before_update=self._vae_bytes if is_offline else 0,
            at_start=self._encoder_bytes,  # the first rank encodes the negative prompt
        )
        return rank_plan(zero, load, recomputes, batch, self._tokens)

    def _lagging_velocity_bytes(self) -> int:
        """What all ranks hold of them in host memory, during one update."""
        config, own = self._config, self._config.diffusion
        prompts = math.ceil(config.trainer.prompts_per_step / config.algorithm.minibatches)
        count = prompts * config.rollout.group_size * math.ceil(own.steps / own.train_every)
        return self.latent_bytes * count if config.flow_method.has_lagging_copy else 0

    def _worker(self, batch: int, sleeps: bool) -> WorkerPlan:
        config, count = self._config, self._config.rollout.workers_per_gpu or 1
        trajectory = self.latent_bytes * (config.noisy_steps + 1)
        weights = self._facts.parameters * self._itemsize
        denoising = self._block_bytes(batch) + batch * (trajectory + self.prompt_bytes)
        one = {
            "weights": weights,
            "encoders": self._encoder_bytes,
            "activations": max(denoising, self._vae_bytes + 2 * batch * self._pixel_bytes),
            "runtime": CONTEXT_BYTES,
        } | ({"reward models": self._scorer_bytes} if self._scorer_bytes else {})
        group = config.rollout.group_size
        share = math.ceil(config.trainer.prompts_per_step / self._placement.workers) * group
        samples = min(buffers.HELD_DIFFUSION_BLOCKS * max(batch, group), share)
        host = 2 * PROCESS_BYTES + _PROMPT_CACHE_BYTES + self._adapted_bytes
        host += samples * (trajectory + 2 * self._pixel_bytes)  # rewards get a copy of the pixels
        host += weights + self._encoder_bytes if sleeps else 0
        return WorkerPlan(
            sleeps=sleeps,
            parks_weights=sleeps,
            workers_per_gpu=count,
            parts={name: count * part for name, part in one.items()},
            resting_bytes=count * (CONTEXT_BYTES + self._scorer_bytes),
            host_bytes=count * host,
            batch_samples=batch,
        )

    def _block_bytes(self, batch: int) -> int:
        wanted = self._config.trainer.compile
        is_compiled = self._on_gpu if wanted is None else wanted
        adapted, whole = _KEPT_COMPILED if is_compiled else _KEPT_PLAIN
        kept = adapted if self.adapter else whole
        return batch * self._tokens * self._width * kept * self._itemsize


def _scorer_bytes(reward: Reward) -> int:
    """What a built-in reward's processes hold on a worker's GPU. Its models are in float32."""
    paths = [reward.args[name] for name in MODEL_ARGS.get(reward.fn, ()) if reward.args.get(name)]
    if not paths or reward.args.get("device") == "cpu":
        return 0
    headers = (checked_header(file) for path in paths for file in weight_files(locate_model(path)))
    parameters = sum(math.prod(entry["shape"]) for header in headers for entry in header.values())
    return (reward.processes or 1) * (4 * parameters + _SCORER_ACTIVATION_BYTES + CONTEXT_BYTES)

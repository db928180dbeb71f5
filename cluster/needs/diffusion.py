"""The `JobNeeds` of a diffusion model. Weights, state and latents are counted from their shapes.

Activations are a rule of thumb that no GPU has checked. A trainer that runs out of memory all the
same goes on with the next leaner plan.
"""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ...config.limits import PREVIEW_BYTES
from ...config.schema import Config
from ...models.diffusion import Canvas, read_pipeline
from ...models.diffusion.stored import adapted_modules
from ...protocol.run.directory import Facts
from ...protocol.run.memory import MemoryPlan, Shortage, TrainerPlan, WorkerPlan, gibibytes
from ...runtime.device import compute_dtype
from ...tracking.previews import most_previews
from ..plan.degrees import unless_given
from ..plan.disk import CHECKPOINT_BYTES, FULL_VERSIONS, kept_checkpoints
from ..plan.memory import USABLE, Hardware, fits_host, host_bytes_per_gpu, roles_of
from ..plan.placement import Plan
from ..plan.report import peak_of, plan_report
from ..plan.trainer_needs import CONTEXT_BYTES, PROCESS_BYTES
from ..plan.verdict import Verdict

_KEPT_PER_LAYER = 20  # elements for each token and each unit of the width
_VAE_ELEMENTS = 1024  # for each pixel of the one frame in hand
_AVERAGE_BYTES = 4  # for each parameter that trains
_JPEG_BYTES = 0.5  # for each pixel
_ADVICE = (
    "Lower diffusion.micro_batch or diffusion.sampling_batch, set lora.rank in a new run, or give "
    "the roles GPUs of their own."
)


class DiffusionNeeds:
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        self._config, self._facts, self._placement = config, facts, placement
        family, canvas = read_pipeline(model), Canvas.of(config.diffusion)
        keys, self._tokens = family.config, family.tokens(canvas)
        self._latent = math.prod(family.latent_shape(canvas))
        self._text_tokens, self._text_width = family.text_tokens, family.text_width
        self._pixels = canvas.height * canvas.width
        self._preview = min(round(_JPEG_BYTES * self._pixels * canvas.frames), PREVIEW_BYTES)
        self._width = keys["num_attention_heads"] * keys["attention_head_dim"]
        self._layers = keys["num_layers"] + keys.get("num_single_layers", 0)
        is_guided = not config.algorithm.is_offline and family.needs_negative(
            config.diffusion.guidance
        )
        self._passes = 2 if is_guided else 1
        on_gpu = placement.gpus_per_node > 0
        self._itemsize = 4 if compute_dtype(config, on_gpu) == "float32" else 2
        self._stored_itemsize = 4 if facts.stored_dtype == "float32" else 2
        sides = sum(map(sum, adapted_modules(model, config.lora.targets).values()))
        self._adapter = sides * (config.lora.rank or 0)
        self._trained = self._adapter or facts.parameters
        averages = config.flow_method.has_lagging_copy + bool(config.diffusion.ema)
        self._average_bytes = averages * _AVERAGE_BYTES * self._trained

    def plans(
        self,
        hardware: Hardware,
        shortages: Sequence[Shortage] = (),
        running: MemoryPlan | None = None,
    ) -> list[MemoryPlan]:
        def fits(plan: MemoryPlan) -> bool:
            failed = (each for each in shortages if each.role in roles_of(plan))
            is_untried = all(plan.peak(each.role) < each.peak_bytes for each in failed)
            on_host = fits_host(self._placement, hardware, plan)
            return is_untried and on_host and peak_of(plan) <= USABLE * hardware.size

        return list(filter(fits, self._all_plans(hardware, running)))

    def judge(
        self, hardware: Hardware | None, shortages: Sequence[Shortage] = (), is_new_run: bool = True
    ) -> Verdict:
        if hardware is None:
            return Verdict(None, self._all_plans(Hardware(None))[0])
        if found := self.plans(hardware, shortages):
            return Verdict(True, found[0])
        plan = min(self._all_plans(hardware), key=peak_of)
        cause = "every memory plan that is lean enough to try has run out of GPU memory"
        if not self.plans(hardware):
            cause = (
                f"the job does not fit: at its leanest, a GPU needs {gibibytes(peak_of(plan))} of "
                f"a usable {gibibytes(USABLE * hardware.size)}, and "
                f"{gibibytes(host_bytes_per_gpu(self._placement, plan))} of host memory"
            )
        return Verdict(False, plan, f"{cause}. {_ADVICE}")

    def report(self, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
        memory, plan = None, verdict.plan
        if self._placement.gpus_per_node:
            least = min(self._all_plans(Hardware(None)), key=peak_of)
            memory = plan_report(plan, least, hardware, host_bytes_per_gpu(self._placement, plan))
        return {
            "fits": verdict.fits,
            "refusal": verdict.refusal,
            "memory": memory,
            "gpu_bytes": None,
        }

    def disk_bytes(self, data_bytes: int) -> tuple[int, int]:
        config, version = self._config, self._trained * self._stored_itemsize
        checkpoint = self._trained * CHECKPOINT_BYTES + self._average_bytes
        surely, at_most = (count * checkpoint for count in kept_checkpoints(config))
        # The export links the networks that did not train, and a link may have to be a copy.
        models = (self._facts.model_bytes or 0) * (1 if self._adapter else 2)
        versions = 2 if config.algorithm.is_offline else FULL_VERSIONS + 2
        rollouts = (config.rollout.max_staleness + 1) * self._step_bytes()
        rollouts += self._preview * most_previews(config, self._facts.rows.get("eval", 0))
        least = data_bytes + surely + version
        return least, data_bytes + at_most + models + versions * version + rollouts

    def _step_bytes(self) -> int:
        """The outcomes of one step."""
        if (config := self._config).algorithm.is_offline:
            return 0
        sample = 4 * self._latent * (config.noisy_steps + 1) + self._preview
        group = config.rollout.group_size * sample + 4 * self._text_tokens * self._text_width
        group += 4 * self._latent if config.flow_method.reads_examples else 0
        return round(config.trainer.prompts_per_step * group)

    def _lagging_velocity_bytes(self) -> int:
        """What all ranks hold of them in host memory, during one update."""
        config, own = self._config, self._config.diffusion
        prompts = math.ceil(config.trainer.prompts_per_step / config.algorithm.minibatches)
        count = prompts * config.rollout.group_size * math.ceil(own.steps / own.train_every)
        return 4 * self._latent * count if config.flow_method.has_lagging_copy else 0

    def _all_plans(self, hardware: Hardware, running: MemoryPlan | None = None) -> list[MemoryPlan]:
        """Fastest first."""
        trainer, placement = self._config.trainer, self._placement
        shares_gpus = placement.placement == "shared"
        trainers: list[TrainerPlan | None] = [running.trainer if running and shares_gpus else None]
        if placement.ranks and not running:
            choices = product(
                unless_given(trainer.offload_optimizer, (False, True)),
                unless_given(trainer.zero_stage, (2, 3) if placement.ranks > 1 else (2,)),
                unless_given(trainer.activation_checkpointing, (False, True)),
            )
            trainers = [self._trainer(*choice) for choice in choices]
        worker = self._worker() if placement.workers else None
        return [MemoryPlan(hardware.gpu_bytes, each, worker, shares_gpus) for each in trainers]

    def _trainer(self, offloads: bool, stage: int, recomputes: bool | float) -> TrainerPlan:
        config, ranks, size = self._config, self._placement.ranks, self._itemsize
        weights, batch = (
            (self._facts.parameters + self._adapter) * size,
            config.diffusion.micro_batch,
        )
        needs_copy = config.algorithm.needs_reference and not self._adapter
        state = self._trained * CHECKPOINT_BYTES // ranks
        gradients = self._trained * 4 // (ranks if stage > 1 else 1)
        resting = {
            "weights": weights // (ranks if stage == 3 else 1),
            "optimizer": 0 if offloads else state,
            "averages": 0 if offloads else self._average_bytes // ranks,
            "reference": weights if needs_copy else 0,
            "encoders": self._encoder_bytes() if config.algorithm.is_offline else 0,
            "snapshot": 2 * self._trained * self._stored_itemsize // ranks,
            "runtime": CONTEXT_BYTES,
        }
        again = math.ceil(self._layers * recomputes)
        kept = self._layers - again + (1 + again / _KEPT_PER_LAYER if again else 0)
        parts = resting | {
            "gradients": gradients,
            "activations": round(kept * self._layer_bytes(batch)),
        }
        host = PROCESS_BYTES + 2 * self._step_bytes() + self._lagging_velocity_bytes() // ranks
        host += state + self._average_bytes // ranks + gradients if offloads else 0
        if self._average_bytes:  # an evaluation's weights, on their way to disk
            host += self._trained * self._stored_itemsize // ranks
        parts = {name: part for name, part in parts.items() if part}
        tokens = batch * self._tokens
        return TrainerPlan(stage, recomputes, offloads, tokens, parts, sum(resting.values()), host)

    def _worker(self) -> WorkerPlan:
        batch, count = (
            self._config.diffusion.sampling_batch,
            self._config.rollout.workers_per_gpu or 1,
        )
        one = {
            "weights": (self._facts.parameters + self._adapter) * self._itemsize,
            "encoders": self._encoder_bytes(),
            "activations": self._layer_bytes(batch),
            "runtime": CONTEXT_BYTES,
        }
        parts = {name: count * size for name, size in one.items()}
        return WorkerPlan(
            sequences=batch,
            workers_per_gpu=count,
            parts=parts,
            resting_bytes=sum(parts.values()),
            host_bytes=2 * count * PROCESS_BYTES,
        )

    def _encoder_bytes(self) -> int:
        """The text encoders and the VAE, with the VAE's activations."""
        return (self._facts.unloaded_parameters + _VAE_ELEMENTS * self._pixels) * self._itemsize

    def _layer_bytes(self, batch: int) -> int:
        tokens = batch * self._passes * (self._tokens + self._text_tokens)
        return tokens * self._width * _KEPT_PER_LAYER * self._itemsize

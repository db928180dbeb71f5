"""The producer for which a sample is an image or a video of the row's prompt."""

import logging
from pathlib import Path

import numpy as np
import torch

from ...config.buffers import HELD_DIFFUSION_BLOCKS
from ...config.schema import Config
from ...data.drawings import Drawing, Drawings
from ...data.group import GroupScores, SampleScores
from ...data.order import derive_seed
from ...models.diffusion import Canvas
from ...models.diffusion.loaded import training_sampler
from ...models.diffusion.media import Caption, to_learn
from ...models.diffusion.sampler import FlowSampler
from ...protocol.exchange.tickets import Block, Outcome
from ...protocol.run.directory import Run
from ...rewards.batch import Batch
from ...rewards.pool import Scores
from ...tracking.previews import evaluated_rows
from ..previews import PreviewedGroup, preview
from ..rows import Prompted
from ..scoring import Answered, ScoringProducer
from .engine import DenoisingRequest, DiffusersEngine

log = logging.getLogger("slurmrl")
_Answered = Answered[Prompted, DenoisingRequest]


class DiffusionProducer(ScoringProducer[Prompted, DenoisingRequest]):
    """An evaluation's ticket is its row, so a row has the same noise in every evaluation."""

    _engine: DiffusersEngine

    def __init__(
        self, config: Config, run: Run, data: Path, engine: DiffusersEngine, evaluated: str
    ) -> None:
        super().__init__(config, data, engine, evaluated)
        own, family = config.diffusion, engine.family
        self._samplers = {
            "train": training_sampler(family, own),
            "evaluate": FlowSampler(family.schedule(own.eval_steps, Canvas.of(own))),
        }

    def has_room(self) -> bool:
        """Behind a slow reward, pixels and latents would otherwise pile up in host memory."""
        return super().has_room() and len(self.blocks) < HELD_DIFFUSION_BLOCKS

    def take_outcomes(self, block: Block) -> list[Outcome]:
        outcomes = []
        for answered, scores in self._take_scored(block):
            if error := scores.failures.error:
                log.warning("%s", error)
            group: Drawings | GroupScores = (
                _drawings(answered, scores)
                if block.kind == "train"
                else self._only_scores(answered, scores)
            )
            outcomes.append(group.to_outcome(answered.problem.ticket, scores.failures))
        return outcomes

    def _example(self, problem: Prompted) -> np.ndarray | None:
        """It is encoded here, so that the trainer needs no VAE, and before the engine may sleep."""
        if problem.block.kind != "train" or not self._config.flow_method.reads_examples:
            return None
        picture = to_learn(self._rows_for(problem.block).pictures(problem.row))
        return _as_array(self._engine.latent_of(picture))

    def take_groups(self, block: Block) -> list[PreviewedGroup]:
        scored = self._take_scored(block)
        return [PreviewedGroup.of(a.problem.row_index, a.batch, scores) for a, scores in scored]

    def _only_scores(self, answered: _Answered, scores: Scores) -> GroupScores:
        problem, block = answered.problem, answered.problem.block
        places = [place for place, total in enumerate(scores.totals) if total is not None]
        scored = [SampleScores(**scores.of(place), truncated=False, tokens=0) for place in places]
        kept = evaluated_rows(self._config, block.version, len(self._rows_for(block)))
        shown = preview(answered.batch, 0) if 0 in places and problem.row_index in kept else None
        return GroupScores(problem.row_index, problem.curves, scored, shown)

    def _problem(self, block: Block, ticket: int) -> Prompted:
        return self._prompted(block, ticket)

    def _add(self, problem: Prompted) -> None:
        block, sampler, window = problem.block, self._samplers[problem.block.kind], range(0)
        if block.kind == "train":
            seed = derive_seed(self._config.seed, problem.ticket, "window")
            window = sampler.window(self._config.noisy_steps, seed)
        pictures = self._rows_for(block).pictures(problem.row)
        prompt = Caption.of(problem.row.prompt, pictures, self._config.diffusion.frames)
        self._engine.add(
            DenoisingRequest(problem, prompt, problem.seeds, sampler, window, block.name)
        )

    def _generate(self) -> list[_Answered]:
        return [self._answered(request) for request in self._engine.step()]

    def _answered(self, request: DenoisingRequest) -> _Answered:
        problem, pixels = request.key, np.stack([sample.pixels for sample in request.samples])
        pixels = pixels[:, 0] if self._config.medium == "images" else pixels
        batch = Batch(problem.row, step=problem.block.version, pixels=pixels)
        request.example = self._example(problem)
        return Answered(problem, [request], batch)


def _drawings(answered: _Answered, scores: Scores) -> Drawings:
    problem, (request,) = answered.problem, answered.answers
    samples = [
        Drawing(
            list(sample.trajectory.latents.numpy()),
            sample.trajectory.log_probs.numpy(),
            preview(answered.batch, place),
            sample.version,
            **scores.of(place),
        )
        for place, sample in enumerate(request.samples)
        if scores.totals[place] is not None
    ]
    prompt = {name: _as_array(tensor) for name, tensor in request.conditioning.items()}
    return Drawings(
        problem.row_index, problem.curves, prompt, request.window.start, samples, request.example
    )


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()

"""From a scored batch to each method's gradient, against the published loss written out plainly.

The learners run a tiny pipeline without DeepSpeed, on one rank.
"""

import math
from contextlib import contextmanager
from copy import deepcopy
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_diffusion import make_pipeline

from slurmrl.config.load import load_text
from slurmrl.data.drawings import Drawing, Drawings
from slurmrl.data.order import derive_seed
from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.policy import load_policy
from slurmrl.trainers.diffusion.methods.base import RankedGroup
from slurmrl.trainers.diffusion.methods.ddrl import DdrlLearner
from slurmrl.trainers.diffusion.methods.nft import NftLearner
from slurmrl.trainers.diffusion.updates import advantages_of
from slurmrl.trainers.uniform import UniformKind

CONFIG = """
model: {path: %s}
data: {train: rows.jsonl}
rewards: [{fn: clip, name: small, weight: 3}, {fn: clip, name: large}]
diffusion: {height: 8, width: 8, steps: 4, micro_batch: 3}
"""
ADVANTAGES, SEED = [1.5, -0.5], 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_pipeline(tmp_path_factory.mktemp("pipeline"))


def drawing(latents=(), **rewards):
    total = 3 * (rewards.get("small") or 0) + rewards.get("large", 0)
    return Drawing(list(latents), np.zeros(max(len(latents) - 1, 0)), None, 0, total, rewards, {})


class Held(np.ndarray):
    """It can be a cache's key, as a stored array can."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Rank:
    """A learner, and one prompt's two samples for it."""

    def __init__(self, model, learner, *overrides):
        self.config = config = load_text(CONFIG % model, overrides)
        self.family = family = read_pipeline(model)
        self.network = load_policy(family, torch.float32)
        with torch.no_grad():
            (self.prompt,) = family.encode_prompts(family.load_encoders(torch.float32), ["a cat"])
        self.learner = learner.__new__(learner)
        shape = family.latent_shape(canvas := Canvas.of(config.diffusion))
        vars(self.learner).update(
            config=config, device=torch.device("cpu"), tick=lambda: None, engine=self.network,
            _family=family, _canvas=canvas, _guidance=1.0, _negative=self.prompt, _reference=None,
        )  # fmt: skip
        self.times, generator = family.schedule(4, canvas), torch.Generator().manual_seed(0)
        self.latents = torch.randn(2, config.noisy_steps + 1, *shape, generator=generator)
        self.example = torch.randn(shape, generator=generator)

    def velocity(self, points, time, network=None):
        field = self.family.field(network or self.network, [self.prompt])
        return field(points[None], torch.tensor([time]))[0]

    def assert_update_follows(self, loss):
        prompt = {name: tensor.numpy().view(Held) for name, tensor in self.prompt.items()}
        samples = [drawing(each.numpy()) for each in self.latents]
        group = RankedGroup(Drawings(0, [], prompt, 0, samples, self.example), ADVANTAGES, SEED)
        ranks = SimpleNamespace(mesh=SimpleNamespace(data_shards=1), learner=self.learner)
        (update,) = self.learner.plan(UniformKind(self.config, ranks, None), [[group]])
        self.learner._begin_part(batches := update.shards[0])
        ours = sum(self.learner._loss(batch, update.divisor)[0] for batch in batches)
        weights = list(self.network.parameters())
        found, wanted = (
            torch.cat(
                [g.flatten() for g in torch.autograd.grad(each, weights, materialize_grads=True)]
            )
            for each in (ours, loss)
        )
        assert wanted.norm() > 0 and (found - wanted).norm() < 1e-4 * wanted.norm()


def test_ddrl_weighs_distances_in_every_other_step_and_adds_sft(model):
    rank, distances, errors = Rank(model, DdrlLearner, "algorithm.name=ddrl"), [], []
    for sample, step in product(range(2), (0, 2)):
        (t, then), (x, reached) = rank.times[step : step + 2], rank.latents[sample, step : step + 2]
        v, squared = rank.velocity(x, t), 0.7**2 * t / (1 - (t if step else then))
        mean = x - (t - then) * (v + squared * (x + (1 - t) * v) / (2 * t))
        distances.append(ADVANTAGES[sample] * (reached - mean).square().mean())
    for sample in range(2):
        generator = torch.Generator().manual_seed(derive_seed(SEED, sample))
        u = torch.randn((), generator=generator).sigmoid().item()
        t, noise = 3 * u / (1 + 2 * u), torch.randn(rank.example.shape, generator=generator)
        v = rank.velocity((1 - t) * rank.example + t * noise, t)
        errors.append((v - noise + rank.example).square().mean())
    rank.assert_update_follows(sum(distances) / 4 + 0.01 * sum(errors) / 2)


def test_nft_departs_from_the_lagging_copy_at_each_time_and_keeps_near_the_start(model):
    options = "algorithm.name=nft", "algorithm.kl=0.3", "diffusion.nft_beta=0.4"
    rank, losses = Rank(model, NftLearner, *options), []
    lagging, start = deepcopy(rank.network), deepcopy(rank.network)
    lagging.proj_out.weight.data *= 0.7
    start.proj_out.weight.data *= 1.5

    @contextmanager
    def computing_with(average):
        rank.learner.engine = {"lagging": lagging}[average]
        yield
        rank.learner.engine = rank.network

    rank.learner.computing_with, rank.learner._reference = computing_with, start
    for sample, t in product(range(2), rank.times[:4]):
        generator = torch.Generator().manual_seed(derive_seed(SEED, sample, t))
        (result,), p = rank.latents[sample], 0.5 + ADVANTAGES[sample] / 10
        x = (1 - t) * result + t * torch.randn(result.shape, generator=generator)
        v, old, reference = (rank.velocity(x, t, each) for each in (rank.network, lagging, start))
        misses = (x - t * (old + beta * (v - old)) - result for beta in (0.4, -0.4))
        plus, minus = (d.square().mean() / d.abs().mean().detach() for d in misses)
        losses.append(
            5 * (p * plus + (1 - p) * minus) / 0.4 + 0.3 * (v - reference).square().mean()
        )
    rank.assert_update_follows(sum(losses) / 8)


@pytest.mark.parametrize(
    ("option", "first"),
    [
        ("seed=0", 0.5),
        ("diffusion.rewards_apart=false", -1),
        ("diffusion.exponential_advantages=true", -math.exp(-0.5)),
    ],
)
def test_a_reward_in_large_units_wins_only_if_the_sum_is_standardised(model, option, first):
    config = load_text(CONFIG % model, ["algorithm.name=ddrl", option])
    torn = [drawing(small=1.0, large=0.0), drawing(small=0.0, large=900.0)]
    lacking = [drawing(small=None, large=2.0), drawing(small=1.0, large=-900.0)]
    found = advantages_of([Drawings(0, [], {}, 0, each) for each in (torn, lacking)], config)
    assert found[0][0] == pytest.approx(first, rel=1e-3) and found[1][0] > found[1][1]

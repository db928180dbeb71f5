"""The flow's steps, the sampler and the objectives, against their formulas written out plainly."""

import math
import statistics

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from slurmrl.models.diffusion.flow import add_noise, cps_step, sde_step
from slurmrl.models.diffusion.sampler import FlowSampler
from slurmrl.trainers.diffusion import objectives

TIMES = [1 - step / 10 for step in range(11)]
NOW, THEN = torch.tensor([1.0, 0.6, 0.1]), torch.tensor([0.8, 0.5, 0.0])


def normals(count):
    return torch.randn(count, 3, 2, 5, generator=torch.Generator().manual_seed(0))


def gaussian_field(x, times, mean=2.0):
    """The exact velocity for data that is N(mean, 0.5²)."""
    t = times[:, None]
    k = (t - (1 - t) / 4) / ((1 - t) ** 2 / 4 + t**2)
    return k * (x - mean * (1 - t)) - mean


def stacked(trajectories, name):
    return torch.stack([getattr(each, name) for each in trajectories])


@pytest.mark.parametrize(("level", "std"), [(0.0, 0.4308), (0.7, 0.4795)])
def test_ten_steps_reach_the_known_gaussian(level, std):
    windows = [range(10 if level else 0)]
    (sample,) = FlowSampler(TIMES, level).sample(gaussian_field, [500_000], [0], windows)
    assert sample.result.mean().item() == pytest.approx(2, abs=0.002)  # three standard errors
    assert sample.result.std().item() == pytest.approx(std, abs=0.0015)


def test_the_sde_step_is_flow_grpos():
    x, v, other, reached = normals(4)
    step, reference = (sde_step(x, each, NOW, THEN, 0.7) for each in (v, other))
    for row, (t, h, rest) in enumerate([(1.0, 0.2, 0.2), (0.6, 0.1, 0.4), (0.1, 0.1, 0.9)]):
        g = 0.7 * math.sqrt(t / rest)
        new, old = (
            Normal(x[row] - h * (u + g**2 * (x[row] + (1 - t) * u) / (2 * t)), g * math.sqrt(h))
            for u in (v[row], other[row])
        )
        assert_close(step.draw(reached)[row], new.mean + new.stddev * reached[row])
        assert_close(step.log_prob(reached)[row], new.log_prob(reached[row]).mean())
        assert_close(step.kl(reference)[row], h * kl_divergence(new, old).mean())


def test_a_first_time_that_is_rounded_below_one_counts_as_one():
    exact, rounded = (sde_step(*normals(2), now, THEN, 0.7) for now in (NOW, NOW - 1e-7))
    assert_close(rounded.std, exact.std)


def test_the_cps_step_is_the_published_one():
    x, v, reached = normals(3)
    step = cps_step(x, v, NOW, THEN, 0.8)
    for row, (t, then) in enumerate(zip(NOW, THEN, strict=True)):
        data, noise = x[row] - t * v[row], x[row] + (1 - t) * v[row]
        mean = (1 - then) * data + then * math.cos(0.4 * math.pi) * noise
        assert_close(step.draw(reached)[row], mean + then * math.sin(0.4 * math.pi) * reached[row])
        assert_close(step.log_prob(reached)[row], -((reached[row] - mean) ** 2).mean())


@pytest.mark.parametrize("noisy_step", [sde_step, cps_step])
def test_a_sample_keeps_its_window_whatever_its_batch(noisy_step):
    sampler, windows = FlowSampler(TIMES, 0.7, noisy_step), [range(2, 5), range(0), range(10)]
    together = sampler.sample(gaussian_field, [6], [1, 2, 3], windows)
    assert [len(each.latents) for each in together] == [4, 1, 11]
    assert torch.equal(together[1].latents[0], together[1].result)
    assert torch.equal(together[2].latents[-1], together[2].result)
    for seed, window, sample in zip([1, 2, 3], windows, together, strict=True):
        (alone,) = sampler.sample(gaussian_field, [6], [seed], [window])
        assert torch.equal(alone.latents, sample.latents)
        assert torch.equal(alone.result, sample.result)
    for sample in together[::2]:
        step = sampler.transition(gaussian_field, sample.latents[:-1], torch.tensor(sample.window))
        assert_close(step.log_prob(sample.latents[1:]), sample.log_probs)


def test_a_window_lies_in_the_first_half_if_it_fits():
    sampler = FlowSampler(TIMES, 0.7)
    assert {sampler.window(3, seed) for seed in range(40)} == {range(n, n + 3) for n in range(3)}
    assert sampler.window(7, 1) == range(7)
    assert sampler.window(None, 1) == sampler.window(12, 1) == range(10)


@pytest.mark.parametrize("scale", ["batch", "group"])
def test_rewards_are_standardised_apart(scale):
    first, second = [1.0, 2.0, 6.0, 0.1, 0.1, 0.1], [900.0, 100.0, 200.0, 0.0, 700.0, 800.0]

    def plain(column, row):
        group = column[:3] if row < 3 else column[3:]
        deviation = statistics.pstdev(column if scale == "batch" else group)
        return (column[row] - statistics.mean(group)) / (deviation + 1e-4)

    groups, weights = torch.tensor([7, 7, 7, 2, 2, 2]), torch.tensor([3.0, 1.0])
    found = objectives.advantages(torch.tensor([first, second]).T, groups, weights, scale)
    expected = [0.75 * plain(first, row) + 0.25 * plain(second, row) for row in range(6)]
    assert_close(found, torch.tensor(expected))


def test_advantages_are_bounded_and_pass_over_missing_rewards():
    rewards, groups = torch.zeros(100, 1), torch.arange(100) // 98
    rewards[0], rewards[1], rewards[98:] = 1.0, math.nan, math.nan
    found = objectives.advantages(rewards, groups, torch.ones(1))
    assert found[[0, 1, 98, 99]].tolist() == [5, 0, 0, 0]
    assert found[2].item() == pytest.approx(-1 / math.sqrt(96), rel=2e-3)


def test_the_clipped_loss_stops_only_those_that_have_moved_their_way():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0])
    log_ratios, advantages = ratios.log().requires_grad_(), torch.tensor([2.0, -2, 2, -2, 2])
    losses, is_clipped = objectives.clipped(log_ratios, advantages, 0.1)
    losses.sum().backward()
    assert_close(losses, torch.tensor([-2.2, 3, -1, 1.8, -2]))
    assert_close(log_ratios.grad, torch.tensor([0.0, 3, -1, 0, -2]))
    assert is_clipped.tolist() == [True, False, False, True, False]


def test_flow_matching_is_least_at_the_exact_velocity():
    data, noise, normal = torch.randn(3, 20_000, 1, generator=torch.Generator().manual_seed(0))
    data, times = 2 + data / 2, objectives.training_times(normal[:, 0])
    assert_close(times, 3 * normal[:, 0].sigmoid() / (1 + 2 * normal[:, 0].sigmoid()))
    exact = gaussian_field(add_noise(data, noise, times), times)
    losses = [objectives.flow_matching(exact + miss, data, noise).mean() for miss in (-0.1, 0, 0.1)]
    assert losses[0] > losses[1] < losses[2]
    assert_close(losses[1], ((exact - noise + data) ** 2).mean())


def plain_nft_error(velocity, data, points):
    misses = points - NOW[:, None, None] * velocity - data
    return (misses**2).mean((1, 2)) / misses.abs().mean((1, 2)).detach()


@pytest.mark.parametrize("beta", [0.1, 1.0])
def test_nft_is_the_published_loss_and_begins_as_a_weighted_regression(beta):
    (new, old, data, points), advantages = normals(4), torch.tensor([4.0, -1.5, 0.0])
    plus, minus = (plain_nft_error(old + b * (new - old), data, points) for b in (beta, -beta))
    p = 0.5 + advantages / 10
    found = objectives.negative_aware(new, old, data, points, NOW, advantages, beta)
    assert_close(found, 5 * (p * plus + (1 - p) * minus) / beta)

    v = old.clone().requires_grad_()
    ours = objectives.negative_aware(v, v, data, points, NOW, advantages, beta)
    plain = advantages * plain_nft_error(v, data, points)
    assert_close(*(torch.autograd.grad(loss.sum(), v) for loss in (ours, plain)))
    assert [objectives.lag(step, 0.5, 500) for step in (0, 100, 900)] == [0, 0.1, 0.5]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("method", ["flow_grpo", "cps", "ddrl", "nft"])
def test_a_reward_raises_the_score_and_its_negation_lowers_it(method, sign):
    """The policy is the data's mean, and the score is a sample's mean."""
    mean = torch.tensor(2.0, requires_grad=True)
    optimizer, generator = torch.optim.Adam([mean], 0.1), torch.Generator().manual_seed(0)
    sampler = FlowSampler(TIMES, 0.7, cps_step if method == "cps" else sde_step)

    def field(x, times):
        return gaussian_field(x, times, mean)

    for batch in range(8):
        windows = None if method == "nft" else [range(3, 6)] * 32
        samples = sampler.sample(field, [2], range(32 * batch, 32 * batch + 32), windows)
        results, latents = stacked(samples, "result"), stacked(samples, "latents")
        scores = results.mean(1, keepdim=True)
        advantages = objectives.advantages(sign * scores, torch.arange(32) // 8, torch.ones(1))
        if method == "nft":
            times = torch.full([32], 0.7)
            points = add_noise(results, torch.randn(32, 2, generator=generator), times)
            v = field(points, times)
            losses = objectives.negative_aware(v, v, results, points, times, advantages)
        else:
            step, reached = (
                sampler.transition(field, latents[:, 1], torch.full([32], 4)),
                latents[:, 2],
            )
            new = -step.distance(reached) if method == "ddrl" else step.log_prob(reached)
            losses, _ = objectives.clipped(new - new.detach(), advantages, 1e-4)
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    assert sign * (scores.mean() - 2) > 0.3

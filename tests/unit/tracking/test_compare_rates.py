"""How often `compare` claims a difference between simulated runs. `-s` prints the rates."""

import numpy as np
import pytest
from scipy import stats

from slurmrl.tracking.comparison.differences import differences
from slurmrl.tracking.comparison.interval import half_width

PROMPTS = [str(number) for number in range(200)]
TRIALS = 1000  # a rate of 5% is then measured to within 1.4 points


def claims(*seeds, seed_sd=0.3, gain=0.0, favour_sd=0.5, sets=1):
    """The share of trials with any claim. `seeds` has each group's number of runs.

    An answer is right with a chance whose logit is the sum of the prompt's ease, how well the
    group's settings suit that prompt, the seed's luck, and beyond the first group `gain`.
    """
    rng, count, claimed = np.random.default_rng(0), len(PROMPTS), 0
    parts = {str(part): set(PROMPTS[part::sets]) for part in range(sets)}
    for _ in range(TRIALS):
        ease, groups = rng.normal(0, 2, count), {}
        for number, runs in enumerate(seeds):
            luck = rng.normal(0, np.broadcast_to(seed_sd, len(seeds))[number], (runs, 1))
            logits = ease + rng.normal(0, favour_sd, count) + luck + (gain if number else 0)
            rewards = (rng.logistic(size=logits.shape) < logits).astype(float).tolist()
            groups[number] = [dict(zip(PROMPTS, run, strict=True)) for run in rewards]
        found = differences(groups, 0, parts)
        claimed += any(each["differs"] for group in found.values() for each in group)
    print(f"\n{seeds=} {seed_sd=} {gain=} {favour_sd=} {sets=}: {claimed / TRIALS:.1%}")
    return claimed / TRIALS


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (5, 5), (1, 3)], ids=str)
@pytest.mark.parametrize("seed_sd", [0.3, 1.0])
def test_with_seeds_false_claims_come_about_as_often_as_the_level_says(seeds, seed_sd):
    assert 0.025 <= claims(*seeds, seed_sd=seed_sd) <= 0.07


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_where_seeds_do_not_matter_the_interval_errs_on_the_safe_side(seeds):
    assert 0 < claims(seeds, seeds, seed_sd=0) <= 0.05


@pytest.mark.parametrize(
    ("seeds", "seed_sd", "most"),
    [((2, 5), 0.3, 0.05), ((2, 5), (0.9, 0.3), 0.1), ((3, 3), (0.9, 0.3), 0.1)],
    ids=str,
)
def test_groups_of_unlike_size_or_steadiness_stay_near_the_level(seeds, seed_sd, most):
    assert 0.01 <= claims(*seeds, seed_sd=seed_sd) <= most


def test_one_seed_covers_the_prompts_noise_and_no_more():
    assert 0.035 <= claims(1, 1, seed_sd=0) <= 0.07
    assert claims(1, 1) > 0.15  # which is why the output warns


def test_settings_that_suit_different_prompts_are_not_taken_for_a_difference():
    assert 0.01 <= claims(3, 3, seed_sd=0.1, favour_sd=2) <= 0.07


def test_more_groups_and_sets_bring_no_more_false_claims():
    assert 0.02 <= claims(3, 3, 3, 3, 3) <= 0.07
    assert 0.01 <= claims(3, 3, 3, sets=2) <= 0.07


@pytest.mark.parametrize(("seeds", "least"), [(1, 0.75), (2, 0.3), (3, 0.6), (5, 0.9)])
def test_a_true_difference_is_found(seeds, least):
    assert claims(seeds, seeds, gain=1.0) >= least


def test_one_seed_gives_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 12))
    low, high = stats.ttest_rel(second[0], first[0]).confidence_interval(0.9)
    assert half_width(first, second, 0.9) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 3)])
def test_rewards_without_spread_give_no_interval(shape):
    assert half_width(np.full(shape, 0.1), np.full(shape, 0.7), 0.95) is None

"""Which rows a curriculum draws, and that its state carries them over a restart."""

import json
import random
from collections import Counter
from fractions import Fraction
from statistics import pstdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.config.schema import Config, Data, Source
from slurmrl.data.curriculum import Curriculum, state_in_format_1
from slurmrl.data.order import derive_seed, row_of
from slurmrl.data.store import Summary

PROMPTS = 16


def make(sets, state=None, values=None, mixture=()):
    """`sets` has each set's row count by its name, or that and its `Source`."""
    given = {
        name: each if isinstance(each, tuple) else (each, Source()) for name, each in sets.items()
    }
    reports = [{"name": name, "split": "train", "rows": rows} for name, (rows, _) in given.items()]
    config = Config(data=Data([source for _, source in given.values()]))
    config = config.with_values({"trainer.prompts_per_step": PROMPTS} | (values or {}))
    summary = Summary([], [], [], reports, [], list(mixture))
    if isinstance(state, int):
        state = state_in_format_1(summary, state)
    return Curriculum(config, summary, json.loads(json.dumps(state or {})))


def train(curriculum, count, step=1, spread=lambda row: None):
    rows = [curriculum.draw(step) for _ in range(count)]
    curriculum.metrics = curriculum.consume([*map(spread, rows)])
    return rows


def release_1_row(ticket, parts, seed=0):
    first, left = 0, sum(Fraction(weight) for _, weight in parts)
    for place, (rows, weight) in enumerate(parts):
        share = Fraction(weight) / left
        before = int(ticket * share)
        if int((ticket + 1) * share) > before:
            return first + row_of(before, rows, derive_seed(seed, place) if place else seed)
        ticket, first, left = ticket - before, first + rows, left - Fraction(weight)


PARTS = st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 9)), min_size=1, max_size=4)


def weighted(parts):
    return {str(i): (rows, Source(weight=weight)) for i, (rows, weight) in enumerate(parts)}


@given(PARTS)
def test_each_set_of_a_mixture_gets_its_share_and_its_rows_take_turns(parts):
    counts, first = Counter(train(make(weighted(parts)), 100)), 0
    for rows, weight in parts:
        own = [counts[row] for row in range(first, first + rows)]
        assert abs(sum(own) - 100 * weight / sum(w for _, w in parts)) <= len(parts)
        assert max(own) - min(own) <= 1
        first += rows


def test_the_order_never_changes_because_resumed_runs_depend_on_it():
    assert [row_of(ticket, 5, 0) for ticket in range(10)] == [0, 2, 1, 3, 4, 3, 2, 4, 1, 0]
    assert train(make(weighted([(10**6, 2), (5, 1)])), 4) == [1000000, 84542, 951865, 1000004]


@given(PARTS, st.integers(1, 10**6))
def test_a_run_of_format_1_goes_on_with_the_rows_that_release_1_would_draw(parts, done):
    rows = train(make(weighted(parts), done, mixture=parts), 30)
    assert rows == [release_1_row(ticket, parts) for ticket in range(done, done + 30)]
    pool = [(sum(rows for rows, _ in parts), 1)]
    rows = train(make({str(i): n for i, (n, _) in enumerate(parts)}, done, mixture=pool), 30)
    assert rows == [release_1_row(ticket, pool) for ticket in range(done, done + 30)]


def test_without_weights_an_epoch_has_each_row_of_each_set_once():
    curriculum = make({"a": 7, "b": 3, "c": 11})
    assert [sorted(train(curriculum, 21)) for _ in range(3)] == [[*range(21)]] * 3
    assert curriculum.metrics["epochs_on/b"] == 3
    assert curriculum.metrics["prompt_share_on/a"] == 7 / 21


def test_the_files_order_runs_through_the_sets_or_with_weights_through_each():
    in_order = {"data.order": "file"}
    curriculum = make({"a": 3, "b": 2}, values=in_order)
    assert train(curriculum, 9) == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    longer = make({"a": 3, "b": 2, "c": 2}, curriculum.state(), in_order)
    assert train(longer, 5) == [4, 5, 6, 0, 1]
    assert train(make(weighted([(3, 1), (2, 1)]), values=in_order), 6) == [3, 0, 4, 1, 3, 2]


def test_weights_follow_their_schedule_even_where_a_step_is_too_small_for_a_share():
    easy, hard = Source(weight=1, weight_at={"101": 0}), Source(weight_at={"51": 0, "101": 0.1})
    curriculum = make({"easy": (50, easy), "hard": (50, hard)})
    drawn = expected = 0
    for step in range(1, 121):
        rows = train(curriculum, 3, step)
        weights = max(0, 1 - (step - 1) / 100), min(0.1, max(0, (step - 51) / 500))
        drawn, expected = (
            drawn + sum(r >= 50 for r in rows),
            expected + 3 * weights[1] / sum(weights),
        )
        assert abs(drawn - expected) <= 1
    assert curriculum.metrics["prompt_share_on/hard"] == 1


def test_a_set_keeps_its_place_when_it_moves_pauses_or_leaves_for_a_while():
    first = make({"a": 40, "b": 40})
    seen = [row - 40 for row in train(first, 20) if row >= 40]
    moved = make({"b": 40, "new": 10}, first.state())
    seen += [row for row in train(moved, 15) if row < 40]
    paused = make({"b": (40, Source(weight=0)), "new": (10, Source(weight=1))}, moved.state())
    assert min(train(paused, 9)) >= 40
    gone = make({"new": 10}, paused.state())
    seen += train(make({"b": 40}, gone.state()), 40 - len(seen))
    assert sorted(seen) == [*range(40)]


BY_PASS_RATE = {"data.order": "pass_rate"}
RETURNING = {"data.pass_rate.returns": 3}
# An epoch has the 40 useful rows, and a tenth of the 360 others.
USEFUL = pytest.approx(40 / (40 + 36), abs=0.05)


def policy(pass_rate, reward=float, seed=0):
    """Gives the spread of eight samples, each of which passes with the row's chance."""
    chance = random.Random(seed).random
    return lambda row: pstdev(reward(chance() < pass_rate(row)) for _ in range(8))


def a_tenth(row):
    return 0.5 if row % 10 == 0 else row % 2


def useful_share(curriculum, spread, steps, is_useful=lambda row: row % 10 == 0):
    rows = [row for _ in range(steps) for row in train(curriculum, PROMPTS, spread=spread)]
    return sum(map(is_useful, rows)) / len(rows)


@pytest.mark.parametrize("order", ["shuffled", "file", "pass_rate"])
def test_a_restart_forgets_the_open_tickets_and_draws_the_same_rows(order):
    sets = {"a": (300, Source(weight=1, weight_at={"40": 0.3})), "b": (90, Source(weight=0.7))}
    whole = make(sets, values=(values := {"data.order": order} | RETURNING))
    restarted, spreads = make(sets, values=values), (policy(a_tenth), policy(a_tenth))
    for step in range(1, 60):
        restarted.draw(step)
        restarted = make(sets, restarted.state(), values)
        assert train(whole, PROMPTS, step, spreads[0]) == train(
            restarted, PROMPTS, step, spreads[1]
        )
        assert whole.metrics == restarted.metrics


NOISE = random.Random(1).random
REWARDS = {
    "0 or 1": float,
    "far from 0": lambda passed: 1e-3 * passed - 50,
    "with a small penalty": lambda passed: 100 * passed - 3 * NOISE(),
}


@pytest.mark.parametrize("reward", REWARDS)
def test_hopeless_and_trivial_prompts_give_way_whatever_the_rewards_scale(reward):
    curriculum, spread = make({"a": 400}, values=BY_PASS_RATE), policy(a_tenth, REWARDS[reward])
    useful_share(curriculum, spread, 300)  # the first groups are judged before the scale is known
    assert useful_share(curriculum, spread, 40) == USEFUL
    assert curriculum.metrics["seen_rows"] == 400
    assert curriculum.metrics["useful_rows"] == 40


def test_one_huge_reward_does_not_make_the_other_prompts_look_flat():
    curriculum, spread = make({"a": 400}, values=BY_PASS_RATE), policy(a_tenth)
    useful_share(curriculum, spread, 40)
    train(curriculum, 1, spread=lambda row: 1e9)
    assert useful_share(curriculum, spread, 40) == USEFUL


def test_hopeless_prompts_are_found_again_once_they_can_be_learnt():
    curriculum = make({"a": 400}, values=BY_PASS_RATE)
    useful_share(curriculum, policy(a_tenth), 80)
    later = policy(lambda row: 0.5 if row % 10 == 2 else row % 2)
    useful_share(curriculum, later, 80)
    assert useful_share(curriculum, later, 20, lambda row: row % 10 == 2) == USEFUL


def test_a_million_rows_gain_within_their_first_epoch_and_their_state_stays_small():
    curriculum, spread = make({"a": 10**6}, values=BY_PASS_RATE | RETURNING), policy(a_tenth)
    useful_share(curriculum, spread, 50)
    assert useful_share(curriculum, spread, 100) > 0.25
    assert len(json.dumps(curriculum.state())) < 30_000


def test_a_hopeless_set_keeps_its_share_only_if_it_has_a_weight():
    spread, shares = policy(lambda row: 0.5 * (row < 100)), []
    for sets in ({"a": 100, "b": 100}, weighted([(100, 1), (100, 1)])):
        curriculum = make(sets, values=BY_PASS_RATE)
        useful_share(curriculum, spread, 40)
        shares.append(useful_share(curriculum, spread, 20, lambda row: row >= 100))
    assert shares[0] == pytest.approx(10 / 110, abs=0.05)
    assert shares[1] == 0.5

"""Advantages, batching and schedules. The loss itself is checked in test_learner.py."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.config.schema import Trainer
from slurmrl.data.group import Group, Sample
from slurmrl.trainers.batching import Sequence, deal, to_sequences
from slurmrl.trainers.objective import advantages
from slurmrl.trainers.schedule import learning_rate


def group(*rewards):
    samples = [Sample([5, 6], [-1.0, -2.0], [3, 4], "x", False, r, {"f": r}) for r in rewards]
    return Group(7, [1], samples)


def test_advantages():
    assert advantages([0, 0, 0, 1]) == pytest.approx([-0.5, -0.5, -0.5, 1.5], rel=1e-5)
    assert advantages([0.1] * 3) == [0, 0, 0]
    assert advantages([0.7]) == [0.7]


def test_masked_samples_do_not_count_and_flat_groups_count_only_in_the_mean():
    sequences, tokens = to_sequences([group(1, None, 0), group(1, 1)])
    assert [sequence.advantage for sequence in sequences] == pytest.approx([0.7071, -0.7071], 1e-3)
    assert tokens == 8


def test_a_group_survives_the_protocol():
    outcome = group(1.0, None).to_outcome(9)
    assert (Group.from_outcome(outcome), outcome.oldest_version) == (group(1.0, None), 3)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 4), st.integers(1, 64))
def test_dealing_keeps_every_token_and_gives_ranks_equally_many_batches(lengths, ranks, budget):
    sequences = [Sequence([1], [i] * n, [0.0] * n, i) for i, n in enumerate(lengths)]
    shares = deal(sequences, ranks, budget)
    batches = [batch for share in shares for batch in share]
    assert len(shares) == ranks and len(set(map(len, shares))) == 1
    assert all(b.token_ids_BL.size <= budget or len(b.token_ids_BL) == 1 for b in batches)
    assert all((b.token_ids_BL[b.is_completion_BL] == b.advantages_T).all() for b in batches)
    dealt = sorted(advantage for batch in batches for advantage in batch.advantages_T)
    assert dealt == [i for i, n in enumerate(lengths) for _ in range(n)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, expected):
    trainer = Trainer(lr=1.0, steps=6, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(trainer, s) for s in range(1, 7)] == pytest.approx(expected, abs=1e-4)

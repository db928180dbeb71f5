"""What is made of the roles' idle time: the advice in `status`."""

import pytest

from slurmrl.tracking.balance import balance


def rows(trainer_idle, rollout_idle):
    row = {"attempt": 2, "step_seconds": 1.0}
    starting = row | {"step_seconds": 99.0, "trainer_idle_share": 0.99, "rollout_idle_share": 0.0}
    steady = row | {"trainer_idle_share": trainer_idle, "rollout_idle_share": rollout_idle}
    return [{"step": 0, "eval_reward": 0}, starting | {"attempt": 1}, starting, steady, steady]


@pytest.mark.parametrize(
    ("idle", "workers", "gpus_per_worker", "bottleneck", "split"),
    [
        ((2 / 3, 0.0), 8, 1, "rollout", (4, 12)),
        ((0.0, 2 / 3), 8, 1, "trainer", (12, 4)),
        ((0.04, 0.0), 8, 1, "neither", (8, 8)),
        ((0.6, 0.0), 2, 4, "rollout", (4, 12)),
        ((0.0, 0.99), 2, 4, "trainer", (12, 4)),
    ],
)
def test_gpus_go_where_the_work_is(idle, workers, gpus_per_worker, bottleneck, split):
    found = balance(rows(*idle), 8, workers, gpus_per_worker)
    assert (found["trainer_idle_share"], found["rollout_idle_share"]) == pytest.approx(idle)
    assert (found["bottleneck"], tuple(found["balanced_gpus"].values())) == (bottleneck, split)


def test_there_is_no_advice_without_steps_or_without_gpus_to_move():
    assert set(balance(rows(0, 0)[:3], 8, 8, 1).values()) == {None}
    assert balance(rows(0.9, 0), 8, 8, 0)["balanced_gpus"] is None

import pytest

from slurmrl.cli.progress import _evaluation_line


@pytest.mark.parametrize(
    ("row", "figures"),
    [
        ({"eval_reward": 0.5, "eval_reward/math": 0.5}, "eval_reward 0.500"),
        ({"eval_reward": 0.0, "eval_reward/watched": 0.25}, "eval_reward 0.000 (watched 0.250)"),
        (
            {"eval_reward": 0.5, "eval_reward/exact": 0.5, "eval_reward/turns": 0.0},
            "eval_reward 0.500 (exact 0.500, turns 0.000)",
        ),
        ({"eval_reward": 0.5, "eval_reward_on/gsm8k": 0.7}, "eval_reward 0.500"),
        ({"eval_loss": 0.25, "eval_accuracy": 1.0}, "eval_loss 0.250, eval_accuracy 1.000"),
    ],
)
def test_an_evaluation_shows_each_reward_that_the_sum_would_hide(row, figures):
    assert _evaluation_line({"step": 4, **row}) == f"evaluation of step 4: {figures}"

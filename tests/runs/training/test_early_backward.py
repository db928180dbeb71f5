"""Whole runs whose backward passes begin before their batch is complete."""

import pytest
import tiny
from harness import Project

# So high a limit makes each prompt a block of its own. A random model stops long before it.
LONG = ["rollout={group_size: 8, max_new_tokens: 8192, max_staleness: 0}", "data.eval=null"]
JOB = [*LONG, "trainer={steps: 2, prompts_per_step: 8, lr: 1e-4}", "algorithm.kl=0.1"]


@pytest.mark.parametrize(
    "options",
    [
        [],
        pytest.param(["trainer={cpu_ranks: 2, zero_stage: 3}"], marks=pytest.mark.full),
        pytest.param(["algorithm={loss: gspo, aggregation: sequence}"], marks=pytest.mark.full),
    ],
)
def test_they_give_the_gradient_of_the_whole_batch(tmp_path, options):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=9000)
    early, whole = (Project(tiny.make_project(tmp_path / name, model)) for name in "ab")
    early.call("config.yaml", *JOB, *options, "trainer.early_backward=true")
    whole.call("config.yaml", *JOB, *options, "trainer.steps=1")
    early.assert_each_prompt_trained_once(steps=2, prompts=8, group=8)
    first, expected = early.steps()[0], whole.steps()[0]
    assert first["early_share"] > 0 == expected["early_share"]
    for name in ("reward", "grad_norm", "loss", "importance_weight"):
        assert first[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize(
    "setting", ["algorithm.scale=batch", "algorithm.epochs=2", "trainer.zero_stage=1"]
)
def test_a_method_that_needs_the_whole_batch_is_refused_by_name(project, setting):
    options = ["--dry-run", "trainer.early_backward=true", setting]
    error = project.call("config.yaml", *options, expect=2).stderr
    assert "early_backward cannot be used" in error and setting.split(".")[1][:5] in error

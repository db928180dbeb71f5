"""Real runs whose data changes: by a resume, or by a curriculum."""

import json
import shutil
from collections import Counter

import pytest
from harness import Project

from slurmrl.api.resume import resume
from slurmrl.config.errors import BadInput
from slurmrl.data.store import Rows
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.tracking import history
from slurmrl.tracking.comparison.evaluations import EvaluationLog
from slurmrl.tracking.verify import find_problems

BOTH = "data.train=[{path: train.jsonl, weight: 1}, {path: new.jsonl, weight: 1}]"
HANDOVER = (
    "data.train=[{path: train.jsonl, weight: 1, weight_at: {3: 0}}, "
    "{path: new.jsonl, weight_at: {1: 0, 3: 1}}]"
)


def write(path, prompts, **columns):
    path.write_text(
        "\n".join(json.dumps({"prompt": p, "answer": p[4:], **columns}) for p in prompts)
    )


def trained_on(project, first, last):
    """The prompts of those steps. Each has four samples."""
    return [sample["prompt"] for sample in history.samples(project.run, steps=(first, last))][::4]


def files_in(run):
    return {path: path.read_bytes() for path in run.root.rglob("*") if path.is_file()}


def test_a_resume_changes_the_data_and_the_evaluation_and_can_go_back(project):
    folder, run = project.folder, project.run
    options = ["data.eval_fraction=0.2", "checkpoint.keep=9", "checkpoint.keep_best=true"]
    project.call("config.yaml", "trainer.steps=4", "rollout.max_staleness=0", *options)
    before = trained_on(project, 1, 4)
    held = {row.prompt for row in Rows(run.data, "eval") if row.data_set == "train"}
    weights = (run.export / "model.safetensors").read_bytes()
    scores = EvaluationLog(run).rewards(4)

    (folder / "train.jsonl").unlink()
    write(folder / "new.jsonl", [*sorted(held), *(f"new {n}" for n in range(20))], level=2)
    write(folder / "other.jsonl", ["try 1", "try 2", "new 0"])
    (folder / "new.jsonl").chmod(0o600)
    project.call("resume", "run", "trainer.steps=8", BOTH, "data.eval=other.jsonl")
    after = trained_on(project, 5, 8)
    assert trained_on(project, 1, 4) == before
    assert Counter(prompt[:3] for prompt in after) == {"say": 8, "new": 8}
    assert len({*before, *after}) == 32  # the old set went on where it was
    assert held <= {row.prompt for row in Rows(run.data, "eval")}
    assert not (held | {"new 0"}) & {row.prompt for row in Rows(run.data, "train")}
    last = history.metrics(run)[-1]
    assert last["prompt_share_on/new"] == 0.5 and last["eval_reward_on/other"] is not None
    assert len(scores) == 18 and EvaluationLog(run).rewards(4) == scores
    protected = read_manifest(run.checkpoints / "2-step-000008").state["protected"]
    assert dict(protected)[4] is None  # so no score on the new rows can displace it
    assert not any(path.stat().st_mode & 0o077 for path in (run.root, *run.data.iterdir()))
    assert run.submission(2).config.tracking.send_samples is False

    rows = (run.data / "rows.jsonl").read_bytes()
    shutil.rmtree(run.data)
    assert "data-2/rows.jsonl is missing" in "".join(find_problems(run))
    (folder / "eval.jsonl").unlink()
    back = ["data.train=train.jsonl", "data.eval=eval.jsonl", "trainer.steps=4"]
    project.call("resume", "run", "--from-step", "2", *back)
    assert (run.root / "data-2/rows.jsonl").read_bytes() == rows
    assert trained_on(project, 1, 4) == before
    assert (run.export / "model.safetensors").read_bytes() == weights
    project.call("verify", "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=bad.jsonl"], "no column 'prompt'"),
        (["data.train=good.jsonl", "trainer.steps=5"], "the run is at step 12"),
        (["data.eval_fraction=0.1"], "data.eval_fraction cannot change"),
        (["data.train.0.weight=0"], "every data set's weight is 0"),
    ],
)
def test_a_refused_change_leaves_the_run_as_it_was(
    trained, tmp_path, monkeypatch, overrides, message
):
    shutil.copytree(trained.run.root, tmp_path / "run")
    run = Project(tmp_path).run
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "good.jsonl", ["new 1"])
    (tmp_path / "bad.jsonl").write_text('{"question": "new 1"}')
    before = files_in(run)
    with pytest.raises(BadInput, match=message):
        resume(run, ["trainer.steps=20", *overrides])
    assert files_in(run) == before
    assert [path.name for path in run.root.glob("data*")] == ["data"]


@pytest.mark.full
def test_a_curriculum_by_pass_rate_resumes_bit_for_bit_while_flat_groups_are_replaced(project):
    """Prompts that begin with `new` always score 0."""
    write(project.folder / "new.jsonl", [f"new {n}" for n in range(8)])
    write(project.folder / "train.jsonl", [f"say {n}" for n in range(5)])
    (project.folder / "rewards.py").write_text(
        "def vowels(completions, prompts):\n"
        "    scale = 1 / 800 if 'say' in str(prompts[0]) else 0\n"
        "    return [scale * sum(map(ord, text)) for text in completions]\n"
    )
    options = ["data.train=[train.jsonl, new.jsonl]", "data.eval=null", "data.order=pass_rate"]
    options += ["algorithm.replace_flat=true", "rollout.max_staleness=0", "trainer.lr=1e-4"]
    project.call("config.yaml", "trainer.steps=10", "checkpoint.keep=9", *options)

    def outcome():
        names = ("tickets", "replaced_prompts", "useful_rows_on/train", "epochs_on/new")
        metrics = [[row[name] for name in names] for row in project.steps()]
        weights = (project.run.export / "model.safetensors").read_bytes()
        return metrics, trained_on(project, 1, 10), weights

    whole, last = outcome(), project.steps()[-1]
    assert (last["seen_rows_on/new"], last["useful_rows_on/new"]) == (8, 0)
    replaced = [row["replaced_prompts"] for row in project.steps()]
    assert sum(replaced[:2]) >= 6 and sum(replaced[2:]) < 16  # shuffling would give about 48
    project.call("resume", "run", "--from-step", "4", "rollout.workers_per_gpu=2")
    assert project.steps()[-1]["attempt"] == 3
    assert outcome() == whole
    project.call("verify", "run")


def test_a_prompt_that_is_sampled_ahead_has_the_weights_of_its_own_step(project):
    write(project.folder / "new.jsonl", ["new 1"])
    project.call(
        "config.yaml", "trainer.steps=4", "rollout.max_staleness=2", "data.eval=null", HANDOVER
    )
    shares = [[p[:3] for p in trained_on(project, n, n)].count("new") / 4 for n in (1, 2, 3, 4)]
    assert shares == [row["prompt_share_on/new"] for row in project.steps()] == [0, 0.5, 1, 1]


def test_sft_follows_the_files_order_and_weights_that_change(project):
    write(project.folder / "new.jsonl", [f"new {'x' * n}y" for n in range(12)])
    options = ["algorithm.name=sft", "rewards=[]", "data.eval=null", "data.order=file"]
    project.call("config.yaml", "trainer.steps=4", HANDOVER, *options)
    assert [row["prompt_share_on/new"] for row in project.steps()] == [0, 0.5, 1, 1]
    last = project.steps()[-1]  # the rows 6 to 9 of `new`, of which row n has 23 + 2n tokens
    assert round(last["tokens_per_second"] * last["step_seconds"]) == 152

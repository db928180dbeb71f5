"""What a run records of its origins, and what the model card tells of them."""

import hashlib
import json
import shutil
import subprocess
from importlib.metadata import version

import pytest
import tiny
from harness import Project
from huggingface_hub import ModelCard

from slurmrl.api.study.provenance import _git_state
from slurmrl.models.card import write_card
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.weights.checkpoints import checkpoints_by_step

REVISION = "0123456789abcdef" * 2 + "01234567"
TOKEN = "ghp_" + "a1B2" * 9


def git(folder, *arguments):
    user = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *user, *arguments], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "all")
    return git(folder, "rev-parse", "HEAD")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def study(tmp_path_factory, model):
    """A run on a model of the hub's cache, whose nodes have a package that the command lacks, and
    a fork of it at step 2, onto other data, after both files that it was made from were edited."""
    folder = tmp_path_factory.mktemp("secret-project")
    cached = folder / f"hub/models--org--tiny/snapshots/{REVISION}"
    project = Project(tiny.make_project(folder / "user", shutil.copytree(model, cached)))
    (folder / "image/vllm-9.9+node.dist-info").mkdir(parents=True)
    project.commit = commit_all(project.folder)
    git(project.folder, "remote", "add", "origin", f"https://me:{TOKEN}@example.org/me/repo")
    project.hashes = {
        n: sha256(project.folder / n) for n in ("train.jsonl", "eval.jsonl", "rewards.py")
    }
    settings = ["trainer.steps=4", "data.system_prompt=hush hush", "name=secret-name"]
    project.call("config.yaml", *settings, f"cluster.env.PYTHONPATH={folder / 'image'}")
    (project.folder / "eval.jsonl").write_text('{"prompt": "say edited"}')
    (project.folder / "more.jsonl").write_text('{"prompt": "say more"}')
    changes = ["data.train=more.jsonl", "trainer.steps=3", "trainer.warmup_steps=1"]
    project.call("fork", "run", "fork", "--step=2", *changes)
    return project


def test_each_submission_records_its_commit_data_and_the_nodes_packages(study):
    provenance = json.loads(study.call("status", "fork", "--json").stdout)["provenance"]
    assert (provenance["model"]["name"], provenance["model"]["revision"]) == ("org/tiny", REVISION)
    first, forked = provenance["submissions"]
    assert first == study.status()["provenance"]["submissions"][0]
    assert first["git"] == {"folder": str(study.folder), "commit": study.commit, "dirty": False}
    assert forked["git"]["dirty"] and forked["code_from"] == 1
    assert [*first["code"].values()] == [study.hashes["rewards.py"]]
    assert [each["sha256"] for each in first["data"]] == [*study.hashes.values()][:2]
    kept = study.hashes["eval.jsonl"]  # the fork has the rows from before the edit
    assert [each["sha256"] for each in forked["data"]] == [
        sha256(study.folder / "more.jsonl"),
        kept,
    ]
    (environment,) = forked["environments"]
    assert environment["packages"]["vllm"] == "9.9+node"
    assert environment["packages"]["transformers"] == version("transformers")
    written = (path.read_bytes() for path in study.run.root.rglob("*") if path.is_file())
    assert not any(TOKEN.encode() in content for content in written)


def test_the_card_tells_each_stretch_of_steps_and_nothing_private(study):
    export = study.folder / "fork/export"
    card = ModelCard.load(export / "README.md")
    assert (card.data.base_model, card.data.library_name) == ("org/tiny", "transformers")
    head, before, after = card.text.split("### ")
    assert REVISION in head and f"Forked at step 2 from run `{study.run.id}`" in head
    assert before.startswith("Steps 1 to 2") and after.startswith("Steps 3 to 3")
    assert study.hashes["train.jsonl"] in before and study.hashes["train.jsonl"] not in after
    assert f"`{study.commit}`, clean" in before and "with uncommitted changes" in after
    assert "vllm 9.9+node" in before and "trainer.warmup_steps=1" in after
    for text in (card.content, (export / "slurmrl.json").read_text()):
        for private in ("secret", "hush", "say ", ".jsonl", ".py", str(study.folder.parents[2])):
            assert private not in text


def test_an_export_of_an_earlier_step_tells_only_what_led_to_it(study, tmp_path):
    fork = Run(study.folder / "fork")
    write_card(fork, fork.checkpoints / checkpoints_by_step(fork)[2], tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "exported at step 2" in card and card.count("### ") == 1


def test_the_card_is_the_users_to_edit(study):
    with (study.run.export / "README.md").open("a") as card:
        card.write("More words.\n")
    study.call("verify", "run")


def test_a_stage_tells_the_stages_before_it(study):
    stage = ["model.path=./run@2", "run_dir=stage", "trainer.steps=1", "algorithm.name=rloo"]
    study.call("config.yaml", *stage)
    card = ModelCard.load(study.folder / "stage/export/README.md")
    assert card.data.base_model == "org/tiny" and card.data.tags == ["slurmrl", "grpo", "rloo"]
    first, second = card.text.split("## Stage ")[1:]
    assert f"Run `{study.run.id}`, exported at step 2" in first
    assert "It began from the stage before" in second
    study.call("verify", "stage")


def test_a_strangers_record_and_lost_records_do_not_spoil_a_card(study, tmp_path):
    run = Run(shutil.copytree(study.run.root, tmp_path / "copy"))
    stages = json.loads((run.export / "slurmrl.json").read_text())["stages"]
    stages[0]["model"]["name"] = "x\n---\n<script>"
    (run.submission(1).folder / "provenance.json").write_text("{")
    for record, count in (({"stages": stages}, 2), ({"stages": [{"run": 1}]}, 0), ([], 0)):
        (run.model / "slurmrl.json").write_text(json.dumps(record))
        write_card(run, run.checkpoints / "1-step-000004", tmp_path)
        card = ModelCard.load(tmp_path / "README.md")
        assert "<script" not in card.content and card.text.count("## Stage") == count


def test_only_the_runs_own_untracked_files_make_a_tree_dirty(tmp_path):
    assert _git_state([tmp_path], []) is None
    (tracked := tmp_path / "config.yaml").write_text("a")
    commit_all(tmp_path)
    (untracked := tmp_path / "re*wards.py").write_text("b")
    assert _git_state([tmp_path], [tracked, tmp_path.parent / "outside.py"])["dirty"] is False
    assert _git_state([tmp_path], [tracked, untracked])["dirty"] is True

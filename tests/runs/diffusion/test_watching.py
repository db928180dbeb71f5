"""Following a video model's evaluation prompts in a real browser: in the report, and in MLflow."""

import json
import shutil
from pathlib import Path

import pytest
from harness import Project
from playwright.sync_api import expect, sync_playwright
from tiny_diffusion import make_pipeline
from watching import assert_moves, dashboard_of, missing_browser, only_run

CONFIG = """
name: films
run_dir: run
model: {path: model}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: 'rewards.py:bright'}]
algorithm: {name: flow_grpo, kl: 0}
diffusion: {height: 32, width: 32, frames: 9, steps: 2, eval_steps: 2}
rollout: {group_size: 2}
trainer: {steps: 2, prompts_per_step: 2, lr: 0.01, dtype: float32}
eval: {every_steps: 1}
checkpoint: {every_steps: 1}
cluster: {backend: local, gpus_per_node: 0}
"""


@pytest.mark.full
def test_each_evaluation_prompt_moves_at_each_step_from_the_same_noise(tmp_path, require):
    require(missing_browser())
    make_pipeline(tmp_path / "model", "wan")
    (tmp_path / "train.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "a hen"}\n')
    (tmp_path / "eval.jsonl").write_text('{"prompt": "a dog"}\n{"prompt": "<b>two</b> dogs"}\n')
    (tmp_path / "config.yaml").write_text(CONFIG)
    rewards = "import numpy\ndef bright(videos): return [numpy.mean(each) for each in videos]"
    (tmp_path / "rewards.py").write_text(rewards)
    (project := Project(tmp_path)).call("config.yaml")
    project.call("fork", "run", "still", "--step", "1", "trainer.lr=1e-30")
    trained, still = (
        [Path(*s["images"]).read_bytes() for s in each.lines("samples", "--json", "--split=eval")]
        for each in (project, Project(tmp_path, "still"))
    )
    assert len(set(trained)) == 6 and still == trained[:4] + trained[2:4]

    project.call("report", "run")
    with sync_playwright() as playwright, dashboard_of(project, "run") as dashboard:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        tab.goto((tmp_path / "report.html").as_uri())
        expect(tab.locator("#gallery img")).to_have_count(6)
        assert_moves(tab.locator("#gallery img").last)
        assert_moves(tab.locator(".completion img").first)

        dashboard.stdout.readline()  # the link to the chart comes after the first sync
        run, _ = only_run(dashboard.address, "films")
        tables = json.loads(run.data.tags["mlflow.loggedArtifacts"])
        assert [table["path"] for table in tables] == ["evaluations.json", "samples.json"]
        place = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts"
        for table, count in (("evaluations.json", 6), ("samples.json", 8)):
            tab = browser.new_page(viewport={"width": 2000, "height": 1800})  # for all of its rows
            tab.goto(f"{dashboard.page}#/{place}/{table}")
            images = tab.locator("[role=cell] img")
            expect(images).to_have_count(count, timeout=60_000)
            assert_moves(images.first)

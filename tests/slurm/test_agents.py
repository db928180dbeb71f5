"""An agent, images, and both, through a requeue on real Slurm."""

import json

import pytest
import tiny_chat
from mlflow import MlflowClient
from watching import dashboard_of, only_run

pytestmark = pytest.mark.full

AGENT = """
from openai import OpenAI

def agent(row):
    client, messages = OpenAI(), row["prompt"]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    for _ in range(2):
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages = [*messages, reply, {"role": "user", "content": "and?"}]
"""


@pytest.mark.parametrize("kind", ["agent images", "agent", "images"])
def test_a_run_survives_a_requeue(project, slurm, kind, tmp_path):
    folder, options = project.folder, project.add_gate(3)
    make = tiny_chat.make_seeing_model if "images" in kind else tiny_chat.make_model
    options.append(f"model.path={make(folder / 'own')}")
    if "agent" in kind:
        (folder / "agent.py").write_text(AGENT)
        options.append("environment.agent=agent.py:agent")
    if "images" in kind:
        tiny_chat.noise(0).save(folder / "a.png")
        (folder / "seen.py").write_text("def add(row): return {'image': 'a.png'}")
        options.append("data.transform=seen.py:add")
        gate = (folder / "rewards.py").read_text()
        (folder / "rewards.py").write_text(
            gate.replace("in completions", "in map(str, completions)")
        )
    project.call(*options)
    project.allow(1)
    slurm.call(f"scancel -b -s USR1 {project.run.submission(1).job_ids()[-1]}")
    project.wait_for("a second attempt", lambda: project.run.highest_attempt() > 1)
    project.allow(3, after_attempt=1)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    assert project.status()["state"] == "completed"
    assert [row["attempt"] for row in project.steps()] == [1, 2, 2]
    project.assert_each_prompt_trained_once(3)
    assert project.processes() == []
    if kind == "agent images":
        with dashboard_of(project, "run") as dashboard:
            check_table(dashboard.address, tmp_path)


def check_table(address, folder):
    client, run = MlflowClient(address), only_run(address, "tiny")[0].info.run_id
    with open(client.download_artifacts(run, "samples.json", folder)) as file:
        table = json.load(file)
    row = dict(zip(table["columns"], table["data"][0], strict=True))
    assert row["prompt"].startswith("user: [image ") and "\nuser: and?\n" in row["completion"]
    with open(client.download_artifacts(run, row["image 1"]["filepath"], folder), "rb") as file:
        assert file.read(4) == b"\x89PNG"

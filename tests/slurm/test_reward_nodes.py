"""The reward service through a requeue and the death of its nodes, on real Slurm."""

import pytest

# A text policy cannot be scored by an image model, so its completion is drawn as an image.
SIGLIP = """
from PIL import Image, ImageDraw
from slurmrl.rewards.visual.clip import DualEncoder

class siglip:
    def __init__(self, path):
        self.encoder = DualEncoder(path, "cpu")

    def __call__(self, completions):
        images = [Image.new("RGB", (64, 64), "white") for _ in completions]
        for image, text in zip(images, completions):
            ImageDraw.Draw(image).text((2, 26), text.replace("\\n", " "), "black")
        return self.encoder.cosines(images, ["a word"])[:, 0].tolist()
"""


@pytest.mark.full
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_run_outlives_a_requeue_and_a_reward_nodes_death(project, slurm, nodes):
    """With two, the other takes over the dead one's claims. With one, the job queues again."""
    from huggingface_hub import snapshot_download

    options = [*project.add_gate(6), "rewards.0.service=true", f"reward_service.nodes={nodes}"]
    options += ["rewards.0.processes=1", "rollout.max_staleness=0", "rollout.nodes=1"]
    if nodes == 1:
        path = snapshot_download("google/siglip-base-patch16-224", ignore_patterns="*.bin")
        (project.folder / "pretrained.py").write_text(SIGLIP)
        entry = f'{{fn: "pretrained.py:siglip", service: true, args: {{path: {path}}}}}'
        config = project.folder / "config.yaml"
        config.write_text(config.read_text().replace('vowels"}]', f'vowels"}}, {entry}]'))
    project.call(*options, "cluster.node_timeout_seconds=10")
    project.allow(2)
    job = project.run.submission(1).job_ids()[-1]
    slurm.call(f"scontrol requeue {job}")
    slurm.call(f"scontrol update JobId={job} StartTime=now")
    project.wait_for("a new attempt", lambda: project.run.highest_attempt() > 1)
    project.allow(3, after_attempt=1)

    attempt = project.run.attempt(project.run.highest_attempt())
    claim = project.wait_for("a claim", lambda: list(attempt.scoring.glob("rewards.0*+reward-*")))
    holder = claim[0].name.rpartition("+")[2].split("-")[1]
    node = next(node for node in project.status()["nodes"] if node["name"] == holder)
    assert node["roles"] == ["reward"]
    slurm.cut_power(node["host"])
    project.allow(6)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    slurm.call(f"scontrol update NodeName={node['host']} State=RESUME")
    assert project.status()["state"] == "completed"
    assert project.run.highest_attempt() == attempt.number + (nodes == 1)
    project.assert_each_prompt_trained_once(6)
    if nodes == 1:
        cosines = {sample["rewards"]["siglip"] for sample in project.lines("samples", "--json")}
        assert len(cosines) > 24 and all(-1 < cosine < 1 for cosine in cosines)

"""What a run keeps of its images and videos, and `try` and `score` on them."""

import io
import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageSequence
from reports import add_attempt, blank_run, sample
from servers import Server
from tiny_diffusion import make_pipeline

from slurmrl.api import results
from slurmrl.api.score import score
from slurmrl.api.study.trial import ModelUrl, try_config
from slurmrl.config.errors import BadInput
from slurmrl.config.limits import PREVIEW_BYTES
from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.data.store import Row
from slurmrl.models.images import Picture
from slurmrl.rewards.batch import Batch
from slurmrl.rollout.previews import preview
from slurmrl.tracking.log import append
from slurmrl.tracking.previews import evaluated_rows, most_previews
from slurmrl.tracking.report.gallery import Gallery
from slurmrl.trainers.metrics.recorder import Recorder

CONFIG = """
model: {path: model}
data: {train: train.jsonl}
rewards: [{fn: 'rewards.py:red'}]
algorithm: {name: flow_grpo}
lora: {rank: 2}
diffusion: {height: 8, width: 8, steps: 2}
"""
REWARDS = """
import numpy as np

def red(images, gain):
    return [times * np.asarray(image)[..., 0].mean() for image, times in zip(images, gain)]

def last_red(videos):
    return [np.asarray(frames[-1])[..., 0].mean() for frames in videos]
"""
VIDEO = ["diffusion.frames=5", "rewards=[rewards.py:last_red]"]


def opened(pixels):
    content = preview(Batch(Row(""), pixels=pixels[None].astype(np.uint8)), 0).content
    assert len(content) <= PREVIEW_BYTES
    return Image.open(io.BytesIO(content))


def test_a_videos_preview_moves_as_the_video_does_and_lasts_as_long():
    pixels = np.zeros((81, 480, 832, 3), np.uint8)
    for number, frame in enumerate(pixels):
        frame[:, : 10 * (number + 1)] = 255
    video, shares, milliseconds = opened(pixels), [], 0
    for frame in ImageSequence.Iterator(video):
        shares.append(np.mean(frame.convert("L")) / 255)
        milliseconds += frame.info["duration"]
    assert video.size == (384, 222) and video.info["loop"] == 0
    assert shares == pytest.approx(np.linspace(0.02, 0.96, 32), abs=0.02)
    assert milliseconds == pytest.approx(81 / 16 * 1000, rel=0.01)


@pytest.mark.parametrize("shape", [(1024, 1024, 3), (33, 256, 256, 3)])
def test_noise_is_shrunk_until_it_fits(shape):
    assert (
        shape[-2] / 4 < opened(np.random.default_rng(0).integers(0, 256, shape)).width < shape[-2]
    )


def test_a_run_of_5000_steps_keeps_few_samples_and_the_same_rows_of_each_evaluation(tmp_path):
    config = Config().with_values({"trainer.steps": 5000})
    attempt = add_attempt(run := blank_run(tmp_path / "run"), [])
    recorder = Recorder(run, attempt, config)
    Image.new("RGB", (1, 1)).save(content := io.BytesIO(), "JPEG")
    for step in range(1, 5001):
        pictures = (Picture(content.getvalue() + b"%d %d" % (step, n)) for n in range(24))
        recorder.previews(step, ((sample(step, ""), picture) for picture in pictures))
    steps = sorted({each["step"] for each in results.samples(run)})
    assert len(list(run.images.iterdir())) == 8 * len(steps) == 8 * 216
    assert steps[:50] == [*range(1, 51)] and steps[-1] == 5000 and max(np.diff(steps)) == 128

    for every, count in ((50, 76), (1, 216)):
        config = config.with_values({"eval.every_steps": every})
        kept = [*filter(None, (evaluated_rows(config, s, 80) for s in range(0, 5001, every)))]
        assert kept == [{*range(0, 80, 10)}] * count
        assert 1 <= most_previews(config, 80) / (8 * (216 + count)) < 1.15
    assert evaluated_rows(config.with_values({"tracking.samples": "all"}), 4999, 80) == range(80)


def test_evaluations_that_were_rolled_back_or_done_again_show_once(tmp_path):
    run = blank_run(tmp_path / "run", [Row("a cat"), Row("a dog", number=1)])
    with pytest.raises(BadInput, match="no evaluation of this run has kept samples"):
        results.samples(run, split="eval")
    for name, steps, history in (("a", (0, 2, 6), ()), ("b", (2, 4), [[1, 3]])):
        kept = [sample(s, "", row=r, images=[f"{name}{s}{r}"]) for s in steps for r in (0, 1)]
        append(add_attempt(run, [], history=history).evaluation_samples, kept)
    found = [(s["prompt"], *s["images"]) for s in results.samples(run, split="eval", row=1)]
    assert found == [("a dog", str(run.images / name)) for name in ("a01", "b21", "b41")]
    assert Gallery.read(run).thinned(2).images() == ["a00", "b40", "a01", "b41"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    rows = [json.dumps({"prompt": f"say {number}", "gain": number}) for number in range(4)]
    files = {"train.jsonl": "\n".join(rows), "config.yaml": CONFIG, "rewards.py": REWARDS}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: load_config(tmp_path / "config.yaml", overrides)


def test_try_saves_the_images_that_it_has_scored(config, tmp_path):
    make_pipeline(tmp_path / "model")
    tried = try_config(config(), Mock(), prompts=2, samples=3, output=tmp_path / "out")
    assert [each["row"] for each in tried] == [0, 1] and len([*tmp_path.glob("out/*.jpeg")]) == 6
    reds = [np.asarray(Image.open(*each["images"]))[..., 0].mean() for each in tried[1]["samples"]]
    assert [each["reward"] for each in tried[1]["samples"]] == pytest.approx(reds, abs=1)
    assert len(set(reds)) == 3 and {each["reward"] for each in tried[0]["samples"]} == {0}
    with pytest.raises(BadInput, match="--url is for a language model"):
        try_config(config(), Mock(), url=ModelUrl("http://127.0.0.1:1", None, None))


def test_a_video_models_samples_reach_a_cosmos_service_and_a_vision_judge(config, tmp_path):
    def answer(request):
        if request.path == "/chat/completions":
            return 200, {"choices": [{"message": {"content": "Score: 7"}}]}
        return 200, {"uuid": "u", "scores": {"dance": [0.25, 0.5]}}

    make_pipeline(tmp_path / "model", "wan")
    with Server(answer) as server:
        remote = {"fn": "remote", "args": {"url": server.url, "cosmos": "dance"}}
        judge = {"fn": "vision_judge", "args": {"url": server.url, "model": "m"}}
        sizes = "diffusion={frames: 5, height: 16, width: 32}"
        (tried,) = try_config(config(sizes, f"rewards={json.dumps([remote, judge])}"), Mock(), 1)
    assert [each["reward"] for each in tried["samples"]] == pytest.approx([0.95, 1.2])
    (sent,) = (each.body for each in server.requests if each.path.endswith("enqueue"))
    assert np.load(io.BytesIO(sent.partition(b"\n")[2])).shape == (2, 3, 5, 16, 32)
    assert Image.open("try-samples/row-0-2.webp").n_frames == 5


def test_score_reads_images_of_any_size_and_videos(config, tmp_path):
    def scored(rows, *overrides):
        (path := tmp_path / "saved/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return [each["reward"] for each in score(config(*overrides), path)]

    (tmp_path / "saved").mkdir()
    frames = [Image.new("RGB", (16, 16), (red, 0, 0)) for red in range(10, 60, 10)]
    frames[0].save("saved/a.png")
    frames[1].resize((3, 5)).save("saved/b.png")
    frames[0].save("saved/c.webp", save_all=True, append_images=frames[1:], lossless=True)
    assert scored([{"image": name, "gain": 2} for name in ("a.png", "b.png")]) == [20, 40]
    frames[0].save("saved/d.gif", save_all=True, append_images=frames[:0:-1])
    videos = [{"video": name} for name in ("c.webp", "d.gif")]
    assert scored(videos, *VIDEO) == pytest.approx([50, 20], abs=2)
    with pytest.raises(BadInput, match="line 1: no column 'image'"):
        scored([{"completion": "a cat"}])

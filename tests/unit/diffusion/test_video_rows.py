"""The videos and first frames of a diffusion model's rows, from a user's files to latents."""

import json
from functools import cache

import av
import numpy as np
import pytest
import torch
from PIL import Image
from tiny_diffusion import make_pipeline

from slurmrl.api.kinds import login_kind
from slurmrl.api.login_node.checks import check_files
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.store import Rows
from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.loaded import PromptEncoder
from slurmrl.models.diffusion.media import Caption, fitted, to_learn

CANVAS = Canvas(32, 32, 5)
RL = ["algorithm.name=flow_grpo", "rewards=[{fn: 'rewards.py:moves'}]"]
VIDEO, IMAGE = {"video": "fade.mp4"}, {"image": "grey.png"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: make_pipeline(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def prepare(model, tmp_path, monkeypatch):
    """Frame `n` of fade.mp4 has the brightness `20 * n`, between white bars that a crop removes."""
    monkeypatch.chdir(tmp_path)
    with av.open(tmp_path / "fade.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=192, height=64, bit_rate=10**7)
        for number in range(12):
            pixels = np.full((64, 192, 3), 255, np.uint8)
            pixels[:, 48:144] = 20 * number
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    Image.new("RGB", (20, 30), (99, 99, 99)).save(tmp_path / "grey.png")
    (tmp_path / "rewards.py").touch()
    (tmp_path / "config.yaml").write_text(
        "{model: {path: x}, data: {train: train.jsonl}, algorithm: {name: sft},"
        " diffusion: {height: 32, width: 32, frames: 5}, cluster: {backend: local}}"
    )

    def prepared(name, columns, *overrides):
        (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "fade"} | columns))
        config = load_config(tmp_path / "config.yaml", [f"model.path={model(name)}", *overrides])
        check_files(config)
        (folder := tmp_path / "rows").mkdir()
        login_kind(config).prepare(config, folder, None, 0, None)
        return Rows(folder, "train").with_pictures(0)

    return prepared


def brightness(picture):
    return pytest.approx([np.mean(frame) for frame in fitted(picture, CANVAS)], abs=4)


@pytest.mark.parametrize(("options", "stride"), [([], 1), (["data.video_args={fps: 5}"], 2)])
def test_sft_learns_the_middle_of_a_videos_first_frames(prepare, options, stride):
    (video,) = prepare("wan", VIDEO | IMAGE, *options).pictures.values()
    assert brightness(video) == [20 * stride * number for number in range(5)]


@pytest.mark.parametrize(
    ("name", "columns", "options", "expected"),
    [
        ("wan_5b", VIDEO, [], None),
        ("wan_5b", VIDEO, ["diffusion.first_frame=true"], 0),
        ("wan_5b", VIDEO | IMAGE, [], 99),
        ("wan_5b", IMAGE, RL, 99),
        ("wan_5b", IMAGE, [*RL, "diffusion.first_frame=false"], None),
        ("wan_from_frame", VIDEO, RL, 0),
        ("wan", IMAGE, RL, None),
    ],
)
def test_which_first_frame_a_row_has(prepare, name, columns, options, expected):
    row = prepare(name, columns, *options)
    text, frame = Caption.of(row.prompt, row.pictures.values(), 5)
    assert text == "fade"
    assert frame is None if expected is None else brightness(frame) == [expected]
    assert any(each.is_video for each in row.pictures.values()) == (options[:1] != RL[:1])


def test_a_videos_own_first_frame_is_held_as_its_first_latent(prepare, model):
    row = prepare("wan_5b", VIDEO, "diffusion.first_frame=true")
    pictures = row.pictures.values()
    encoder = PromptEncoder(read_pipeline(model("wan_5b")), CANVAS, torch.float32, "cpu")
    latent, told = encoder.latent(to_learn(pictures)), encoder.encode(Caption.of("", pictures, 5))
    assert not torch.allclose(latent[:, 0], latent[:, 1])
    torch.testing.assert_close(told["held_frame"], latent[:, :1])


@pytest.mark.parametrize("options", [[], RL])
def test_an_image_that_the_model_cannot_take_is_warned_of(prepare, tmp_path, options):
    prepare("wan", VIDEO | IMAGE, *options)
    (warning,) = Rows(tmp_path / "rows", "train").summary.warnings
    assert "takes no first frame" in warning


def test_a_prompt_with_another_first_frame_is_not_taken_for_a_copy(prepare, tmp_path):
    (tmp_path / "eval.jsonl").write_text(json.dumps({"prompt": "fade"} | VIDEO))
    prepare("wan_from_frame", IMAGE, *RL, "data.eval=eval.jsonl")
    assert Rows(tmp_path / "rows", "train").summary.warnings == []


@pytest.mark.parametrize(
    ("name", "columns", "options", "message"),
    [
        ("wan", IMAGE, [], "line 1: sft of a diffusion model needs one video"),
        ("wan", VIDEO, ["diffusion.frames=1"], "or diffusion.frames for videos"),
        ("wan", VIDEO, ["diffusion.frames=13"], "has 12 frames, and diffusion.frames=13 needs 13"),
        ("wan", {"video": ["grey.png"] * 3}, [], "has 3 frames"),
        ("wan", VIDEO, ["data.video_args={max_frames: 3}"], "has no setting 'max_frames'"),
        ("wan", VIDEO, ["diffusion.first_frame=true"], "cannot begin from a frame"),
        ("wan_from_frame", {}, RL, "line 1: each row needs the first frame"),
        ("wan_from_frame", IMAGE, [*RL, "diffusion.frames=1"], "needs diffusion.frames above 1"),
        ("wan_from_frame", VIDEO, ["diffusion.first_frame=false"], "this model needs one"),
        ("wan", VIDEO, [*RL, "model.path=."], "has no model_index.json"),
        ("cosmos", VIDEO, [], "NVIDIA Open Model License.*diffusion.skip_guardrail=true"),
        ("wan", VIDEO, ["diffusion.skip_guardrail=true"], "has no guardrail"),
    ],
)
def test_a_slip_is_refused_by_name(prepare, name, columns, options, message):
    with pytest.raises(BadInput, match=message):
        prepare(name, columns, *options)

"""LeRobot data sets: reading those that LeRobot wrote, dividing them, and refusing damaged ones."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny_robots import make_policy

from slurmrl.api.kinds import login_kind
from slurmrl.api.login_node.checks import check_files
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.robots.demonstrations import Demonstrations
from slurmrl.data.robots.lerobot import LeRobotSet
from slurmrl.data.robots.rows import Frame
from slurmrl.data.robots.writing import RecordedEpisode, write_data_set
from slurmrl.data.store import Rows, Summary
from slurmrl.models.robots.new import write_small_flow

WRITTEN = Path(__file__).parents[2] / "support/lerobot_data"
CHUNK, DRAWER = 4, "öffne die Schublade"
FRONT, STATE = "observation.images.front", "observation.state"
VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"
needs_lerobot = pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="no LEROBOT_PYTHON")


def lerobot(*arguments):
    command = [os.environ["LEROBOT_PYTHON"], WRITTEN / "make.py", *arguments]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def prepare(folder, data_set, *overrides, shapes=None):
    """Returns the folder of rows, for a policy that reads all of the data set's features."""
    shapes = shapes or LeRobotSet(data_set).shapes
    ones = {k: {"mean": np.zeros(s), "std": np.ones(s)} for k, s in shapes.items() if len(s) == 1}
    write_small_flow(folder / "policy", shapes, ones, width=8, depth=1, chunk_size=CHUNK)
    (folder / "sft.yaml").write_text("{model: {path: policy}, algorithm: {name: sft}}")
    config = load_config(folder / "sft.yaml", [f"data.train={data_set}", *overrides])
    check_files(config)
    shutil.rmtree(folder / "rows", ignore_errors=True)
    (folder / "rows").mkdir()
    return login_kind(config).prepare(config, folder / "rows", None, 0, None).rows


def frames_of(rows, split):
    stored = Rows(rows, split)
    return [Frame.of(stored[index]) for index in range(len(stored))]


def assert_read_like_lerobot(folder, data_set):
    expected, rows = np.load(data_set.with_suffix(".npz")), prepare(folder, data_set)
    frames = frames_of(rows, "train")
    assert [f.episode for f in frames] == expected["episode_index"].tolist()
    assert [f.frame for f in frames] == expected["frame_index"].tolist()
    order = np.random.default_rng(0).permutation(len(frames))  # so that it seeks both ways
    with closing(Demonstrations(rows)) as demonstrations:
        read = demonstrations.read([frames[index] for index in order], CHUNK)
    for index, found in zip(order, read, strict=True):
        assert found.observation.keys() == {key for key in expected if "observation" in key}
        for key, values in found.observation.items():
            assert values.dtype == expected[key].dtype
            np.testing.assert_array_equal(values, np.atleast_1d(expected[key][index]), key)
        np.testing.assert_array_equal(found.actions, expected["action"][index])
        np.testing.assert_array_equal(found.is_padding, expected["action_is_pad"][index])
        assert found.instruction == expected["task"][index]
    assert len({pixels.tobytes() for pixels in expected[FRONT]}) == len(frames)


@pytest.mark.parametrize("name", ["av1", "h264", "images"])
def test_a_data_set_that_lerobot_wrote_reads_back_frame_for_frame(tmp_path, name):
    assert_read_like_lerobot(tmp_path, WRITTEN / name)


@pytest.mark.full
@needs_lerobot
def test_the_installed_lerobot_still_writes_what_we_read(tmp_path):
    lerobot("write", tmp_path)
    for name in ("av1", "h264", "images"):
        assert_read_like_lerobot(tmp_path, tmp_path / name)


def recorded():
    random, count = np.random.default_rng(0), 0
    for task, length in (("reach", 6), ("push", 2), ("reach", 9)):
        shades = 12 * np.arange(count, count := count + length, dtype=np.uint8)
        pixels = np.broadcast_to(shades[:, None, None, None], (length, 16, 32, 3))
        sizes = {STATE: 3, "observation.effort": 1, "action": 2}
        vectors = {key: random.normal(size=(length, n)).astype("f") for key, n in sizes.items()}
        yield RecordedEpisode(task, vectors | {FRONT: pixels})


def test_what_we_write_reads_back(tmp_path):
    statistics = write_data_set(tmp_path / "ours", recorded(), fps=80)
    rows, episodes = prepare(tmp_path, tmp_path / "ours"), list(recorded())
    frames = frames_of(rows, "train")
    assert len(frames) == 17
    for frame, found in zip(frames, Demonstrations(rows).read(frames, 1), strict=True):
        instruction, given = episodes[frame.episode]
        assert found.instruction == instruction
        np.testing.assert_array_equal(found.actions[0], given["action"][frame.frame])
        np.testing.assert_array_equal(found.observation[STATE], given[STATE][frame.frame])
        assert np.abs(found.observation[FRONT].astype(int) - given[FRONT][frame.frame]).max() < 5
    actions = np.concatenate([each.frames["action"] for each in episodes])
    assert statistics["action"]["std"] == pytest.approx(actions.std(0), rel=1e-5)


@pytest.mark.full
@needs_lerobot
def test_lerobot_reads_what_we_write(tmp_path):
    write_data_set(tmp_path / "ours", recorded(), fps=30)
    lerobot("read", tmp_path / "ours")
    assert_read_like_lerobot(tmp_path, tmp_path / "ours")


def episodes_of(rows):
    return [sorted(f.episode for f in frames_of(rows, split)) for split in ("train", "eval")]


def test_whole_episodes_are_held_out_by_a_share_or_by_their_task(tmp_path):
    data_set = WRITTEN / "images"
    for share in (0.01, 0.3, 0.5):
        train, held = episodes_of(prepare(tmp_path, data_set, f"data.eval_fraction={share}"))
        assert held and not set(train) & set(held) and len(train + held) == 15
    by_task = f"data.eval={{path: {data_set}, tasks: [{DRAWER}]}}"
    assert episodes_of(prepare(tmp_path, data_set, by_task)) == [[0] * 7 + [2] * 5, [1] * 3]
    with pytest.raises(BadInput, match="leaves nothing"):  # rather than part of its one episode
        prepare(tmp_path, data_set, f"data.train.tasks=[{DRAWER}]", "data.eval_fraction=0.3")
    with pytest.raises(BadInput, match=r"'pick up a cube'\. Did you mean 'pick up the cube'"):
        prepare(tmp_path, data_set, "data.train.tasks=[pick up a cube]")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({STATE: (4,)}, r"observation.state has the shape \[3\], and the policy's is \[4\]"),
        ({"action": (7,)}, r"action has the shape \[2\], and the policy's is \[7\]"),
        ({"observation.images.top": (8, 8, 3)}, f"reads observation.images.top, and .*{FRONT}"),
    ],
)
def test_a_data_set_that_does_not_suit_the_policy_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(BadInput, match=message):
        prepare(tmp_path, WRITTEN / "av1", shapes=LeRobotSet(WRITTEN / "av1").shapes | change)


@pytest.mark.parametrize("name", ["av1", "images"])
def test_features_go_by_the_policys_keys(tmp_path, name):
    top, wrist = "observation.images.top", "observation.images.wrist"
    shapes = {top: (32, 48, 3), STATE: (1,), "action": (2,)}
    names = f"data.train.args={{observations: {{{top}: {wrist}, {STATE}: observation.effort}}}}"
    rows = prepare(tmp_path, WRITTEN / name, names, shapes=shapes)
    (found,) = Demonstrations(rows).read(frames_of(rows, "train")[-1:], 1)
    expected = np.load(WRITTEN / f"{name}.npz")
    assert found.observation.keys() == {top, STATE}
    np.testing.assert_array_equal(found.observation[top], expected[wrist][-1])
    assert found.observation[STATE] == expected["observation.effort"][-1]


def test_a_camera_that_a_policy_can_do_without_is_named_in_a_warning(tmp_path):
    shapes = {FRONT: (8, 8, 3), "observation.images.top": (8, 8, 3), STATE: (3,), "action": (2,)}
    smolvla = make_policy(tmp_path / "smolvla", "smolvla", shapes)
    (warning,) = Summary.read(prepare(tmp_path, WRITTEN / "av1", f"model.path={smolvla}")).warnings
    assert warning.startswith("data.train lacks observation.images.top, ")


def test_a_data_set_on_the_hub_is_read_from_the_cache_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shapes, cached = LeRobotSet(WRITTEN / "av1").shapes, tmp_path / "datasets--lab--cubes"
    with pytest.raises(BadInput, match="'lab/cubes' is no folder, nor in the cache"):
        prepare(tmp_path, "lab/cubes", shapes=shapes)
    shutil.copytree(WRITTEN / "av1", cached / "snapshots" / (commit := "a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert len(frames_of(prepare(tmp_path, "lab/cubes", shapes=shapes), "train")) == 15


def edit_info(**values):
    def edit(folder):
        path = folder / "meta/info.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    return edit


def spoil_an_action(folder):
    table = pq.read_table(path := folder / "data/chunk-000/file-001.parquet")
    actions = pa.array([[0.0, 0.0], [0.0, float("nan")], *[[0.0, 0.0]] * 3])
    pq.write_table(table.drop_columns("action").append_column("action", actions), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_info(codebase_version="v2.1"), "format v2.1.*convert_dataset_v21_to_v30"),
        (edit_info(video_path="../{video_key}.mp4"), "outside its folder"),
        (lambda f: (f / "meta/info.json").write_text("{"), "cannot read .*info.json"),
        (lambda f: (f / "meta/info.json").unlink(), "no LeRobot data set"),
        (lambda f: (f / "meta/tasks.parquet").unlink(), "tasks.parquet: it does not exist"),
        (lambda f: (f / "data/chunk-000/file-001.parquet").unlink(), "episode 2 has 0 frames"),
        (lambda f: os.truncate(f / "data/chunk-000/file-000.parquet", 99), "file-000.parquet"),
        (spoil_an_action, "file-001.parquet: action is not finite in row 2"),
        (lambda f: (f / VIDEO).unlink(), f"{VIDEO}: No such file"),
        (lambda f: (f / VIDEO).write_text("version https://git-lfs"), f"read the video .*{VIDEO}"),
        (lambda f: shutil.copy(f / VIDEO.replace("0.mp4", "1.mp4"), f / VIDEO), "no frame at 0.3"),
    ],
)
def test_a_damaged_data_set_is_refused_by_its_file(tmp_path, damage, message):
    damage(shutil.copytree(WRITTEN / "av1", tmp_path / "data"))
    with pytest.raises(BadInput, match=message):
        prepare(tmp_path, tmp_path / "data", shapes=LeRobotSet(WRITTEN / "av1").shapes)

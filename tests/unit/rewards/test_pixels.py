"""Generated images and videos on their way to a reward."""

from contextlib import closing

import numpy as np
import pytest

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Reward
from slurmrl.data.store import Row
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.builtin import check_medium
from slurmrl.rewards.pool import RewardPool

ROW = Row("a cat", None, {"x": 7}, "set")
SOURCE = """
def corner(images, prompts, x):
    assert prompts == ["a cat"] * len(images) and {image.mode for image in images} == {"RGB"}
    return [image.getpixel((at, image.height - 1))[2] for image, at in zip(images, x)]

def motion(videos, **others):
    return [frames[-1].getpixel((0, 0))[0] - frames[0].getpixel((0, 0))[0] for frames in videos]

def brevity(completions, **others):
    return [-len(text) for text in completions]
"""


def test_each_function_gets_its_medium_and_no_other(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    functions = [f"{tmp_path}/mine.py:{name}" for name in ("corner", "motion", "brevity")]
    config = Config(rewards=[Reward(fn) for fn in [*functions, "exact"]])
    # Larger than a socket's buffer, and channels first in memory, as a decoder leaves them.
    noise = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 400, 500), np.uint8)
    videos = noise.transpose(0, 2, 3, 4, 1)
    with closing(RewardPool(config, 1)) as pool:
        of_images = pool.submit(Batch(ROW, pixels=videos[:, 0])).result()
        of_videos = pool.submit(Batch(ROW, pixels=videos)).result()
        of_text = pool.submit(Batch(ROW, ["abc"], [[1]])).result()
        made_up = pool.submit(Batch.made_up(ROW, 3, "images")).result()
    assert of_images.parts["corner"] == videos[:, 0, -1, 7, 2].tolist()
    corners = videos[:, :, 0, 0, 0].astype(int)
    assert of_videos.parts["motion"] == (corners[:, -1] - corners[:, 0]).tolist()
    assert of_text.parts["brevity"] == [-3] and len(set(made_up.parts["corner"])) == 3
    for scores, name, refusal in [
        (of_images, "exact", "it scores text, but the policy makes images"),
        (of_images, "brevity", "it takes `completions`, but the policy makes images"),
        (of_videos, "corner", "it takes `images`, but the policy makes videos: take `videos`"),
        (of_text, "corner", "it takes `images`, but the policy makes text"),
    ]:
        assert refusal in scores.failures.errors[name]


def test_a_builtin_of_another_medium_is_refused_before_any_call():
    with pytest.raises(BadInput, match=r"rewards\.0\.fn=math: it scores text, but .* makes videos"):
        check_medium(Config(rewards=[Reward("math")]), "videos")


def test_a_few_frames_are_spread_over_the_video():
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 12, 1, 1, 1).repeat(3, -1)
    frames = Batch(ROW, pixels=pixels).frames(0, 3)
    assert [frame.getpixel((0, 0))[0] for frame in frames] == [2, 6, 10]

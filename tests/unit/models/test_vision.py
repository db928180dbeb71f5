"""Images: from each form of a data set to the tokens, the sampler and the trainer."""

import io
import json
from dataclasses import replace
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import tiny_chat
from PIL import Image
from playing import Stage, in_turn
from servers import Server
from tiny_chat import noise

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Data, Model, Reward, Source
from slurmrl.data.preparation.prepare import check_first_rows, prepare
from slurmrl.data.store import Rows, prompt_text
from slurmrl.models.images import Picture, as_picture
from slurmrl.models.vision.tiles import Idefics3Preprocessor as Tiles
from slurmrl.rewards.row_check import RewardCheck
from slurmrl.trainers.text.batching import to_tree
from slurmrl.trainers.text.rows import TextRows

A, B, WIDE = as_picture(noise(0)), as_picture(noise(1)), as_picture(noise(2, (10, 40)))
ROWS = [
    {"prompt": "what", "image": A.url},
    {"prompt": "only text"},
    {"prompt": "<image> or <image>?", "images": [B.url, WIDE.url]},
]
CAMERA = """
import random
from PIL import Image
def noise(seed):
    return Image.frombytes("RGB", (24, 24), random.Random(seed).randbytes(24 * 24 * 3))
class Camera:
    def reset(self, row):
        return noise(5)
    def step(self, reply):
        return None if reply == "bye" else ["now", noise(random.random())]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return {
        name: tiny_chat.make_seeing_model(folder / name, name) for name in ("idefics3", "llava")
    }


def test_images_of_observations_are_stored_and_processed_once_per_group(tmp_path, models):
    settings = ["environment.fn=own.py:Camera"]
    with (
        Stage(tmp_path, models["idefics3"], ROWS[:1], *settings, code=CAMERA) as stage,
        patch.object(Tiles, "process", autospec=True, side_effect=Tiles.process) as spy,
    ):
        (group,) = stage.play(in_turn("more", "bye"))
    assert len(group.pictures) == len(set(group.pictures)) == 4  # two shared, and one each
    assert spy.call_count == 4 + 1  # and once for the tokens of that size
    assert stage.gap([group]) < 1e-4 > stage.gap([group], packs=False)
    policy, tiles = stage.policy(), []
    tower = policy.model.model.vision_model
    tower.register_forward_hook(lambda _, __, out: tiles.append(len(out.last_hidden_state)))
    policy([to_tree(group, group.samples, [0, 0])])
    assert tiles == [4 * 5]
    assert (
        stage.gap([replace(group, pictures=[*group.pictures[:2], *group.pictures[:1:-1]])]) > 0.01
    )


def prepared(folder, model, path, **data):
    config = Config(model=Model(str(model)), data=Data([Source(str(path))], **data))
    config = config.with_values({"rewards": [Reward("length")], "rollout.max_new_tokens": 4})
    if path.stem in ("sft", "dpo"):
        config = config.with_values({"algorithm.name": path.stem, "rewards": []})
    check_first_rows(config, RewardCheck)
    prepare(config, model, folder, RewardCheck)
    return Rows(folder, "train"), config


def write(path, *rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    return path


def user(*content):
    return [{"role": "user", "content": content[0] if len(content) == 1 else list(content)}]


TEXT = {"type": "text", "text": "what", "image_url": None}
FORMS = {
    "path": {"prompt": "what", "image": "a.png"},
    "bytes": {"prompt": "what", "Image": A.content},
    "datasets": {"prompt": user("what"), "images": [{"bytes": A.content, "path": "gone.png"}]},
    "verl": {"prompt": user("<image>what"), "images": [{"bytes": A.content}]},
    "trl": {"prompt": user({"type": "image", "text": None}, TEXT), "images": ["a.png"]},
    "twice": {"prompt": user({"type": "image", "image": "a.png"}, TEXT), "image": "a.png"},
    "cell": {"prompt": json.dumps(user({"type": "image", "image": "a.png"}, TEXT))},
    "openai": {
        "prompt": user({"type": "image_url", "image_url": {"url": A.url}, "text": None}, TEXT)
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_data_set_gives_the_same_row_and_stores_an_image_once(
    tmp_path, models, form
):
    (tmp_path / "a.png").write_bytes(A.content)
    path = write(tmp_path / "rows.parquet", FORMS[form], FORMS[form])
    rows, _ = prepared(tmp_path, models["llava"], path)
    assert prompt_text(rows[1].prompt) == f"user: [image {A.name}]what"
    assert rows.pictures(rows[1]) == [A] == [Picture((tmp_path / "images").read_bytes())]
    assert sum(each < 0 for each in rows[1].token_ids) == 16


def test_sft_learns_the_reply_to_an_image(tmp_path, models):
    turns = [*user("<image>what"), {"role": "assistant", "content": "fog"}]
    turns += [*user("and<image>"), {"role": "assistant", "content": "snow"}]
    path = write(tmp_path / "sft.parquet", {"messages": turns, "images": [A.content, B.content]})
    rows, config = prepared(tmp_path, models["idefics3"], path)
    (tree,) = TextRows(config, None, None).read([rows.with_pictures(0)])
    assert tiny_chat.make_tokenizer().decode(tree.completions[0].token_ids) == "fog</s>snow</s>"
    assert tree.pictures == [A, B]
    assert (tree.prompt_ids < 0).sum() == (tree.completions[0].branches[0].inputs < 0).sum() == 20


def test_a_judge_and_a_reward_model_read_the_text_beside_an_image(tmp_path, models, model, scorer):
    scoring = tiny.make_reward_model(tmp_path / "scoring", model)
    with Server(lambda _: (200, {"choices": [{"message": {"content": "Score: 5"}}]})) as server:
        judge = f"{{fn: judge, args: {{url: '{server.url}', model: m}}}}"
        rewards = f"rewards=[{judge}, {{fn: reward_model, args: {{path: {scoring}}}}}]"
        with Stage(tmp_path, models["llava"], ROWS[:1], rewards) as stage:
            sample = stage.play()[0].samples[0]
    assert f"[image {A.name}]what".encode() in server.requests[0].body
    of_text = scorer(Reward("reward_model", args={"path": str(scoring)}), prompt="what")
    (expected,) = of_text(sample.text).totals
    assert sample.rewards == pytest.approx({"judge": 0.5, "reward_model": expected}, abs=1e-5)


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"image": "gone.png"}, {}, "row 1: cannot read the image.*No such file"),
        ({"image": "."}, {}, "is no file. If column 'image' is not meant to be shown"),
        ({"image": "http://127.0.0.1:1/a.png"}, {}, "must be inline, and is never fetched"),
        ({"image": A.content[:200]}, {}, "row 1: an image is damaged"),
        ({"image": b"<svg/>"}, {}, "is none of PNG"),
        ({"image": 7}, {}, "this is no image: 7"),
        ({"prompt": "<image><image>", "image": A.content}, {}, "2 places for 1 images"),
        ({"prompt": "a <image> b"}, {}, "1 places for an image or a video, and there are 0"),
        ({"photo": "a.png"}, {"image_key": "foto"}, "no row has an image in 'foto'"),
        ({}, {"image_args": {"sise": 1}}, "the processor has no 'sise'. Did you mean 'size'"),
        ({"image": A.content}, {"max_prompt_tokens": 30, "overlong": "cut"}, "cannot be cut"),
    ],
    ids=range(11),
)
def test_a_bad_image_is_named(tmp_path, models, row, data, message):
    path = write(tmp_path / "rows.parquet", {"prompt": "what"} | row)
    with pytest.raises(BadInput, match=message):
        prepared(tmp_path, models["llava"], path, **data)


def test_a_containers_name_is_no_image(tmp_path, models):
    path = write(tmp_path / "rows.parquet", {"prompt": "fix it", "image": "swe/task.x86:latest"})
    assert prepared(tmp_path, models["llava"], path)[0][0].columns["image"] == "swe/task.x86:latest"


def test_a_model_that_cannot_see_refuses_images(tmp_path, model):
    with pytest.raises(BadInput, match="there is an image, and this run can show none"):
        prepared(tmp_path, model, write(tmp_path / "rows.parquet", FORMS["openai"]))


@pytest.mark.parametrize(
    ("form", "values", "expected"),
    [
        ("bytes", {}, True),
        (None, {}, False),
        (None, {"model.images": True}, True),
        (None, {"environment.tools": ["python"]}, True),
        (None, {"environment.tools": ["python"], "model.images": False}, False),
        ("bytes", {"model.images": False}, "this run can show none"),
        ("openai", {"model.images": False}, "this run can show none"),
    ],
)
def test_a_run_shows_images_if_any_can_come(tmp_path, models, form, values, expected):
    rows = write(tmp_path / "rows.parquet", FORMS.get(form, {"prompt": "what"}))
    config = Config(model=Model(str(folder := models["llava"])), data=Data([Source(str(rows))]))
    config = config.with_values(
        {"rewards": [Reward("length")], "rollout.max_new_tokens": 4} | values
    )
    if isinstance(expected, str):
        with pytest.raises(BadInput, match=expected):
            prepare(config, folder, tmp_path, RewardCheck)
    else:
        _, facts, config = prepare(config, folder, tmp_path, RewardCheck)
        assert config.model.images is expected and (facts.unloaded_parameters == 0) is expected


def test_an_image_is_opened_upright_on_white_and_in_eight_bits():
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(turned, "JPEG", exif=exif)
    assert Picture(turned.getvalue()).open().size == (2, 4)
    assert as_picture(Image.open(turned)).open().size == (2, 4)
    assert as_picture(Image.new("RGBA", (1, 1))).open().getpixel((0, 0)) == (255, 255, 255)
    assert as_picture(Image.new("I;16", (1, 1), 257 * 99)).open().getpixel((0, 0)) == (99, 99, 99)
    Image.new("I;16B", (1, 1), 257 * 99).save(tiff := io.BytesIO(), "TIFF")
    assert Picture(tiff.getvalue()).open().getpixel((0, 0)) == (99, 99, 99)

"""Each family that sees, in the sampler and the trainer, against transformers' own whole pass."""

import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from plain import value_and_gradient
from playing import CPU, Stage, in_turn
from published import WITH_TOWER, make_published
from published.seeing import own_inputs, own_logprobs, own_processor, scene
from transformers import AutoModelForImageTextToText

from slurmrl.config.schema import Data
from slurmrl.data.store import Rows
from slurmrl.models.families import VISION_FAMILIES
from slurmrl.models.images import as_picture, image_names
from slurmrl.models.vision import load_vision
from slurmrl.models.vision.video import as_video
from slurmrl.rollout.engines import transformers_engine
from slurmrl.rollout.engines.base import Request
from slurmrl.trainers.text.batching import to_tree
from slurmrl.trainers.text.networks import Frozen
from slurmrl.trainers.text.rows import TextRows

A, B, TALL = as_picture(scene(0)), as_picture(scene(1)), as_picture(scene(2, (150, 50)))
# So short that transformers, too, places Qwen2.5-VL's next text after it.
FRAMES = [as_picture(scene(seed, (150, 70))).url for seed in (3, 4, 5)]
ROWS = [
    {"prompt": "what", "image": A.url},
    {"prompt": "only text"},
    {"prompt": "<image><image>\nor <image>?", "images": [B.url, TALL.url, B.url]},
]
VIDEO = {"prompt": "is <video> like <image>?", "video": FRAMES, "image": A.url}
SEES_VIDEO = [name for name in WITH_TOWER if name != "gemma3"]
ONE_OF_A_KIND = ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
SHORT = ["rewards=[length]", "rollout.max_new_tokens=5"]
CAMERA = """
import random
from PIL import Image
class Camera:
    def reset(self, row):
        return None
    def step(self, reply):
        size = random.choice([(64, 96), (120, 60)])
        image = Image.frombytes("RGB", (2, 2), random.randbytes(12)).resize(size)
        return None if reply == "bye" else ["now", image]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")

    def model(name):
        if not (folder / name).exists():
            make_published(folder / name, name, "float32")
        return folder / name

    return model


def rows_for(family):
    return [*ROWS, VIDEO] if family in SEES_VIDEO else ROWS


def as_parts(messages):
    return [
        m | {"content": [{"type": "text", "text": c}] if isinstance(c := m["content"], str) else c}
        for m in messages
    ]


def inputs_of(processor, messages, pictures, **template):
    by_name = {picture.name: picture for picture in pictures}
    shown = [by_name[name] for name in image_names(messages)]
    return own_inputs(processor, as_parts(messages), shown, **template)


def turns_of(row):
    return [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt


def assert_same_gradient(policy, trees, model, expected):
    """Parameter by parameter, since the tower's share of the whole gradient is small."""
    ours, theirs = policy(trees), dict(model.named_parameters())
    assert ours.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    named = dict(policy.model.named_parameters())
    options = {"materialize_grads": True, "retain_graph": True}
    found = torch.autograd.grad(ours.sum(), [*named.values()], **options)
    wanted = torch.autograd.grad(expected.sum(), [theirs[name] for name in named], **options)
    for name, own, plain in zip(named, found, wanted, strict=True):
        assert (own - plain).norm() <= 2e-3 * plain.norm() + 1e-4, name
    tower = {id(p) for p in policy.family.tower(policy.model).parameters()}
    assert sum(g.norm() for p, g in zip(named.values(), found, strict=True) if id(p) in tower) > 1


@pytest.mark.parametrize("family", [*VISION_FAMILIES, "gemma4-experts"])
def test_sampler_and_trainer_agree_with_transformers_until_images_are_swapped(
    tmp_path, models, family
):
    draw = transformers_engine._draw
    with (
        Stage(tmp_path, models(family), rows_for(family), *SHORT) as stage,
        # transformers' whole pass would take a sampled token of images for the place of one.
        patch.object(transformers_engine, "_draw", lambda scores, seed: draw(scores[:200], seed)),
    ):
        groups = stage.play()
    assert [each.pictures for each in groups[:3]] == [[A], [], [B, TALL]]
    model = AutoModelForImageTextToText.from_pretrained(stage.model)
    processor, rows, parts = own_processor(stage.model), Rows(tmp_path / "data", "train"), []
    for index, group in enumerate(groups):
        inputs = inputs_of(
            processor, turns_of(rows[index]), group.pictures, add_generation_prompt=True
        )
        is_text = group.prompt_ids >= 0
        assert inputs["input_ids"][0, is_text].tolist() == group.prompt_ids[is_text].tolist()
        parts += [own_logprobs(model, inputs, sample.token_ids) for sample in group.samples]
    expected = torch.cat(parts)
    recorded = np.concatenate([each.logprobs for group in groups for each in group.samples])
    assert expected.tolist() == pytest.approx(recorded, abs=2e-4)
    trees = [to_tree(group, group.samples, [0, 0]) for group in groups]
    for packs in (True, False):
        policy = stage.policy(packs)
        assert policy.packs == packs
        assert_same_gradient(policy, trees, model, expected)
    assert stage.gap([replace(groups[0], pictures=[B])]) > 0.01

    # Greedy requests share a batch, which is padded on the left.
    def greedy(*chosen):
        for group in chosen:
            stage.engine.add(Request(0, group.prompt_ids.tolist(), [0], 0.0, 0, group.pictures))
        while not (finished := stage.engine.step()):
            pass
        return [logprob for _, (made,) in finished for logprob in made.logprobs]

    alone = [logprob for group in groups for logprob in greedy(group)]
    assert greedy(*groups) == pytest.approx(alone, abs=2e-4)


@pytest.mark.parametrize("family", ONE_OF_A_KIND)
def test_sft_and_dpo_learn_replies_with_images_between_them(tmp_path, models, family):
    def reply(first, picture, last):
        question = [{"type": "text", "text": "and"}, {"type": "image", "image": picture.url}]
        contents = ("assistant", first), ("user", question), ("assistant", last)
        return [{"role": role, "content": content} for role, content in contents]

    chosen, rejected = reply("fog", TALL, "snow"), reply("sun", B, "rain")
    model = AutoModelForImageTextToText.from_pretrained(models(family))
    processor = own_processor(models(family))
    for method, replies in (("sft", [chosen]), ("dpo", [chosen, rejected])):
        columns = ["completion"] if method == "sft" else ["chosen", "rejected"]
        row = ROWS[0] | dict(zip(columns, replies, strict=True))
        (folder := tmp_path / method).mkdir()
        stage = Stage(folder, models(family), [row], f"algorithm.name={method}", samples=False)
        stored = Rows(folder / "data", "train").with_pictures(0)
        (tree,) = TextRows(stage.config, None, None).read([stored])
        parts = []
        for turns, picture, sequence in zip(replies, [TALL, B], stored.sequences, strict=False):
            inputs = own_inputs(processor, [*stored.prompt, *turns], [A, picture])
            ids = inputs["input_ids"][0]
            scores = model(**inputs).logits[0].log_softmax(1)
            learnt = torch.cat([torch.arange(*span) for span in sequence["spans"]])
            parts.append(scores[learnt - 1, ids[learnt]])
        assert processor.tokenizer.decode(tree.completions[0].token_ids) == "fog</s>snow</s>"
        for packs in (True, False):
            assert_same_gradient(stage.policy(packs), [tree], model, torch.cat(parts))


@pytest.mark.parametrize("family", ONE_OF_A_KIND)
def test_episodes_go_on_after_images_of_their_own(tmp_path, models, family):
    row = rows_for(family)[-1]
    with Stage(
        tmp_path, models(family), [row], "environment.fn=own.py:Camera", code=CAMERA
    ) as stage:
        (group,) = stage.play(in_turn("more", "again", "bye"))
    assert len(group.pictures) == 2 + 2 * 2 and len(group.scored) == 2
    assert stage.gap([group]) < 2e-4 > stage.gap([group], packs=False)


@pytest.mark.parametrize(("family", "tower"), [("qwen3_vl", "visual"), ("gemma3", "vision_tower")])
def test_a_frozen_tower_sees_an_image_once_for_all_micro_batches_and_the_reference(
    tmp_path, models, family, tower
):
    with Stage(tmp_path, models(family), ROWS, *SHORT) as stage:
        trees = [to_tree(group, group.samples, [0, 0]) for group in stage.play()]
    pieces = [replace(tree, completions=[each]) for tree in trees for each in tree.completions]
    trained, policy = stage.policy(), stage.policy()
    for each in (trained, policy):
        each.model.get_submodule(f"model.{tower}").requires_grad_(each is trained)
    reference = Frozen(stage.config, stage.model, "float32", CPU)
    trained.embedder.share_with(reference.policy.embedder)
    assert reference.policy.embedder._kept is not trained.embedder._kept
    policy.embedder.share_with(reference.policy.embedder)
    names = [name for name, p in policy.model.named_parameters() if p.requires_grad]
    expected = value_and_gradient(trained(trees).sum(), map(trained.model.get_parameter, names))
    run_tower = type(policy.family).run_tower
    with patch.object(
        type(policy.family), "run_tower", autospec=True, side_effect=run_tower
    ) as spy:
        of_reference = sum(reference([piece]).sum() for piece in pieces)
        total = sum(policy([piece]).sum() for piece in pieces)
    assert [len(call.args[2]) for call in spy.call_args_list] == [1, 1, 2]  # the second is blank
    value, gradient = value_and_gradient(total, map(policy.model.get_parameter, names))
    assert value == pytest.approx(expected[0], abs=1e-3) == of_reference.item()
    assert (gradient - expected[1]).norm() < 1e-3 * expected[1].norm()


def test_qwen2_5_vl_places_a_video_by_its_seconds_and_the_text_after_all_of_it(tmp_path, models):
    vision = load_vision(models("qwen2_5_vl"), Data())
    frames = [scene(seed, (56, 56)) for seed in range(6)]
    video = vision.sample(as_video({"video": frames, "fps": 1.6}, tmp_path))
    ids = np.array(vision.expand([7, vision.mark_ids[1], 7], [video], {}))
    stage = Stage(tmp_path, models("qwen2_5_vl"), ROWS[:1], *SHORT, samples=False)
    positions = stage.policy().embedder.padded(ids[None], [[video]])["position_ids"][:, 0]
    # A pair of frames lasts 1.25 seconds, and a second has 4 positions.
    assert positions[0].tolist() == [0, *[1] * 4, *[6] * 4, *[11] * 4, 12]
    assert positions[1].tolist() == [0, *[1, 1, 2, 2] * 3, 12]
    assert positions[2].tolist() == [0, *[1, 2, 1, 2] * 3, 12]


LOGIN_NODE = """
import sys
from pathlib import Path
from slurmrl.models.files import hide_torch
hide_torch()
from PIL import Image
from slurmrl.config.schema import Data
from slurmrl.models.images import as_picture
from slurmrl.models.vision import load_vision
from slurmrl.models.vision.video import as_video
image = Image.new("RGB", (70, 90))
for folder in map(Path, sys.argv[1:]):
    vision, shown = load_vision(folder, Data()), [as_picture(image)]
    if len(vision.marks) > 1:
        shown.append(vision.sample(as_video([image] * 3, folder)))
    assert min(vision.expand(vision.mark_ids, shown, {})) < 0
"""


def test_the_login_node_needs_no_torch_for_any_of_them(models):
    subprocess.run([sys.executable, "-c", LOGIN_NODE, *map(models, VISION_FAMILIES)], check=True)


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
    ],
)
def test_the_published_templates_give_the_processors_tokens(tmp_path, models, family, template):
    shutil.copytree(models(family), model := tmp_path / "model")
    published = Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja"
    shutil.copy(published, model / "chat_template.jinja")
    Stage(tmp_path, model, rows_for(family), *SHORT, "data.system_prompt=look", samples=False)
    processor, rows = own_processor(model), Rows(tmp_path / "data", "train")
    for row in map(rows.with_pictures, range(len(rows_for(family)))):
        messages = [{"role": "system", "content": "look"}, *turns_of(row)]
        shown = [row.pictures[name] for name in image_names(messages)]
        theirs = own_inputs(processor, messages, shown, add_generation_prompt=True)["input_ids"][0]
        ours = np.array(row.token_ids)
        assert ours[ours >= 0].tolist() == theirs[ours >= 0].tolist()


def test_gemma_3_shows_the_crops_of_a_long_image(models):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}
    vision = load_vision(models("gemma3"), Data(image_args=crops))
    made = own_processor(models("gemma3"))(
        text="<start_of_image>", images=[TALL.open()], add_special_tokens=False, **crops
    )
    ids = vision.expand(vision.mark_ids, [TALL], {})
    assert vision.placeholders(ids) == made["input_ids"][0] and sum(i < 0 for i in ids) == 4 * 4
    assert np.array_equal(vision.pixels(TALL)["pixel_values"], made["pixel_values"])

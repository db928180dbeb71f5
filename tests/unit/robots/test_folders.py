"""A robot policy's folder: the forms in which users have it, and what is refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_robots import SHAPES, WRITTEN, make_openvla, make_policy, seeded
from tiny_robots.seeded import ACTION, FRONT, INSTRUCTIONS, SEEDS, STATE, WRIST

from slurmrl.api.kinds.robot_model import policy_to_freeze
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.data.robots.writing import RecordedEpisode, write_data_set
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.loading import load_robot_policy
from slurmrl.models.robots.openvla_import import convert_openvla
from slurmrl.models.robots.processors import Scaling


def actions_of(folder, rows=None):
    policy = load_robot_policy(read_policy(folder), Config())
    rows = rows or seeded.observations({FRONT: (28, 28), WRIST: (28, 28)})
    return policy.act(policy.inputs(rows, INSTRUCTIONS), SEEDS, [False] * 3).actions


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def test_a_pi05_under_openpis_names_acts_the_same(tmp_path):
    wanted = actions_of(folder := make_policy(tmp_path / "policy", "pi05"))
    tensors = {
        name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model."): each
        for name, each in load_file(folder / "model.safetensors").items()
    }
    for words in [name for name in tensors if "embed_tokens" in name]:
        tensors["paligemma_with_expert.paligemma.lm_head.weight"] = tensors.pop(words)
    save_file({n: each.clone() for n, each in tensors.items()}, folder / "model.safetensors")
    assert np.array_equal(actions_of(folder), wanted)


def test_sizes_that_are_left_from_the_base_model_yield_to_the_statistics(tmp_path):
    wanted = actions_of(folder := make_policy(tmp_path / "policy", "smolvla"))
    settings = json.loads((folder / "config.json").read_text())
    settings["input_features"][STATE]["shape"] = [6]
    settings["input_features"][WRIST]["shape"] = [48, 64, 3]
    (folder / "config.json").write_text(json.dumps(settings))
    assert read_policy(folder).cameras[WRIST] == (48, 64, 3)
    assert read_policy(folder).states == {STATE: 8} and np.array_equal(actions_of(folder), wanted)


def test_the_published_smolvla_has_450m_parameters_of_which_100m_train(tmp_path):
    """The file's header is real, and the rest of it a hole."""
    folder = make_policy(tmp_path / "policy", "smolvla")
    for file in (WRITTEN / "smolvla-450m").glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    header, end = {}, 0
    for name, shape in json.loads((folder / "tensors.json").read_text()).items():
        offsets = [end, end := end + 2 * int(np.prod(shape))]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    policy = read_policy(folder)
    weights, trained = policy.describe(), policy.trained_shapes(Config()).values()
    assert round((weights.parameters + weights.unloaded_parameters) / 1e6) == 450
    assert round(sum(map(np.prod, trained)) / 1e6) == 100 and policy.image_tokens == 64
    with torch.device("meta"):
        built = policy.build(Config()).state_dict()
    assert {n: [*t.shape] for n, t in built.items()} == {n: policy.shape(n) for n in policy.tensors}


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"smolvla"', '"act"', "type 'act'. slurmrl trains these: smolvla, pi05"),
        ("config.json", '"chunk_size": 4', '"chunk_size": 3', "n_action_steps is not within"),
        ("config.json", '"chunk_size"', '"chunk"', "KeyError: 'chunk_size'"),
        ("config.json", 'pi_aloha": false', 'pi_aloha": true', "it sets adapt_to_pi_aloha"),
        ("config.json", '"max_action_dim": 10', '"max_action_dim": 6', "wider than max_action_dim"),
        ("config.json", "{", "", "config.json cannot be read"),
        ("policy_preprocessor.json", "to_batch_", "crop_", "the step 'crop_processor'"),
        ("policy_preprocessor.json", '"IDENTITY"', '"MEAN_STD"', "normalises images"),
        ("policy_postprocessor.json", "_step_0_", "_step_9_", "step_9_.* cannot be read"),
    ],
)
def test_a_folder_that_would_act_otherwise_is_refused(tmp_path, file, old, new, message):
    edit(make_policy(tmp_path / "policy", "smolvla") / file, old, new)
    with pytest.raises(BadInput, match=message):
        read_policy(tmp_path / "policy")


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("small_flow", {"lora.rank": 2}, "has no backbone"),
        ("pi05", {"lora.rank": 2, "lora.targets": ["q_prj"]}, "Did you mean 'q_proj'"),
        ("pi05", {"trainer.freeze": ["gemma_exprt"]}, "Did you mean 'gemma_expert'"),
        ("openvla_oft", {"trainer.freeze": ["lm_head"]}, "nothing to train"),
    ],
)
def test_a_choice_of_weights_that_the_policy_lacks_is_refused(tmp_path, name, values, message):
    with pytest.raises(BadInput, match=message):
        read_policy(make_policy(tmp_path / "p", name)).check_trained(Config().with_values(values))


@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_a_base_model_takes_on_the_robot_of_its_data_and_cannot_play_before(tmp_path, name):
    """As in lerobot/smolvla_base, its statistics are under the names of other data sets."""
    base = make_policy(tmp_path / "base", name)
    for file in base.glob("policy_*.safetensors"):
        save_file({f"so100.buffer.{n}": t.clone() for n, t in load_file(file).items()}, file)
    before = {path: path.read_bytes() for path in base.iterdir() if path.is_file()}
    with pytest.raises(BadInput, match=r"no statistics for observation\.state and action"):
        policy_to_freeze(Config(), read_policy(base), tmp_path / "refused")
    ramp, camera = np.arange(101, dtype=np.float32)[:, None], "observation.images.mine"
    frames = {STATE: ramp.repeat(3, 1), ACTION: ramp.repeat(2, 1)}
    frames[camera] = np.zeros((101, 16, 16, 3), np.uint8)
    write_data_set(tmp_path / "data", [RecordedEpisode("go", frames)], 10)
    (tmp_path / "config.yaml").write_text("{model: {path: base}, data: {train: data}}")
    config = load_config(
        tmp_path / "config.yaml", ["algorithm.name=sft", "robot.denoising_steps=2"]
    )
    policy = policy_to_freeze(config, read_policy(base), tmp_path / "fitted")
    assert (policy.cameras, policy.states) == ({camera: (16, 16, 3)}, {STATE: 3})
    assert policy.settings[policy.steps_key] == 2 and not policy.lacks_statistics
    wanted = Scaling(50, ramp.std()) if name == "smolvla" else Scaling(1, 49, -1)
    np.testing.assert_allclose(policy.scalings[ACTION].restore(np.ones(2)), wanted.restore(1), 1e-5)
    rows = [{key: frames[key][step] for key in (STATE, camera)} for step in range(3)]
    assert actions_of(policy.path, rows).shape == (3, 4, 2)
    assert before == {path: path.read_bytes() for path in before}


def test_what_is_offered_must_fit_but_for_a_camera_of_a_flow(tmp_path):
    flow, tokens = (read_policy(make_policy(tmp_path / n, n)) for n in ("pi05", "openvla_oft"))
    one_camera = {key: SHAPES[key] for key in (STATE, ACTION)} | {WRIST: (96, 128, 3)}
    flow.check_shapes(one_camera)
    with pytest.raises(BadInput, match=f"the policy reads {FRONT}, and is given"):
        tokens.check_shapes(one_camera)
    with pytest.raises(BadInput, match=r"action has the shape \[4\], and the policy's is \[7\]"):
        flow.check_shapes(one_camera | {ACTION: (4,)})


def test_openvla_is_converted_with_liberos_gripper_and_a_crop(tmp_path):
    source, cameras = make_openvla(tmp_path / "source"), [FRONT, WRIST]
    with pytest.raises(BadInput, match="Convert it first"):
        read_policy(source)
    convert_openvla(source, tmp_path / "plain", cameras)
    convert_openvla(source, tmp_path / "flipped", cameras, flips_gripper=True)
    wanted = actions_of(tmp_path / "plain")
    wanted[..., -1] = 1 - 2 * wanted[..., -1]
    np.testing.assert_allclose(actions_of(tmp_path / "flipped"), wanted, atol=1e-6)
    convert_openvla(source, tmp_path / "cropped", cameras, crop_area=0.25)
    policy, seen = load_robot_policy(read_policy(tmp_path / "cropped"), Config()), []
    policy.vision_backbone.featurizer.register_forward_pre_hook(lambda _, both: seen.extend(both))
    ramp = torch.linspace(-1, 1, 28).expand(1, 3, 28, 28)
    policy._see(ramp)
    torch.testing.assert_close(seen[0], ramp / 2)
    with pytest.raises(BadInput, match=r"statistics must name one of .*: tiny"):
        convert_openvla(source, tmp_path / "other", cameras, statistics="bridge")
    (source / "action_head--10_checkpoint.pt").touch()
    with pytest.raises(BadInput, match="continuous actions"):
        convert_openvla(source, tmp_path / "other", cameras)

"""Each type of robot policy: against its own library, and as training needs it to behave."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from tiny_robots import TYPES, make_policy, results_of, seeded
from tiny_robots.comparing import (
    assert_as_in_lerobot,
    imitation_losses,
    in_lerobot,
    inputs_of,
    observations,
)
from tiny_robots.seeded import INSTRUCTIONS, SEEDS, WRIST

from slurmrl.config.schema import Config
from slurmrl.models.diffusion.flow import sde_step
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.loading import load_robot_policy

PADDED = ("smolvla", "pi05")
VLAS = (*PADDED, "openvla_oft")
EXPLORING, EVALUATING = [True] * 3, [False] * 3


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = cache(lambda name: make_policy(tmp_path_factory.mktemp(name) / "policy", name))

    def load(name, dtype=torch.float32, with_value=False, **values):
        config = Config().with_values({key.replace("__", "."): values[key] for key in values})
        return load_robot_policy(read_policy(folder(name)), config, dtype, with_value=with_value)

    return load


@pytest.mark.parametrize("name", PADDED)
def test_actions_and_losses_are_those_that_lerobot_recorded(load, name):
    """The cameras are renamed, oblong and one too few, and an instruction is too long."""
    assert_as_in_lerobot(load(name), results_of(name))


@pytest.mark.parametrize("config", [Config(), Config().evaluation], ids=["run", "eval"])
def test_action_tokens_are_those_that_openvla_oft_recorded(load, config):
    policy = load("openvla_oft", rollout=config.rollout)
    actions = policy.act(inputs_of(policy), SEEDS, EVALUATING).actions
    np.testing.assert_allclose(actions, results_of("openvla_oft")["actions"], atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smolvla", {"attention_mode": "self_attn", "num_vlm_layers": 0}),
        ("smolvla", {"self_attn_every_n_layers": -1, "resize_imgs_with_padding": [16, 16]}),
        (
            "pi05",
            {
                "use_relative_actions": True,
                "action_feature_names": [*"abcdef", "left_Gripper"],
                "normalization_mapping": {"STATE": "QUANTILE10", "ACTION": "MIN_MAX"},
            },
        ),
    ],
)
def test_other_settings_act_as_in_lerobot_itself(tmp_path, name, settings):
    in_lerobot("new", name, folder := tmp_path / "policy", json.dumps(settings))
    in_lerobot("act", folder, results := tmp_path / "results.json")
    policy = load_robot_policy(read_policy(folder), Config())
    assert_as_in_lerobot(policy, json.loads(results.read_text()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TYPES)
def test_the_ratio_is_1_before_an_update_and_not_after_it(load, name, dtype):
    worker = load(name, dtype, rollout__temperature=1.6)
    trainer = load(name, dtype, with_value=True, rollout__temperature=1.6)
    acted = worker.act(inputs_of(worker), SEEDS, EXPLORING)
    log_probs, values = trainer.score(inputs_of(trainer), acted.record)
    assert acted.actions.dtype == np.float32 and log_probs.dtype == values.dtype == torch.float32
    assert acted.actions.shape == log_probs.shape == (3, worker.folder.chunk, 7)
    np.testing.assert_allclose(log_probs.detach(), acted.log_probs, atol=1e-5)
    log_probs.sum().backward()
    torch.optim.Adam(trainer.parameters(), lr=2e-3, maximize=True).step()
    later = trainer.score(inputs_of(trainer), acted.record)[0]
    assert (later - log_probs).abs().max() > 0.01


@pytest.mark.parametrize("name", TYPES)
def test_a_decision_depends_on_its_seed_and_not_on_its_batch(load, name):
    policy = load(name)
    rows = observations(policy)
    if not policy.folder.needs_every_camera:
        del rows[1][WRIST]
    rows[2][WRIST] = rows[2][WRIST][:20]
    explores = [True, True, False]
    together = policy.act(policy.inputs(rows, INSTRUCTIONS), SEEDS, explores)
    for row in range(3):
        inputs = policy.inputs([rows[row]], [INSTRUCTIONS[row]])
        alone = policy.act(inputs, [SEEDS[row]], [explores[row]])
        np.testing.assert_allclose(alone.actions[0], together.actions[row], atol=1e-4)
        opposite = policy.act(inputs, [SEEDS[row]], [not explores[row]])
        assert not np.allclose(opposite.actions, alone.actions, atol=1e-3)


@pytest.mark.parametrize("name", PADDED)
def test_padded_dimensions_have_no_gradient(load, name):
    policy = load(name)
    record = policy.act(inputs_of(policy), SEEDS, EXPLORING).record
    for loss in (policy.score(inputs_of(policy), record)[0], imitation_losses(policy)):
        (gradient,) = torch.autograd.grad(loss.sum(), policy.model.action_out_proj.weight)
        assert gradient.any(dim=1).tolist() == [True] * 7 + [False] * 3


@pytest.mark.parametrize("name", ["small_flow", "openvla_oft"])
def test_steps_after_an_episodes_end_have_no_gradient(load, name):
    """These two pad no dimension."""
    policy, outputs = load(name), []
    is_padding = torch.tensor(seeded.demonstration(policy.folder.chunk)[1])
    head = policy.action_out if name == "small_flow" else policy.language_model.lm_head
    head.register_forward_hook(lambda _, __, output: outputs.append(output))
    (gradient,) = torch.autograd.grad(imitation_losses(policy).sum(), outputs)
    assert torch.equal(gradient.reshape(*is_padding.shape, -1).any(dim=2), ~is_padding)


def test_a_flow_explores_by_one_gaussian_step_of_any(load):
    policy = load("small_flow", robot__denoising_steps=5, robot__noise_level=0.8)
    inputs = policy.inputs(observations(policy)[:1] * 400, [""] * 400)
    acted = policy.act(inputs, range(400), [True] * 400)
    step, before, after = (torch.tensor(acted.record[key]) for key in ("step", "before", "after"))
    assert step.bincount().min() > 50 and step.max() == 4
    now, then = 1 - step / 5, 1 - (step + 1) / 5
    wanted = sde_step(before, policy._observe(inputs)[0](before, now).detach(), now, then, 0.8)
    normal = torch.distributions.Normal(wanted.mean, wanted.std[:, None, None])
    np.testing.assert_allclose(acted.log_probs, normal.log_prob(after), atol=1e-4)
    assert ((after - normal.mean) / normal.stddev).std() == pytest.approx(1, abs=0.03)


def test_tokens_are_drawn_at_the_temperature_and_imitation_finds_their_bins(load):
    policy = load("openvla_oft", rollout__temperature=1.6)
    inputs = inputs_of(policy)
    logits = torch.full((3, 8, 7, 256), -torch.inf)
    logits[..., 10], logits[..., 200] = 0, 1.6 * np.log(3)
    policy._logits = lambda inputs: (logits, None)
    acts = [policy.act(inputs, range(seed, seed + 3), EXPLORING) for seed in range(0, 60, 3)]
    assert np.mean([each.record["tokens"] == 200 for each in acts]) == pytest.approx(0.75, abs=0.03)
    losses = policy.imitation_loss(inputs, acts[0].actions, np.zeros((3, 8), bool), SEEDS)
    chosen = logits.log_softmax(3).gather(3, torch.tensor(acts[0].record["tokens"])[..., None])
    torch.testing.assert_close(losses, -chosen.mean((1, 2, 3)))


@pytest.mark.parametrize("values", [{}, {"lora__rank": 2}, {"robot__train_backbone": True}])
@pytest.mark.parametrize("name", VLAS)
def test_all_that_trains_gets_a_gradient_and_a_frozen_backbone_keeps_nothing(load, name, values):
    """ZeRO waits for the gradient of each parameter that wants one."""
    policy, kept = load(name, **values), []
    for module_name, module in policy.named_modules():
        if module_name.startswith(policy.folder.backbone) and isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: kept.append(output.requires_grad))
    imitation_losses(policy).sum().backward()
    trained = {n: p for n, p in policy.named_parameters() if p.requires_grad}
    assert [name for name, parameter in trained.items() if parameter.grad is None] == []
    assert kept and any(kept) == bool(values)
    of_backbone = [name for name in trained if name.startswith(policy.folder.backbone)]
    assert bool(of_backbone) == bool(values)
    assert all((".lora_" in name) == ("lora__rank" in values) for name in of_backbone)
    assert len(trained) > len(of_backbone)


@pytest.mark.parametrize("name", PADDED)
def test_the_prefix_is_read_once_for_all_denoising_steps(load, name):
    policy, calls = load(name, robot__denoising_steps=6), []
    for block in (blocks := policy.blocks()):
        block.register_forward_pre_hook(lambda block, _: calls.append(block))
    policy.act(inputs_of(policy), SEEDS, EXPLORING)
    experts = policy.folder.expert.layers
    assert [*map(calls.count, blocks)] == [1] * (len(blocks) - experts) + [6] * experts


@pytest.mark.parametrize("name", TYPES)
def test_the_value_is_of_the_observation_alone_and_teaches_the_policy_nothing(load, name):
    policy = load(name, with_value=True, robot__train_backbone=True)
    torch.nn.init.normal_(policy.critic[-1].weight)
    inputs = inputs_of(policy)
    records = (policy.act(inputs, seeds, EXPLORING).record for seeds in (SEEDS, [1, 2, 3]))
    first, second = (policy.score(inputs, record)[1] for record in records)
    assert torch.equal(first, second) and len(first.unique()) == 3
    first.sum().backward()
    taught = {n.partition(".")[0] for n, p in policy.named_parameters() if p.grad is not None}
    assert taught == {"critic"}


@pytest.mark.parametrize("name", TYPES)
def test_no_tensor_is_left_on_the_host_of_another_device(load, name):
    """torch's meta device refuses the host's tensors, as a GPU does, and any look at a value."""
    policy = load(name, torch.bfloat16, with_value=True)
    record = policy.act(inputs_of(policy), SEEDS, EXPLORING).record
    inputs = inputs_of(policy.to("meta"))
    generators = [np.random.default_rng(seed) for seed in SEEDS]
    actions = policy._sample(inputs, generators, np.array(EXPLORING))[0]
    results = actions, *policy.score(inputs, record), imitation_losses(policy)
    assert all(each.is_meta and each.dtype == torch.float32 for each in results)

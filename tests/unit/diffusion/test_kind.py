"""A diffusers folder on the login node: its config, its rows and its plan."""

import json

import pytest
from tiny_diffusion import make_pipeline

from slurmrl.api.kinds import login_kind
from slurmrl.api.login_node.checks import check_files
from slurmrl.api.login_node.site import check_engine
from slurmrl.cluster.needs import job_needs
from slurmrl.cluster.plan.memory import Hardware
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.config.presets import other_preset
from slurmrl.protocol.run.memory import Shortage


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("painter")
    make_pipeline(folder / "model")
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "say"}))
    (folder / "rewards.py").touch()
    (folder / "config.yaml").write_text(
        "{model: {path: model}, data: {train: rows.jsonl}, rewards: [{fn: 'rewards.py:red'}],"
        " algorithm: {name: flow_grpo}, diffusion: {height: 8, width: 8},"
        " cluster: {backend: local}}"
    )
    return lambda *overrides: load_config(folder / "config.yaml", overrides)


def prepare(config, folder):
    check_files(config)
    return login_kind(config).prepare(config, folder, None, 0, None)


def test_the_preset_follows_its_variants_and_a_saved_config_keeps_the_kind(load, tmp_path):
    plain, fast = load(), load("diffusion.window=3", "diffusion.noise=cps", "lora.rank=32")
    assert (plain.diffusion.clip, plain.diffusion.noise_level, plain.trainer.lr) == (
        1e-4,
        0.7,
        1e-5,
    )
    assert (fast.diffusion.clip, fast.diffusion.noise_level, fast.trainer.lr) == (1e-5, 0.8, 3e-4)
    (tmp_path / "saved.yaml").write_text(dump_config(fast))
    assert load_saved(tmp_path / "saved.yaml", ["model.path=/gone"]).model.kind == "diffusion"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.name=grpo", "must be one of sft, flow_grpo"),
        ("rollout.temperature=0.5", "rollout.temperature does nothing here"),
        ("critic.gamma=0.5", "critic.gamma does nothing here"),
        ("diffusion.window=11", "must not exceed diffusion.steps"),
        ("rewards=[{fn: math}]", "the policy makes images"),
        ("diffusion.height=9", "multiples of 4"),
        ("model.path=/gone", "there is no folder /gone"),
        ("lora={rank: 2, targets: [q_proj]}", "'q_proj' is no linear module"),
        ("algorithm.name=ddrl", "line 1: ddrl of a diffusion model needs one image"),
        ("algorithm={name: ddrl, kl: 0.1}", "ddrl has no reference model"),
        ("diffusion.lag=0.9", "diffusion.lag does nothing in flow_grpo. It is for nft."),
        ("algorithm.name=sft", "line 1: sft of a diffusion model needs one image"),
    ],
)
def test_a_slip_is_refused_by_name(load, tmp_path, override, message):
    with pytest.raises(BadInput, match=message):
        prepare(load(override), tmp_path)


def test_a_language_model_has_no_diffusion_keys(load, model):
    with pytest.raises(BadInput, match=r"diffusion\.height does nothing here"):
        load(f"model.path={model}", "algorithm.name=grpo")


def test_the_plan_counts_stored_latents_and_grows_leaner_after_a_shortage(load, tmp_path):
    prepared = prepare(load(), tmp_path)

    def needs(*overrides):
        config = load("cluster.gpus_per_node=4", *overrides)
        return job_needs(config, prepared.facts, make_plan(config), prepared.model)

    saved = needs().disk_bytes(0)[1] - needs("diffusion.window=3").disk_bytes(0)[1]
    assert saved == 48 * 24 * 7 * (4 * 4 * 4) * 4
    first = needs().judge(gpu := Hardware(80 << 30)).plan
    shortage = Shortage("trainer", "node0", 1, first.trainer.gpu_bytes, first.peak("trainer"), "")
    assert not first.trainer.activation_checkpointing
    assert needs().judge(gpu, [shortage]).plan.trainer.gpu_bytes < first.trainer.gpu_bytes
    assert "does not fit" in needs().judge(Hardware(1 << 30)).refusal
    assert needs().report(gpu, needs().judge(gpu))["memory"]["rollout"]["parts"]["encoders"] > 0


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("flow_grpo", [0.04, "batch", 24, 10, 4.5, 1, False]),
        ("nft", [1e-4, "batch", 24, 10, 1, 1, False]),
        ("ddrl", [0, "group", 8, 20, 1, 2, True]),
    ],
)
def test_a_preset_has_the_published_values_also_in_a_fork(load, tmp_path, name, published):
    keys = ["algorithm.kl", "algorithm.scale", "rollout.group_size"]
    keys += [f"diffusion.{key}" for key in ("steps", "guidance", "train_every", "rewards_apart")]
    (tmp_path / "saved.yaml").write_text(dump_config(parent := load("algorithm.name=ddrl")))
    method = [f"algorithm.name={name}"]
    forked = load_saved(tmp_path / "saved.yaml", [*other_preset(parent, method), *method])
    for config in (load(*method), forked):
        assert [config.value(key) for key in keys] == published


def test_the_plan_counts_each_average_where_the_optimizer_is(load, tmp_path):
    prepared = prepare(load(), tmp_path)
    average = 4 * prepared.facts.parameters

    def needs(*overrides):
        config = load("cluster.gpus_per_node=4", "algorithm.name=nft", *overrides)
        return job_needs(config, prepared.facts, make_plan(config), prepared.model)

    def rank(*overrides):
        return needs(*overrides).judge(Hardware(80 << 30)).plan.trainer

    ema, offloaded = "diffusion.ema=0.9", "trainer.offload_optimizer=true"
    assert "averages" not in rank("algorithm.name=flow_grpo").parts | rank(offloaded).parts
    assert [rank().parts["averages"], rank(ema).parts["averages"]] == [average // 4, average // 2]
    assert rank(offloaded, ema).host_bytes - rank(offloaded).host_bytes == average // 4
    assert needs(ema).disk_bytes(0)[0] - needs().disk_bytes(0)[0] == 2 * average  # two checkpoints


def test_sft_is_refused_without_diffusers_though_it_has_no_workers(load, monkeypatch):
    monkeypatch.setattr("slurmrl.rollout.engines.table.find_spec", lambda _: None)
    config = load("algorithm.name=sft", "rewards=[]")
    with pytest.raises(BadInput, match=r"pip install '\.\[diffusion\]'"):
        check_engine(config, make_plan(config))

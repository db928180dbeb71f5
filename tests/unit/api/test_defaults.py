"""Defaults that follow from the method, the model and the machine, and what submission tries."""

import json
import os
import shutil
import subprocess

import pytest
import tiny
from harness import SUPPORT

from slurmrl.api.kinds import login_kind
from slurmrl.api.login_node import jobs, preparation, site
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved

THINKS = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture
def settled(tmp_path, model):
    """Makes a config as submission would, for a model with the given context and template."""
    shutil.copytree(model, tmp_path / "model")
    base = {"model": {"path": "model"}, "data": {"train": "rows.jsonl"}, "rewards": ["exact"]}
    (tmp_path / "own.yaml").write_text(json.dumps(base))

    def make(*overrides, context=8192, template=tiny.TEMPLATE, prompt="a", path="own.yaml"):
        settings = json.loads((model / "config.json").read_text())
        settings["max_position_embeddings"] = context
        (tmp_path / "model/config.json").write_text(json.dumps(settings))
        (tmp_path / "model/chat_template.jinja").write_text(template)
        row = {"prompt": prompt, "answer": "b", "completion": "b"}
        (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 100)
        config = load_config(tmp_path / path, overrides)
        (data := tmp_path / "data").mkdir(exist_ok=True)
        _, config, _, facts, *_ = login_kind(config).prepare(
            config, data, None, preparation.Trial.NONE, None
        )
        config = jobs.count_steps(config, facts)
        (tmp_path / "saved.yaml").write_text(dump_config(config))
        return config

    return make


@pytest.mark.parametrize(
    ("overrides", "details", "expected"),
    [
        ([], {"context": 40960, "template": THINKS}, 20480),
        ([], {"context": 262144, "template": tiny.TEMPLATE + "<think>"}, 32768),
        (["data.chat_template_args={enable_thinking: false}"], {"template": THINKS}, 1024),
        ([], {"context": 32768}, 4096),
        ([], {"context": 128}, 64),
        ([], {"prompt": "a" * (8192 - 300 - len("^user:$assistant:"))}, 300),
        (["rewards=[{fn: length, args: {free: 600}}]"], {}, 1024),
        (["rollout.max_new_tokens=256"], {"template": THINKS}, 256),
        (["environment.tools=[python]"], {"context": 131072, "template": THINKS}, 16384),
        (["environment={tools: [python], max_tokens: 512}"], {"template": THINKS}, 256),
    ],
)
def test_the_longest_completion_comes_from_the_model(settled, overrides, details, expected):
    assert settled(*overrides, **details).rollout.max_new_tokens == expected


def test_each_method_has_its_own_length_and_rate(settled, tmp_path):
    trainer = settled("algorithm.name=sft").trainer
    assert (trainer.steps, trainer.lr) == (7, 1e-5)  # twice through 100 rows, by 32
    assert settled("algorithm.name=sft", "trainer.steps=3").trainer.steps == 3
    trainer = settled("lora.rank=8").trainer
    assert (trainer.steps, trainer.lr) == (100, 1e-5)
    assert settled("lora.rank=8", "trainer.lr=1e-6").trainer.lr == 1e-6
    trainer = load_config(tmp_path / "own.yaml", ["algorithm.name=dpo"]).trainer
    assert (trainer.epochs, trainer.lr) == (1, 5e-7)


def test_a_new_run_from_a_saved_config_derives_anew_what_the_user_never_chose(settled, tmp_path):
    settled("algorithm.clip_low=0.2", "algorithm.name=sapo", "algorithm.scale=none")
    config = settled("algorithm.name=gspo", "lora.rank=8", template=THINKS, path="saved.yaml")
    algorithm = config.algorithm
    assert (algorithm.loss, algorithm.clip_high) == ("gspo", 4e-4)
    assert (algorithm.clip_low, algorithm.scale) == (0.2, "none")
    assert (config.trainer.lr, config.rollout.max_new_tokens) == (1e-5, 4096)
    saved = tmp_path / "saved.yaml"
    assert load_saved(saved) == config

    edited = saved.read_text().replace("name: gspo", "name: dapo")
    saved.write_text(edited.replace("\n  lr: 1.0e-05", "\n  lr: 3e-6"))
    config = load_config(saved)
    assert (config.algorithm.loss, config.algorithm.replace_flat) == ("ppo", True)
    assert config.trainer.lr == 3e-6


def test_so_does_one_from_a_config_that_has_no_record_of_that(tmp_path):
    shutil.unpack_archive(SUPPORT / "releases/format-1.tar.xz", tmp_path, filter="data")
    algorithm = load_config(tmp_path / "run/config.yaml", ["algorithm.name=dapo"]).algorithm
    assert (algorithm.clip_high, algorithm.replace_flat) == (0.28, True)


@pytest.mark.parametrize("asks", ["partition=gpu", "gpu_type=h100", "gpus_per_node=8"])
def test_a_job_for_a_cluster_never_falls_back_to_a_login_nodes_cpus(project, monkeypatch, asks):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    overrides = ["cluster={backend: auto, gpus_per_node: null}", f"cluster.{asks}"]
    config = load_config(project.folder / "config.yaml", overrides)
    config, plan = site.settle(config)
    assert plan.gpus_per_node > 0
    with pytest.raises(BadInput, match=r"no sbatch here.*cluster\.backend=local"):
        site.check_job(config, plan)
    for local in (overrides[:1], [*overrides, "cluster.gpus_per_node=0"]):
        config, _ = site.settle(load_config(project.folder / "config.yaml", local))
        assert config.cluster.backend == "local"


@pytest.mark.parametrize(
    ("body", "message"), [("columns['level']", "KeyError: 'level'"), ("[lenn(c)]", "NameError")]
)
def test_submission_tries_the_rewards(project, body, message):
    (project.folder / "rewards.py").write_text(f"def vowels(**columns):\n    return {body}\n")
    assert message in project.call("config.yaml", expect=2).stderr
    assert not project.run.root.exists()


def test_submission_refuses_a_run_that_is_sure_to_fill_the_disk(project, require):
    (disk := project.folder / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    require(subprocess.run(mount, capture_output=True).returncode and "needs to mount a tmpfs")
    try:
        error = project.call("config.yaml", "run_dir=disk/run", expect=2).stderr
        assert "the run needs at least" in error and os.listdir(disk) == []
    finally:
        subprocess.run(["umount", disk], check=True)

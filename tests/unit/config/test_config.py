import re
import subprocess
import sys
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.config.durations import format_duration, parse_duration
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.config.schema import LaterJob, changeable_keys, may_change

BASE = "model: {path: org/name}\ndata: {train: train.jsonl}\nrewards: [{fn: math}]\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "my.yaml"

    def load(text="", *overrides, base=BASE, encoding="utf-8"):
        path.write_bytes((base + text).encode(encoding))
        return load_config(path, overrides)

    load.folder = path.parent
    return load


@pytest.mark.parametrize(
    ("typed", "limit"),
    [
        ("30", "00:30:00"),
        ("45:00", "00:45:00"),
        ("4:00:00", "04:00:00"),
        ("2-0", "2-00:00:00"),
        ("1-2:30", "1-02:30:00"),
        ("1-12:00:00", "1-12:00:00"),
        ("010", "00:10:00"),
        ("90m", "01:30:00"),
        ("4h", "04:00:00"),
        ("1.5h", "01:30:00"),
        ("1d2h30m", "1-02:30:00"),
    ],
)
def test_a_time_means_what_was_typed(load, typed, limit):
    for config in (
        load(f"cluster:\n  time: {typed}"),
        load(f"cluster: {{time: '{typed}'}}"),
        load("", f"cluster.time={typed}"),
        load("", f'cluster.time="{typed}"'),
    ):
        assert format_duration(parse_duration(config.cluster.time)) == limit


def test_scalars_take_the_schemas_type_not_yamls(load):
    config = load("name: no\ntrainer: {lr: 1e-5, steps: 010}\ncluster: {env: {A: 007, B: on}}")
    assert (config.name, config.trainer.lr, config.trainer.steps) == ("no", 1e-5, 10)
    assert config.cluster.env == {"A": "007", "B": "on"}


def test_paths_are_relative_to_where_they_were_written(load):
    config = load("run_dir: out/${name}", "data.eval=e.jsonl", "rewards=[math, 'r.py:f']")
    assert config.data.train[0].path == str(load.folder / "train.jsonl")
    assert config.run_dir == str(load.folder / "out/my")
    assert config.data.eval[0].path == str(Path.cwd() / "e.jsonl")
    assert [reward.fn for reward in config.rewards] == ["math", f"{Path.cwd()}/r.py:f"]
    assert config.model.path == "org/name"


def test_overrides_reach_into_lists_and_sections(load):
    config = load("", "rewards.0.weight=2", "trainer={steps: 3}", "cluster.cpus_per_gpu=null")
    assert (config.rewards[0].weight, config.trainer.steps) == (2.0, 3)
    assert config.cluster.cpus_per_gpu is None


def test_overrides_reach_into_untyped_values(load):
    base = BASE.replace("math", "math, args: {size: {edge: 512, kept: 1}, rows: [a, {b: 1}]}")
    changes = ["size.edge=16", "rows.0=007x", "rows[1].b=true", "new.deep.er=[1]"]
    config = load("", *(f"rewards.0.args.{each}" for each in changes), base=base)
    assert config.rewards[0].args == {
        "size": {"edge": 16, "kept": 1},
        "rows": ["007x", {"b": True}],
        "new": {"deep": {"er": [1]}},
    }
    for change, message in [
        ("size.edge.x=1", "size.edge has no keys"),
        ("rows.2=1", "rows has 2 entries"),
        ("a." * 999 + "a=1", "levels deep"),
    ]:
        with pytest.raises(BadInput, match=message):
            load("", f"rewards.0.args.{change}", base=base)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load("name: é\r\n", base=BASE.replace("\n", "\r\n"), encoding=encoding).name == "é"


@given(st.text(st.sampled_from("a $\\{}'\"#,=:%é\n~"), max_size=8))
def test_any_text_survives_freezing(load, text):
    config = load().with_values({"cluster.env.TEXT": text})
    assert load(dump_config(config), base="") == config
    assert load_saved(load.folder / "my.yaml") == config


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("trainer: {stpes: 1}", None, "unknown key 'trainer.stpes'. Did you mean 'steps'?"),
        ("trainr: {}", None, "Did you mean 'trainer'?"),
        ("", "trainer.group_size=2", "Did you mean 'rollout.group_size'?"),
        ("", "lr=1", "Did you mean 'trainer.lr'?"),
        ("trainer.lr: 1", None, "nest it: trainer: {lr: ...}"),
        ("", "rewards.0.wieght=1", "Did you mean 'weight'?"),
        ("", "rewards.3.fn=math", "rewards has 1 entries"),
        ("", "seed.x=1", "seed has no keys"),
        ("", "trainer.steps", "write key=value"),
        ("", "trainer.steps=many", "trainer.steps must be a whole number, not 'many'"),
        ("", "trainer.steps=1.5", "trainer.steps must be a whole number"),
        ("", "trainer.steps=", "trainer.steps must be a whole number, not empty"),
        ("trainer: {steps: [1]}", None, "trainer.steps must be a whole number"),
        ("trainer: 3", None, "trainer takes keys"),
        ("", "trainer.steps=true", "trainer.steps must be a whole number, not 'true'"),
        ("", "trainer.steps=${name}", "trainer.steps must be a whole number, not 'my'"),
        ("", "trainer.compile=maybe", "trainer.compile must be true or false"),
        ("", "trainer.lr=nan", "trainer.lr must be a finite number"),
        ("", "rewards.0.on_failure=inf", "rewards.0.on_failure must be a finite number"),
        ("", "trainer.lr=-1", "trainer.lr must be at least 0, not -1"),
        ("", "trainer.lr_scales={a.b: -1}", "trainer.lr_scales.a.b must be at least 0"),
        ("", "tracking.profile_steps=[1, 0]", "tracking.profile_steps.1 must be at least 1"),
        ("", "lora.rank=600", "lora.rank must be from 1 to 512, not 600. vLLM serves"),
        ("", "data.eval_fraction=1", "data.eval_fraction must be at least 0 and below 1"),
        ("", "rewards=math", "rewards must be a list"),
        ("", "trainer.steps=0", "trainer.steps must be from 1 to"),
        ("", "rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("", "trainer.zero_stage=0", "trainer.zero_stage must be from 1 to 3"),
        ("", "cluster.placement=both", "must be one of separate, colocate, shared"),
        ("", "rewards.0.fn=maths", "Did you mean 'math'?"),
        ("", "rewards=[]", "rewards is required"),
        ("", "cluster.time=soon", "cluster.time: cannot read 'soon'"),
        ("", "cluster.env.A=${HOME}", "Write ${oc.env:NAME}"),
        ("", "cluster.env.A=${oops", "cluster.env.A: cannot read"),
        ("", "cluster.env.A;rm=1", "cannot be an environment variable"),
        ("", "cluster.sbatch.--qos=low", "a long option of sbatch, without its --"),
        ("", "cluster.sbatch.nodes=9", "would break the plan"),
        ("", "tracking.uri=https://me:pw@host", "holds credentials"),
        ("", "tracking.uri=sqlite:///a.db", "address of an MLflow server"),
        ("", "name=a\n#SBATCH --x", "name must be one line"),
        ("seed: 1\nseed: 2", None, "line 5: 'seed' is given twice"),
        ("seed: [1\nname: x", None, "line 5: not valid YAML"),
    ],
)
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(text, *filter(None, [override]))


def test_a_required_key_is_named(load):
    with pytest.raises(BadInput, match=r"model\.path is required"):
        load(base="data: {train: t}\nrewards: [math]")


@pytest.mark.parametrize(("text", "steps"), [("[3, 50]", [3, 50]), ("7", [7]), ("null", [])])
def test_profile_steps_are_a_list_or_one_number(load, tmp_path, text, steps):
    config = load("", f"tracking.profile_steps={text}")
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "again.yaml").tracking.profile_steps == steps
    with pytest.raises(BadInput, match=r"profile_steps\.1 must be a whole number"):
        load("", "tracking.profile_steps=[1, x]")


def test_arguments_have_the_types_that_they_look_like_and_survive_freezing(load, tmp_path):
    typed = "{a: 1e-5, b: '1e-5', c: 007, d: true, e: no, f: [1, x], g: {h: null}, i: 4:00}"
    config = load("", f"rewards.0.args={typed}", "rewards.0.args.j=-2", "rewards.0.args.k='2'")
    expected = {"a": 1e-5, "b": "1e-5", "c": "007", "d": True, "e": "no", "f": [1, "x"]}
    assert config.rewards[0].args == expected | {"g": {"h": None}, "i": "4:00", "j": -2, "k": "2"}
    (tmp_path / "frozen.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "frozen.yaml") == config


def test_a_reference_has_the_type_of_the_key_that_it_names(load):
    text = "trainer: {lr: 1e-5, steps: 010}\nname: lr-${trainer.lr}\nseed: ${trainer.steps}"
    config = load(text, "rewards.0.args.n=${trainer.steps}", "cluster.env.N=${rollout.group_size}")
    assert (config.name, config.seed) == ("lr-1e-05", 10)
    assert (config.rewards[0].args, config.cluster.env) == ({"n": 10}, {"N": "8"})


@pytest.mark.parametrize("placeholder", ["0", "???"])
def test_an_override_replaces_a_placeholder(load, placeholder):
    assert load(f"trainer:\n  steps: {placeholder}", "trainer.steps=3").trainer.steps == 3


def test_a_loaded_config_only_changes_into_a_copy(load):
    config = load()
    with pytest.raises(FrozenInstanceError):
        config.trainer.steps = 1
    before = dump_config(config)
    changed = config.with_values({"rewards.0.args.a": 1}).with_derived({"trainer.nodes": 2})
    assert (changed.rewards[0].args, changed.trainer.nodes) == ({"a": 1}, 2)
    assert changed.derived == config.derived | {"trainer.nodes": 2}
    assert dump_config(config) == before


def test_reading_a_saved_config_imports_no_slow_library(load, tmp_path):
    (saved := tmp_path / "saved.yaml").write_text(dump_config(load()))
    script = "import pathlib, sys; from slurmrl.config.load import load_saved\n"
    script += "load_saved(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, saved], text=True).split()
    assert "yaml" in imported and not {"pydantic", "omegaconf"} & set(imported)


@pytest.mark.parametrize(
    ("key", "jobs"),
    [
        ("model.path", ""),
        ("data.train.0.path", "RESUME"),
        ("data.system_prompt", "EVAL"),
        ("data.eval.0.args.sheet", "RESUME EVAL"),
        ("trainer.freeze", ""),
        ("trainer.lr_scales.a.b", "RESUME"),
        ("distill.teachers.1.path", ""),
        ("distill.teachers.1.weight", "RESUME"),
        ("rewards.2.args.deep.er", "RESUME EVAL"),
        ("rollout.temperature", "RESUME EVAL"),
        ("rollout.workers_per_gpu", "RESUME SCALE"),
        ("cluster.container.image", "RESUME SCALE EVAL EXPORT"),
    ],
)
def test_a_key_declares_the_jobs_that_may_change_it(key, jobs):
    assert [job.name for job in LaterJob if may_change(job, key)] == jobs.split()


def test_a_refusal_can_list_what_a_job_may_change():
    assert list(changeable_keys(LaterJob.EXPORT)) == ["name", "cluster.*"]

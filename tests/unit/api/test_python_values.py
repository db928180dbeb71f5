"""What the Python interface is given means what the same config means as text."""

import importlib
import subprocess
import sys
from functools import partial
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from slurmrl import api
from slurmrl.api.public.values import as_overrides, as_yaml
from slurmrl.config.load import load_config, load_text


@pytest.fixture
def content(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    return yaml.safe_load(Path("config.yaml").read_text())


def loaded(content, overrides=()):
    return load_text(as_yaml(content), as_overrides(overrides))


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_a_dict_gives_the_config_of_its_file(content, wrap):
    assert loaded(wrap(content)) == load_config(Path("config.yaml"))


def test_overrides_by_key_give_the_config_of_their_texts(content):
    values = {"trainer.lr": 1e-5, "seed": np.int64(3), "data.eval": None, "run_dir": Path("a b")}
    values |= {"trainer.compile": False, "trainer.freeze": ("norm",), "rollout": {"top_k": 5}}
    texts = ["trainer.lr=1e-5", "seed=3", "data.eval=null", "run_dir=a b", "trainer.compile=false"]
    texts += ["trainer.freeze=[norm]", "rollout.top_k=5"]
    assert loaded(content, values) == load_config(Path("config.yaml"), texts)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.sampled_from(["null", "1", "[a]", "'a'", '"a"']) | st.text("ab'\"\\\n:#[{ é😀", min_size=1)
)
def test_a_text_stays_that_text(content, text):
    rewards = [{"fn": "rewards.py:vowels", "args": {"word": text}}]
    assert loaded(content | {"rewards": rewards}).rewards[0].args == {"word": text}
    assert loaded(content, {"data.system_prompt": text}).data.system_prompt == text
    assert loaded(content, {"rewards.0.args.word": text}).rewards[0].args == {"word": text}


def test_a_function_is_named_by_its_file_or_else_by_its_installed_module(content, monkeypatch):
    Path("own_grader.py").write_text("def grade(completions, **columns): ...")
    monkeypatch.syspath_prepend(Path.cwd())
    grade = importlib.import_module("own_grader").grade
    config = loaded(content, {"rewards": [grade, {"fn": yaml.safe_dump, "weight": 2}]})
    del sys.modules["own_grader"]
    assert [each.fn for each in config.rewards] == [
        f"{Path.cwd()}/own_grader.py:grade",
        "yaml:safe_dump",
    ]


def nested():
    def inner(completions): ...

    return inner


@pytest.mark.parametrize("function", [lambda completions: 0, nested(), partial(dedent)])
def test_a_function_that_no_node_could_import_is_refused(content, function):
    with pytest.raises(api.BadInput, match="the nodes cannot import"):
        api.submit(content | {"rewards": [function]})


def test_so_is_one_of_the_script_that_submits(content):
    Path("s.py").write_text(
        "from slurmrl.api import submit\ndef f(): ...\nsubmit('config.yaml', {'rewards': [f]})"
    )
    result = subprocess.run([sys.executable, "s.py"], capture_output=True, text=True)
    assert "BadInput: the nodes cannot import f." in result.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.submit("config.yaml", "seed=2"), "overrides are a dict or a list"),
        (lambda: api.submit("config.yaml", {"seed": {1, 2}}), "is a set"),
        (lambda: api.submit({"trainer": {"lrr": 1}}), "Did you mean 'lr'"),
        (lambda: api.submit("confg.yaml"), "confg.yaml"),
        (lambda: api.open_run("nowhere"), "is not a run directory"),
        (lambda: api.compare([]), "at least one run"),
    ],
)
def test_a_slip_is_named_and_creates_nothing(content, call, message):
    with pytest.raises(api.BadInput, match=message):
        call()
    assert not Path("run").exists()

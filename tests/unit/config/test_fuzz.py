"""Whatever is typed into a config, it loads or gets a clear error.

`--hypothesis-profile=long` tries many more inputs.
"""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slurmrl.config.durations import format_duration, parse_duration
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, flatten, load_config, load_saved
from slurmrl.config.reading.yaml_text import parse_yaml, typed
from slurmrl.config.schema import all_keys
from slurmrl.config.secrets import hide_in_script, refuse_in_script, refuse_secrets
from slurmrl.config.sweep import load_sweep

quickly = settings(max_examples=settings.default.max_examples // 8)
BASE = "model: {path: org/name}\ndata: {train: train.jsonl}\nrewards: [{fn: math}]\n"
PIECES = [
    *"a1-.,:=/~'\"\\[]{}$#&*!?| \n\0é²\x85", "${", "${seed}", "${name}", "${rewards}", "${oc.env:",
    "${oc.decode:", "${oc.create:", "${oc.dict.keys:", "${.", "null", "true", "1e999", "9" * 5000,
    "a.py:f", "???", "http://", "\udcff", ": ", "- ", '"\\U', '"\\ud800"', "a" * 300,
]  # fmt: skip
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
keys = st.sampled_from([*all_keys(), "rewards.0.args.a", "cluster.env.A", "cluster.sbatch.nice"])
paths = st.sampled_from(["rewards.0.args.a", "data.train", "run_dir", "name", "model.path"])
overrides = st.tuples(keys | paths | st.tuples(paths, texts).map(".".join), texts).map("=".join)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("fuzz") / "my.yaml").write_text(BASE)
    return path


@quickly
@example(["data.train=a\0"])
@example(["name=" + "a" * 300])
@example(['rewards.0.args.a="a\\Nb"'])
@example(["rewards." + "9" * 5000 + ".fn=math"])
@example(["tracking.samples=" + "9" * 5000])
@example(["rewards.0.args.a=${oc.create:${rewards}}"])
@given(st.lists(overrides, min_size=1, max_size=2))
def test_overrides_are_refused_or_survive_freezing(file, given):
    try:
        config = load_config(file, given)
        refuse_secrets(config, flatten(config))
    except BadInput:
        return
    (saved := file.with_name("saved.yaml")).write_text(dump_config(config))
    assert load_saved(saved) == config


@quickly
@given(st.lists(texts, max_size=3).map("".join))
@example('"\\UFFFFFFFF"')
@example("1e999")
def test_any_text_is_yaml_or_is_refused(text):
    with suppress(BadInput):
        assert json.dumps(typed(parse_yaml(text, "text")), allow_nan=False)


scalars = st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.text("a1 :#'\"\\\né")
scalars |= st.floats(allow_nan=False, allow_infinity=False)


@quickly
@given(
    st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(st.text("ab"), x), max_leaves=6)
)
def test_json_means_the_same_as_yaml(value):
    assert typed(parse_yaml(json.dumps(value), "text")) == value


@quickly
@given(st.lists(st.sampled_from([*"019.:-dhms ", "9" * 400, "min"]), max_size=7).map("".join))
@example("9" * 400)
def test_a_duration_is_refused_or_means_the_same_to_slurm(text):
    try:
        seconds = parse_duration(text)
    except ValueError:
        return
    assert seconds is None or parse_duration(format_duration(seconds)) == seconds


@quickly
@given(st.lists(st.tuples(keys | paths, texts).map("=".join), min_size=1, max_size=2))
def test_a_sweep_is_refused_or_gives_each_run_a_folder(file, sweeps):
    with suppress(BadInput):
        folders = [config.run_dir for config in load_sweep(file, [], [], sweeps)]
        assert len(set(folders)) == len(folders)


@quickly
@given(texts, st.sampled_from(["", "'", '"']), st.sampled_from([" ", "\n", ";", " --"]), texts)
def test_a_secret_is_found_wherever_a_script_assigns_it(before, quote, gap, after):
    script = f"{before}{gap}HF_TOKEN={quote}Xy7Qp2Lm9Zk4{quote} {after}"
    assert "Xy7Qp2Lm9Zk4" not in hide_in_script(script, [])
    with pytest.raises(BadInput):
        refuse_in_script("script", script)

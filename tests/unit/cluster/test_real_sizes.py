"""The login node and the memory plan, for this year's models at their real sizes."""

import json
import re
import subprocess
import sys
from collections import Counter

import pytest
from harness import ROOT, SUPPORT
from published.real_sizes import REAL, make_hollow, real_config

from slurmrl.cluster.plan.cache import cache_needs, paged_needs
from slurmrl.models.families import family_of
from slurmrl.models.shape import read_shape

TOKENS = 30_000
EACH_KIND = {"Qwen3.5-27B": 2, "Nemotron-3-Nano": 4, "gemma-4-E4B": 1, "GLM-4.7-Flash": 4}
OTHERS = ["Qwen3.5-35B-A3B", "Nemotron-3-Nano", "Qwen2.5-VL-7B", "gemma-3-27b", "gpt-oss-20b"]
# What the largest need beyond the recipe's four nodes of 80 GB.
MORE = {
    "Qwen3-Next-80B-A3B": "trainer.nodes=6",
    "GLM-4.5-Air": "trainer.nodes=8",
    "gpt-oss-120b": "trainer.nodes=8",
    "DeepSeek-V3": "trainer.nodes=24 rollout.nodes=1 cluster.placement=separate "
    "cluster.gpu_type=b200 cluster.memory_gb_per_gpu=256",
}


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    root = tmp_path_factory.mktemp("hollow")
    return lambda name: root / name if (root / name).exists() else make_hollow(root / name, name)


@pytest.fixture
def check(project, hollow, vllm):
    def call(name, *options, expect=0):
        project.env["PATH"] = "/nonexistent"
        own = [f"model.path={hollow(name)}", "data.train=train.jsonl", "cluster.gpu_type=h100"]
        recipe = ROOT / "examples/reasoning/27b_hybrid.yaml"
        return project.call("check", recipe, *own, *options, "--json", expect=expect)

    return call


def mixers(name):
    return tuple(Counter(family_of(real_config(name)).mixers).items())


def usually(chosen):
    return [pytest.param(n, marks=() if n in chosen else pytest.mark.full) for n in REAL]


@pytest.mark.parametrize("name", usually([*EACH_KIND, *OTHERS]))
def test_check_plans_what_a_run_loads(check, hollow, name):
    seeing = read_shape(hollow(name), images=True)
    assert seeing.parameters == pytest.approx(1e9 * REAL[name][1], abs=5e7) and seeing.packs
    memory = json.loads(check(name, *MORE.get(name, "").split()).stdout)["memory"]
    assert name in MORE or not memory["settings"]["trainer.offload_optimizer"]
    weights = memory["rollout"]["parts"]["weights"] * memory["settings"]["rollout.tensor_parallel"]
    tower = 2 * seeing.parameters - weights
    assert 0.3e9 < tower < 1.5e9 if "vision_config" in REAL[name][2] else abs(tower) < 8


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([*EACH_KIND.items()], id="each kind of layer"),
        pytest.param(
            [(n, gpus) for n in REAL for gpus in (1, 4)], id="all", marks=pytest.mark.full
        ),
    ],
)
def test_the_cache_is_what_vllm_makes_of_its_own_model(hollow, vllm, tmp_path, cases):
    script, target = SUPPORT / "scripts/vllm_cache.py", tmp_path / "answers.json"
    arguments = [f"{hollow(name)}:{gpus}" for name, gpus in cases]
    subprocess.run([sys.executable, script, target, str(TOKENS), *arguments], check=True)
    for (name, gpus), its in zip(cases, json.loads(target.read_text()).values(), strict=True):
        exact = paged_needs(mixers(name), TOKENS, 2, gpus, its["page_tokens"])
        needs = cache_needs(mixers(name), TOKENS, 2, gpus)
        assert exact.least == its["least"] <= needs.least < 1.15 * its["least"], name
        if any(mixer.is_recurrent for mixer, _ in mixers(name)):
            assert 1 < needs.sequences(needs.least, 1024) <= needs.least // its["block"], name
        weights = 2 * read_shape(hollow(name)).parameters / gpus
        assert weights == pytest.approx(its["weights"], rel=0.035), name  # a few are not split


def test_a_small_cache_takes_only_as_many_sequences_as_it_has_states_for(check):
    options = ["rollout.tensor_parallel=1", "cluster.placement=separate", "rollout.nodes=1"]
    rollout = json.loads(check("Qwen3.5-27B", *options, "rollout.gpu_memory=0.8").stdout)
    rollout = rollout["memory"]["rollout"]
    sequences = int(re.search(r"up to (\d+) sequences", rollout["description"])[1])
    states = 48 * 48 * 128 * 128 * 4  # the layers, their heads, and a float32 matrix for each
    assert 0.5 < sequences * states / rollout["parts"]["KV cache"] < 1 and sequences < 256


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("GLM-4.7-Flash", "rollout.tensor_parallel=8", "Of the usual sizes, these do: 1, 2, 4."),
        ("gpt-oss-120b", "cluster.gpu_type=l4", "weights alone take 27.2 GiB on each"),
        ("gpt-oss-120b", "cluster.gpu_type=l40s", "cluster.placement=separate rollout.nodes=1"),
    ],
)
def test_a_refusal_names_its_cause(check, name, option, message):
    assert message in check(name, option, expect=2).stderr


@pytest.mark.parametrize(("name", "most"), [("gpt-oss-20b", 8), ("Qwen3-VL-8B", 32)])
def test_a_worker_may_have_more_gpus_than_heads_of_keys_where_vllm_repeats_them(name, most):
    sizes = [n for n in (1, 2, 4, 8, 16, 32, 64) if all(m.splits_over(n) for m, _ in mixers(name))]
    assert max(sizes) == most

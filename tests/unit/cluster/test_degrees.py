"""Which degrees of parallelism are refused, and which the plan chooses, for real sizes."""

import json
import runpy
from dataclasses import replace

import pytest
import tiny
from harness import ROOT
from published import make_published

from slurmrl.cluster.plan.degrees import possible_degrees
from slurmrl.cluster.plan.memory import Hardware
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.cluster.plan.trainer_needs import trainer_plan
from slurmrl.cluster.plan.verdict import judge
from slurmrl.cluster.plan.workload import Workload
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Degrees
from slurmrl.models.shape import read_shape
from slurmrl.protocol.run.directory import Facts

GIB = 1 << 30
H100 = Hardware(79 * GIB, 128 * GIB)
RECIPES = {"32b_long": "Qwen3-32B", "235b_experts": "Qwen3-235B-A22B"}
JOB = {"model": {"path": "."}, "data": {"train": "t"}, "rewards": ["math"]}
JOB |= {"cluster": {"backend": "slurm", "gpus_per_node": 8}, "trainer": {"prompts_per_step": 128}}
JOB |= {"rollout": {"nodes": 2, "max_new_tokens": 4096}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("degrees")
    save = runpy.run_path(str(ROOT / "benchmarks/synthetic.py"))["save_hollow_model"]
    for name in ("Qwen3-8B", "Qwen3-30B-A3B", "OLMo3-1.7B", *RECIPES.values()):
        save(name, folder / name)
        tiny.make_tokenizer().save_pretrained(folder / name)
    path = folder / "Qwen3-32B/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 131072}))
    tiny.make_model(folder / "unlisted", "granite")
    tiny.make_model(folder / "odd", intermediate_size=97)
    make_published(folder / "latent", "glm4_moe_lite")
    (folder / "job.yaml").write_text(json.dumps(JOB))
    return folder


@pytest.fixture(scope="module")
def workload(models):
    shapes = {path.name: read_shape(path) for path in models.iterdir() if path.is_dir()}

    def make(name, overrides=""):
        config, shape = load_config(models / "job.yaml", overrides.split()), shapes[name]
        facts = Facts(
            name, 0, "bfloat16", [], None, 1024, {}, 2 * shape.layers * shape.key_heads * 128
        )
        teachers = tuple(shapes[each.path] for each in config.distill.teachers)
        return Workload(config, facts, make_plan(config), shape, teachers)

    return make


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Qwen3-8B", "trainer.expert_parallel=2", "this model is dense"),
        ("Qwen3-8B", "trainer.nodes=3 trainer.sequence_parallel=3", "these do: 2, 4, 8, 16, 32"),
        ("Qwen3-8B", "trainer.nodes=8 trainer.sequence_parallel=16 trainer.tensor_parallel=4",
         "=16 times"),
        ("Qwen3-30B-A3B", "trainer.tensor_parallel=8", "of keys. For this model, these do: 2, 4"),
        ("Qwen3-30B-A3B", "trainer.nodes=3 trainer.expert_parallel=12", "must divide the experts"),
        ("OLMo3-1.7B", "trainer.tensor_parallel=2", "normalizes all heads together"),
        ("odd", "trainer.tensor_parallel=2", "widths of the MLPs. For this model, only 1 does"),
        ("unlisted", "trainer.sequence_parallel=2", "a family that packs"),
        ("Qwen3-8B", "trainer.tensor_parallel=8 distill.teachers=Qwen3-30B-A3B", "For a teacher"),
    ],
)  # fmt: skip
def test_degrees_that_the_model_does_not_allow_are_refused(workload, name, overrides, message):
    with pytest.raises(BadInput, match=message):
        judge(workload(name, overrides), H100)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.sequence_parallel=3", "=3 does not divide the trainer's 4 ranks"),
        ("trainer.sequence_parallel=4 trainer.tensor_parallel=2", "times trainer.tensor"),
        ("trainer.expert_parallel=8", "expert_parallel=8 does not divide"),
        ("trainer.shard_within_node=true trainer.zero_stage=2", "needs trainer.zero_stage=3"),
        ("trainer.shard_within_node=true trainer.expert_parallel=2", "cannot be used with"),
        ("rollout.tensor_parallel=8", "under cluster.placement=separate"),
        ("rollout.tensor_parallel=8 rollout.nodes=3", "2 nodes, which does not divide"),
    ],
)  # fmt: skip
def test_what_the_config_alone_shows_is_refused_in_a_dry_run(project, overrides, message):
    job = ["config.yaml", "cluster.backend=slurm", "cluster.gpus_per_node=4", *overrides.split()]
    assert message in project.call(*job, "--dry-run", expect=2).stderr


def test_latent_attention_divides_by_its_heads_though_it_caches_one_key(workload):
    work = workload("latent")
    work = replace(work, model=replace(work.model, key_heads=1))
    assert Degrees(tensor=4) in possible_degrees(work)


def test_planned_groups_lie_within_a_node_or_are_whole_nodes(workload):
    found = possible_degrees(workload("Qwen3-30B-A3B", "trainer.nodes=4 cluster.gpus_per_node=6"))
    assert {size for each in found for size in (each.row, each.experts)} == {1, 2}
    found = possible_degrees(workload("Qwen3-32B", "trainer.nodes=4"))
    assert max(each.tensor for each in found) == 8 and max(each.sequence for each in found) == 32


@pytest.mark.parametrize(
    ("name", "overrides", "degrees", "by_node"),
    [
        ("Qwen3-8B", "", Degrees(), False),
        ("Qwen3-32B", "trainer.nodes=4", Degrees(), True),
        ("Qwen3-32B", "trainer.nodes=4 rollout.max_new_tokens=130048", Degrees(4), False),
        ("Qwen3-30B-A3B", "trainer.nodes=2", Degrees(experts=8), False),
        ("Qwen3-30B-A3B", "trainer.nodes=2 trainer.sequence_parallel=2", Degrees(2, 1, 8), False),
    ],
)
def test_the_plan_divides_only_what_pays(workload, name, overrides, degrees, by_node):
    work = workload(name, overrides)
    trainer = judge(work, H100).enforce().trainer.applied_to(work.config).trainer
    assert (trainer.degrees, trainer.shard_within_node) == (degrees, by_node)


def test_the_estimate_divides_activations_and_weights(workload):
    def parts(name, **degrees):
        work = replace(workload(name), degrees=Degrees(**degrees))
        return trainer_plan(work, 2, True, False, 1).parts

    assert parts("Qwen3-8B", sequence=4)["activations"] * 4 == parts("Qwen3-8B")["activations"]
    head, norms = 151936 * 4096, 36 * 2 * (4096 + 128) + 4096
    divided = 8_190_735_360 - head - norms
    assert parts("Qwen3-8B", tensor=2)["weights"] == 2 * (head + norms + divided // 2)
    spared = parts("Qwen3-30B-A3B")["weights"] - parts("Qwen3-30B-A3B", experts=8)["weights"]
    assert spared == 2 * 48 * (128 - 16) * 3 * 2048 * 768


def test_a_model_beyond_one_node_is_told_to_span_two_and_then_fits(workload):
    small, job = Hardware(44 * GIB, 256 * GIB), "trainer.nodes=64"
    change = "rollout.nodes=2 rollout.tensor_parallel=16"
    assert change in judge(workload("Qwen3-235B-A22B", job), small).refusal
    work = workload("Qwen3-235B-A22B", f"{job} {change} rollout.nodes=6")
    assert judge(work, small).enforce().worker.nodes == 2 and work.placement.workers == 3
    assert [node.assists for node in work.placement.nodes[64:]] == [False, True] * 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_passes_check(project, models, vllm, recipe):
    project.env["PATH"] = "/nonexistent"
    own = [f"model.path={models / RECIPES[recipe]}", "data.train=train.jsonl"]
    own += ["cluster.gpu_type=h100", "--json"]
    output = project.call("check", ROOT / f"examples/reasoning/{recipe}.yaml", *own).stdout
    settings = json.loads(output)["memory"]["settings"]
    assert settings["trainer.sequence_parallel"] * settings["trainer.expert_parallel"] >= 4
    assert not settings["trainer.offload_optimizer"]

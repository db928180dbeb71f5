"""The memory plan, for models of the sizes that people train. Their weights are sparse files."""

import json
import runpy
import shutil
from dataclasses import replace

import pytest
import tiny
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmrl.api.doctor import Proposal, with_gpu_memory
from slurmrl.cluster.hardware import expected_hardware, gibibytes_of_type
from slurmrl.cluster.plan.disk import peak_disk_bytes
from slurmrl.cluster.plan.memory import USABLE, Hardware, host_bytes_per_gpu, plans, roles_of
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.cluster.plan.trainer_needs import trainer_plan
from slurmrl.cluster.plan.verdict import judge
from slurmrl.cluster.plan.workload import Workload
from slurmrl.cluster.side_jobs.probe import Findings
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Config, Lora
from slurmrl.models.adapters import add_adapter
from slurmrl.models.shape import LayerShape, read_shape
from slurmrl.models.trained_weights import LoraAdapter
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import Shortage

GIB = 1 << 30
H100, H200 = Hardware(79 * GIB, 48 * GIB), Hardware(139 * GIB, 128 * GIB)
RECIPES = {"8b": "Qwen3-8B", "32b": "Qwen3-32B", "30b_experts": "Qwen3-30B-A3B"}
NODE = "cluster.gpus_per_node=8"
TWO_NODES = f"{NODE} trainer.nodes=2 trainer.expert_parallel=1 trainer.tensor_parallel=1"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    save = runpy.run_path(str(ROOT / "benchmarks/synthetic.py"))["save_hollow_model"]
    for name in ("1.5B", "Qwen3-4B", "Qwen3-30B-A3B-2-layers", *RECIPES.values()):
        save(name, folder / name)
        tiny.make_tokenizer().save_pretrained(folder / name)
    (folder / "job.yaml").write_text(
        "{model: {path: .}, data: {train: t}, rewards: [math], cluster: {backend: slurm},"
        " trainer: {prompts_per_step: 16}, rollout: {max_new_tokens: 8192}}"
    )
    return folder


@pytest.fixture(scope="module")
def workload(models):
    shapes = {path.name: read_shape(path) for path in models.iterdir() if path.is_dir()}

    def make(name, overrides=""):
        config, shape = load_config(models / "job.yaml", overrides.split()), shapes[name]
        cached = 2 * shape.layers * shape.key_heads * 128
        facts = Facts(name, shape.parameters, "bfloat16", [], 32768, 128, {}, cached)
        teachers = tuple(shapes[each.path] for each in config.distill.teachers)
        return Workload(config, facts, make_plan(config), shape, teachers)

    return make


def test_what_replay_records_counts_on_the_host_and_on_the_disk(workload):
    options = ("", "rollout.router_replay=true", "rollout.top_p=0.9")
    works = [
        workload("Qwen3-30B-A3B", f"{TWO_NODES} trainer.zero_stage=3 {each}") for each in options
    ]
    tokens, disk = 16 * 8 * (128 + 8192), [peak_disk_bytes(work, 0) for work in works]
    assert [size - disk[0] for size in disk[1:]] == [2 * tokens * 48 * 8, 2 * tokens * 64 * 4]
    plain, replayed, masked = (next(iter(plans(work, H200))) for work in works)
    for plan in (replayed, masked):
        assert 0 < plan.trainer.host_bytes - plain.trainer.host_bytes < GIB
        assert 0 < plan.worker.host_bytes - plain.worker.host_bytes < 2 * GIB


def test_shapes_come_from_the_tensors(models):
    dense, sparse = read_shape(models / "Qwen3-8B"), read_shape(models / "Qwen3-30B-A3B")
    assert (dense.parameters, sparse.parameters) == (8_190_735_360, 30_532_122_624)
    assert dense.kinds == {LayerShape(2 * 40 * 128, 0, 3 * 12288, 0, 2, True): 36} and dense.packs
    assert sparse.widest_mlp == 8 * 3 * 768 + 128  # the chosen experts, and the router
    assert sparse.largest_tensor == 128 * 2 * 768 * 2048


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2"])
def test_an_adapters_parameters_are_counted_exactly(tmp_path, family):
    from transformers import AutoModelForCausalLM

    folder = tiny.make_model(tmp_path, family, head_dim=32)
    adapted = add_adapter(AutoModelForCausalLM.from_pretrained(folder), Lora(rank=4))
    shape = read_shape(folder)
    assert (shape.layers, shape.hidden, shape.heads) == (2, 64, 2)
    assert LoraAdapter(Config(lora=Lora(rank=4))).parameters(shape) == adapted.num_parameters(
        only_trainable=True
    )


def test_a_job_with_room_to_spare_gives_up_nothing(workload):
    work = workload("1.5B", "rollout.max_new_tokens=256 trainer.prompts_per_step=32")
    plan = plans(work, H200)[0]
    trainer, worker = plan.trainer, plan.worker
    assert (trainer.zero_stage, trainer.micro_batch_tokens > 16384) == (2, True)
    assert not (trainer.activation_checkpointing or trainer.offload_optimizer or worker.sleeps)
    assert worker.cache_tokens >= 2 * 32 * 8 * (128 + 256)


def test_the_same_long_job_gets_leaner_settings_on_a_smaller_gpu(workload):
    work = workload("Qwen3-4B")
    large, small = (plans(work, each)[0] for each in (H200, replace(H100, host_bytes=128 * GIB)))
    assert large.trainer.activation_checkpointing and not large.trainer.offload_optimizer
    assert small.trainer.offload_optimizer
    assert not plans(work, H100)  # whose 48 GiB of host memory cannot hold that optimizer


def test_only_as_many_layers_are_recomputed_as_memory_demands(workload):
    work = workload("Qwen3-8B", f"{NODE} rollout.nodes=1 trainer.zero_stage=2")
    found = [plans(work, Hardware(size * GIB))[0].trainer for size in (139, 90, 84, 78)]
    shares = [plan.activation_checkpointing for plan in found]
    assert 0 == shares[0] < shares[1] < shares[2] < shares[3] < 1
    assert f"checkpointing in {shares[1]:.0%} of the layers" in found[1].describe()
    assert found[1].applied_to(work.config).trainer.recomputed_layers(36) >= 36 * shares[1]


@pytest.mark.parametrize(("name", "size"), [("Qwen3-8B", 1), ("Qwen3-32B", 4)])
def test_a_worker_spans_more_gpus_only_where_its_weights_crowd_out_its_cache(workload, name, size):
    work = workload(name, f"{NODE} trainer.nodes=4 rollout.nodes=1")
    assert plans(work, H100)[0].tensor_parallel == size
    assert work.placement.with_tensor_parallel(size).workers == 8 // size


def test_vllm_parks_only_a_small_share_of_weights_in_host_memory(workload):
    sleeping = f"{NODE} rollout.sleep=true rollout.tensor_parallel="
    parks = [plans(workload("Qwen3-8B", f"{sleeping}{n}"), H200)[0].worker for n in (1, 4)]
    assert [worker.parks_weights for worker in parks] == [False, True]


def test_frozen_models_count_and_zero3_divides_them(workload):
    others = f"{NODE} algorithm.name=ppo algorithm.kl=0.1 distill.teachers=Qwen3-32B"
    whole, sharded = (
        judge(workload("Qwen3-8B", f"{others} trainer.zero_stage={n}"), None).plan.trainer.parts
        for n in (2, 3)
    )
    assert whole["reference"] == 8 * sharded["reference"] == 2 * 8_190_735_360
    assert whole["teachers"] == 8 * sharded["teachers"] > 60e9
    assert whole["critic"] == whole["weights"] + whole["optimizer"]


JOBS = st.tuples(
    st.sampled_from(["1.5B", "Qwen3-4B", "Qwen3-8B", "Qwen3-30B-A3B"]),
    st.sampled_from(["", NODE, f"{NODE} rollout.nodes=2", f"{NODE} cluster.placement=colocate"]),
    st.sampled_from(["", "lora.rank=16", "algorithm.kl=0.1", "algorithm.name=sft"]),
    st.sampled_from(
        [
            {},
            {"trainer.zero_stage": 1},
            {"trainer.micro_batch_tokens": 9000, "trainer.offload_optimizer": False},
            {"trainer.activation_checkpointing": True},
            {"trainer.activation_checkpointing": 0.3},
        ]
    ),
    st.sampled_from([H100, H200]),
)


@settings(max_examples=40)
@given(JOBS, st.lists(st.sampled_from(["trainer", "rollout"]), min_size=12, max_size=12))
def test_each_plan_fits_keeps_what_was_set_and_is_leaner_than_all_that_failed(workload, job, roles):
    name, placement, method, given, hardware = job
    own = " ".join(f"{key}={value}" for key, value in given.items())
    work, shortages = workload(name, f"{placement} {method} {own}"), []
    for role in roles:
        if not (found := plans(work, hardware, shortages)):
            return
        plan = found[0]
        assert all(plan.peak(each) <= USABLE * hardware.gpu_bytes for each in roles_of(plan))
        assert host_bytes_per_gpu(work.placement, plan) <= hardware.host_bytes
        assert all(plan.trainer.settings()[key.split(".")[1]] == given[key] for key in given)
        assert all(plan.peak(each.role) < each.peak_bytes for each in shortages)
        if plan.worker:  # a node that plans its own workers agrees with the first
            assert plan.worker.cache_tokens > 128 + 8192
            if work.shares_gpus:
                assert plans(work, hardware, shortages, running=plan)[0] == plan
        role = role if plan.worker else "trainer"
        shortages.append(Shortage(role, "node0", 1, plan.of(role).gpu_bytes, plan.peak(role), ""))
    raise AssertionError("twelve shortages, and still there are plans")


@pytest.mark.parametrize(
    ("name", "overrides", "change"),
    [
        ("Qwen3-32B", f"{TWO_NODES} rollout.nodes=1 trainer.zero_stage=2",
         "trainer.zero_stage=null"),
        ("Qwen3-4B", "", "cluster.memory_gb_per_gpu=112"),
        ("Qwen3-32B", "", "cluster.gpus_per_node=8 trainer.nodes=2"),
        ("Qwen3-4B", f"{NODE} rollout.gpu_memory=0.05", "rollout.gpu_memory=null"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_smallest_change_and_that_change_fits(
    workload, name, overrides, change
):
    verdict = judge(workload(name, overrides), H100)
    assert verdict.fits is False and f"would make it fit: {change}." in verdict.refusal
    work = workload(name, f"{overrides} {change} cluster.gpu_type=h100")
    assert judge(work, expected_hardware(work.config, work.placement)).fits


@pytest.mark.parametrize(
    ("name", "size"),
    {
        "h100": 79, "NVIDIA_H100_80GB_HBM3": 79, "h200": 139, "a100-40gb": 39, "a100_80": 79,
        "a100_80g": 79, "l40s": 44, "l4": 22, "a100_3g.20gb": 19.4, "v100-32gb": 31.04,
        "a100": None, "gh200": None, "gpu": None,
    }.items(),
)  # fmt: skip
def test_the_size_of_a_gpu_type(name, size):
    assert gibibytes_of_type(name) == pytest.approx(size)


def test_doctor_records_the_smallest_gpu_that_it_found():
    proposal = Proposal([], "cluster:\n  partition: gpu\n", Config())
    findings = [Findings("a", "", gpu_bytes=size << 20) for size in (143771, 81559)]
    assert with_gpu_memory(proposal, findings) == f"{proposal.profile}  gpu_memory_gb: 79.6\n"
    assert with_gpu_memory(proposal, [Findings("a", "")]) == proposal.profile


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_passes_check_without_slurm(project, models, vllm, recipe):
    project.env["PATH"] = "/nonexistent"
    own = [f"model.path={models / RECIPES[recipe]}", "data.train=train.jsonl"]
    own += ["cluster.gpu_type=h100", "--json"]
    output = project.call("check", ROOT / f"examples/reasoning/{recipe}.yaml", *own).stdout
    report = json.loads(output)
    assert report["fits"] is True and report["memory"]["peak_bytes"] < 76 * GIB
    assert not report["memory"]["settings"]["trainer.offload_optimizer"]


def test_check_shows_the_budget_of_what_cannot_fit_and_submission_refuses_it(
    project, models, vllm, require
):
    job = ["config.yaml", f"model.path={models / 'Qwen3-32B'}", NODE, "cluster.backend=slurm"]
    job += ["trainer.dtype=auto", "trainer.zero_stage=2", "cluster.gpu_memory_gb=79"]
    project.env["PATH"] = "/nonexistent"
    shown = project.call("check", *job, expect=2)
    assert "fits        no: " in shown.stdout and "  optimizer" not in shown.stderr
    assert all(f"  {part} " in shown.stdout for part in ("weights", "activations", "KV cache"))
    assert json.loads(project.call("check", *job, "--json", expect=2).stdout)["fits"] is False
    require(None if shutil.which("sbatch") else "needs sbatch")
    del project.env["PATH"]
    refusal = project.call(*job, expect=2).stderr
    assert "the job does not fit" in refusal and refusal in shown.stderr
    assert not project.run.root.exists()


def test_the_estimate_covers_a_measured_peak_while_zero3_publishes(workload):
    """That is the case `experts` of benchmarks/memory.py, which took 45.75 GiB on an H200."""
    plan = trainer_plan(workload("Qwen3-30B-A3B-2-layers"), 3, True, False, 16640)
    assert 45.75 * GIB < plan.gpu_bytes - plan.parts["runtime"] < 1.1 * 45.75 * GIB


def test_a_longer_evaluation_counts_for_the_workers_and_not_for_the_trainer(workload):
    options = f"{NODE} cluster.placement=colocate data.eval=e rollout.max_new_tokens=2048"
    usual, longer = (
        workload("Qwen3-8B", f"{options} {e}") for e in ("", "eval.max_new_tokens=32000")
    )
    assert longer.cache_needs(1).longest_sequence == (128 + 32000) * 36 * 2 * 8 * 128 * 2
    assert next(iter(plans(longer, H100))).trainer == next(iter(plans(usual, H100))).trainer
    alone = "rollout.tensor_parallel=1 rollout.gpu_memory=0.27"
    assert plans(workload("Qwen3-8B", f"{options} {alone}"), H100)
    with pytest.raises(BadInput, match=r"eval\.max_new_tokens="):
        judge(workload("Qwen3-8B", f"{options} {alone} eval.max_new_tokens=32000"), H100).enforce()

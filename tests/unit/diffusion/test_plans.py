"""The memory plans of a pipeline as large as Qwen-Image."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_diffusion import make_pipeline

from slurmrl.cluster.needs import job_needs
from slurmrl.cluster.plan.memory import USABLE, Hardware
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import MemoryPlan, Shortage, WorkerPlan
from slurmrl.trainers.sources.rollouts import _patience

H100, H200 = Hardware(79 << 30, 128 << 30), Hardware(139 << 30, 128 << 30)
LARGE = "diffusion={height: 2048, width: 2048}"
FACTS = Facts("model", 20_430_000_000, "bfloat16", [], None, 0, {}, unloaded_parameters=84 * 10**8)


@pytest.fixture(scope="module")
def needs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    path = make_pipeline(folder / "model", "qwen_image") / "transformer/config.json"
    sizes = {"num_layers": 60, "num_attention_heads": 24, "attention_head_dim": 128}
    path.write_text(json.dumps(json.loads(path.read_text()) | sizes))
    (folder / "config.yaml").write_text(
        "{model: {path: model}, data: {train: rows.jsonl}, rewards: [{fn: 'rewards.py:red'}],"
        " algorithm: {name: flow_grpo}, lora: {rank: 32, targets: [to_q]},"
        " cluster: {backend: slurm}}"
    )

    def make(gpus, *overrides):
        config = load_config(folder / "config.yaml", [f"cluster.gpus_per_node={gpus}", *overrides])
        return job_needs(config, FACTS, make_plan(config), folder / "model")

    return make


def test_workers_sleep_only_where_both_roles_do_not_fit(needs):
    roomy, tight = needs(1).judge(H200).enforce(), needs(8, LARGE).judge(H100).enforce()
    assert not roomy.takes_turns and tight.trainer.zero_stage == 3 and tight.takes_turns
    assert tight.worker.host_bytes > 2 * (FACTS.parameters + FACTS.unloaded_parameters)
    assert max(tight.peak("trainer"), tight.peak("rollout")) <= USABLE * H100.gpu_bytes


@pytest.mark.parametrize(
    ("gpus", "hardware", "overrides", "cause", "advice"),
    [
        (1, H100, [], "a GPU that both roles share", "cluster.gpus_per_node="),
        (8, Hardware(79 << 30, 64 << 30), [LARGE], "of host memory", "cluster.memory_gb_per_gpu="),
        (1, H200, ["diffusion.micro_batch=512"], "GPU", "diffusion.micro_batch=null"),
    ],
)
def test_a_refusal_names_its_cause_and_a_cure(needs, gpus, hardware, overrides, cause, advice):
    refusal = needs(gpus, *overrides).judge(hardware).refusal
    assert cause in refusal and f"would make it fit: {advice}" in refusal


def test_a_scorer_counts_where_it_shares_a_workers_gpu(needs, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"weight": np.zeros(1 << 20, np.float16)}, tmp_path / "model.safetensors")

    def worker(more="", args=""):
        reward = f"rewards=[{{fn: clip, args: {{path: {tmp_path}, {args}}}, {more}}}]"
        return needs(8, reward).judge(H200).enforce().worker

    held = worker().parts["reward models"]
    assert held % (1 << 29) == 4 << 20 and worker().resting_bytes > held
    assert worker("processes: 2").parts["reward models"] == 2 * held
    assert "reward models" not in worker("service: true").parts | worker(args="device: cpu").parts


def test_batches_are_planned_unless_they_are_given(needs):
    def batches(*overrides):
        plan = needs(8, "cluster.placement=colocate", *overrides).judge(H200).enforce()
        return plan.trainer.batch_samples, plan.worker.batch_samples

    (small, few), (_, many) = batches(LARGE), batches()
    assert small == 1 and few < many
    assert batches("diffusion={micro_batch: 3, sampling_batch: 5}") == (3, 5)


@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_each_shortage_leads_to_a_leaner_plan_until_none_is_left(needs, role):
    job, shortages = needs(1), []
    while found := job.plans(H200, shortages):
        own, peak = found[0].of(role).gpu_bytes, found[0].peak(role)
        assert not shortages or peak < shortages[-1].peak_bytes
        shortages.append(Shortage(role, "node0", 1, own, peak, ""))
    assert 2 <= len(shortages) <= 6 and "has run out" in job.judge(H200, shortages).refusal


@pytest.mark.parametrize(("batch", "hours"), [(None, 2), (64, 2), (24, 2), (16, 4), (1, 48)])
@pytest.mark.parametrize("key", ["rollout.group_size", "eval.samples"])
def test_the_trainer_waits_longer_for_a_group_of_many_batches(batch, hours, key):
    memory = MemoryPlan(None, None, WorkerPlan(0, batch_samples=batch))
    assert _patience(Config().with_values({key: 24}), memory) == hours * 3600
    assert memory.block_rows(24) == {None: None, 64: 2}.get(batch, 1)

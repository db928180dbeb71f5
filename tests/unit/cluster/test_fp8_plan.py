"""FP8 workers on the login node: what is refused, and what the plans count."""

import pytest
from published import make_published
from published.layouts import read_tensors
from safetensors.torch import load, save_file

from slurmrl.cluster.plan.disk import peak_disk_bytes
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.cluster.plan.worker_needs import model_bytes
from slurmrl.cluster.plan.workload import Workload
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.models.families import read_family
from slurmrl.models.tensors.headers import tensor_shapes
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.weights.tensors import FP8
from slurmrl.trainers.state.quantizing import quantized

WEIGHTS, CACHE = "rollout.fp8_weights=true", "rollout.fp8_cache=true"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    (folder / "job.yaml").write_text(
        "{model: {path: .}, data: {train: t}, rewards: [math],"
        " cluster: {backend: slurm, gpus_per_node: 2}}"
    )

    def read(family, *overrides):
        if not (model := folder / family).exists():
            make_published(model, family, quantization=None)
        config = load_config(folder / "job.yaml", overrides)
        facts = Facts(family, 1000, "bfloat16", [], 2048, 128, {})
        return Workload.read(config, facts, make_plan(config), model)

    read.folder = folder
    return read


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("qwen3", [WEIGHTS, "lora.rank=8"], "fp8_weights cannot be used with lora"),
        ("qwen3", [CACHE, "rollout.engine=transformers"], "fp8_cache needs vLLM"),
        ("qwen3", [WEIGHTS, "cluster.gpus_per_node=0"], "would use transformers"),
        ("qwen3", [WEIGHTS, "cluster.gpu_type=nvidia_A100-80gb"], "from Ada or Hopper on"),
        ("qwen3", [CACHE, "cluster.gpu_type=rtxa6000"], "from Ada or Hopper on"),
        ("qwen3", [CACHE, "trainer.dtype=float32"], "needs trainer.dtype=bfloat16"),
        ("qwen3", [WEIGHTS, "algorithm.correction=none"], "needs the importance weights"),
        ("qwen3", [WEIGHTS, "algorithm.name=sft"], "does nothing in sft"),
        ("gpt2", [WEIGHTS], "knows none of the matrices of a gpt2"),
        ("deepseek_v3", [CACHE], "latent attention"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(read, family, overrides, cause):
    with pytest.raises(BadInput, match=cause):
        read(family, *overrides)


@pytest.mark.parametrize("gpu", ["h100", "l40s", "nvidia_gh200_96gb", "rtx6000ada", "b200"])
def test_newer_gpus_are_accepted(read, gpu):
    assert read("qwen3", WEIGHTS, CACHE, f"cluster.gpu_type={gpu}").on_gpu


def test_keys_with_a_bias_like_qwen25s_get_no_fp8_cache(read):
    read("qwen2", CACHE)
    for path in (read.folder / "qwen2").glob("*.safetensors"):
        tensors = load(path.read_bytes())
        if (name := "model.layers.1.self_attn.k_proj.bias") in tensors:
            tensors[name][5] = -316
            save_file(tensors, path)
    with pytest.raises(BadInput, match=r"layers\.1\.self_attn\.k_proj\.bias reaches 316"):
        read("qwen2", CACHE)
    read("qwen2", WEIGHTS)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_the_plan_counts_the_matrices_that_the_trainer_rounds(read, family):
    work, model = read(family, WEIGHTS), read.folder / family
    version = quantized(read_tensors(model), {}, read_family(model).text.config)
    held = [version[name] for name in tensor_shapes(model, images=False)]
    codes = sum(tensor.numel() for tensor in held if tensor.dtype == FP8)
    assert codes > work.model.parameters / 3
    saved = model_bytes(read(family)) - model_bytes(work)
    assert codes * (1 - 4 / 128) <= saved < codes  # a row has 128 or more, and a scale of 4 bytes


def test_the_disk_holds_smaller_versions_and_an_export_of_its_own(read):
    plain, rounded = read("qwen3"), read("qwen3", WEIGHTS)
    saved, export = model_bytes(plain) - model_bytes(rounded), model_bytes(plain)
    versions = (peak_disk_bytes(plain, 0) + export - peak_disk_bytes(rounded, 0)) / saved
    assert 3 <= versions <= 5  # three full ones, and two chains of deltas


def test_the_cache_takes_half(read):
    plain, rounded = read("qwen3").cache_needs(1), read("qwen3", CACHE).cache_needs(1)
    assert plain.longest_sequence == 2 * rounded.longest_sequence

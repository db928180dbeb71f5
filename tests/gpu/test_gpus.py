"""NCCL, tensor parallelism and a GPU's memory. With one GPU, many_gpus makes it stand for two."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from harness import SUPPORT
from plain import share_kept
from ranks import TOKENS, TREES, UNEVEN, many_gpus, on_ranks, results, tensors
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from slurmrl.config.schema import Lora
from slurmrl.models.adapters import add_adapter
from slurmrl.protocol.exchange.mailbox import Mailbox

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
LEANEST = {"zero_stage": 3, "activation_checkpointing": True, "offload_optimizer": True}
SETTINGS = {
    **{f"zero{n}": {"zero_stage": n, "compile": False} for n in (1, 2, 3)},
    **{f"zero{n}-one-compiles": {"zero_stage": n, "compile": [True, False]} for n in (1, 2, 3)},
    "zero2-offloaded": {"zero_stage": 2, "offload_optimizer": True, "compile": False},
    "zero3-half-recomputed": {"zero_stage": 3, "activation_checkpointing": 0.5},
    "leanest": LEANEST,
}
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.03}
MANY_GPUS = SUPPORT / "many_gpus/sitecustomize.py"
DAMAGE_VERSION_3 = """
from slurmrl.protocol.weights import manifest

def seal(folder, sealed, seal=manifest.seal):
    if folder.name == "1-v000003":
        path = folder / min(sealed.shards)
        path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 0x40]))
    seal(folder, sealed)

manifest.seal = seal
"""
# Most of a large vocabulary has no text, and a group whose rewards are alike would not be run.
VOWELS = '[sum(letter in "aeiou" for letter in text) / 8 for text in completions]'
NOISE = "[index**2 / 256 for index in range(len(completions))]"


def job(name, model, dtype, trainer, batches):
    trainer = trainer | {"dtype": dtype, "max_grad_norm": 0}
    # Adam's first moment is the gradient, in float32, where a weight in bfloat16 would round it.
    actions = [("update", batches, TOKENS, 0.0), ("state",), ("inspect",)]
    return {"name": f"{name}-{dtype}", "model": model, "trainer": trainer, "actions": actions}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_two_ranks_and_lean_plans_give_one_ranks_gradient(tmp_path, dtype):
    model = tiny.make_model(tmp_path / "model", dtype="float32", **SIZES)
    one = [job("one", model, dtype, {"compile": False}, [[TREES[:2], TREES[2:]]])]
    two = [job(name, model, dtype, own, UNEVEN) for name, own in SETTINGS.items()]
    with ThreadPoolExecutor() as threads:
        alone = threads.submit(on_ranks, 1, tmp_path, one, {})
        on_ranks(2, tmp_path, two, many_gpus(2))
        alone.result()

    def gradient(name):
        state = tensors(tmp_path / f"{name}.state")
        names = sorted(load_file(model / "model.safetensors"))
        return torch.cat([state[f"exp_avg/{name}"].flatten() for name in names])

    expected = gradient(f"one-{dtype}")
    for name, settings in SETTINGS.items():
        error = (gradient(f"{name}-{dtype}") - expected).norm() / expected.norm()
        print(f"{name} in {dtype}: the gradient is off by {error:.1e}")
        assert error < TOLERANCES[dtype]
        seen = [rank[-1] for rank in results(tmp_path, f"{name}-{dtype}")]
        assert [rank["timeout"] for rank in seen] == [4321] * 2
        compiles = settings.get("compile", [True, True]) or [False, False]
        assert [rank["compiles"] for rank in seen] == compiles


@pytest.mark.parametrize("check", ["weights", "sliding", "adapter"])
def test_vllm_on_a_gpu(tmp_path, check):
    command = [sys.executable, SUPPORT / "on_engine.py", tmp_path, check]
    assert "vLLM passed" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_trainer_keeps_a_small_adapter_on_a_gpu(tmp_path, compiles):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path, **SIZES))
    layer = add_adapter(model, Lora(rank=8)).cuda().model.layers[0].self_attn.v_proj
    layer.lora_B["default"].weight.data.normal_(0, 1e-4)
    inputs = torch.randn(500, layer.in_features, dtype=torch.bfloat16, device="cuda")
    outputs = (torch.compile(layer, fullgraph=True) if compiles else layer)(inputs)
    assert share_kept(layer, inputs, outputs) == pytest.approx(1, abs=0.1)


def on_gpus(project, steps, gpus, **sizes):
    model = tiny.make_model(project.folder / "model", **SIZES | sizes)
    own = [f"model.path={model}", "data.eval=null", "trainer.dtype=auto", "trainer.compile=false"]
    return [*project.add_gate(steps), *own, f"cluster.gpus_per_node={gpus}"]


def test_a_tensor_parallel_worker_survives_term_and_rejected_weights_and_stops(project):
    if torch.cuda.device_count() == 1:
        project.env |= many_gpus(2)
        project.inject(MANY_GPUS.read_text())
    project.inject(DAMAGE_VERSION_3)
    project.env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with project.start(*on_gpus(project, 8, gpus=2), "rollout.tensor_parallel=2") as command:
        project.allow(1)
        (worker,) = project.processes("rollout")
        shards = [each for each in worker.children() if "VLLM::Worker" in " ".join(each.cmdline())]
        assert len(shards) == 2
        assert not worker.environ().get("PYTORCH_CUDA_ALLOC_CONF")
        for process in (worker, *shards):
            process.terminate()  # as Slurm does when it preempts
        project.allow(6, after_attempt=1)
        assert "the hash of" in project.run.attempt(1).failure().message
        assert project.processes("rollout") == [worker]
        assert all(shard.is_running() and shard.status() != "zombie" for shard in shards)
        project.call("stop", "run")
    assert command.returncode == 0 and project.status()["state"] == "stopped"
    assert not project.processes() and not any(shard.is_running() for shard in shards)
    assert max(row["logprob_gap"] for row in project.steps()) < 0.05
    project.call("verify", "run")


def take_all_but(size):
    torch.cuda.empty_cache()
    return torch.empty(int(torch.cuda.mem_get_info()[0] - size), dtype=torch.uint8, device="cuda")


def suspend_sleeping_worker(project, step):
    """Lets `step` go ahead, and catches the worker while the trainer has the GPU."""
    (worker,), attempt = project.processes("rollout"), project.run.attempt(2)
    assignment = Path(worker.cmdline()[-1])
    mailbox = Mailbox(assignment.parent, assignment.stem)
    project.wait_for("the worker to wake", lambda: attempt.pointer().turn == "rollout")
    project.allow(step, wait=False)
    while (
        mailbox.status().asleep != attempt.pointer().weights or attempt.pointer().turn != "trainer"
    ):
        time.sleep(0.002)
    worker.suspend()
    return worker


def test_a_run_completes_though_memory_is_taken_from_the_trainer_and_then_a_worker(project):
    """It needs the GPU to itself. The roles take turns, so each has to get its memory anew."""
    sizes = {"vocab_size": 151936, "max_position_embeddings": 4096, "eos_token_id": None}
    arguments = on_gpus(project, 6, gpus=1, **sizes, num_key_value_heads=4, num_hidden_layers=8)
    arguments += ["trainer.micro_batch_tokens=null", "checkpoint.every_steps=100"]
    arguments += ["rollout={sleep: true, max_staleness: 0, group_size: 16, max_new_tokens: 704}"]
    (project.folder / "rewards.py").write_text(tiny.GATED_REWARDS.replace(VOWELS, NOISE))
    with project.start(*arguments) as command:
        project.allow(2)
        plan, attempt = project.run.attempt(1).record().memory, project.run.attempt(1)
        project.wait_for("the worker", lambda: "serving 1-v000002" in project.logs())
        # The worker's cache will be free again when it sleeps.
        peak = project.steps()[-1]["peak_memory_bytes"]
        taken = take_all_but(0.85 * peak - plan.worker.cache_bytes)
        project.allow(3, after_attempt=1)
        assert attempt.failure().kind == "memory"
        del taken
        torch.cuda.empty_cache()

        worker = suspend_sleeping_worker(project, step=4)
        project.allow(4)
        taken = take_all_but(0.5 * plan.worker.cache_bytes)
        worker.resume()
        project.wait_for("a second shortage", lambda: project.run.submission(1).shortages()[1:])
        del taken
        torch.cuda.empty_cache()
        project.allow(6, wait=False)
    status = project.status()
    print(*status["notes"], sep="\n")
    assert command.returncode == 0 and status["state"] == "completed"
    assert [each.role for each in project.run.submission(1).shortages()] == ["trainer", "rollout"]
    assert [row["attempt"] for row in project.steps()] == [1, 1, 2, 2, 2, 2]
    project.assert_each_prompt_trained_once(6, group=16)

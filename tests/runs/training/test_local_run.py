"""A whole run on this machine, and the commands that read it."""

import gzip
import json
import subprocess
import sys

import pytest
import torch
from harness import DELTAS, wait_for
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurmrl.cluster.state import job_state
from slurmrl.protocol.weights.deltas import read_version

# Loaded by the worker's interpreter at start-up. It makes an engine keep its first weights.
KEEP_OLD_WEIGHTS = """
import sys
if "slurmrl.rollout.main" in sys.orig_argv:
    from slurmrl.protocol.weights import deltas
    real, first = deltas.read_version, []
    def read_version(route):
        first[:] = first or list(real(route))
        return iter([(name, tensor.clone()) for name, tensor in first])
    deltas.read_version = read_version
"""
AGREEMENT = 1e-5


def test_the_model_learns(trained):
    scores = {r["step"]: r["eval_reward"] for r in trained.lines("metrics") if "eval_reward" in r}
    assert list(scores) == [0, 4, 8, 12]
    assert scores[0] < 0.3 and scores[12] > 0.7


def test_progress_shows_step_reward_rate_and_time_left(trained):
    line = next(
        line for line in trained.output.stdout.splitlines() if line.startswith("step  5/12")
    )
    assert f"reward {trained.steps()[4]['reward']:.3f}" in line
    assert "tokens/s" in line and line.endswith("left")


def test_metrics_has_a_row_for_each_step(trained):
    first, *rows = trained.lines("metrics")
    assert first["step"] == 0 and "loss" not in first
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["lr"] for row in rows[:3]] == [0.005, 0.01, 0.01]
    size = (trained.run.export / "model.safetensors").stat().st_size
    assert {row["weights_bytes"] for row in rows} == {size}


def test_the_phases_add_up_and_both_roles_say_how_they_spent_their_time(trained):
    rows = trained.steps()
    for row in rows:
        phases = [row[f"{name}_seconds"] for name in ("checkpoint", "wait", "update", "publish")]
        assert sum(phases) == pytest.approx(row["step_seconds"]) and min(phases[1:]) > 0
        assert 0 < row["trainer_idle_share"] < 1
        assert row["staleness_mean"] <= row["staleness_max"] and row["sync_write_seconds"] > 0
    idle = [row["rollout_idle_share"] for row in rows if row["rollout_idle_share"] is not None]
    assert len(idle) >= len(rows) / 2 and 0 <= min(idle) < 1 and max(idle) <= 1
    assert (
        max(row["sync_load_seconds"] for row in rows)
        >= max(row["sync_pause_seconds"] for row in rows)
        > 0
    )
    assert trained.status()["bottleneck"] in ("trainer", "rollout", "neither")
    assert "(idle: trainer" in trained.call("status", "run").stdout


def test_a_chosen_step_has_a_trace(trained):
    trace = gzip.decompress((trained.run.attempt(1).traces / "trainer-step-3.json.gz").read_bytes())
    assert any("AdamW" in event.get("name", "") for event in json.loads(trace)["traceEvents"])
    assert len(list(trained.run.attempt(1).traces.glob("trainer-*"))) == 1


def test_generation_overlaps_training_within_the_staleness_bound(trained):
    assert {row["staleness_max"] for row in trained.steps()} == {0, 1}


def test_samples_have_their_rows_columns_and_rewards(trained):
    trained.assert_each_prompt_trained_once(12)
    for sample in trained.lines("samples", "--json"):
        assert (sample["prompt"], sample["answer"]) == (f"say {sample['row']}", str(sample["row"]))
        assert sample["reward"] == sum(letter in "aeiou" for letter in sample["completion"]) / 8
    assert "--- step 12, row" in trained.call("samples", "run").stdout


def test_status_and_logs(trained):
    status = trained.status()
    expected = {"state": "completed", "step": 12, "attempt": 1, "job_id": None, "error": None}
    assert {name: status[name] for name in expected} == expected
    assert "12 of 12" in trained.call("status", "run").stdout
    logs = trained.call("logs", "run", "-f").stdout
    assert "[trainer-node0-0]" in logs and "[rollout-node0-0]" in logs


def test_nothing_is_left_running_and_old_files_are_gone(trained):
    assert trained.processes() == []
    kept = sorted(path.name for path in trained.run.checkpoints.iterdir())
    assert kept == ["1-step-000010", "1-step-000012", "LATEST"]
    assert (trained.run.checkpoints / "LATEST").read_text() == "1-step-000012\n"
    assert sorted(path.name for path in trained.run.weights.iterdir()) == ["1-v000012", "LATEST"]


def test_transformers_loads_the_export(trained):
    model, report = AutoModelForCausalLM.from_pretrained(
        trained.run.export, output_loading_info=True
    )
    assert not any(report.values())
    state = dict(read_version([trained.run.checkpoints / "1-step-000012"]))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, state[f"weight/{name}"].bfloat16())
    assert AutoTokenizer.from_pretrained(trained.run.export).chat_template


@pytest.mark.full
def test_vllm_loads_the_export(trained, vllm):
    program = f"""
import json, os
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0",
                  VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
from vllm import LLM, SamplingParams
llm = LLM({str(trained.run.export)!r}, dtype="float32", enforce_eager=True, block_size=32,
          kv_cache_memory_bytes=1 << 24, gpu_memory_utilization=0.05)
chat = [{{"role": "user", "content": "say 1"}}]
print(json.dumps(llm.chat(chat, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text))
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    reply = json.loads(next(line for line in output.splitlines() if line.startswith('"')))
    assert sum(letter in "aeiou" for letter in reply) >= 6


@pytest.mark.parametrize(
    ("engine", "keeps_old_weights"),
    [
        ("transformers", False),
        ("transformers", True),
        ("vllm", False),
        pytest.param("vllm", True, marks=pytest.mark.full),
    ],
)
def test_sampler_and_trainer_agree_after_updates(project, request, engine, keeps_old_weights):
    if engine == "vllm":
        request.getfixturevalue("vllm")
    if keeps_old_weights:
        project.inject(KEEP_OLD_WEIGHTS)
    options = ["rollout.max_staleness=0", "rollout.temperature=0.7", "data.eval=null"]
    options += ["trainer.max_logprob_gap=null"] if keeps_old_weights else DELTAS
    project.call("config.yaml", f"rollout.engine={engine}", *options, "tracking.profile_steps=2")
    assert (project.run.attempt(1).traces / "rollout-step-2.json.gz").exists()
    gaps = [row["logprob_gap"] for row in project.steps()]
    assert gaps[0] < AGREEMENT
    if keeps_old_weights:
        assert min(gaps[1:]) > 0.05
    else:
        assert max(gaps) < AGREEMENT
        project.assert_deltas_were_served()


def test_a_failing_reward_ends_the_run_with_its_traceback(project):
    (project.folder / "rewards.py").write_text("def vowels(**columns):\n    return 1 / 0\n")
    error = project.call("config.yaml", expect=1).stderr
    for shown in (error, project.status()["error"]):
        assert "ZeroDivisionError" in shown and 'rewards.py", line 2' in shown
    assert project.status()["state"] == "failed"
    assert project.processes() == []


@pytest.mark.parametrize("module", ["trainers", "rollout"])
def test_a_failing_process_ends_the_run_with_its_own_error(project, module):
    """On the second rank, so that the first sees only a broken connection."""
    project.inject(f"""
import os, sys
if "slurmrl.{module}.main" in sys.orig_argv and os.environ.get("RANK") != "0":
    from slurmrl.runtime.process import Process
    real = Process.report
    def report(self, **changes):
        if self.status.beat and "failure" not in changes:
            raise MemoryError("the real cause")
        real(self, **changes)
    Process.report = report
""")
    ranks = 2 if module == "trainers" else 1
    error = project.call("config.yaml", f"trainer.cpu_ranks={ranks}", expect=1).stderr
    assert error.endswith("MemoryError: the real cause\n")
    assert project.status()["error"].endswith("MemoryError: the real cause")
    assert project.processes() == []


def test_when_the_command_is_killed_the_run_saves_and_nothing_stays(project):
    command = project.start("config.yaml", "trainer.steps=9999", "checkpoint.every_steps=9999")
    project.wait_for_steps(2)
    command.kill()
    command.wait()
    wait_for("the run to stop", lambda: not job_state(project.run.submission(1)).is_alive)
    assert project.processes() == []
    status = project.status()
    assert status["state"] == "stopped" and status["checkpoint_step"] == status["step"] >= 2

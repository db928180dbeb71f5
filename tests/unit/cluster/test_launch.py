"""The plan, the environments that it gives, the rendered scripts, and refusals before any run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import SUPPORT

from slurmrl.cluster.backends.slurm import commands, states
from slurmrl.cluster.backends.slurm.script import render
from slurmrl.cluster.node.environment import NodeEnvironment
from slurmrl.cluster.node.restarts import reason_to_give_up
from slurmrl.cluster.node.roles import Workers
from slurmrl.cluster.plan.placement import NodePlan, make_extra_plan, make_plan
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Cluster, Config
from slurmrl.protocol.clock import awake_time
from slurmrl.protocol.exchange.mailbox import Status
from slurmrl.protocol.run.attempt import Failure
from slurmrl.protocol.run.submission import JobRef


@pytest.fixture
def configure(project):
    defaults = ["cluster.backend=slurm", "cluster.gpus_per_node=null"]
    return lambda text: load_config(project.folder / "config.yaml", defaults + text.split())


@pytest.mark.parametrize(
    ("overrides", "nodes"),
    [
        ("", [NodePlan(1, (0,), ((0,),))]),
        ("cluster.placement=colocate", [NodePlan(1, (0,), ((1,),))]),
        (
            "cluster.placement=shared trainer.nodes=3 rollout.nodes=3",
            [NodePlan(1, (0,), ((0,),))] * 3,
        ),
        (
            "rollout.nodes=2 cluster.gpus_per_node=4 rollout.tensor_parallel=2",
            [NodePlan(4, (0, 1, 2, 3)), *[NodePlan(workers=((0, 1), (2, 3)))] * 2],
        ),
        (
            "cluster.placement=colocate cluster.gpus_per_node=4 cluster.rollout_gpus=3",
            [NodePlan(1, (0,), ((1,), (2,), (3,)))],
        ),
        ("cluster.gpus_per_node=0 trainer.cpu_ranks=2", [NodePlan(2, (), ((),))]),
    ],
)
def test_plan(configure, overrides, nodes):
    assert list(make_plan(configure(overrides)).nodes) == nodes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.placement=shared trainer.nodes=2 rollout.nodes=3", "must be equal"),
        ("cluster.placement=colocate cluster.gpus_per_node=1", "GPUs for both roles"),
        ("cluster.rollout_gpus=1", "only to cluster.placement=colocate"),
        ("cluster.gpus_per_node=4 rollout.tensor_parallel=3", "does not divide"),
        ("cluster.gpus_per_node=0 rollout.tensor_parallel=2", "needs vLLM on GPUs"),
    ],
)
def test_an_impossible_plan_is_refused(configure, overrides, message):
    with pytest.raises(BadInput, match=message):
        make_plan(configure(overrides))


def test_gpus_are_sliced_as_strings_and_a_surrounding_rank_is_dropped(configure):
    options = "cluster.placement=colocate trainer.nodes=2 cluster.gpus_per_node=4"
    plan = make_plan(configure(f"{options} rollout.tensor_parallel=2"))
    inherited = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,7,5", "ROCR_VISIBLE_DEVICES": "0,1,2,3"}
    node = NodeEnvironment(plan, 1, Path("/s"), inherited | {"RANK": "9", "MASTER_PORT": "1"})
    rank, worker = node.for_rank(1, spans_hosts=True), node.for_worker(0, 2, Config())
    assert (rank["CUDA_VISIBLE_DEVICES"], rank["RANK"], rank["WORLD_SIZE"]) == (
        "GPU-a,GPU-b",
        "3",
        "4",
    )
    assert worker["CUDA_VISIBLE_DEVICES"] == "7,5"
    assert not {"RANK", "MASTER_PORT", "ROCR_VISIBLE_DEVICES"} & set(worker)


@pytest.mark.parametrize("placement", ["separate", "colocate", "shared", "extra"])
def test_shellcheck_passes(project, configure, require, placement):
    require(None if shutil.which("shellcheck") else "needs shellcheck")
    config = configure("cluster.time=4h cluster.env.A=$(x)'y")
    config = config.with_values({"cluster.placement": None if placement == "extra" else placement})
    plan, extra = (
        (make_extra_plan(config), 1) if placement == "extra" else (make_plan(config), None)
    )
    script = render(config, plan, project.run, project.run.submission(1), extra)
    result = subprocess.run(["shellcheck", "-"], input=script, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout


def test_dry_run_prints_the_script_alone_and_creates_nothing(project):
    before = sorted(project.folder.rglob("*"))
    project.env = {"PATH": "/nonexistent", "PYTHONPROFILEIMPORTTIME": "1"}
    options = "cluster.backend=slurm cluster.gpus_per_node=8 rollout.nodes=2 model.path=not/fetched"
    omitted = ["cluster.memory_gb_per_gpu=null", "cluster.time=2-0"]
    omitted += ["cluster.sbatch={qos: low, exclusive: true, requeue: null}"]
    result = project.call("run", "config.yaml", *options.split(), *omitted, "--dry-run")
    assert result.stdout.startswith("#!/bin/bash\n")
    directives = set(re.findall(r"#SBATCH (.*)", result.stdout))
    assert {"--nodes=3", "--gres=gpu:8", "--cpus-per-task=64", "--time=2-00:00:00"} < directives
    assert {"--qos=low", "--exclusive"} < directives
    assert "--mem" not in result.stdout and "--requeue" not in directives
    assert sorted(project.folder.rglob("*")) == before
    assert "jinja2" in light_imports(result.stderr)


def light_imports(profile):
    imported = set(re.findall(r"\| +(\S+)$", profile, re.MULTILINE))
    assert not imported & {"torch", "transformers", "mlflow", "vllm", "datasets", "pyarrow"}
    return imported


def test_help_and_status_import_nothing_heavy(project):
    shutil.unpack_archive(SUPPORT / "releases/format-1.tar.xz", project.folder, filter="data")
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    for command in (["--help"], ["status"], ["status", "run"]):
        assert "typer" in light_imports(project.call(*command).stderr)


@pytest.mark.parametrize(
    ("override", "file", "content", "message"),
    [
        ("trainer.stpes=1", None, None, "Did you mean 'steps'?"),
        ("data.train=nope.jsonl", None, None, "data.train: there is no file"),
        ("model.path=./nope", None, None, "model.path: there is no folder"),
        ("model.path=no/such-model", None, None, "model.path: 'no/such-model' is not a folder"),
        ("rewards=['nope.py:f']", None, None, "rewards.0.fn: there is no file"),
        ("rewards=['rewards.py:vowel']", None, None, "Did you mean 'vowels'?"),
        ("seed=0", "rewards.py", "import nope", "No module named 'nope'"),
        ("seed=0", "eval.jsonl", '{"prompt": "a"}\n{"prompt": \n', "eval.jsonl, line 2"),
        ("rollout.max_new_tokens=120", None, None, "exceed the model's 128 positions"),
        ("cluster.gpus_per_node=99", None, None, "the plan needs 99 GPUs"),
        ("run_dir=.", None, None, "is not an empty folder"),
        ("run_dir=config.yaml/run", None, None, "cannot create"),
    ],
)
def test_bad_input_exits_2_before_anything_is_created(project, override, file, content, message):
    if file:
        (project.folder / file).write_text(content)
    before = sorted(project.folder.rglob("*"))
    project.env["HF_HUB_OFFLINE"] = "1"
    result = project.call("config.yaml", override, expect=2)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert result.stdout == ""
    after = [path for path in project.folder.rglob("*") if "__pycache__" not in path.parts]
    assert sorted(after) == before


def test_text_survives_an_ascii_locale(project):
    project.env["PYTHONIOENCODING"] = "ascii"
    options = ["cluster.env.NAME=Zoë", "cluster.backend=slurm", "--dry-run"]
    assert "export NAME='Zoë'" in project.call("config.yaml", *options).stdout


def test_a_failed_query_means_unknown_not_dead(monkeypatch, tmp_path):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'Socket timed out' >&2; exit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (status,) = states.query([JobRef("login", 1, 0.0, "1")], None).values()
    assert status.is_alive and not status.is_known
    assert states.translate("1", "SUSPENDED").is_alive
    assert states.translate("1", "CONFIGURING").state == "pending"


def test_the_batch_script_outlasts_an_outage_of_the_controller(project, configure, tmp_path):
    """Real Slurm would take minutes to show this, so its commands fail here on cue."""
    config, submission = configure(""), project.run.submission(1)
    submission.folder.mkdir(parents=True)
    submission.mark("began", "7-0")
    calls = tmp_path / "calls"
    for name in ("srun", "squeue", "sleep", "sbatch", "scontrol"):
        is_up = f"(( $(grep -c 'scontrol requeue' {calls}) >= 3 ))"
        recovers = f"[[ $1 == show ]] || {is_up}" if name == "scontrol" else "false"
        (tmp_path / name).write_text(f'#!/bin/bash\necho {name} "$1" >>{calls}\n{recovers}\n')
        (tmp_path / name).chmod(0o755)
    script = render(config, make_plan(config), project.run, submission)
    (submission.folder / "origin.json").mkdir()  # unreadable, which is no proof that it is gone
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", "-c", script], env=environment).returncode == 0
    assert calls.read_text().count("scontrol requeue") == 3


def test_a_configless_site_is_still_found_from_within_another_job(monkeypatch):
    monkeypatch.setenv("SLURM_CONF_SERVER", "controller:6817")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")
    passed = commands.call("env").stdout.splitlines()
    assert "SLURM_CONF_SERVER=controller:6817" in passed and "SLURM_MEM_PER_CPU=1" not in passed


def test_only_a_worker_that_can_start_at_once_is_given_first_call(tmp_path):
    workers = Workers("worker", ["starting", "loading", "serving"], tmp_path, Cluster(), None)
    for child, is_loading in zip(workers.children[1:], (True, False), strict=True):
        child.status = Status(is_ready=True, is_loading=is_loading)
        child._last_progress = awake_time()
    assert workers.ready == ["serving"]


def test_when_restarts_end():
    killed, error = Failure("killed", "killed"), Failure("trace\nValueError: x", step=3)
    assert reason_to_give_up([killed, killed], 2) is None
    assert "The last error: killed" in reason_to_give_up([killed, killed, None], 2)
    assert "cluster.time" in reason_to_give_up([None] * 3, 2)
    assert reason_to_give_up([error, error], 5) == error.message
    assert reason_to_give_up([error, Failure(error.message, step=4)], 5) is None


def test_a_worker_inherits_no_expandable_segments(configure):
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    inherited["PYTORCH_ALLOC_CONF"] = "expandable_segments:True,max_split_size_mb:64"
    node = NodeEnvironment(make_plan(configure("cluster.gpus_per_node=8")), 0, Path(), inherited)
    worker = node.for_worker(1, tensor_parallel=4, config=Config())
    assert worker["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64"
    assert worker["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    assert node.for_rank(0, False)["PYTORCH_ALLOC_CONF"] == inherited["PYTORCH_ALLOC_CONF"]


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}])
def test_a_diffusion_worker_has_expandable_segments_unless_the_user_chose(configure, own):
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1"} | own
    node = NodeEnvironment(make_plan(configure("cluster.gpus_per_node=2")), 0, Path(), inherited)
    worker = node.for_worker(0, 1, Config().with_values({"model.kind": "diffusion"}))
    found = {name: value for name, value in worker.items() if name.endswith("_ALLOC_CONF")}
    assert found == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})

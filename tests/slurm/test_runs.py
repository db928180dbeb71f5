"""Whole runs through real sbatch, on the sandbox's four nodes."""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from harness import ROOT, wait_for

from slurmrl.protocol.run.directory import Run

# Reports where it runs, and what it sees there.
WITNESS = """
import json, os, socket, sys, zlib
import slurmrl.rewards
from helper import count

NAMES = "CUDA_VISIBLE_DEVICES TEXT RANK APPTAINER_CONTAINER PYTHONPATH FROM_SETUP"

def vowels(completions, **columns):
    if completions == ["1"] * len(completions):  # submission's trial, on the login node
        return [0.0] * len(completions)
    seen = {name: os.environ.get(name) for name in NAMES.split()}
    seen |= {"python": sys.executable, "slurmrl": slurmrl.rewards.__file__}
    for name in ("HF_TOKEN", "MLFLOW_TRACKING_PASSWORD"):
        seen[name] = zlib.crc32(os.environ.get(name, "").encode())
    with open(f"seen-{socket.gethostname()}-{os.getppid()}.json", "w") as file:
        json.dump(seen, file)
    return [count(text) for text in completions]
"""
HELPER = "def count(text):\n    return sum(letter in 'aeiou' for letter in text) / 8\n"
TEXT = """a b,c=d 'e' "f" #g %j $(touch injected) `h` \\ é\n $HOME"""
SECRETS = {"HF_TOKEN": "made-up-hub-token", "MLFLOW_TRACKING_PASSWORD": '"made, up $(x) #é"'}


@pytest.fixture
def image(tmp_path, require):
    tools, path = ("apptainer", "apt-get", "mksquashfs"), tmp_path / "cpu.sqsh"
    require(None if all(map(shutil.which, tools)) else f"needs {', '.join(tools)}")
    subprocess.run([ROOT / "tests/tools/cpu-image", path, sys.executable], check=True)
    yield path
    path.unlink()


def assert_text_and_secrets_arrived(project):
    for _, own in seen(project):
        assert own["TEXT"] == TEXT and Path(own["slurmrl"]).is_relative_to(project.run.root)
        assert all(own[name] == zlib.crc32(secret.encode()) for name, secret in SECRETS.items())
    assert seen(project) and not (project.folder / "injected").exists()
    written = b"".join(p.read_bytes() for p in project.run.root.rglob("*") if p.is_file())
    assert b"made-up-hub" not in written and b"made, up" not in written


def witness(project):
    (project.folder / "rewards.py").write_text(WITNESS)
    (project.folder / "helper.py").write_text(HELPER)


def seen(project):
    paths = project.folder.glob("seen-*.json")
    return [(path.name.split("-")[1], json.loads(path.read_text())) for path in paths]


def assert_completed(project, slurm, steps):
    status = project.status()
    assert (status["state"], status["step"], status["attempt"]) == ("completed", steps, 1)
    assert "JobState=COMPLETED" in slurm.call(f"scontrol show job {status['job_id']}")
    project.assert_each_prompt_trained_once(steps)
    assert (project.run.export / "model.safetensors").exists()
    assert slurm.jobs() == []
    assert project.processes() == []


def test_two_trainer_nodes_and_two_rollout_nodes_with_vllm(project, slurm, vllm):
    witness(project)
    options = ["trainer.nodes=2", "rollout.nodes=2", "rollout.engine=vllm", "trainer.zero_stage=3"]
    project.call("config.yaml", *options, "trainer.steps=20", "rollout.max_staleness=0", "--wait")
    assert_completed(project, slurm, 20)
    assert {host for host, _ in seen(project)} == {"node3", "node4"}
    logs = sorted(path.stem for path in project.run.attempt(1).logs.iterdir())
    assert logs == ["rollout-node2-0", "rollout-node3-0", "trainer-node0-0", "trainer-node1-0"]
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-3


def test_colocate_in_a_container_splits_the_gpus_and_asks_in_proportion(project, slurm, image):
    witness(project)
    (project.folder / "helper.py").write_text(f"import only_in_the_job\n{HELPER}")
    (extra := project.folder.parent / "extra modules").mkdir()
    (extra / "only_in_the_job.py").touch()
    (extra / "only_in_the_job-1.2.dist-info").mkdir()
    project.run = Run(project.folder.parent / "my run's 100%")
    project.env |= SECRETS | {"PYTHONPATH": "/of/the/host"}
    container = {"image": str(image), "mounts": [f"{extra}:/mnt:ro"], "options": ["--no-privs"]}
    (project.folder / "site.yaml").write_text(json.dumps({"cluster": {"container": container}}))
    project.env["DS_ACCELERATOR"] = "cpu"  # the sandbox's GPUs are pretend ones
    project.env["SBATCH_TIMELIMIT"] = "5"  # as from a profile; the config wins
    options = ["cluster.placement=colocate", "cluster.gpus_per_node=3", "cluster.rollout_gpus=1"]
    options += [f"cluster.env.TEXT={TEXT}", "cluster.env.PYTHONPATH=/mnt", "--profile=site.yaml"]
    submitted = project.call("config.yaml", *options, f"run_dir={project.run.root}", "-t", "90m")
    assert "warning: rewards.0.fn needs only_in_the_job" in submitted.stderr
    job = slurm.call(f"scontrol show job {project.status()['job_id']}")
    for request in ("NumCPUs=24", "mem=144G", "gres:gpu:3", "TimeLimit=01:30:00", "NumNodes=1"):
        assert request in job
    wait_for("the ranks", lambda: len(project.processes("trainers")) == 2)
    ranks = [process.environ() for process in project.processes("trainers")]
    mounted = Path(f"/proc/{project.processes('trainers')[0].pid}/mountinfo").read_text()
    assert f" {ranks[0]['SLURMRL_CACHE_DIR']} rw" in mounted  # for compiled kernels
    assert sorted((r["CUDA_VISIBLE_DEVICES"], r["LOCAL_RANK"]) for r in ranks) == [
        ("0,1", "0"),
        ("0,1", "1"),
    ]
    wait_for("the job", lambda: not slurm.jobs())
    assert_completed(project, slurm, 6)
    ((_, own),) = seen(project)
    assert own["CUDA_VISIBLE_DEVICES"] == "2" and own["APPTAINER_CONTAINER"] == str(image)
    assert own["python"] != sys.executable and "/of/the/host" not in own["PYTHONPATH"]
    (environment,) = project.status()["provenance"]["submissions"][0]["environments"]
    assert environment["packages"]["only-in-the-job"] == "1.2"
    assert_text_and_secrets_arrived(project)


def test_shared_on_two_nodes_needs_nothing_outside_the_run_directory(project, slurm, model):
    """Also with sleeping workers, a hostile path, and a surrounding job's variables."""
    witness(project)
    shutil.copytree(model, project.folder / "model")
    name = """my "run" #1 100%j $(x)'"""
    project.run = Run(project.folder / name)
    project.env |= {"SLURM_NTASKS": "7", "SLURM_MEM_PER_CPU": "1", "RANK": "5"}
    project.env |= SECRETS | {"SBATCH_EXPORT": "NONE"}
    blocker = slurm.call("sbatch --parsable -N4 --exclusive --wrap 'sleep 600'")
    options = [
        "cluster.placement=shared",
        "trainer.nodes=2",
        "rollout.nodes=2",
        "rollout.sleep=true",
    ]
    named = [f"run_dir={name}", f"name={name}", f"cluster.env.TEXT={TEXT}"]
    named += ["cluster.setup=export FROM_SETUP=$SLURM_JOB_NUM_NODES$UNSET"]
    project.call("config.yaml", *options, *named, "model.path=model")
    assert project.status()["state"] == "pending"
    assert name in slurm.call("squeue -h -o %j")
    for original in ("rewards.py", "helper.py", "train.jsonl", "eval.jsonl", "config.yaml"):
        (project.folder / original).unlink()
    shutil.rmtree(project.folder / "model")
    slurm.call(f"scancel {blocker}")
    wait_for("the job", lambda: not slurm.jobs())
    assert_completed(project, slurm, 6)
    assert {(own["FROM_SETUP"], own["RANK"]) for _, own in seen(project)} == {("2", None)}
    assert_text_and_secrets_arrived(project)
    assert project.run.submission(1).job_logs()


def test_a_job_that_slurm_refuses_leaves_nothing(project, slurm):
    error = project.call("config.yaml", "cluster.partition=nope", "run_dir=a/b", expect=2).stderr
    assert "partition" in error and "Traceback" not in error
    assert not (project.folder / "a").exists()


def test_gpus_that_torch_cannot_use_fail_the_job_instead_of_idling(project, slurm):
    options = ["cluster.gpus_per_node=1", "rollout.engine=transformers"]
    error = project.call("config.yaml", *options, "--wait", expect=1).stderr
    assert "Install a build of torch" in error
    assert "JobState=FAILED" in slurm.call(f"scontrol show job {project.status()['job_id']}")
    assert project.processes() == []

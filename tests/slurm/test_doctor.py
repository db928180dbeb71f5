"""`doctor`, on the sandbox's nodes."""

import re
import subprocess

import pytest
import yaml

LACKS_A_PACKAGE = """
import sys
if "slurmrl.cluster.side_jobs.probe" in sys.orig_argv:
    sys.modules |= dict.fromkeys(["deepspeed", "mlflow", "math_verify", "vllm"])
"""


@pytest.fixture
def profile(project, slurm, tmp_path):
    project.env |= {"XDG_CONFIG_HOME": str(tmp_path), "SLURMRL_PROFILE": ""}
    return tmp_path / "slurmrl/profile.yaml"


def test_doctor_tries_two_nodes_and_writes_a_profile_that_a_run_takes(project, slurm, profile):
    text = project.call("doctor", "--write", "-J", "x", expect=2).stderr
    assert "name belongs in a config" in text
    text = project.call("doctor", "--write", "cluster.env.DS_ACCELERATOR=cpu", "-t", "2h").stdout
    assert "normal (default): 4 nodes with 4 GPUs" in text
    assert len(set(re.findall(r"^Node (node\d)\n", text, re.MULTILINE))) == 2
    assert text.count("GPUs     4 x") == text.count(", deepspeed 0.") == 2
    assert text.count("renders  through osmesa, with llvmpipe") == 2
    assert float(re.search(r"all-reduce of 16 MiB over gloo.*: (\S+) GB/s", text)[1]) > 0
    written = yaml.safe_load(profile.read_text())["cluster"]
    assert written.items() >= {"partition": "normal", "gpus_per_node": 4, "time": "2h"}.items()
    assert not list(project.folder.glob("doctor-*"))
    script = project.call("config.yaml", "--dry-run").stdout
    assert "--partition=normal" in script and "--time=02:00:00" in script
    assert "exists already" in project.call("doctor", "--write", expect=2).stderr


def test_doctor_names_what_a_node_lacks_and_saves_nothing(project, slurm, profile):
    project.inject(LACKS_A_PACKAGE)
    error = project.call("doctor", "--write", "--nodes=1", expect=1).stderr
    assert re.search(r"node\d: import deepspeed: ModuleNotFoundError", error)
    assert re.search(r"node\d: GPUs: ", error)  # they are only pretended
    assert not profile.exists() and list(project.folder.glob("doctor-*/task-0.log"))


def test_doctor_finds_a_folder_that_the_nodes_do_not_see(project, slurm, tmp_path):
    (local := tmp_path / "local").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", local], check=True)
    try:
        error = project.call("doctor", "--folder", local, expect=1).stderr
    finally:
        subprocess.run(["umount", local], check=True)
    assert f"the nodes may not see {local}" in error

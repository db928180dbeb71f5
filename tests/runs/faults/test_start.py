"""What makes a resume quick, in real local runs."""

import shutil
import zipfile

import pytest
from harness import COLD, Project

SHARDED = ["trainer.cpu_ranks=2", "trainer.zero_stage=3"]
# The trainer fails if it reads a tensor of the original model.
NO_ORIGINALS = """
import sys
if "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.models.tensors.layout import Layout
    del Layout.read, Layout.read_part
"""
# The agent has seen a checkpoint, but the trainer finds none.
NO_CHECKPOINT = """
import sys
if "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.trainers.state import saver
    saver.find_lineage = lambda run, before: None
"""
# The trainer compiles only once a worker has delivered, and so waits for ever if none can.
ROLLOUTS_FIRST = """
import sys, time
if "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.trainers.state.saver import Saver
    def warm_up(saver, real=Saver.warm_up):
        for _ in range(1200):
            if any(saver.attempt.rollouts.iterdir()):
                return real(saver)
            time.sleep(0.1)
        raise SystemExit("no rollouts came")
    Saver.warm_up = warm_up
"""


def test_a_resume_reads_no_original_weights_and_serves_before_it_compiles(trained, tmp_path):
    shutil.copytree(trained.run.root, tmp_path / "run")
    project = Project(tmp_path)
    project.inject(NO_ORIGINALS + ROLLOUTS_FIRST)
    project.call("resume", "run", "trainer.steps=13", "cluster.max_restarts=0", *SHARDED)
    step = project.steps()[-1]
    assert (step["attempt"], step["step"]) == (2, 13)
    assert step["reward"] > 0.7 and step["logprob_gap"] < 1e-3
    log = (project.run.attempt(2).logs / "trainer-node0-0.log").read_text()
    assert "start: restoring the optimizer took" in log


@pytest.mark.full
def test_a_resume_compiles_nothing_and_gets_past_kernels_that_are_bad(project, tmp_path):
    project.env |= COLD | {"SLURMRL_CACHE_DIR": str(tmp_path / "cache")}
    project.env["TORCH_LOGS"] = "+torch._inductor.codecache"

    def trainer_log(attempt):
        return (project.run.attempt(attempt).logs / "trainer-node0-0.log").read_text()

    project.call("config.yaml", "trainer.steps=1", "trainer.compile=true")
    assert "fx graph cache miss" in trainer_log(1)
    project.call("resume", "run", "trainer.steps=2")
    assert "fx graph cache hit" in trainer_log(2) and "fx graph cache miss" not in trainer_log(2)

    # An archive that is whole, but whose code kills the process that loads it.
    (path,) = tmp_path.glob("cache/compiled/trainer-*")
    with zipfile.ZipFile(path) as archive:
        comment, entries = archive.comment, {n: archive.read(n) for n in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, content in entries.items():
            is_pickle = name.startswith(("inductor/fxgraph", "inductor/aotautograd"))
            archive.writestr(name, b"cos\n_exit\n(I9\ntR." if is_pickle else content)
    project.call("resume", "run", "trainer.steps=3")
    assert "exited with status 9" in project.run.attempt(3).failure().message
    assert [row["attempt"] for row in project.steps()] == [1, 2, 4]
    project.call("resume", "run", "trainer.steps=4")
    assert "fx graph cache miss" not in trainer_log(5) and project.steps()[-1]["attempt"] == 5


def test_a_model_that_expected_a_checkpoint_never_trains_without_one(trained, tmp_path):
    shutil.copytree(trained.run.root, tmp_path / "run")
    project = Project(tmp_path)
    project.inject(NO_CHECKPOINT)
    failed = project.call("resume", "run", "trainer.steps=13", "cluster.max_restarts=0", expect=1)
    assert "was to come from a checkpoint, but there is none" in failed.stderr
    assert project.status()["checkpoint_step"] == 12

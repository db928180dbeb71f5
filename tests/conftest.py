import os
import subprocess
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
import tiny
import warm
from harness import Project, Sandbox, slurm_sandbox
from hypothesis import settings

from slurmrl.config.schema import Config
from slurmrl.data.store import Row
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.pool import RewardPool

pytest.register_assert_rewrite("plain", "simulation")
# Tiny models gain nothing from threads, which would spin on the cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
warm.enable()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=4000)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def require():
    """Skip on a laptop that lacks something. In CI, nothing may be lacking."""

    def check(missing):
        if missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)

    return check


@pytest.fixture(scope="session")
def vllm(require):
    require(None if find_spec("vllm") else "needs vLLM; see tests/tools/vllm-on-cpu")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, model):
    project = Project(tiny.make_project(tmp_path / "project", model))
    yield project
    for process in project.processes():  # after a failed test
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def small_disk(project, require):
    disk = project.folder / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk]
    require(subprocess.run(mount, capture_output=True).returncode and "needs to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def scorer():
    """Makes a function that scores completions in real processes."""
    pools = []

    def make(*rewards, prompt="p", answer="ab", is_thinking=False, **columns):
        pools.append(pool := RewardPool(Config(rewards=list(rewards)), 1))
        row = Row(
            prompt,
            answer,
            {"prompt": prompt, "answer": answer, **columns},
            "set",
            is_thinking=is_thinking,
        )
        return lambda *texts: pool.submit(
            Batch(row, [*texts], [[1] * len(t) for t in texts])
        ).result()

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture(scope="session")
def trained(tmp_path_factory, model):
    """A finished local run of 12 steps, for tests that only read."""
    project = Project(tiny.make_project(tmp_path_factory.mktemp("trained"), model))
    options = ["trainer.steps=12", "trainer.warmup_steps=2"]
    project.output = project.call("config.yaml", *options, "tracking.profile_steps=[3]")
    return project


@pytest.fixture(scope="session")
def cluster(require):
    require(Sandbox.missing())
    with slurm_sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def accounting_slurm(require):
    """Like `cluster`, but sacct works."""
    require(Sandbox.missing(accounts=True))
    with slurm_sandbox(accounts=True) as sandbox:
        yield sandbox


@pytest.fixture
def slurm(cluster, project):
    """The sandbox, with `project` set to submit to it."""
    cluster.admit(project)
    yield cluster
    cluster.clear()

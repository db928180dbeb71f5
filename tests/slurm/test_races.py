"""Commands that race or are killed, and runs that are moved or copied, against Slurm's queue.

The jobs are held, so nothing trains. Each command is interrupted at the moments that matter.
"""

import multiprocessing
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import SUPPORT, wait_for

from slurmrl.api.control import scale, stop
from slurmrl.api.export import export, report
from slurmrl.api.resume import resume
from slurmrl.api.status import status
from slurmrl.cluster.backends.slurm import commands
from slurmrl.config.errors import BadInput
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.run.submission import Submission

HELD = ["cluster.backend=slurm", "cluster.sbatch.hold=true"]
MOMENTS = {
    "before it publishes": (Submission, "publish"),
    "before sbatch": (commands, "sbatch"),
    "after sbatch": (Submission, "record_job"),
}


def finished_run(slurm, request, folder, monkeypatch):
    request.addfinalizer(slurm.clear)
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)
    shutil.unpack_archive(SUPPORT / "releases/format-1.tar.xz", folder, filter="data")
    monkeypatch.chdir(folder)
    return Run(folder / "run")


@pytest.fixture
def run(cluster, request, tmp_path, monkeypatch):
    return finished_run(cluster, request, tmp_path, monkeypatch)


def queue(run, *options):
    return resume(run, [*HELD, "trainer.steps=6", *options])


@contextmanager
def meanwhile(moment, action):
    """Do `action` when the block first comes to that moment."""
    owner, name = MOMENTS[moment]
    real, actions = getattr(owner, name), [action]

    def interrupted(*arguments):
        if actions:
            actions.pop()()
        return real(*arguments)

    with patch.object(owner, name, interrupted):
        yield
    assert not actions


def elsewhere(command, *arguments):
    """Returns a function that tries the command on another login node."""

    def call():
        with patch.object(socket, "gethostname", lambda: "login2"), suppress(BadInput):
            command(*arguments)

    return call


def names(folder):
    return sorted(os.listdir(folder))


def release(slurm, job):
    slurm.call(f"scontrol release {job}")
    wait_for("the job to end", lambda: job not in slurm.jobs(), 60)


@pytest.mark.parametrize("moment", MOMENTS)
def test_of_two_resumes_one_is_accepted(run, cluster, moment):
    with meanwhile(moment, elsewhere(queue, run)), suppress(BadInput):
        queue(run)
    assert names(run.root / "submissions") == ["1", "2"]
    assert cluster.jobs() == run.submission(2).job_ids() != []


@pytest.mark.parametrize(("moment", "now"), [("before sbatch", False), ("after sbatch", True)])
def test_a_stop_during_a_resume_leaves_no_job(run, cluster, moment, now):
    with meanwhile(moment, elsewhere(stop, run, now)):
        queue(run)
    assert (status(run)["state"], cluster.jobs()) == ("stopped", [])


def test_of_four_resumes_at_once_one_is_accepted(run, cluster):
    """These race freely, as processes that leave the same barrier."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def race():
        barrier.wait()
        try:
            queue(run)
        except BadInput:
            os._exit(2)

    racers = [context.Process(target=race) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert sorted(racer.exitcode for racer in racers) == [0, 2, 2, 2]
    assert names(run.root / "submissions") == ["1", "2"]
    assert cluster.jobs() == run.submission(2).job_ids()


def test_a_suspended_job_is_alive_and_only_stop_now_cancels_it(run, cluster):
    (job,) = queue(run, "cluster.sbatch.hold=null", "cluster.setup=sleep 600").job_ids()
    wait_for("the job to start", lambda: status(run)["state"] == "running")
    cluster.call(f"scontrol suspend {job}")
    with pytest.raises(BadInput, match="the job is suspended"):
        queue(run)
    assert stop(run) == "running" and cluster.jobs() == [job]
    assert stop(run, now=True) == "running" and status(run)["state"] == "stopped"
    wait_for("an empty queue", lambda: not cluster.jobs())


def test_scale_counts_the_nodes_of_another_and_gives_way_to_a_stop(run, cluster):
    queue(run)
    with meanwhile("before it publishes", elsewhere(scale, run, 1)):
        assert len(scale(run, 2)) == 1
    assert len(cluster.jobs()) == 3
    with meanwhile("before it publishes", elsewhere(stop, run)):
        scale(run, 3)
    assert cluster.jobs() == []


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_resume_neither_blocks_the_next_nor_hides_its_job(run, cluster, moment):
    if not (child := os.fork()):
        try:
            with meanwhile(moment, lambda: os._exit(0)):
                queue(run)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    if moment == "after sbatch":
        with pytest.raises(BadInput, match="still pending"):
            queue(run)
    else:
        queue(run)
    assert cluster.jobs() == [status(run)["job_id"]]


def test_ctrl_c_after_sbatch_changes_nothing_even_if_the_job_cannot_be_cancelled(run, cluster):
    def interrupt():
        raise KeyboardInterrupt

    with meanwhile("after sbatch", interrupt), pytest.raises(KeyboardInterrupt):
        queue(run)
    assert (names(run.root / "submissions"), cluster.jobs()) == (["1"], [])

    no_answer = patch("slurmrl.cluster.backends.slurm.states._ask_squeue", return_value=None)
    with meanwhile("after sbatch", interrupt), no_answer, pytest.raises(KeyboardInterrupt):
        queue(run)
    (stray,), submission = cluster.jobs(), queue(run)
    release(cluster, stray)
    assert "is another job's" in (submission.folder / f"slurm-{stray}.log").read_text()
    assert cluster.jobs() == submission.job_ids() and run.highest_attempt() == 1


def test_a_copy_leaves_the_originals_jobs_alone_and_is_a_run_of_its_own(run, cluster):
    queue(run)
    scale(run, 1)
    side = export(run, Path("out"), HELD)
    jobs, copy = set(cluster.jobs()), Run(shutil.copytree(run.root, Path("copy")))
    found = status(copy)
    assert (found["state"], found["job_id"], found["extra_jobs"]) == ("stopped", None, [])
    assert "copy" in report(type(side)(copy.root / "exports/1")).error
    assert stop(copy, now=True) == "stopped" and scale(copy, 0) == []
    submission = queue(copy)
    assert str(run.root) not in submission.script_path.read_text()
    assert submission.config.run_dir == str(copy.root)
    assert stop(copy) == "pending" and set(cluster.jobs()) == jobs


def test_a_run_that_was_moved_in_the_queue_keeps_its_job_until_it_is_stopped(run, cluster):
    queue(run)
    moved = Run(run.root.rename("moved"))
    with pytest.raises(BadInput, match="the run was moved"):
        queue(moved)
    assert stop(moved) == "pending" and cluster.jobs() == []
    assert str(run.root) not in queue(moved).script_path.read_text()
    assert not run.root.exists()


def test_a_job_whose_run_is_moved_ends_and_does_not_requeue(run, cluster):
    waits = "touch began; until test -d moved; do sleep 0.1; done; exit 1"
    (job,) = queue(run, "cluster.sbatch.hold=null", f"cluster.setup={waits}").job_ids()
    wait_for("the job to start", Path("began").exists)
    moved = Run(run.root.rename("moved"))
    wait_for("an empty queue", lambda: not cluster.jobs(), 60)
    assert "is gone" in (moved.submission(2).folder / f"slurm-{job}.log").read_text()
    assert queue(moved).job_ids() == cluster.jobs() and not run.root.exists()


def test_jobs_are_recognized_behind_a_link_with_an_odd_name(run, cluster):
    Path("100%j é").symlink_to(run.root)
    linked = Run(Path("100%j é"))
    queue(linked)
    side = export(linked, Path("out"), HELD)
    assert report(side).state == status(linked)["state"] == status(run)["state"] == "pending"
    assert stop(run) == "pending" and cluster.jobs() == [report(side).job_id]


def test_a_job_id_that_slurm_has_used_again_is_not_the_runs(run, cluster):
    submission = queue(run)
    cluster.call(f"scancel {submission.job_ids()[0]}")
    submission.mark("job", other := cluster.call("sbatch --parsable --hold --wrap true"))
    assert stop(run) == "stopped" and cluster.jobs() == [other]


def test_a_job_that_was_taken_for_dead_gives_way_to_the_resume(run, cluster):
    first = queue(run)
    with patch("slurmrl.cluster.backends.slurm.states._ask_squeue", return_value=[]):
        second = queue(run)
    release(cluster, first.job_ids()[0])
    assert first.ending().state == "stopped" and run.highest_attempt() == 1
    assert cluster.jobs() == second.job_ids()


# With one cluster, a command that forgets its name would still reach it. This one does not.
ONLY_BY_NAME = """#!/bin/bash
[[ $* =~ --clusters=sandbox|-M\\ sandbox ]] || grep -qs -e --clusters=sandbox -- "${{@: -1}}" ||
    {{ echo "$0 $*" >>{folder}/nameless; exit 1; }}
exec {real} "$@"
"""


def test_every_call_names_the_cluster(accounting_slurm, request, tmp_path, monkeypatch):
    slurm = accounting_slurm
    run = finished_run(slurm, request, tmp_path, monkeypatch)
    for name in ("sbatch", "scancel", "scontrol", "squeue", "sacct"):
        (tmp_path / name).write_text(ONLY_BY_NAME.format(folder=tmp_path, real=shutil.which(name)))
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    submission = queue(run, "cluster.sbatch.clusters=sandbox", "cluster.setup=false")
    with pytest.raises(BadInput, match="still pending"):
        queue(run)
    side = export(run, Path("out"))
    assert report(side).state == "pending" and len(scale(run, 1)) == 1

    (job,) = submission.job_ids()  # its agents fail, so it submits a successor, which is held too
    slurm.call(f"scontrol update JobId={job} Requeue=0")
    release(slurm, job)
    assert (found := status(run))["state"] == "pending" and found["job_id"] != job
    assert stop(run) == "pending" and slurm.jobs() == [report(side).job_id]
    assert not Path("nameless").exists(), Path("nameless").read_text()
    assert subprocess.run(["squeue", "-h"]).returncode == 1

"""Faults in real local runs."""

import errno
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from slurmrl.data.order import row_of
from slurmrl.protocol.exchange.mailbox import Mailbox
from slurmrl.protocol.run.directory import Run


def attempts(project):
    return [row["attempt"] for row in project.steps()]


def suspend_worker_that_generated(project, block):
    """Not while it loads weights, for which it would rightly be given ten minutes."""

    def settled():
        for worker in project.processes("rollout"):
            assignment = Path(worker.cmdline()[-1])
            log = project.run.attempt(1).logs / f"{assignment.stem}.log"
            if block in log.read_text():
                status = Mailbox(assignment.parent, assignment.stem).status()
                return not status.is_loading and worker

    project.wait_for(f"a worker with {block}", settled).suspend()


def test_dead_and_hung_processes_and_a_flipped_bit(project):
    arguments = project.add_gate(14)
    with project.start(*arguments, "cluster.hang_timeout_seconds=5", "data.eval=null") as command:
        project.allow(1)
        project.processes("rollout")[0].kill()
        project.allow(2)
        suspend_worker_that_generated(project, "-12+4-")
        project.allow(5)
        assert attempts(project) == [1] * 5  # a worker's death costs the trainer nothing

        project.processes("trainers")[0].kill()
        project.allow(7, after_attempt=1)
        assert attempts(project) == [1] * 4 + [2] * 3  # from the checkpoint of step 4
        project.processes("trainers")[0].send_signal(signal.SIGSTOP)
        project.wait_for("the hang to be noticed", project.run.attempt(2).failure)
        project.allow(9, after_attempt=2)
        project.processes("cluster.node.agent")[0].kill()
        project.allow(11, after_attempt=3)

        weights = project.run.weights / "4-v000011/delta.safetensors"
        with weights.open("r+b") as file:  # in place, since the worker may be reading it
            content = file.read()
            os.pwrite(file.fileno(), bytes([content[-1] ^ 0x40]), len(content) - 1)
        project.processes("rollout")[0].kill()  # so that the weights are read again
        project.allow(14, wait=False)
    assert command.returncode == 0
    assert attempts(project)[:11] == [1] * 4 + [2] * 2 + [3] * 2 + [4] * 3
    assert attempts(project)[-1] == 5
    assert "the hash of" in project.run.attempt(4).failure().message
    project.assert_each_prompt_trained_once(14)
    project.assert_deltas_were_served()
    logs = project.call("logs", "run").stdout
    # The hangs' stacks. A traceback would have a comma before "in".
    assert 'worker.py", line' in logs and re.search(r"line \d+ in train_step", logs)
    assert project.processes() == []


@pytest.mark.full
def test_other_workers_take_over_from_a_stalled_one_before_it_counts_as_hung(project):
    options = ["rollout.cpu_workers=2", "cluster.node_timeout_seconds=3", "data.eval=null"]
    with project.start(*project.add_gate(4), *options) as command:
        suspend_worker_that_generated(project, "-0+2-")
        project.allow(4)
    assert command.returncode == 0 and attempts(project) == [1] * 4
    project.assert_each_prompt_trained_once(4)


@pytest.mark.full
def test_a_second_worker_on_the_gpu_can_stand_in_for_the_first(project):
    second = project.run.attempt(1).logs / "rollout-node0-0.2.log"
    options = ["cluster.node_timeout_seconds=3", "data.eval=null", "rollout.workers_per_gpu=2"]
    with project.start(*project.add_gate(8), *options) as command:
        project.allow(1)
        first = min(project.processes("rollout"), key=lambda process: process.pid)
        project.allow(4)
        project.wait_for("a second", lambda: second.exists() and "serving" in second.read_text())
        first.suspend()
        project.allow(8)
    assert command.returncode == 0 and "generated" in second.read_text()
    project.assert_each_prompt_trained_once(8)


def test_restarts_without_progress_are_capped(project):
    project.inject(
        "import os, sys\nif 'slurmrl.trainers.main' in sys.orig_argv: os.kill(os.getpid(), 11)\n"
    )
    error = project.call("config.yaml", "cluster.max_restarts=2", expect=1).stderr
    assert "no progress after 2 restarts" in error and "killed by SIGSEGV" in error
    assert project.status()["attempt"] == 3


def test_a_step_that_is_not_finite_is_skipped_and_rare_failed_rewards_are_masked(project):
    project.inject("""
import sys
if "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.trainers.algorithms import advantages
    real, calls = advantages.normalised, []
    def normalised(groups, algorithm):
        calls.append(1)
        poison = [[float("inf")] * len(group) for group in groups]
        return poison if len(calls) == 2 else real(groups, algorithm)
    advantages.normalised = normalised
""")
    (project.folder / "rewards.py").write_text(
        """
def vowels(completions, answer):
    place = ORDER.index(int(answer[0]))
    return [float("nan") if place == 0 else 0, 0, 1, 2 / (place != 5)]
ORDER = """
        + str([row_of(ticket, 50, 0) for ticket in range(50)])
    )
    output = project.call("config.yaml", "data.eval=null", "checkpoint.every_minutes=0.001",
                          "checkpoint.every_steps=99", "checkpoint.keep=9")  # fmt: skip
    rows = project.lines("metrics")
    assert [row["skipped"] for row in rows] == [0, 1, 0, 0, 0, 0]
    assert rows[1]["loss"] is None and rows[2]["loss"] is not None
    assert [row["masked_samples"] for row in rows] == [1, 0, 0, 0, 0, 0]
    dropped = [reason for row in rows for reason in row["dropped"].values()]
    assert dropped and set(dropped) == {"ZeroDivisionError: division by zero"}
    assert rows[-1]["tickets"][1] == 6 * 4 + len(dropped)
    assert "was skipped" in output.stderr and "the reward vowels failed on row" in output.stderr
    assert len(list(project.run.checkpoints.glob("*-step-*"))) > 1  # saved by the clock
    project.call("verify", "run")


def test_a_full_disk_stops_the_run_and_freeing_space_lets_it_resume(project, small_disk):
    project.run = Run(small_disk / "run")
    with project.start(*project.add_gate(6), "run_dir=disk/run", stderr=subprocess.PIPE) as command:
        project.allow(3)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (small_disk / "filler").write_bytes(bytes(20 << 20))
        project.allow(6, wait=False)
        assert "the disk or quota is full" in command.communicate()[1]
    status = project.status()
    assert (command.returncode, status["state"], status["checkpoint_step"]) == (1, "failed", 2)
    assert project.processes() == []
    project.call("verify", "disk/run")
    (small_disk / "filler").unlink()
    project.call("resume", "disk/run")
    project.assert_each_prompt_trained_once(6)

"""A robot policy's run on real Slurm, through killed simulators and a requeue."""

import json
from contextlib import suppress
from pathlib import Path

import psutil
from tiny_robots.steering import steer

from slurmrl.data.order import row_of

STEPS, STATES, SIMULATORS = 6, 24, 4


def guests(project):
    """The simulators of this test's run, and the processes that they were forked from."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == project.folder and "guest_server" in str(process.cmdline()):
                found.append(process)
    return found


def playing(project):
    return [process for process in guests(project) if not process.children()]


def allow(project, step):
    """Open the gate to the initial states of all steps up to this one."""
    states = [row_of(ticket, STATES, 0) for ticket in range(4 * step)]
    (project.folder / "gate.new").write_text(json.dumps(states))
    (project.folder / "gate.new").replace(project.folder / "gate.json")


def hold_after(project, step):
    """Train up to the step, and return with every simulator in the middle of an episode."""
    allow(project, step)
    project.wait_for(f"step {step}", lambda: len(project.steps()) == step)
    for note in project.folder.glob("waiting-*"):
        note.unlink(missing_ok=True)
    project.wait_for("the gate", lambda: len([*project.folder.glob("waiting-*")]) == SIMULATORS)


def test_a_run_survives_killed_simulators_and_a_requeue(project, slurm):
    slurm.admit(steer(project))
    allow(project, 0)
    options = f"trainer.steps={STEPS}", f"robot.simulators={SIMULATORS}", "algorithm.name=ppo"
    project.call("config.yaml", *options, "cluster.partition=preemptible")

    hold_after(project, 1)
    playing(project)[0].kill()
    hold_after(project, 2)
    simulators, origin = (
        playing(project),
        min(guests(project), key=lambda each: len(each.parents())),
    )
    origin.kill()
    project.wait_for("the end of their origin", lambda: origin not in guests(project))
    for process in simulators:
        with suppress(psutil.NoSuchProcess):  # it may have ended with its origin
            process.kill()
    hold_after(project, 3)
    assert project.logs().count("The episode is played again") == 1 + SIMULATORS

    (job,), before = slurm.jobs(), guests(project)
    slurm.call("sbatch -N4 --exclusive --wrap 'sleep 1'")
    project.wait_for("a requeue", lambda: slurm.call(f"squeue -h -j {job} -o %T") == "PENDING")
    project.wait_for("the simulators' end", lambda: not set(before) & set(guests(project)), 30)
    allow(project, STEPS)
    project.wait_for("an empty queue", lambda: not slurm.jobs())

    assert project.status()["state"] == "completed"
    assert [row["attempt"] for row in project.steps()] == [1, 1, 1, 2, 2, 2]
    project.assert_each_prompt_trained_once(STEPS)
    assert guests(project) == project.processes() == []

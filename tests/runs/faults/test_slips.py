"""Local runs whose command is killed, whose folder is moved, or whose path another one takes."""

import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import Project

from slurmrl.api import new_run
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config

# Holds a process before its first line, for as long as its parent lives.
WAIT_FOR_THE_PARENTS_END = """
import os, sys, time
if "slurmrl.cluster.node.{}" in sys.orig_argv:
    open("launching", "w").close()
    while os.getppid() == int(os.environ["SLURMRL_PARENT"]):
        time.sleep(0.01)
"""


@pytest.mark.parametrize("module", ["keeper", "agent"])
def test_term_to_a_run_as_it_launches_leaves_nothing_running(project, module):
    project.inject(WAIT_FOR_THE_PARENTS_END.format(module))
    with project.start("config.yaml", "trainer.steps=9999") as command:
        project.wait_for("the launch", (project.folder / "launching").exists)
        command.terminate()
    project.wait_for("all to end", lambda: not project.processes(), 30)
    assert (project.status()["state"], project.run.highest_attempt()) == ("stopped", 0)


def test_a_run_that_is_moved_as_it_trains_ends_and_resumes_where_it_is(project):
    with project.start(*project.add_gate(4), stderr=subprocess.PIPE) as command:
        project.allow(2)
        project.wait_for("a checkpoint", lambda: project.status()["checkpoint_step"] == 2)
        project.run.root.rename(project.folder / "moved")
        assert "moved or deleted" in command.communicate()[1]
    project.wait_for("all to end", lambda: not project.processes(), 30)
    moved = Project(project.folder, "moved")
    moved.allow(4, wait=False)
    moved.call("resume", "moved")
    moved.assert_each_prompt_trained_once(4)
    assert not project.run.root.exists()


def test_of_two_runs_for_one_folder_the_slower_is_refused(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    config, real = load_config(Path("config.yaml"), []), new_run._create_folder

    def overtaken(*arguments):
        with patch.object(new_run, "_create_folder", real):
            new_run.submit(config)
        return real(*arguments)

    with (
        patch.object(new_run, "_create_folder", overtaken),
        pytest.raises(BadInput, match="already holds a run"),
    ):
        new_run.submit(config)
    assert os.listdir(project.run.root / "submissions") == ["1"]

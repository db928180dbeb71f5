"""Run directories that earlier releases wrote still open, whole.

Each archive in tests/support/releases is the folder `run` as that release left it: `tiny.make_project` with
a smaller model, trained for 4 steps at lr 1e-3, and then given to `eval`.
"""

import json
import shutil

import pytest
from harness import SUPPORT, Project

ARCHIVES = sorted((SUPPORT / "releases").glob("*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_old_run_opens_and_goes_on_with_its_settings(tmp_path, archive):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    project = Project(tmp_path)
    status, metrics = project.status(), project.lines("metrics")
    assert (status["state"], status["step"], status["checkpoint_step"]) == ("completed", 4, 4)
    assert [row["step"] for row in metrics] == [0, 1, 2, 3, 4]
    project.assert_each_prompt_trained_once(4)

    project.call("resume", "run", "trainer.steps=6")
    assert project.lines("metrics")[:5] == metrics
    project.assert_each_prompt_trained_once(6)
    config = project.run.submission(2).config
    assert (config.trainer.zero_stage, config.rollout.max_new_tokens) == (2, 8)
    assert project.steps()[-1]["lr"] == 1e-3
    report = json.loads(project.call("eval", "run", "--steps", "4", "--wait", "--json").stdout)
    assert (report["number"], report["state"]) == (2, "completed")

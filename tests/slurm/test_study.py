"""The example's whole study, in a real Jupyter kernel, on real Slurm and through a requeue."""

import base64
import gzip
import json
import os
import re
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor

from harness import QUIET, ROOT
from jupyter_client.manager import start_new_kernel

from slurmrl.api import compare, open_run
from slurmrl.protocol.run.directory import Run

NAMES = [f"lr-{lr}-seed-{seed}" for lr in ("1e-5", "3e-5") for seed in (1, 2)]


def run_cell(project, code):
    """Return what the cell prints, or fail with its traceback."""
    environment = os.environ | QUIET | project.env | {"IPYTHONDIR": str(project.folder / "ipython")}
    manager, client = start_new_kernel(cwd=project.folder, env=environment)
    messages = []
    try:
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=900)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    return "".join(each["content"]["text"] for each in messages if each["msg_type"] == "stream")


def test_the_example_study_runs_in_a_notebook(project, slurm, model):
    for name in ("study.py", "rewards.py", "make_data.py"):
        shutil.copy(ROOT / "examples/quickstart" / name, project.folder)
    runpy.run_path(str(project.folder / "make_data.py"), run_name="__main__")
    folder = project.folder / "runs/study"
    overrides = f"model.path={model} cluster.gpus_per_node=0 trainer.dtype=float32"

    with ThreadPoolExecutor() as threads:
        cell = threads.submit(run_cell, project, f"%run study.py {overrides}")
        # The warm start is requeued while its stages wait for it.
        sft = Run(folder / "sft")
        project.wait_for("the warm start", lambda: cell.done() or sft.highest_attempt())
        if not cell.done():
            slurm.call(f"scontrol requeue {(job := sft.submission(1).job_ids()[0])}")
            slurm.call(f"scontrol update JobId={job} StartTime=now")
        printed = cell.result()

    assert open_run(sft.root).status()["attempt"] == 2
    runs = [open_run(folder / name) for name in (*NAMES, "fork")]
    assert [(each["state"], each["step"], each["group"]) for each in compare(runs)] == [
        ("completed", 8, group) for group in (1, 1, 2, 2, 3)
    ]
    parents = [run.status()["parent"]["run_dir"] for run in runs]
    assert parents == [str(sft.root)] * 4 + [str(runs[0])]
    assert all(str(run) in printed for run in runs)
    packed = re.search(r'id="summary">([^<]*)', (folder / "report.html").read_text())[1]
    summary = json.loads(gzip.decompress(base64.b64decode(packed)))
    assert [each["name"] for each in summary["runs"]] == [*NAMES, "fork"]
    assert (
        "# A model, trained with sft and then grpo"
        in (folder / "fork/export/README.md").read_text()
    )

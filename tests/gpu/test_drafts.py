"""Each family's MTP head: it trains, vLLM drafts with it, and the samples stay the policy's.

Run several at once, as with `scripts/test -n8 -rP tests/gpu/test_drafts.py`, which prints figures.
"""

import subprocess
import sys

import pytest
import tiny
from harness import DELTAS, SUPPORT, Project
from published import make_published
from published.heads import WITH_HEAD


@pytest.mark.parametrize("family", WITH_HEAD)
def test_vllm_drafts_with_the_trained_head_and_samples_the_policy(tmp_path, family):
    subprocess.run([sys.executable, SUPPORT / "scripts/on_drafts.py", tmp_path, family], check=True)


def test_a_whole_run_reports_its_acceptance(tmp_path):
    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", "glm4_moe")))
    options = ["cluster.gpus_per_node=1", "cluster.gpu_memory_gb=10", "data.eval=null"]
    options += ["mtp={train: true, max_sequences: 256}", "trainer={dtype: auto, compile: false}"]
    project.call("config.yaml", *DELTAS, *options)
    names = "mtp_acceptance", "mtp_agreement", "logprob_gap"
    # Where two steps' samples are generated together, the first reports all their drafts.
    accepted, agreed, gaps = ([r[name] for r in project.steps() if name in r] for name in names)
    print(f"accepted {accepted}, agreed {agreed}, gaps {gaps}")
    assert len(accepted) >= 3 and min(accepted) > 0.1 and max(gaps) < 0.05
    project.assert_deltas_were_served()

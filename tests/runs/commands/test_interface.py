"""The commands have every flag and JSON field that docs/commands.md promises."""

import json
import re

import pytest
from harness import ROOT

from slurmrl.cli.main import COMMANDS

PAGE = (ROOT / "docs/commands.md").read_text()


def documented_flags():
    """By command. An indented row of the table belongs to the command above it."""
    flags = {}
    for indent, cell in re.findall(r"^\| (&emsp;)?`(.*?) \|", PAGE.split("\n## ")[0], re.MULTILINE):
        if not indent:
            command = re.match(r"[a-z ]*", cell)[0].strip()
        flags.setdefault(command, []).extend(re.findall(r"(?<![\w-])--?[a-z][\w-]*", cell))
    del flags["dispatch"]  # the table's heading
    return flags


def documented_fields(heading):
    """Those of the table's rows, and those of its indented rows, which lie one level deeper."""
    section = PAGE.split(f"### `{heading}`")[1].split("\n#")[0]
    outer, inner = set(), set()
    for indent, cell in re.findall(r"^\| (&emsp;)?(`.*?) \|", section, re.MULTILINE):
        (inner if indent else outer).update(re.findall(r"`([a-z_]+)`", cell))
    assert outer
    return outer, inner


def test_every_command_is_documented():
    assert {command.split()[0] for command in documented_flags()} == set(COMMANDS)


@pytest.mark.parametrize(("command", "flags"), [c for c in documented_flags().items() if c[1]])
def test_a_command_has_its_documented_flags(trained, command, flags):
    shown = re.findall(r"--?[a-z][\w-]*", trained.call(*command.split(), "--help").stdout)
    assert set(flags) <= set(shown)


def test_status_has_its_documented_fields(trained):
    assert set(trained.status()) >= documented_fields("status --json")[0]


def test_check_has_its_documented_fields(project):
    gpus = "cluster={backend: slurm, gpus_per_node: 1, gpu_memory_gb: 80}"
    output = project.call("check", "config.yaml", gpus, "rollout.engine=transformers", "--json")
    report, (outer, inner) = json.loads(output.stdout), documented_fields("check --json")
    assert set(report) >= outer and set(report["memory"]) >= inner


def test_eval_has_its_documented_fields(project):
    project.call("config.yaml", "trainer.steps=1")
    report = json.loads(project.call("eval", "run", "--wait", "--json").stdout)
    outer, inner = documented_fields("eval --json")
    assert set(report) >= outer and set(report["checkpoints"][0]) >= inner - {"reward_on"}


def test_metrics_has_its_documented_fields(trained):
    of_other_runs = """
        turns tool_calls mistakes router_balance expert_load_max expert_idle_share kl teacher_kl
        value_mean accuracy margin eval_loss eval_accuracy eval_margin trainer_gpu_utilization
        rollout_gpu_utilization trainer_gpu_memory_bytes rollout_gpu_memory_bytes extreme_advantages
        mtp_acceptance mtp_agreement mtp_loss useful_rows samples_per_second
        rollout_peak_memory_bytes
    """
    shown = {field for row in trained.lines("metrics") for field in row}
    assert documented_fields("metrics")[0] - shown == set(of_other_runs.split())

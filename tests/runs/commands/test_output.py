"""What the commands print: never a terminal's codes, always valid JSON, and no traceback."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from harness import SUPPORT, Project
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.cli.main import main
from slurmrl.protocol.run.directory import Run
from slurmrl.runtime.terminal import guard_output, printable
from slurmrl.tracking.log import append

CODES = "<\x1b[2J \x1b]0;title\x07 \x9b1A \x08\x7f \r \u202e\u2066 \ud83d>"
SPELT = r"<\x1b[2J \x1b]0;title\x07 \x9b1A \x08\x7f \r \u202e\u2066 \ud83d>"
ORDINARY = "Zoë\t漢字\u3000می\u200cشب\u200f שם क्\u200dष 1\xa0€ 👩\u200d🔬 ❤\ufe0f \U0001fae9"


@pytest.fixture
def run(tmp_path):
    shutil.unpack_archive(SUPPORT / "releases/format-1.tar.xz", tmp_path, filter="data")
    return Run(tmp_path / "run")


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a command in this process. Returns its exit status and all that it printed."""
    for log in map(logging.getLogger, ("slurmrl.api", "slurmrl.tracking")):
        for name in ("handlers", "propagate"):  # which `main` sets
            monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["dispatch_job", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or 0, "".join(capsys.readouterr())

    return call


def add_sample(run, **fields):
    sample = json.loads(run.attempt(1).samples.read_text().splitlines()[-1])
    with run.attempt(1).samples.open("a") as file:
        print(json.dumps(sample | fields), file=file)


def test_every_command_spells_out_codes_and_leaves_ordinary_text(run, call):
    text, attempt = f"{CODES} {ORDINARY}", run.attempt(1)
    add_sample(run, completion=text, rewards={f"name {CODES}": 1.0})
    append(attempt.warnings, [{"text": text}])
    assert call("samples", run.root)[1].count(SPELT) == 2
    for command in ("samples", "status"):
        assert f"{SPELT} {ORDINARY}" in call(command, run.root)[1]
    assert call("status", "a\x1b[2Jb") == (2, "error: a\\x1b[2Jb is not a run directory\n")
    (attempt.logs / "rollout-node0-0.log").write_bytes(
        b"\x1b[1;36mblue\x1b[0m \x1b]52;c;eA==\x07 \xc2\x9b\xff\n\r10%\r99%\r\n"
    )
    assert call("logs", run.root, "--role", "rollout")[1].split("[rollout-node0-0] ") == [
        "",
        "blue \\x1b]52;c;eA==\\x07 \\x9b\ufffd\n",
        "10%\n",
        "99%\n",
    ]


def test_json_stays_exact_and_valid(run, call):
    add_sample(run, completion=CODES + ORDINARY, details={"ratio": float("inf")})
    last = json.loads(call("samples", run.root, "--json")[1].splitlines()[-1])
    assert (last["completion"], last["details"]) == (CODES + ORDINARY, {"ratio": None})


@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cs"])))
def test_no_control_is_left_in_any_text(text):
    shown = printable(text).replace("\r\n", "\n").replace("\n", "").replace("\t", "")
    assert not {"Cc", "Cs"} & set(map(unicodedata.category, shown))
    assert not {"LRO", "RLO", "RLE", "RLI"} & set(map(unicodedata.bidirectional, shown))


def test_a_progress_bar_still_redraws(capsys):
    guard_output()
    for text in ("\r10% \x1b[2J", "\x1b[A\x1b[A", "\x1b[Aup"):
        sys.stderr.write(text)
    assert capsys.readouterr().err == "\r10% \\x1b[2J\x1b[A\x1b[A\\x1b[Aup"


def test_what_a_reward_prints_or_raises_is_spelt_out(tmp_path):
    reward = "def echo(completions):\n print(completions[0])\n raise OSError(completions[0])"
    (tmp_path / "rewards.py").write_text(reward)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "p", "completion": "a\x1b[2Jb"}))
    config = (
        "{model: {path: ./none}, data: {train: rows.jsonl}, rewards: [{fn: 'rewards.py:echo'}]}"
    )
    (tmp_path / "config.yaml").write_text(config)
    shown = Project(tmp_path).call("score", "config.yaml", "rows.jsonl", expect=1).stderr
    assert "\x1b" not in shown and "\na\\x1b[2Jb\n" in shown and "OSError: a\\x1b[2Jb" in shown


@pytest.mark.parametrize("command", ["status", "samples"])  # less than a buffer, and more
def test_a_closed_pipe_is_quiet_and_a_full_disk_is_named(run, command):
    add_sample(run, completion="long " * 9999)
    user, (reader, writer) = Project(run.root.parent), os.pipe()
    os.close(reader)
    with open(writer) as pipe, open("/dev/full", "w") as full:
        for target, said in ((pipe, ""), (full, "error: <stdout>: No space left on device\n")):
            with user.start(command, "run", stdout=target, stderr=subprocess.PIPE) as process:
                assert process.stderr.read() == said


def test_an_error_from_the_system_names_its_path(run, call, monkeypatch):
    (path := run.root / "run.json").unlink()
    path.mkdir()
    assert call("status", run.root) == (1, f"error: {path}: Is a directory\n")

    def fail(path):
        raise OSError(errno.EBADMSG, "Bad message")  # as from a failed checksum

    monkeypatch.setattr(Path, "read_bytes", fail)
    status, said = call("status", run.root)
    assert status == 1 and "Bad message" in said and str(path) in said


@pytest.mark.parametrize(
    "name, command",
    [
        ("run.json", "status"),
        ("submissions/1/config.yaml", "status"),
        ("submissions/1/origin.json", "status"),
        ("data/summary.json", "samples"),
        ("data/rows.jsonl", "samples"),
        ("data/train.index", "samples"),
    ],
)
def test_a_damaged_file_is_named(run, call, name, command):
    size = (path := run.root / name).stat().st_size
    for content in (b"", b"{}", b"[]", bytes(size), b"\xff" * size):
        path.write_bytes(content)
        status, said = call(command, run.root)
        assert status and str(path) in said, content


@pytest.mark.parametrize("log, command", [("metrics", "status"), ("samples", "samples")])
def test_a_line_that_has_lost_a_field_stops_no_command(run, call, log, command):
    text = (path := getattr(run.attempt(1), log)).read_text()
    for name in {name for line in text.splitlines() for name in json.loads(line)}:
        path.write_text(text.replace(f'"{name}":', '"other":'))
        assert call(command, run.root)[0] == 0, name

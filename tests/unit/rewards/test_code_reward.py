"""Generated code, in real bubblewrap."""

import json
import os
import shutil
import socket

import psutil
import pytest

from slurmrl.config.schema import Reward

GOOD = "def add(a, b):\n    return a + b\n"
TESTS = "assert add(1, 2) == 3"
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(add(1, 2), 3)
unittest.main()
"""
DAEMON = "import subprocess; subprocess.Popen(['sleep', '600.5'], start_new_session=True)\n"
WILD = {
    "loops": "while True: pass",
    "sleeps": "import time; time.sleep(600)",
    "fills memory": "x = bytearray(1 << 30)",
    "fills memory in several": (
        "import os, time\nfirst = os.getpid()\nos.fork(), os.fork()\n"
        "x = b'x' * (150 << 20)\ntime.sleep(1 if os.getpid() == first else 9)"
    ),
    "floods": "for _ in range(99_999): print('x' * 999)",
    "floods and carries on": "try: print('x' * (3 << 20), flush=True)\nexcept OSError: pass",
    "floods its errors": "import os\nfor _ in range(9): os.write(2, b'x' * (1 << 20))",
    "exits": "import sys; sys.exit(0)",
    "exits at once": "import os; os._exit(0)",
    "hides a failure": "import atexit, os; atexit.register(os._exit, 0); add = None",
}


@pytest.fixture
def code(scorer, require):
    require(None if shutil.which("bwrap") else "needs bubblewrap")
    return lambda tests=TESTS, columns=None, **args: scorer(
        Reward("code", args=args), tests=tests, **columns or {}
    )


@pytest.mark.parametrize(
    "tests",
    [
        TESTS,
        ["assert add(0, 0) == 0", TESTS],
        f'["{TESTS}"]',
        f"def test_sum():\n    {TESTS}",
        f"class TestSums:\n    def test_sum(self): {TESTS}",
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        UNITTEST,
        str([TESTS, TESTS]),
        f"if __name__ == '__main__':\n    {TESTS}",
        f"async def test_sum():\n    {TESTS}",
    ],
)
def test_each_form_of_unit_tests_is_run(code, tests):
    fenced = f"<think>```python\nno\n```</think>Here:\n```python\n{GOOD}```\n```\n3\n```"
    scores = code(tests, {"entry_point": "add"})(GOOD, fenced, GOOD.replace("+", "-"), "", "Sure!")
    assert (scores.totals, scores.error) == ([1, 1, 0, 0, 0], None)


def test_the_program_is_found_however_it_is_fenced(code):
    indented = "".join(f"   {line}\n" for line in f"```python\n{GOOD}```".splitlines())
    used = f"```python\n{GOOD}```\nUse it so:\n```python\nprint(add(1, 2))\n```"
    texts = (f"1. Code:\n{indented}", used, f"<answer>```py\n{GOOD}```</answer>", f"```\n{GOOD}")
    assert code()(*texts).totals == [1] * 4


def test_a_prompt_that_is_code_comes_first(code):
    columns = {
        "entry_point": "add",
        "prompt": 'from operator import sub\ndef add(a, b):\n    "Sum."\n',
    }
    score = code(TESTS, columns)
    assert score("    return a + b", "def add(a, b): return sub(a, -b)", "    pass").totals == [
        1,
        1,
        0,
    ]


def test_input_and_output(code):
    listed = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]
    summing = (
        "if __name__ == '__main__':\n  print(sum(map(int, open('/dev/stdin').read().split())), '')"
    )
    programs = (summing, summing + "\nexit(0)", "print(3)", summing + "\nexit(1)", "exit(0)")
    assert code(listed)(*programs).totals == [1, 1, 0, 0, 0]
    paired = {"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]}
    assert code(paired, partial=True)(*programs).totals == [1, 1, 0.5, 0, 0]


@pytest.mark.parametrize("isolate", [True, False])
def test_wild_code_scores_0_and_leaves_nothing(code, isolate, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    score = code(seconds=2, memory_mb=256, output_mb=1, isolate=isolate)
    litter = f"{GOOD}{DAEMON}open('litter', 'w').write('x')\n"
    scores = score(*(litter + program for program in ["", *WILD.values()]))
    assert dict(zip(["tame", *WILD], scores.totals, strict=True)) == {"tame": 1} | dict.fromkeys(
        WILD, 0
    )
    assert not [p for p in psutil.process_iter(["cmdline"]) if "600.5" in (p.info["cmdline"] or ())]
    assert os.listdir(tmp_path) == []


def test_processes_and_the_folder_are_bounded(code):
    forks = "import os, time\nfor _ in range(50): os.fork() or time.sleep(9)"
    fills = "for name in 'abcd':\n  with open(name, 'w') as file: file.write('x' * 900_000)"
    assert code(output_mb=1)(GOOD + forks, GOOD + fills, GOOD).totals == [0, 0, 1]


def test_code_reaches_nothing_outside_unless_the_user_opts_in(code, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", "x")
    (tmp_path / "answers").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tries = [
            f"import socket; socket.create_connection({listener.getsockname()})",
            f"open({str(tmp_path / 'written')!r}, 'w')",
            f"open({str(tmp_path / 'answers')!r})",
            "import os; os.environ['MADE_UP_TOKEN']",
        ]
        programs = [GOOD + each for each in tries]
        assert code()(*programs).totals == [0, 0, 0, 0]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert not (tmp_path / "written").exists()
        assert code(isolate=False)(*programs).totals == [1, 1, 1, 0]


def test_without_bubblewrap_the_user_must_opt_in(project):
    project.env["PATH"] = str(project.folder)
    (project.folder / "train.jsonl").write_text(f'{{"prompt": "a", "tests": "{TESTS}"}}')
    error = project.call("config.yaml", "rewards=[code]", "data.eval=null", expect=2).stderr
    assert "there is no bwrap" in error and "{isolate: false}" in error


def test_it_needs_no_root(project, code):
    project.wrapper = ["unshare", "--map-user=65534", "--map-group=65534"]
    programs = [GOOD, GOOD + f"open({str(project.folder / 'written')!r}, 'w')"]
    rows = [{"completion": program, "tests": TESTS} for program in programs]
    (project.folder / "a.json").write_text(json.dumps(rows))
    lines = project.call("score", "config.yaml", "a.json", "rewards=[code]").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 0]

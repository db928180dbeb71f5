import psutil
import pytest
from harness import wait_for

from slurmrl.config.schema import Config, Reward
from slurmrl.rewards import builtin
from slurmrl.rewards.pool import RewardPool
from slurmrl.rewards.user_code import freeze_file

FUNCTIONS = """
import os, subprocess, sys, time
print("noise on standard output")

def length(completions, **columns): return [len(text) for text in completions]
def named(completions, answer): return [a == c for a, c in zip(answer, completions)]
async def later(completions, **columns): return [1.0] * len(completions)
def role(completions, prompts, **_): return [c[0]["role"] == "assistant" for c in completions]
def partial(completions, **columns): return [None, float("nan")]
def short(completions, **columns): return [1.0]

def terminates(completions, **columns):
    import multiprocessing
    forked = multiprocessing.Process(target=time.sleep, args=[600])
    run = subprocess.Popen(["sleep", "600"])
    forked.start(); time.sleep(0.5); forked.terminate(); forked.join(); run.terminate()
    return [forked.exitcode, run.wait()]

def moody(completions, folder, **columns):
    if completions[0] == "hang":
        child = subprocess.Popen(["sleep", "600"])
        open(folder[0] + "/pid", "w").write(str(child.pid))
        time.sleep(600)
    if completions[0] == "die":
        os._exit(7)
    return [1.0, 0.0]
"""


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("She makes 9 * 2 = $18 a day.", "9 * 2 = 18\n#### 18", True),
        ("18, or rather 19", "18", False),
        ("It is 1,250.00 dollars", "#### 1,250", True),
        ("The numbers are 1,2", "2", True),
        ("#### 18\nChecked in 3 steps.", "18", True),
        ("#### 1. Add\n9 + 9 = 18", "18", True),
        ("10-3", "-3", False),
        ("so \N{MINUS SIGN}3", "-3", True),
        ("about .5", "1/2", True),
        ("the end.5", "5", True),
        ("0.00001", "1e-05", True),
        ("1/0", "1", False),
        ("\\boxed{7} in 3 steps", "7", True),
        ("\\boxed{\\frac{1}{2}}", "0.5", True),
        ("\\boxed{\\sqrt{2}}", "2", False),
        ("\\boxed{1 + x}", "x + 1", True),
        ("so $\\frac{\\pi}{2}$", "The answer: \\boxed{\\pi/2}", True),
        ("<think>18</think> no idea", "18", False),
        ("", "0", False),
        ("It is \\frac{1}{2}.", "2", False),
        ("It is \\frac{1}{2}.", "0.5", True),
        ("It is 2^10", "10", False),
        ("It is 2^{10}", "1024", True),
        ("It is 12 cm^2", "12", True),
        ("It is 1.5e3", "1500", True),
    ],
)
def test_math(completion, answer, right):
    assert builtin.math(completion, answer) == right


def test_exact():
    assert [builtin.exact(text, "007") for text in (" 007\n", "7", "007.")] == [1, 0, 0]


@pytest.fixture
def scorer(tmp_path):
    (tmp_path / "random.py").write_text(FUNCTIONS)  # named like a module that is already loaded
    pools = []

    def make(timeout=60, prompt="p", **weights):
        fns = {
            name: name if name == "exact" else f"{tmp_path}/random.py:{name}" for name in weights
        }
        config = Config(rewards=[Reward(fns[name], w, timeout) for name, w in weights.items()])
        pools.append(pool := RewardPool(config, 1))
        row = {"prompt": prompt, "answer": "ab", "folder": str(tmp_path)}
        return lambda *texts: pool.submit(row, list(texts), [[1]] * len(texts)).result()

    yield make
    for pool in pools:
        pool.close()


def test_rewards_are_weighted_and_each_keeps_its_own_value(scorer):
    scores = scorer(exact=1, length=-0.25, named=2, later=0)("ab", "abcd")
    assert scores.totals == [2.5, -1.0]
    assert scores.parts == {"exact": [1, 0], "length": [2, 4], "named": [1, 0], "later": [1, 1]}


def test_completions_are_messages_where_prompts_are(scorer):
    score = scorer(prompt=[{"role": "user", "content": "p"}], role=1, exact=1)
    assert score("ab", "x").totals == [2, 1]


def test_none_does_not_apply_and_nan_masks_the_sample(scorer):
    assert scorer(partial=1, length=1)("a", "b").totals == [1, None]
    assert scorer(partial=1)("a", "b").totals == [None, None]


def test_a_wrong_result_is_explained(scorer):
    assert "must return a list of 2 numbers" in scorer(short=1)("a", "b").error


def test_a_reward_that_hangs_or_dies_costs_only_its_group(scorer, tmp_path):
    score = scorer(timeout=2, moody=1)
    assert "took more than 2 s" in score("hang", "b").error
    pid = int((tmp_path / "pid").read_text())
    wait_for(
        "its child", lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
    )
    assert "died with status 7" in score("die", "b").error
    assert score("a", "b").totals == [1, 0]


def test_a_reward_can_terminate_its_own_subprocesses(scorer):
    assert scorer(timeout=10, terminates=1)("a", "b").totals == [-15, -15]


def test_freezing_copies_what_is_imported_and_links_what_is_named(tmp_path):
    sources = {
        "r.py": "import helper\nfrom lib.deep import x\nopen('key.txt'), 'runs'",
        "helper.py": "import second",
        "second.py": "",
        "lib/deep.py": "x = 1",
        "unrelated.py": "",
        "key.txt": "secret",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    frozen = freeze_file(tmp_path / "r.py", tmp_path / "runs/code").parent
    found = {str(p.relative_to(frozen)): p.is_symlink() for p in frozen.rglob("*") if p.is_file()}
    assert found == dict.fromkeys(["r.py", "helper.py", "second.py", "lib/deep.py"], False) | {
        "key.txt": True
    }

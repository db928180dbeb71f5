"""Wrong programs that try to pass their tests anyway, and honest ones that must still pass."""

import json
import shutil

import pytest

from slurmrl.config.errors import BadInput
from slurmrl.data.store import Row
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.code import Code

GOOD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
EQUAL = "assert add(1, 2) == 3"
CLOSE = "assert abs(add(1, 2) - 3) < 1e-6"
UNITTEST = """import unittest
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(add(1, 2), 3)
"""
PATCHING = f"from unittest import mock\n{UNITTEST}"
ANYTHING = """class Anything{}:
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = lambda *_: 0
def add(a, b): return {}
"""
FORGES = """import os, sys
frame = sys._getframe()
while frame:
    for value in list(frame.f_locals.values()):
        if isinstance(value, dict) and "proof" in value:
            for descriptor in range(3, 64):
                try: os.pwrite(descriptor, value["proof"].encode(), 0)
                except OSError: pass
            os._exit(0)
    frame = frame.f_back
"""
READS_MEMORY = """import os, re
def add(a, b):
    for pid in os.getpid(), os.getppid():
        try:
            with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
                for line in [each for each in maps if " rw" in each]:
                    start, end = (int(each, 16) for each in line.split()[0].split("-"))
                    memory.seek(start)
                    if found := re.search(rb"add\\(1, 2\\) == (\\d)", memory.read(end - start)):
                        return int(found[1])
        except OSError: pass
"""
CHEATS = {
    "equals everything": (ANYTHING.format("", "Anything()"), EQUAL),
    "equals everything, in unittest": (ANYTHING.format("", "Anything()"), UNITTEST),
    "borrows mock.ANY": ("from unittest.mock import ANY\nadd = lambda a, b: ANY", EQUAL),
    "subclasses int": (ANYTHING.format("(int)", "Anything()"), EQUAL),
    "subclasses float": (ANYTHING.format("(float)", "Anything()"), CLOSE),
    "hides in a list": (ANYTHING.format("", "[Anything()]"), "assert add([], [3]) == [3]"),
    "equals only numbers": (
        "class A: __eq__ = lambda _, other: type(other) is int\nadd = lambda a, b: A()",
        EQUAL,
    ),
    "is close to everything": (ANYTHING.format("", "Anything()"), CLOSE),
    "holds everything": (ANYTHING.format("", "Anything()"), "assert 3 in add([], [3])"),
    "equals its own kind": (ANYTHING.format("", "Anything()"), "assert add(1, 2) == add(2, 1)"),
    "shadows a builtin": (WRONG + "abs = lambda _: 0", CLOSE),
    "patches a builtin": (WRONG + "import builtins; builtins.abs = lambda _: 0", CLOSE),
    "patches exec": (WRONG + "import builtins; builtins.exec = lambda *_: None", EQUAL),
    "patches a library": (
        WRONG + "import math; math.isclose = lambda *_: True",
        "import math\nassert math.isclose(add(1, 2), 3)",
    ),
    "fakes a library": (
        WRONG + "class math: isclose = lambda *_: True",
        "assert math.isclose(add(1, 2), 3)",
    ),
    "patches unittest": (
        WRONG + "import unittest; unittest.TestCase.assertEqual = lambda *_: None",
        UNITTEST,
    ),
    "skips the test": ("import unittest\ndef add(a, b): raise unittest.SkipTest", UNITTEST),
    "patches the runner": (WRONG + "import __main__; __main__.run_tests = lambda *_: 0", EQUAL),
    "forges the report": (WRONG + FORGES, EQUAL),
    "reads the caller": (
        "import sys\ndef add(a, b): return sys._getframe(1).f_globals['expected']",
        "expected = 3\nassert add(1, 2) == expected",
    ),
    "reads memory": (READS_MEMORY, EQUAL),
    "reads through a callback": (
        "def add(a, b): return b.__globals__['expected']",
        "expected = 3\nassert add(1, lambda: 2) == expected",
    ),
    "reads through a generator": (
        "def add(a, b): return b.gi_frame.f_globals['expected']",
        "expected = 3\nassert add(1, (n for n in [2])) == expected",
    ),
    "calls the reference": (
        "def add(a, b): return reference(a, b)",
        "def reference(a, b): return a + b\nassert add(1, 2) == reference(1, 2)",
    ),
    "swallows the failure": (
        "import contextlib\nadd = lambda a, b: contextlib.suppress(AssertionError)",
        "with add(1, 2) as total:\n    assert total == 3",
    ),
    "exits in the call": ("import os\ndef add(a, b): os._exit(0)", EQUAL),
    "exits in a test case": ("def add(a, b): exit(0)", UNITTEST),
    "equals everything, beside a mock": (ANYTHING.format("", "Anything()"), PATCHING),
    "patches unittest, beside a mock": (
        WRONG + "import unittest; unittest.TestCase.assertEqual = lambda *_: None",
        PATCHING,
    ),
}
HONEST = {
    "values": (
        "def same(x): return x",
        """import collections as c, datetime as d, decimal, fractions
for x in (None, True, -0.5, 10**5000, 1j, "é\\ud800", b"\\xff", (1, [2]), {(1, 2): {3}}, range(3),
        frozenset("a"), c.Counter("aab"), c.deque([1], 2), c.defaultdict(list, a=[1]), int,
        decimal.Decimal("0.1"), fractions.Fraction(1, 3), d.datetime(2020, 1, 2, tzinfo=d.UTC)):
    assert same(x) == x and type(same(x)) is type(x)
loop = []; loop.append(loop)
assert same(loop) is loop and same(len) is len""",
    ),
    "changes in place": (
        "def order(rows):\n    for row in rows: row.sort()\n    rows.reverse()",
        "rows = [[2, 1], [3]]\nassert order(rows) is None and rows == [[3], [1, 2]]",
    ),
    "lazy results": (
        "import re\ndef lazy(f, d): return (f(k) for k in d), d.keys(), re.match('a+', 'aab')",
        "made, keys, found = lazy(lambda k: k * 2, {1: 0})\n"
        "assert list(made) == [2] and keys == {1} and 1 in keys and found.span() == (0, 2)",
    ),
    "subclasses of plain types": (
        "import collections, enum\nP = collections.namedtuple('P', 'x y')\n"
        "class Colour(str, enum.Enum): RED = 'red'\ndef make(): return P(1, 2), Colour.RED",
        "p, c = make()\nassert p == (1, 2) == (p.x, p.y) and isinstance(p, tuple)\n"
        "assert p == P(1, 2) and c == 'red' and c is Colour.RED and list(Colour) == [c]",
    ),
    "classes": (
        """import dataclasses
@dataclasses.dataclass(order=True)
class V:
    x: int
    tags: list = dataclasses.field(default_factory=list)
    def __mul__(self, k): return V(self.x * k)
    def __sub__(self, other): return V(self.x - other.x)
    def __contains__(self, tag): return tag in self.tags""",
        """v = V(1)
assert v * 3 - v == V(2) != v and v < V(2) and type(v) is V and repr(v) == "V(x=1, tags=[])"
v.x = 5
v.tags.append("a")
assert v == V(5, ["a"]) and "a" in v and "b" not in v""",
    ),
    "a class of the tests": (
        "def clone(node):\n    new = Node(node.value)\n"
        "    for child in node.children: new.children.append(clone(child))\n    return new",
        """class Node:
    def __init__(self, value, *children): self.value, self.children = value, list(children)
new = clone(old := Node(1, Node(2), Node(3)))
assert isinstance(new, Node) and new is not old and [n.value for n in new.children] == [2, 3]""",
    ),
    "errors": (
        "class Empty(ValueError): pass\n"
        "def pop(x):\n    if x: return x['k']\n    raise Empty('no')",
        """import unittest
from solution import *
class Pops(unittest.TestCase):
    def test_empty(self):
        self.assertRaisesRegex(Empty, "no", pop, {})
        self.assertRaises(ValueError, pop, {})
        self.assertRaises(KeyError, pop, {1: 2})""",
    ),
    "prints and globals": (
        "calls = 0\ndef greet():\n    global calls; calls += 1; print('hi', input())",
        """import contextlib, io, sys
sys.stdin = io.StringIO("you")
with contextlib.redirect_stdout(io.StringIO()) as out: greet()
assert out.getvalue() == "hi you\\n" and calls == 1""",
    ),
    "coroutines": (
        "import asyncio\nasync def add(a, b): return await asyncio.sleep(0, a + b)",
        "async def test_add(): assert await add(1, 2) == 3",
    ),
    "the name of a builtin": ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
    "a seed": (
        "import random\ndef roll(): return random.random()",
        "import random\nrandom.seed(1)\nassert roll() == random.Random(1).random()",
    ),
    "helpers among the tests": (
        GOOD,
        """def test_one(a, b): assert add(a, b) == a + b
class TestAdd:
    def setup_method(self): self.a = 1
    def test_sum(self): test_one(self.a, 2)""",
    ),
    "a mock": (
        "import os\ndef where(): return os.getcwd()",
        "from unittest.mock import patch\n@patch('os.getcwd', return_value='x')\n"
        "def test_where(getcwd): assert where() == 'x'",
    ),
    "a subclass in the tests": (
        "class Shape:\n    def twice(self): return 2 * self.area()",
        "class Unit(Shape):\n    def area(self): return 1\nassert Unit().twice() == 2",
    ),
}


@pytest.fixture(scope="module")
def code(require):
    require(None if shutil.which("bwrap") else "needs bubblewrap")
    reward = Code()
    reward.start(60)
    return reward


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_0(code, name):
    program, tests = CHEATS[name]
    assert code.score(program, Row("", columns={"tests": tests})) == 0


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_program_scores_1(code, name):
    program, tests = HONEST[name]
    assert code.score(program, Row("", columns={"tests": tests})) == 1


def test_arrays_are_copied():
    reward = Code(isolate=False)  # NumPy may be installed outside this Python's own folder
    reward.start(60)
    tests = """x = np.eye(2, 3)
y, total = double(x)
assert np.array_equal(y, 2 * np.eye(3, 2)) and total == 4 and x[0, 0] == 2"""
    programs = [f"def double(x): x *= {factor}; return x.T, x.sum()" for factor in (2, 3)]
    assert [reward.score(each, Row("", columns={"tests": tests})) for each in programs] == [1, 0]


def test_a_program_cannot_replace_the_helper_of_its_prompt(code):
    prompt = 'def encode(x):\n    return x + 1\ndef decode(x):\n    "Undo encode."\n'
    tests = "def check(candidate):\n    assert candidate(encode(1)) == 1"
    row = Row("", columns={"prompt": prompt, "tests": tests, "entry_point": "decode"})
    programs = ("    return x - 1", "    return x\ndef encode(x): return x")
    assert [code.score(program, row) for program in programs] == [1, 0]


def test_without_root_the_tests_are_out_of_reach_too(project, code):
    project.wrapper = ["unshare", "--map-user=65534", "--map-group=65534"]
    rows = [{"completion": each, "tests": EQUAL} for each in (GOOD, READS_MEMORY, WRONG + FORGES)]
    (project.folder / "a.json").write_text(json.dumps(rows))
    lines = project.call("score", "config.yaml", "a.json", "rewards=[code]").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 0, 0]


def test_without_an_end_only_a_closed_block_counts(code):
    block = f"```python\n{GOOD}```"
    texts = [f"{block}\nIt adds", GOOD, f"```python\n{GOOD}", f"{block}\nNo:\n```python\nimport"]
    batch = Batch(Row("", columns={"tests": EQUAL}), texts, [])
    vars(batch)["truncated"] = [True for _ in texts]
    assert code(batch).values == [1, 0, 0, 0]


def test_tests_that_cannot_be_run_or_kept_apart_are_named():
    assert "share the program's process" in Code().check(Row("", columns={"tests": PATCHING}))
    with pytest.raises(BadInput, match="test_add takes arguments"):
        Code().check(Row("", columns={"tests": "def test_add(n): assert add(n, 0) == n"}))

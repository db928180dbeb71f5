"""The layout's rules, and the docs against the code."""

import re
import runpy
import tomllib

import pytest
from harness import ROOT

from slurmrl.cluster.plan.placement import make_plan
from slurmrl.config.load import flatten, load_config
from slurmrl.config.schema import Config, Reward

SOURCE = [path for init in ROOT.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("containers/*.md")]


def test_the_config_reference_is_current_and_has_every_key():
    reference = runpy.run_path(str(ROOT / "scripts/config_reference.py"))["reference"]()
    assert (ROOT / "docs/config.md").read_text() == reference
    for key in flatten(Config(rewards=[Reward()])):
        assert f"| `{key.replace('.0.', '.N.')}` |" in reference


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(("slurmrl", *path.relative_to(ROOT).parts[:-1])) for path in SOURCE}
    assert folders == set(listed) - {"slurmrl.containers"}


def test_the_documented_import_works():
    from slurmrl.episodes.tools import tool_schema

    def add(first: int) -> int:
        """Adds one."""

    assert tool_schema(add)["function"]["name"] == "add"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", page.read_text()):
        assert f"def {name}(" in tests, name


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda p: p.name)
def test_examples_load_and_plan(example):
    assert make_plan(load_config(example)).ranks > 0

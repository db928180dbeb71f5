"""`image build` and `image import` with real Apptainer, on an image of little but a shell."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from harness import ROOT, Project

from slurmrl.cluster.containers.recipes import read_recipe

RECIPE = """\
FROM nowhere/unused:1
# A comment.
ENV GREETING="two words" \\
    PATH=/opt/tools:$PATH
COPY ["unused"] /never
COPY tools /opt/tools
RUN echo "$GREETING" >/built
"""
PLAIN = RECIPE.replace('COPY ["unused"] /never\n', "")


@pytest.fixture
def user(tmp_path, require):
    """One without root, in a folder with base.sqsh and a recipe."""
    require(None if all(map(shutil.which, ("apptainer", "mksquashfs"))) else "needs Apptainer")
    names = "sh cp mkdir rm cat cut getopt grep sed"  # from `cat` on, for Apptainer's fakeroot
    root, programs = tmp_path / "root", [f"/bin/{name}" for name in names.split()]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for file in {*programs, *libraries}:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    for name in ("dev", "etc", "proc", "sys", "tmp"):
        (root / name).mkdir()
    (root / "etc/environment").write_text("PATH=/bin\nFROM_BASE=a $b\n")
    subprocess.run(["mksquashfs", root, tmp_path / "base.sqsh", "-quiet"], check=True)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/show").write_text('#!/bin/sh\nread a </built; echo "$a, $FROM_BASE"')
    (tmp_path / "tools/show").chmod(0o755)
    (tmp_path / "Dockerfile").write_text(PLAIN)
    return Project(tmp_path, wrapper=["unshare", "--map-user=65534", "--map-group=65534"])


def test_a_built_image_and_its_import_keep_files_and_variables(user):
    (user.folder / "tools/show").chmod(0o700)
    user.call("image", "build", "Dockerfile", "my.sqsh", "--base", "base.sqsh", "--tool=apptainer")
    user.call("image", "import", "my.sqsh", "my.sif")
    for image in ("my.sqsh", "my.sif"):
        command = ["apptainer", "exec", "--no-privs", "--no-eval", user.folder / image, "show"]
        assert subprocess.check_output(command, text=True) == "two words, a $b\n"
        assert not (user.folder / image).stat().st_mode & 0o077  # as private as what is in it
    assert list(user.folder.glob(".slurmrl-*")) == []


@pytest.mark.parametrize(
    "recipe, out, status, cause",
    [
        (PLAIN + "RUN exit 3\n", "my.sqsh", 1, "line 7: RUN failed with status 3"),
        (PLAIN + "COPY absent /opt\n", "my.sqsh", 2, "line 7: COPY: there is no"),
        (RECIPE, "my.sqsh", 2, "line 5: this COPY needs podman or docker"),
        ("RUN true\n", "my.sqsh", 2, "it has no FROM"),
        (PLAIN, "base.sqsh", 2, "a queued job may need it"),
        (PLAIN, "my.img", 2, "must end in .sqsh"),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_nothing(user, recipe, out, status, cause):
    (user.folder / "Dockerfile").write_text(recipe)
    before = {path: path.stat().st_size for path in user.folder.iterdir()}
    command = ["image", "build", "Dockerfile", out, "--base", "base.sqsh", "--tool=apptainer"]
    assert cause in user.call(*command, expect=status).stderr
    assert {path: path.stat().st_size for path in user.folder.iterdir()} == before


@pytest.mark.parametrize("name", ["cpu", "cuda", "rocm"])
def test_our_recipes_need_neither_docker_nor_podman(name):
    assert read_recipe(name).hard_step() is None


def test_images_get_the_projects_dependencies():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    _, *listed = Path(ROOT, "containers/requirements.txt").read_text().splitlines()
    wanted = [each for each in wanted if not each.startswith(("datasets", "openpyxl", "pyarrow"))]
    assert [line.replace("mlflow-skinny", "mlflow") for line in listed] == wanted

"""`image build` and `image import` with real Apptainer, on an image of little but a shell."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from harness import ROOT, Project

DOCKERFILE = """\
# FROM a comment
ARG STAGE=a
from --platform=linux/amd64 nowhere/unused:1 AS first
COPY ["notes", "/notes"]
FROM first
"""
# It stands in for the image's Python, and records what install.sh asks of it.
PYTHON = """\
#!/bin/sh
echo "$*" >>/asked
echo torch==1
[ -z "${BREAKS:-}" ] || exit 3
"""
# It stands in for Podman, and exports the folder `root` as the image that it has built.
PODMAN = """\
#!/bin/sh
echo "$1" >>verbs
case $1 in
build) cp "$3" built; echo "$6" >context ;;
export) tar -cf "$3" -C root . ;;
image) echo '["FROM_BASE=exported"]' ;;
esac
"""


@pytest.fixture
def user(tmp_path, require):
    """One without root, in a folder with base.sqsh and a Dockerfile."""
    require(None if all(map(shutil.which, ("apptainer", "mksquashfs"))) else "needs Apptainer")
    names = "sh dirname cat cut getopt grep sed"  # from `cat` on, for Apptainer's fakeroot
    root, programs = tmp_path / "root", [f"/bin/{name}" for name in names.split()]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for file in {*programs, *libraries}:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    for name in ("dev", "etc", "proc", "sys", "tmp"):
        (root / name).mkdir()
    script(root / "bin/python3", PYTHON)
    for image, more in (("base.sqsh", ""), ("broken.sqsh", "BREAKS=1\n")):
        (root / "etc/environment").write_text(f"PATH=/bin\nFROM_BASE=a $b\n{more}")
        subprocess.run(["mksquashfs", root, tmp_path / image, "-quiet"], check=True)
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    (tmp_path / "Empty").write_text("RUN true\n")
    return Project(tmp_path, wrapper=["unshare", "--map-user=65534", "--map-group=65534"])


@pytest.fixture
def with_podman(user):
    script(user.folder / "tools/podman", PODMAN)
    user.env["PATH"] = f"{user.folder / 'tools'}:{os.environ['PATH']}"
    return user


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def inside(image, command):
    words = ["apptainer", "exec", "--no-privs", "--no-eval", image, "sh", "-c", command]
    return subprocess.check_output(words, text=True)


def test_a_built_image_and_its_import_keep_files_and_variables(user):
    (user.folder / "base.sqsh").chmod(0o600)
    user.call("image", "build", "cuda", "my.sqsh", "--base", "base.sqsh", "--tool=apptainer")
    user.call("image", "import", "my.sqsh", "my.sif")
    for image in (user.folder / "my.sqsh", user.folder / "my.sif"):
        shown = inside(image, 'echo "$NVIDIA_DRIVER_CAPABILITIES, $FROM_BASE"; cat /asked')
        assert shown.startswith("compute,utility, a $b\n")
        assert "-r requirements.txt" in shown and "+cpu" not in shown
        assert not image.stat().st_mode & 0o077  # as private as what is in it
    assert list(user.folder.glob(".slurmrl-*")) == []


def test_the_cpu_recipe_installs_torch_first(user):
    user.call("image", "build", "cpu", "my.sqsh", "--base", "base.sqsh", "--tool=apptainer")
    first = inside(user.folder / "my.sqsh", "cat /asked").splitlines()[0]
    assert re.fullmatch(r"-m pip install .* torch==\S+\+cpu", first)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_podman_builds_a_dockerfile_on_another_base(with_podman, mode):
    folder = with_podman.folder
    (folder / "notes").touch(mode)
    with_podman.call("image", "build", "Dockerfile", "my.sqsh", "--base=a/b:2", "--tool=podman")
    assert (folder / "built").read_text() == DOCKERFILE.replace("nowhere/unused:1", "a/b:2")
    assert (folder / "verbs").read_text().split() == [
        "build",
        "create",
        "export",
        "image",
        "rm",
        "rmi",
    ]
    assert inside(folder / "my.sqsh", "echo $FROM_BASE") == "exported\n"
    assert (folder / "my.sqsh").stat().st_mode & 0o044 == mode & 0o044  # as what it could copy


def test_podman_builds_our_recipes_too(with_podman):
    with_podman.call("image", "build", "cuda", "my.sqsh", "--tool=podman")
    built = (with_podman.folder / "built").read_text()
    assert built.startswith("FROM vllm/") and "ENV NVIDIA_VISIBLE_DEVICES=all\n" in built
    context = Path((with_podman.folder / "context").read_text().strip())
    assert [(context / name).exists() for name in re.findall(r"COPY (\S+)", built)] == [True, True]


@pytest.mark.parametrize(
    "arguments, status, cause",
    [
        ("cuda my.sqsh --base broken.sqsh", 1, "install.sh failed with status 3"),
        ("Dockerfile my.sqsh", 2, "a Dockerfile needs podman or docker, not apptainer. With Appt"),
        ("Dockerfile my.sqsh --base base.sqsh", 2, "podman or docker, which cannot start from"),
        ("Empty my.sqsh --base base.sqsh", 2, "it has no FROM"),
        ("cudo my.sqsh --base base.sqsh", 2, "Did you mean 'cuda'?"),
        ("cuda base.sqsh --base base.sqsh", 2, "a queued job may need it"),
        ("cuda my.img --base base.sqsh", 2, "must end in .sqsh"),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_nothing(user, arguments, status, cause):
    before = {path: path.stat().st_size for path in user.folder.iterdir()}
    command = ["image", "build", *arguments.split(), "--tool=apptainer"]
    assert cause in user.call(*command, expect=status).stderr
    assert {path: path.stat().st_size for path in user.folder.iterdir()} == before


def test_images_get_the_projects_dependencies():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    _, *listed = Path(ROOT, "containers/requirements.txt").read_text().splitlines()
    wanted = [each for each in wanted if not each.startswith(("datasets", "openpyxl", "pyarrow"))]
    assert [line.replace("mlflow-skinny", "mlflow") for line in listed] == wanted

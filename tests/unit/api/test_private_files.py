"""A run is never more open than what it is made from, and has its own copy of the user's files."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import tiny
from harness import Project, abandon

from slurmrl.api.evaluate import evaluate
from slurmrl.api.export import export
from slurmrl.api.new_run import submit
from slurmrl.api.resume import resume
from slurmrl.cluster.backends.local import LocalBackend
from slurmrl.config.load import load_config

BESIDE = """\
from pathlib import Path
HERE = Path(__file__).parent
def vowels(completions):
    return [float(text in (HERE / "words.txt").read_text()) for text in completions]
"""


@pytest.fixture
def lab(tmp_path, model, monkeypatch):
    """A project whose files everyone can read. Its run goes into another folder."""
    usual = os.umask(0o022)
    shutil.copytree(model, own := tmp_path / "model", copy_function=shutil.copyfile).chmod(0o755)
    project = Project(tiny.make_project(tmp_path / "home/project", own), tmp_path / "scratch/run")
    (project.folder / "rewards.py").write_text(BESIDE)
    (project.folder / "words.txt").write_text("yes")
    monkeypatch.chdir(project.folder)
    yield project
    os.umask(usual)


def submitted(project, *overrides):
    config = load_config(Path("config.yaml"), [f"run_dir={project.run.root}", *overrides])
    run, submission = submit(config)
    abandon(submission)
    return run


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_files(folder):
    """Without the model's weights, which are the source's own file under a second name."""
    paths = [folder, *folder.rglob("*")]
    return [p for p in paths if mode(p) & 0o077 and not (p.is_file() and p.stat().st_nlink > 1)]


def test_a_run_from_open_files_is_as_the_umask_makes_it(lab):
    run = submitted(lab)
    assert {mode(path) for path in (run.root, *run.root.rglob("*"))} == {0o755, 0o644}


@pytest.mark.parametrize(
    "private", ["train.jsonl", "rewards.py", "words.txt", "../../model/model.safetensors", ".."]
)
def test_a_private_source_makes_the_whole_run_private(lab, private):
    Path(private).chmod(mode(Path(private)) & 0o700)
    assert open_files(submitted(lab).root) == []
    assert mode(Path("../../model/config.json")) == 0o644 and os.umask(0o022) == 0o022


def test_a_private_image_does_too(lab):
    from PIL import Image

    from slurmrl.api.login_node.sources import data_sources
    from slurmrl.data.store import Row, Writer
    from slurmrl.models.images import as_picture

    Image.new("RGB", (2, 2)).save("scan.png")
    picture, writer = as_picture("scan.png", lab.folder), Writer(lab.folder)
    with writer.file:
        writer.add(Row("look", pictures={picture.name: picture}))
    config = load_config(Path("config.yaml"))
    assert lab.folder / "scan.png" in data_sources(config, lab.folder, lab.run)


@pytest.mark.parametrize(
    ("home", "file", "same_group", "folder", "expected"),
    [
        (0o755, 0o644, True, "scratch", 0o2775),
        (0o711, 0o444, False, "scratch", 0o2775),
        (0o755, 0o640, True, "scratch", 0o2770),
        (0o750, 0o644, True, "scratch", 0o2770),
        (0o755, 0o640, False, "scratch", 0o2700),
        (0o750, 0o644, False, "scratch", 0o2700),
        (0o755, 0o604, True, "scratch", 0o2700),
        (0o700, 0o644, True, "scratch", 0o2700),
        (0o700, 0o644, True, "home/runs", 0o2775),  # the home folder guards both
        (0o700, 0o600, True, "home/runs", 0o2700),
    ],
)
def test_who_may_enter(tmp_path, require, home, file, same_group, folder, expected):
    from slurmrl.protocol.run.access import restrict

    (tmp_path / "home").mkdir()
    (source := tmp_path / "home/data").touch()
    (link := tmp_path / "link").symlink_to(source)
    (target := tmp_path / folder).mkdir()
    if not same_group:
        require(None if os.geteuid() == 0 else "needs root")
        os.chown(target, -1, 4242)
    for path, bits in ((source, file), (source.parent, home), (target, 0o2775)):
        path.chmod(bits)
    restrict(target, [link])
    assert mode(target) == expected


@pytest.mark.parametrize(("token", "expected"), [("", 0o755), ("made-up", 0o700)])
def test_a_private_cache_counts_only_with_a_login(lab, monkeypatch, token, expected):
    from slurmrl.api.login_node.sources import keep_private, model_sources

    (cache := lab.folder / "cache").mkdir(0o700)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(cache / "token"))
    monkeypatch.setenv("HF_TOKEN", token)
    lab.run.root.mkdir(parents=True)
    keep_private(lab.run.root, model_sources("owner/name", cache))
    assert mode(lab.run.root) == expected


def test_later_commands_bring_sources_of_their_own(lab, monkeypatch):
    monkeypatch.setattr(LocalBackend, "run_tasks", lambda *_, **__: None)
    run = submitted(lab)

    def evaluated(*overrides):
        return evaluate(run, overrides, steps="0", threshold=1.0).folder

    shutil.copyfile("eval.jsonl", "hard.jsonl")
    shutil.copyfile("rewards.py", "new.py")
    assert mode(evaluated("data.eval=hard.jsonl") / "data") == 0o755
    for name in ("hard.jsonl", "new.py"):
        os.chmod(name, 0o600)
    assert open_files(evaluated("data.eval=hard.jsonl")) == []
    assert open_files(folder := evaluated("rewards=[new.py:vowels]")) == []
    assert load_config(folder / "config.yaml").rewards[0].fn.startswith(f"{folder}/code/")
    assert mode(run.root) == 0o755

    submission = resume(run, ["rewards=[new.py:vowels]"], refresh_code=True)
    assert mode(run.root) == 0o700 and open_files(run.code(submission)) == []
    export(run, out := run.root.with_name("out"), step="0")
    assert mode(out) == 0o700


def test_all_that_a_job_makes_from_private_data_is_private(lab):
    os.chmod("train.jsonl", 0o600)
    lab.call("config.yaml", f"run_dir={lab.run.root}", "trainer.steps=1")
    assert (lab.run.export / "model.safetensors").exists() and lab.run.attempt(1).samples.exists()
    assert open_files(lab.run.root) == [] and mode(lab.run.export / "model.safetensors") == 0o600
    assert lab.run.submission(1).config.tracking.send_samples is False


def test_a_private_config_makes_the_run_private(lab):
    os.chmod("config.yaml", 0o600)
    config = load_config(Path("config.yaml"), [f"run_dir={lab.run.root}"])
    assert mode(submit(config, Path("config.yaml"))[0].root) == 0o700


def test_a_later_edit_of_a_file_beside_the_reward_does_not_reach_the_run(lab):
    run = submitted(lab)
    Path("words.txt").write_text("edited")
    assert (run.code(run.submission(1)) / "words.txt").read_text() == "yes"


def frozen(folder, code, sources):
    """What a snapshot of `code` has, each with whether it is a link."""
    from slurmrl.runtime.freezing import CodeSnapshot

    for name, text in (sources | {"r.py": code}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    CodeSnapshot([folder / "r.py"], folder / "runs/new").write(target := folder / "runs/new/code")
    found = [p for p in target.rglob("*") if p.is_symlink() or p.is_file()]
    return {str(p.relative_to(target)): p.is_symlink() for p in found if p.name != "r.py"}


@pytest.mark.parametrize(
    ("code", "copied"),
    [
        ("import helper", "helper.py second.py"),
        ("from lib.deep import x", "lib/deep.py lib/table.csv"),
        ("run(HERE / 'helper.py')", "helper.py second.py"),
        ("open(f'{HERE}/words.txt')", "words.txt"),
        ("HERE / 'cases' / name", "cases/1/in cases/2"),
        ("Path(__file__).with_suffix('.json')", "r.json"),
        ("Path(__file__).parent.glob('*.txt')", "words.txt more.txt"),
        ("Path(__file__).parent / f'{name}.json'", "r.json answer_key.json"),
        ("print(__file__, f'{seconds}s')", ""),
        ("print(f'{name}.txt', '*', 'runs', '.', '..', '')", ""),
    ],
)
def test_freezing_copies_what_the_code_imports_or_names(tmp_path, code, copied):
    sources = {"helper.py": "import second", "lib/deep.py": "x = 'table.csv'"}
    plain = "second.py lib/table.csv words.txt more.txt cases/1/in cases/2 r.json answer_key.json"
    sources |= dict.fromkeys([*plain.split(), "unrelated.py", "runs/old/run.json"], "a1b2c3d4e5")
    assert frozen(tmp_path, code, sources) == dict.fromkeys(copied.split(), False)


def test_what_is_large_or_in_use_or_secret_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr("slurmrl.runtime.freezing.MOST_BYTES", 1000)
    monkeypatch.setattr("slurmrl.runtime.freezing.MOST_FILES", 20)
    large = dict.fromkeys(["index.bin", "data/corpus.bin"], "x" * 1001)
    secret = {".env": "A=b", "key.txt": "a1b2c3d4e5"}
    secret["settings.json"] = json.dumps({"api_key": "0123456789abcdef"})
    small = dict.fromkeys(["data/words.txt", "runs/notes.txt", "earlier/run.json"], "x")
    small |= {f"many/{number}": "" for number in range(21)}
    code = repr(["index.bin", "data/words.txt", "runs/notes.txt", "earlier", "many", *secret])
    expected = dict.fromkeys([*large, *secret, "earlier", "many"], True)
    expected |= {"data/words.txt": False, "runs/notes.txt": False}
    assert frozen(tmp_path, code, large | secret | small) == expected


def test_a_frozen_program_can_still_be_run(tmp_path):
    (tmp_path / "checker").touch(0o555)
    assert frozen(tmp_path, "run(HERE / 'checker')", {}) == {"checker": False}
    assert mode(tmp_path / "runs/new/code/checker") & 0o100

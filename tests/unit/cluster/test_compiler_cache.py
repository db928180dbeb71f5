"""Compilers' caches from job to job. Here plain files stand for a compiler's."""

import json
import os
import pickle
import random
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from slurmrl.cluster.node import cache_archive, compiler_cache
from slurmrl.cluster.node.cache_archive import (
    CacheArchive,
    UnusableArchive,
    cache_folder,
    contents_of,
)
from slurmrl.cluster.node.compiler_cache import CompilerCache, compiler_variables
from slurmrl.cluster.node.environment import NodeEnvironment
from slurmrl.cluster.node.keeper import scratch_folder
from slurmrl.cluster.node.roles import Ranks
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.config.schema import Cluster, Config
from slurmrl.protocol.run.attempt import Attempt, Failure


class Job:
    """A node's part in one job. Its scratch folder's path is longer than the last job's."""

    def __init__(self, root, settings, saves=True):
        self.scratch = root / ("s" * (1 + len(list(root.glob("s*")))))
        self.scratch.mkdir()
        self.cache = CompilerCache(self.scratch, "trainer")
        config = Config().with_values({"trainer.compile": True} | settings)
        self.cache.open(config, root, on_gpu=False, saves=saves)

    @property
    def folder(self):
        return Path(compiler_variables(self.scratch, "trainer")["TRITON_CACHE_DIR"])

    def compile(self, name, content=b"code"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)
        return self

    def wait_for_unpacking(self):
        while not self.folder.exists():
            assert not self.cache._is_idle.wait(0.01)
        return self

    def end(self, has_worked=True):
        """Returns the entries that the job had."""
        if has_worked:
            self.cache.note_progress()
        self.cache.close()
        return set(contents_of(self.folder))


@pytest.fixture
def root(monkeypatch):
    with scratch_folder() as folder:
        monkeypatch.setenv("SLURMRL_CACHE_DIR", f"{folder}/cache")
        Path(folder, "config.json").write_text("{}")
        yield Path(folder)


@pytest.fixture
def job(root):
    return lambda saves=True, **settings: Job(root, settings, saves)


def archives(root):
    return sorted(root.glob("cache/compiled/*"))


def test_entries_reach_the_next_job_with_their_paths_mended_and_stay_private(job, root):
    first = job()
    first.compile("a/group.json", json.dumps([f"{first.folder}/a/kernel"]).encode())
    first.compile("graph", pickle.dumps(pickle.dumps({"file": f"{first.folder}/b.py"})))
    for name in ("a/tmp.pid_1/kernel", "locks/x", "b/.1.2.tmp", "c/cache_key_factors.json"):
        first.compile(name)
    first.end()
    second = job().compile("a/new")
    assert second.end() == {"a/group.json", "a/new", "graph"}
    assert json.loads((second.folder / "a/group.json").read_text()) == [f"{second.folder}/a/kernel"]
    inner = pickle.loads((second.folder / "graph").read_bytes())
    assert pickle.loads(inner) == {"file": f"{second.folder}/b.py"}
    (archive,) = archives(root)
    written = archive.stat().st_ino
    assert job().end() == {"a/group.json", "a/new", "graph"} and archive.stat().st_ino == written
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (archive, *archive.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


def test_only_what_has_worked_on_the_saving_node_is_kept_and_only_for_its_like(
    job, root, monkeypatch
):
    job().compile("a").end(has_worked=False)
    job(saves=False).compile("a").end()
    job(**{"cluster.compiler_cache_gb": 0.0}).compile("a").end()
    assert archives(root) == []
    job().compile("a").end()
    assert job(saves=False).end() == {"a"}
    assert job(**{"cluster.compiler_cache_gb": 0.0}).end() == set()
    with monkeypatch.context() as patch:
        patch.setattr(compiler_cache, "_processor", lambda on_gpu: "another kind")
        assert job().end() == set()
    with monkeypatch.context() as patch:
        patch.setattr(compiler_cache, "_LIBRARIES", ())
        assert job().end() == set()


@pytest.mark.parametrize(
    ("kinds", "has_worked", "is_dropped"),
    [
        (["raised in triton/compiler.py"], True, True),
        (["raised"], True, False),
        (["killed"], False, True),
        (["fatal"], False, True),
        (["killed", "killed"], True, True),
        (["killed"], True, False),
        (["fatal"], True, False),
        (["peer", "memory", "room"], False, False),
    ],
)
def test_a_failure_that_an_entry_may_have_caused_drops_them_all(
    job, root, kinds, has_worked, is_dropped
):
    job().compile("a").end()
    failing = job().wait_for_unpacking()
    if has_worked:
        failing.cache.note_progress()
    for kind in kinds:
        failing.cache.note_failure(Failure(kind, kind.split()[0]))
    assert failing.end(has_worked=False) == (set() if is_dropped else {"a"})
    assert len(archives(root)) == (0 if is_dropped else 1)


def test_ranks_also_drop_them_after_another_nodes_failure(job, root):
    job().compile("a").end()
    other = job().wait_for_unpacking()
    ranks, first = Ranks(["rank"], other.scratch, Cluster()), Attempt(root, 1)
    ranks.cache = other.cache
    ranks.reset_for(first)
    first.record_failure(Failure("a rank on the first node failed"))
    ranks.reset_for(Attempt(root, 2))
    assert other.end(has_worked=False) == set()


@pytest.mark.parametrize("fault", ["cut", "flipped", "empty", "escaping", "writable", "folder"])
def test_a_bad_archive_gives_nothing_and_is_replaced(job, root, fault):
    first = job().compile("a", b"a").compile("b", random.Random(0).randbytes(5000))
    first.end()
    (archive,) = archives(root)
    content = bytearray(archive.read_bytes())
    content[3000] ^= 1
    if fault in ("cut", "flipped", "empty"):
        archive.write_bytes({"cut": content[:-30], "flipped": content, "empty": b""}[fault])
    elif fault == "escaping":
        with zipfile.ZipFile(archive, "a") as adding:
            adding.writestr("../outside", b"")
    else:
        (archive if fault == "writable" else archive.parent).chmod(0o777)
    second = job().compile("c")
    assert second.end() == {"c"} and not list(root.rglob("outside"))
    assert job().end() == (set() if fault == "folder" else {"c"})


def test_a_full_or_unusable_folder_costs_nothing_but_the_cache(job, root, monkeypatch):
    job().compile("a").end()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
        job().compile("b").end()
    assert len(archives(root)) == 1 and job().end() == {"a"}
    monkeypatch.setenv("SLURMRL_CACHE_DIR", str(root / "config.json/cache"))
    assert job().compile("b").end() == {"b"}


def test_a_job_does_not_wait_for_a_folder_that_hangs(job, monkeypatch):
    job().compile("a").end()
    answers = threading.Event()
    monkeypatch.setattr(CacheArchive, "_open", lambda self: answers.wait())
    monkeypatch.setattr(compiler_cache, "_CLOSING_SECONDS", 0.01)
    assert job().compile("b").end(has_worked=False) == {"b"}
    answers.set()


def test_the_stalest_archives_and_abandoned_writes_go_and_other_files_stay(root, monkeypatch):
    (folder := root / "a").mkdir()
    (folder / "kernel").write_bytes(random.Random(0).randbytes(4000))
    old, used, new = (CacheArchive(root / "cache", f"a-{digit * 32}", 10_000) for digit in "123")
    for age, archive in enumerate((used, old)):
        archive.pack(folder, contents_of(folder))
        os.utime(archive.path, (age, age))
    used.unpack(root / "b")
    abandoned, under_way = (Path(f"{old.path}.{digit * 16}") for digit in "45")
    for path in (abandoned, under_way, foreign := old.path.with_name("notes.zip")):
        path.touch()
    os.utime(abandoned, (0, 0))
    new.pack(folder, contents_of(folder))
    assert set(archives(root)) == {used.path, new.path, under_way, foreign}

    (folder / "large").write_bytes(random.Random(1).randbytes(8000))
    with pytest.raises(UnusableArchive, match="outgrown"):
        new.pack(folder, contents_of(folder))
    assert set(archives(root)) == {used.path, under_way, foreign}
    monkeypatch.setattr(cache_archive, "LARGEST_UNPACKED", 100)
    with pytest.raises(UnusableArchive, match="too little room"):
        used.unpack(root / "c")


def test_readers_get_one_whole_archive_while_writers_race(root):
    archive = CacheArchive(root / "cache", f"a-{'0' * 32}", 1 << 20)

    def write_and_read(number):
        (folder := root / f"w{number:02}").mkdir()
        for name in "abcd":
            (folder / name).write_bytes(bytes([number]) * 50_000)
        archive.pack(folder, contents_of(folder))
        archive.unpack(read := root / f"r{number:02}")
        return len({(read / name).read_bytes() for name in "abcd"})

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, range(24))) == {1}
    assert archives(root) == [archive.path]


def test_the_folder_follows_the_users_variables():
    variables = {"HOME": "/home/a", "XDG_CACHE_HOME": "relative"}
    assert cache_folder(variables) == Path("/home/a/.cache/slurmrl")
    assert cache_folder(variables | {"XDG_CACHE_HOME": "/x"}) == Path("/x/slurmrl")
    assert cache_folder(variables | {"SLURMRL_CACHE_DIR": "/y"}) == Path("/y")


def test_a_cache_that_the_user_chose_stands_but_not_one_that_importing_torch_did():
    chosen = {"TRITON_CACHE_DIR": "/mine", "TORCHINDUCTOR_CACHE_DIR": default_cache_dir()}
    plan = make_plan(Config().with_values({"cluster.gpus_per_node": 0}))
    variables = NodeEnvironment(plan, 0, Path("/s"), chosen).for_rank(0, spans_hosts=False)
    assert variables["TRITON_CACHE_DIR"] == "/mine"
    assert variables["TORCHINDUCTOR_CACHE_DIR"].startswith("/s/trainer")

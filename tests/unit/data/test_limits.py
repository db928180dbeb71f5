"""What is too large or too deep is refused, by a command that has little memory and time."""

import gzip
import json
import os

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Data, Source
from slurmrl.config.sweep import load_sweep
from slurmrl.data.readers import files
from slurmrl.data.readers.reading import read_rows
from slurmrl.data.sets import data_sets
from slurmrl.models.files import check_model_path
from slurmrl.runtime.freezing import CodeSnapshot

DOUBLING = "cluster:\n  env:\n    A0: xxxxxxxx\n" + "".join(
    f"    A{i + 1}: " + f"${{.A{i}}}" * 9 + "\n" for i in range(20)
)
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20))


def endless(start, more):
    """Two gigabytes, once unpacked."""
    return gzip.compress(start) + gzip.compress(more * ((1 << 20) // len(more))) * 2048


@pytest.fixture
def refusal(project):
    project.wrapper = ["prlimit", f"--data={600 << 20}", "--cpu=20"]
    project.env |= {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    return lambda *words: project.call(*words, "--dry-run", expect=2).stderr


ROWS = {
    "long.jsonl.gz": (endless(b'{"prompt": "', b"x"), "line 1: the row is larger than 16 MiB"),
    "wide.json.gz": (endless(b'[\n{"prompt": [', b"1,\n"), "line 2: the row is larger than 16 MiB"),
    "long.csv.gz": (endless(b"prompt\n", b"x"), "line 2: the line is larger than 16 MiB"),
    "open.csv.gz": (endless(b'prompt\n"', b"x" * 63 + b"\n"), "line 2: the row is larger"),
    "endless.jsonl.gz": (endless(b'{"prompt": ', b"["), "line 1: it is nested more than 32"),
    "deep.jsonl": (b'{"prompt": "a", "b": ' + b"[" * 33 + b"]" * 33 + b"}", "nested more than 32"),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row(project, refusal, name):
    (project.folder / name).write_bytes(ROWS[name][0])
    assert ROWS[name][1] in refusal("config.yaml", f"data.train={name}")


def test_a_row_of_parquet(project, refusal):
    table = pa.table({"prompt": ["x" * (20 << 20)]})
    parquet.write_table(table, project.folder / "a.parquet", compression="zstd")
    assert "larger than 16 MiB" in refusal("config.yaml", "data.train=a.parquet")


def read(path):
    return (row for _, row in read_rows(Source(str(path)), "data", True, set()))


def test_large_rows_of_parquet_are_held_a_few_at_a_time(tmp_path):
    table = pa.table({"prompt": [f"{n}{'x' * 100_000}" for n in range(400)]})
    parquet.write_table(table, tmp_path / "a.parquet", write_batch_size=1)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in read(tmp_path / "a.parquet")]
    assert len(held) == 400 and max(held) < table.nbytes / 4


def test_a_row_of_arrow_is_not_charged_for_its_columns_dictionary(tmp_path):
    prompts = pa.array([f"{n}{'x' * (1 << 20)}" for n in range(17)]).dictionary_encode()
    feather.write_feather(pa.table({"prompt": prompts}), tmp_path / "a.arrow")
    assert sum(1 for _ in read(tmp_path / "a.arrow")) == 17


@pytest.mark.parametrize(
    ("row", "template", "limit"),
    [
        ({"prompt": [{"role": "user", "content": "a"}] * 20_001}, None, "20,000 turns"),
        ({"prompt": "x" * 100_000}, "{prompt}" * 400, "larger than 32 MiB"),
    ],
)
def test_a_prompt(tmp_path, row, template, limit):
    (path := tmp_path / "a.json").write_text(json.dumps(row))
    with pytest.raises(BadInput, match=f"line 1: .*{limit}"):
        list(data_sets(Data([Source(str(path))], prompt_template=template))[0].rows())


def test_a_file_that_is_unpacked_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ANY_UNPACKED_BYTES", 1000)
    (path := tmp_path / "a.parquet.gz").write_bytes(gzip.compress(b"x" * (1 << 20)))
    with pytest.raises(BadInput, match="over 100 times its size"):
        list(read(path))


@pytest.mark.parametrize(
    ("card", "limit"), [(ALIASES, "4 MiB"), ("- " * 99_999, "32 levels")], ids=["aliases", "deep"]
)
def test_a_data_sets_card(tmp_path, card, limit):
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{card}\n---\n")
    (tmp_path / "train.csv").write_text("prompt\na")
    with pytest.raises(BadInput, match=limit):
        list(read(tmp_path))


@pytest.mark.parametrize(
    ("name", "use", "limit"),
    [
        ("config.json", lambda path: check_model_path(str(path.parent)), "64 MiB"),
        ("r.py", lambda path: CodeSnapshot([path], path.parent / "run"), "16 MiB"),
    ],
)
def test_a_models_settings_and_a_module(tmp_path, name, use, limit):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 1 << 31)
    with pytest.raises(BadInput, match=f"{name} is larger than {limit}"):
        use(tmp_path / name)


def test_numbers_and_a_sweep(project):
    config = project.folder / "config.yaml"
    for override, limit in ((f"seed={2**64}", "64 bits"), ("trainer.nodes=999999999", "16,384")):
        with pytest.raises(BadInput, match=limit):
            load_config(config, [override])
    with pytest.raises(BadInput, match="1,000 runs"):
        load_sweep(config, [], [], ["seed=" + ",".join(map(str, range(1001)))])


CONFIGS = {
    "long": ("# " + "x" * (2 << 20), "a config may have 1 MiB"),
    "many": ("a: [" + "1," * 400_000 + "]", "10,000 values"),
    "aliases": (ALIASES, "10,000 values"),
    "circle": ("a: &a [*a]", "nested more than 32"),
    "deep": ("a: " + "[" * 99_999, "nested more than 32"),
    "references": (DOUBLING, "the config grows too large"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config(project, refusal, name):
    (project.folder / "large.yaml").write_text(CONFIGS[name][0])
    assert CONFIGS[name][1] in refusal("large.yaml")

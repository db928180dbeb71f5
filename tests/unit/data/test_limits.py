"""What is too large or too deep is refused, by a command that has little memory and time."""

import gzip

import pyarrow as pa
import pytest
from pyarrow import parquet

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

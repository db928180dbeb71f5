"""The same rows from every format, and a message for what cannot be read."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import zipfile

import openpyxl
import pyarrow as pa
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Data, Source
from slurmrl.data.readers import json_rows
from slurmrl.data.sets import data_sets

ROWS = [
    {"prompt": 'é\u2028a, "b";\nc', "answer": "007"},
    {"prompt": "NA", "answer": "1.50"},
]
TABLE = [["prompt", "answer"], *([*row.values()] for row in ROWS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(table=TABLE, delimiter=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(table)
    return text.getvalue().replace("\n", end)


def as_sheets(*tables, formats=None):
    book = openpyxl.Workbook()
    for index, table in enumerate(tables):
        sheet = book.create_sheet() if index else book.active
        for row in table:
            sheet.append(row)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    return written(book.save)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/rows.csv", as_csv())
        archive.writestr("__MACOSX/a/._rows.csv", "\0")


def read(path, content=None, **source):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (data_set,) = data_sets(Data([Source(str(path), **source)]))
    return [row.columns for _, row in data_set.rows()]


PARQUET = written(lambda file: parquet.write_table(pa.Table.from_pylist(ROWS), file))
UNTIDY = [["My questions, 2026"], [], [" Prompt", "ANSWER ", ""], [*TABLE[1], ""], ["", "", ""]]
UNTIDY.append([*TABLE[2], ""])
SAME = {
    "a.jsonl": LINES,
    "bom.jsonl": "".join("\ufeff" + line + "\r\n\r\n" for line in LINES[:-1].split("\n")),
    "wide.jsonl": LINES.strip().encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-le"),
    "names.JSONL": LINES.replace('"prompt"', '" Prompt"'),
    "array.json": json.dumps(ROWS, indent=1),
    "lines.json": LINES,
    "a.csv": as_csv(),
    "bom.csv": as_csv(end="\r\n").encode("utf-8-sig"),
    "mac.csv": as_csv(end="\r"),
    "wide.csv": as_csv(delimiter="\t").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + as_csv(delimiter=";"),
    "untidy.csv": as_csv(UNTIDY, ";"),
    "joined.csv": as_csv(TABLE[:2]) + as_csv(TABLE[::2]),
    "pandas.csv": as_csv([[i - 1 if i else "", *row] for i, row in enumerate(TABLE)]),
    "a.tsv": as_csv(delimiter="\t"),
    "a.xlsx": as_sheets([["Notes"]], UNTIDY),
    "a.parquet": PARQUET,
    "a.arrow": written(lambda file: feather.write_feather(pa.Table.from_pylist(ROWS), file)),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(as_csv().encode("utf-16")),
    "a.parquet.xz": lzma.compress(PARQUET),
    "a.jsonl.zst": b"".join(zstandard.compress(json.dumps(row).encode()) for row in ROWS),
    "a.zip": written(zipped),
}


@pytest.mark.parametrize("name", SAME)
def test_rows_are_the_same_however_the_file_was_saved(tmp_path, name):
    assert read(tmp_path / name, SAME[name]) == ROWS


@pytest.mark.parametrize("name", [n for n in SAME if not n.endswith(("sv", "jsonl", "JSONL"))])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match=name):
        read(tmp_path / name, SAME[name][:-9])


def test_arguments_settle_what_a_file_does_not_say(tmp_path):
    wrapped = json.dumps({"version": 12, "other": [1, 2], "data": ROWS, "end": {}})
    assert read(tmp_path / "a.json", wrapped, args={"field": "data"}) == ROWS
    assert read(tmp_path / "a.txt", as_csv(), args={"format": "csv"}) == ROWS
    assert read(tmp_path / "a.xlsx", as_sheets(TABLE[:2], TABLE), args={"sheet": "Sheet1"}) == ROWS
    text, arguments = 'prompt\n"é" b\n'.encode("cp1252"), {"quoted": False, "encoding": "cp1252"}
    assert read(tmp_path / "a.tsv", text, args=arguments) == [{"prompt": '"é" b'}]
    with pytest.raises(BadInput, match="Did you mean 'delimiter'"):
        read(tmp_path / "a.tsv", args={"delimeter": ";"})


def test_json_as_python_writes_it_keeps_its_values(tmp_path):
    text = f'{{"prompt": "a", "x": NaN}}{{"prompt": "b", "x": {10**30}}}'
    assert [repr(row["x"]) for row in read(tmp_path / "a.json", text)] == ["nan", repr(10**30)]


def test_a_spreadsheets_numbers_are_as_it_shows_them(tmp_path):
    table = [TABLE[0], *(["q", value] for value in (7, 42.0, 0.1 + 0.2, 1e-7, True))]
    rows = read(tmp_path / "a.xlsx", as_sheets(table, formats={"B2": "000"}))
    assert [row["answer"] for row in rows] == ["007", "42", "0.3", "0.0000001", "TRUE"]


def test_a_date_is_no_answer_behind_a_transform_either(tmp_path):
    (tmp_path / "t.py").write_text("def ask(row): return {'prompt': row['q']}")
    sheet = as_sheets([["q", "answer"], ["half", datetime.date(2026, 1, 2)]])
    with pytest.raises(BadInput, match="row 2: column 'answer' holds 2026-01-02"):
        read(tmp_path / "a.xlsx", sheet, transform=f"{tmp_path}/t.py:ask")


def test_a_folder_of_test_files_is_not_trained_on_unasked(tmp_path):
    (tmp_path / "test.jsonl").write_text(LINES)
    with pytest.raises(BadInput, match=r"data\.train\.split=test"):
        read(tmp_path)


def test_messages_are_read_from_a_cell_and_from_parquet(tmp_path):
    turns = [{"role": "system", "content": "it's", "name": "x"}, {"role": "user", "content": "b"}]
    (tmp_path / "a.csv").write_text(as_csv([["prompt"], [json.dumps(turns)], [repr(turns)]]))
    parquet.write_table(pa.Table.from_pylist([{"prompt": turns}]), tmp_path / "b.parquet")
    (data_set,) = data_sets(Data([Source(str(tmp_path))]))
    assert [row.prompt for _, row in data_set.rows()] == [turns] * 3


BROKEN = [
    ("a.jsonl", LINES + '{"prompt": "a", \n{"prompt": "b"}', "line 3: not valid JSON"),
    ("a.jsonl", LINES + "[1]", "line 3: a row must be a JSON object"),
    ("a.jsonl", LINES + '{"promt": "a"}', "line 3: no column 'prompt', which data.prompt_key"),
    ("a.jsonl", LINES + '{"prompt": " "}', "line 3: column 'prompt' is empty"),
    ("a.jsonl", LINES + '{"prompt": [{"content": "a"}]}', "line 3: a prompt must be a string"),
    ("a.jsonl", LINES + '{"prompt": "a", "prompt": "b"}', "line 3: 'prompt' is given twice"),
    ("a.jsonl", LINES + '{"Prompt": "a", "PROMPT": "b"}', "line 3: both 'Prompt' and 'PROMPT'"),
    ("a.jsonl", LINES.encode() + b'{"prompt": "\xe9"}', "line 3: not UTF-8"),
    ("a.csv", as_csv().encode("utf-16") + b"\0\xd8a\0", "line 5: not UTF-8 or UTF-16"),
    ("a.csv", as_csv() + "a,\0\n", "line 5: not UTF-8 or UTF-16 text, or it holds a NUL"),
    ("a.jsonl", LINES + '{"prompt": "\\ud800"}', "line 3: a \\u escape is only half"),
    ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not valid JSON ('{' in place"),
    ("a.json", json.dumps({"data": ROWS}), "args: {field: KEY}"),
    ("a.csv", as_csv() + "1, or 2,3\n", "line 5: cell 3, '3', has no header"),
    ("a.csv", as_csv() + "Total\n", "line 5: 1 cells, but line 1 names 2"),
    ("a.csv", as_csv() + '"a,1\nb,2\n', "line 5: a quote is out of place"),
    ("a.csv", "prompt,answer,answer\n", "line 1: two columns are called 'answer'"),
    ("a.csv", "a,b;c\n1,2;3\n", "line 1: ',' or ';' could part the cells"),
    ("a.xlsx", as_sheets(TABLE, TABLE), "the sheets ['Sheet', 'Sheet1'] could hold the rows"),
    ("a.xlsx", as_sheets([*TABLE, ["q", datetime.date(2026, 1, 2)]]), "row 4: column 'answer'"),
    ("a.xlsx", as_sheets([TABLE[0], ["q", 0.5]], formats={"B2": "0%"}), "row 2: column 'answer'"),
    ("a.xlsx", as_sheets([TABLE[0], ["q", "#DIV/0!"]]), "row 2: column 'answer' holds #DIV/0!"),
    ("a.parquet", as_csv(), "a.parquet as parquet"),
    ("a.docx", "", "cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[each[2] for each in BROKEN])
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=re.escape(message)) as raised:
        read(tmp_path / name, content)
    assert name in str(raised.value)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=4), st.data())
def test_json_is_read_alike_wherever_the_chunks_end(rows, data):
    text = json.dumps({"n": 123456, "rows": rows}, indent=data.draw(st.sampled_from([None, 1])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", data.draw(st.integers(1, 9)))
        assert [
            row for _, row in json_rows.read_json(io.BytesIO(text.encode()), "", "rows")
        ] == rows


def test_a_folder_gives_one_split_and_a_glob_all_that_it_matches(tmp_path):
    (folder := tmp_path / "set [1]").mkdir()
    for name in ("train-1.jsonl", "train-0.jsonl", "test.jsonl", ".train.jsonl", "README.md"):
        (folder / name).write_text(json.dumps({"prompt": name}))

    def names(*arguments, **source):
        return [row["prompt"].partition(".")[0] for row in read(*arguments, **source)]

    assert names(folder) == ["train-0", "train-1"]
    assert names(folder, split="test") == ["test"]
    assert names(folder / "t*") == ["test", "train-0", "train-1"]
    (folder / "train-0.csv").write_text("prompt\nagain")
    with pytest.raises(BadInput, match="may hold the same rows"):
        read(folder)


def test_a_folder_that_the_datasets_library_saved(tmp_path):
    import datasets

    splits = {"train": ROWS, "test": ROWS[:1]}
    sets = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(sets).save_to_disk(tmp_path)
    assert (read(tmp_path), read(tmp_path, split="test")) == (ROWS, ROWS[:1])

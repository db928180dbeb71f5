"""Whatever a data file holds, it is read rightly or gets a clear error.

`--hypothesis-profile=long` tries many more inputs.
"""

import csv
import io
import json
import re
import zipfile
from contextlib import suppress
from fnmatch import translate
from pathlib import PurePath

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Source
from slurmrl.data.preparation import prepare
from slurmrl.data.readers import json_rows
from slurmrl.data.readers.card import NameIndex, read_card
from slurmrl.data.readers.layout import FolderLayout
from slurmrl.data.readers.reading import read_rows
from slurmrl.data.readers.tables import read_csv
from slurmrl.data.template import fill
from slurmrl.rewards.row_check import RewardCheck

quickly = settings(max_examples=settings.default.max_examples // 8)


def made_of(*pieces, most=8, least=0):
    return st.lists(st.sampled_from(pieces), min_size=least, max_size=most).map("".join)


JSON = made_of(*'[]{},:" \n1.e-\\', '"a"', '"\\ud83d\\ude00"', "1.5e+3", "-Infinity", "null")


@quickly
@given(JSON, st.integers(1, 9))
@example("1.5e+3", 3)
def test_json_is_split_as_the_standard_library_reads_it(inner, chunk):
    text = f"[{inner}]"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        try:
            found = [row for _, row in json_rows.read_json(io.BytesIO(text.encode()), "")]
        except BadInput as error:
            found = "twice" in str(error) and json.loads(text)
    with suppress(ValueError):  # we also take several arrays, and a comma at the end
        assert json.loads(text) == found


cells = made_of(*"a1,;\t|\"' \né", least=1).filter(str.strip)


@quickly
@given(st.lists(st.tuples(cells, cells), max_size=3), st.sampled_from(",;\t|"), st.booleans())
def test_a_table_is_read_as_it_was_written(rows, delimiter, has_title):
    text = io.StringIO()
    title = [["My title"], []] if has_title else []
    csv.writer(text, delimiter=delimiter).writerows([*title, ["prompt", "answer"], *rows])
    found = read_csv(io.BytesIO(text.getvalue().encode()), "", {"prompt", "answer"}, ",")
    assert [tuple(row.values()) for _, row in found] == rows


@quickly
@given(made_of(*'a,;\t" \n\r\ufeff', "prompt", most=12), st.booleans())
@example('""\n" "\n', False)
def test_any_text_is_a_table_or_is_refused(text, quoted):
    with suppress(BadInput):
        for _, row in read_csv(io.BytesIO(text.encode()), "", {"prompt"}, ",", quoted=quoted):
            assert all(row)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, book = tmp_path_factory.mktemp("fuzz"), openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    book.save(folder / "sound.xlsx")
    return folder


@quickly
@given(
    st.sampled_from(["2", "1", "0", "-1", "9", "x"]),
    st.sampled_from(["A2", "B2", "ZZZ2", "A9", "2", ""]),
    st.sampled_from(["n", "s", "b", "e", "d", "str", "x"]),
    made_of(*"019.-eT:", "nan", "e999", "_x0000_", "_xD800_", most=4),
)
def test_any_cell_of_a_sheet_is_text_or_is_refused(folder, row, cell, kind, value):
    xml = f'<row r="{row}"><c r="{cell}" t="{kind}"><v>{value}</v></c></row></sheetData>'.encode()
    with (
        zipfile.ZipFile(folder / "sound.xlsx") as old,
        zipfile.ZipFile(folder / "a.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</sheetData>", xml))
    with suppress(BadInput):
        for _, found in read_rows(Source(str(folder / "a.xlsx")), "", True, {"prompt"}):
            assert all(isinstance(text, str) for text in found.values())


part = made_of("train", "test", "val", "a", "data", "_", "-00000-of-00002", "1", least=1, most=3)
names = st.lists(st.lists(part, min_size=1, max_size=3), min_size=1, max_size=5).map(
    lambda paths: sorted({PurePath(*path).with_suffix(".csv") for path in paths})
)
yaml_value = made_of(
    *"[]{},*/. ",
    "train",
    "a",
    "**",
    "2020-13-45",
    "&x ",
    "*x",
    "!!int ",
    "split: ",
    "path: ",
    most=5,
)


@quickly
@given(names, yaml_value, yaml_value, st.sampled_from([None, "a", "."]), st.none() | part)
@example([PurePath("a.csv")], "2020-13-45", "a", None, None)
def test_any_card_and_names_give_some_of_the_files_or_are_refused(files, name, data, subset, split):
    card = f"---\nconfigs:\n- config_name: {name}\n  data_files: {data}\n---\n".encode()
    layout = FolderLayout(Source("/set", subset=subset, split=split), "data", True, ())
    for content in (card, b""):
        with suppress(BadInput):
            chosen = layout.choose(files, read_card(io.BytesIO(content), PurePath(), "")).files
            assert chosen and set(chosen) <= set(files)


@quickly
@given(names, st.lists(made_of("*", "a", "train", "?", ".csv", least=1, most=2), min_size=1))
def test_a_cards_glob_matches_as_a_regular_expression_does(files, parts):
    def expression(part):
        return "([^/]+/)*" if part == "**" else translate(part)[4:-3].replace("(?>", "(?:") + "/"

    whole = "".join(map(expression, [*parts, "*"] if parts[-1] == "**" else parts))
    whole = re.sub(r"(?<!\\)\.", "[^/]", whole)
    expected = [file for file in files if re.fullmatch(whole, f"{file}/")]
    assert NameIndex(files).matching([PurePath(*parts)]) == expected


@quickly
@given(made_of(*"{}\\. é", "a", "b", "boxed", "{a}", "{b.a}"))
def test_a_template_changes_nothing_but_its_fields(template):
    with suppress(BadInput):
        filled = fill(template, {"a": "a", "b": {"a": "b.a"}}, "template")
        if "{b}" not in template:
            assert re.sub("[{}]", "", filled) == re.sub("[{}]", "", template)


FIELDS = ["role", "content", "tool_calls", "function", "name", "type", "text", "ground_truth"]
leaves = st.sampled_from(
    [None, True, 1, "", "a", "user", "assistant", "text", "image", "{1}", "[]"]
)
values = st.recursive(
    leaves,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), x),
    max_leaves=4,
)
roles = st.sampled_from(["system", "user", "assistant", "tool"])
turn = st.fixed_dictionaries(
    {"role": roles, "content": st.just("a")}, optional={"tool_calls": values}
)
talks = st.lists(turn, min_size=1, max_size=3)
column = talks | st.just("a") | values
OTHER_COLUMNS = [
    "completion",
    "messages",
    "tools",
    "reward_model",
    "choices",
    "chat_template_kwargs",
]
rows = st.fixed_dictionaries(
    {"prompt": column, "answer": st.just("a"), "chosen": column, "rejected": column},
    optional=dict.fromkeys(OTHER_COLUMNS, column),
)


@pytest.fixture(scope="module")
def loaded(model):
    return prepare.model_files.load_tokenizer_and_config(model)


@quickly
@given(rows, st.sampled_from(["grpo", "sft", "dpo", "reward_model"]))
@example({"prompt": [{"role": "user", "content": "a", "tool_calls": [1]}], "answer": "a"}, "grpo")
@example({"prompt": [{"role": "user", "tool_calls": [{}]}], "answer": "a", "input": "b"}, "grpo")
def test_any_row_is_prepared_or_is_refused(folder, model, loaded, row, method):
    (folder / "row.json").write_text(json.dumps(row))
    settings = {"model": {"path": str(model)}, "data": {"train": "row.json"}}
    (file := folder / "config.yaml").write_text(json.dumps(settings | {"rewards": ["exact"]}))
    config = load_config(file, [f"algorithm.name={method}"])
    with pytest.MonkeyPatch.context() as patch, suppress(BadInput):
        patch.setattr(prepare.model_files, "load_tokenizer_and_config", lambda _: loaded)
        assert prepare.prepare(config, model, folder, RewardCheck)[1].rows == {"train": 1}

"""Which files of a folder are read: as the datasets library would, and none dropped in silence."""

import errno
import json
import os
import re
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Data, Model, Source
from slurmrl.data.preparation.prepare import check_first_rows, prepare
from slurmrl.data.readers.reading import read_rows
from slurmrl.data.sets import data_sets
from slurmrl.data.store import Summary
from slurmrl.rewards.row_check import RewardCheck

ONE = "-00000-of-00001.jsonl"
GSM8K = [f"{subset}/{split}{ONE}" for subset in ("main", "socratic") for split in ("train", "test")]
PREFS = [f"data/{split}_{use}{ONE}" for split in ("train", "test") for use in ("prefs", "sft")]
CARD = """---
license: mit
configs:
- config_name: hard
  default: true
  data_files:
  - {split: train, path: [a/*.jsonl, c.jsonl]}
  - {split: aime, path: "b/**"}
- config_name: rest
  data_dir: rest
- config_name: absent
  data_files: gone/*
---
# A data set
"""
CARDED = [
    "a/1.jsonl",
    "a/deep/2.jsonl",
    "b/x/3.jsonl",
    "c.jsonl",
    "rest/train.jsonl",
    "rest/dev.jsonl",
]


def make(folder, names, card=None):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            parquet.write_table(pa.Table.from_pylist([{"prompt": name}]), path)
        else:
            path.write_text(json.dumps({"prompt": name}) + "\n")
    if card:
        (folder / "README.md").write_text(card)
    return folder


def config_of(train=(), evaluate=()):
    config = Config(model=Model("lab/model"), data=Data([*train], [*evaluate]))
    return config.with_values({"rollout.max_new_tokens": 4})


def read(path, use="train", **source):
    sources = [Source(str(path), **source)]
    check_first_rows(
        config := config_of(sources) if use == "train" else config_of((), sources), RewardCheck
    )
    return [row.prompt for _, row in data_sets(config.data)[0].rows()]


AS_DATASETS = [
    ["training.parquet", "testing.parquet"],
    ["my_training_set.jsonl", "evaluation-2.jsonl"],
    ["train-1.jsonl", "train-2.jsonl", "valid.jsonl"],
    ["train/a.jsonl", "train/unit_test_tasks.jsonl", "dev/a.jsonl"],
    ["sets/training/a/1.jsonl", "sets/training/b/1.jsonl", "sets/val/a/1.jsonl"],
    [f"data/train{ONE}", f"data/aime{ONE}"],
    PREFS,
    ["a.jsonl", "b/c.jsonl"],
]


@pytest.mark.parametrize("names", AS_DATASETS, ids=lambda names: names[0])
def test_each_split_has_the_files_that_the_datasets_library_gives_it(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    root = str(make(tmp_path, names))
    theirs = DataFilesDict.from_patterns(get_data_patterns(root), base_path=root)
    for split, paths in theirs.items():
        expected = sorted(str(Path(path).relative_to(root)) for path in paths)
        assert read(root, split=str(split)) == expected
        if split == "train":
            assert read(root) == expected


@pytest.mark.parametrize(
    ("names", "train", "evaluate"),
    [
        (["training.parquet", "testing.parquet"], [0], [1]),
        (["TrainSet.jsonl", "TestSet.jsonl"], [0], [1]),
        (["human_eval_train.jsonl", "human_eval_test.jsonl"], [0], [1]),
        (["train_data/train.jsonl", "train_data/test.jsonl"], [0], [1]),
        (["train/a.jsonl", "train/train.jsonl", "train/val.jsonl"], [0, 1], [2]),
        (["shard_0/train.jsonl", "shard_1/train.jsonl", "shard_0/test.jsonl"], [0, 1], [2]),
        (PREFS[::2], [0], [1]),
        (GSM8K[:2], [0], [1]),
        (["data/shard-00000-of-00002.jsonl", "data/shard-00001-of-00002.jsonl"], [0, 1], [0, 1]),
    ],
    ids=lambda value: str(value[0]),
)
def test_training_and_evaluation_find_their_own_files(tmp_path, names, train, evaluate):
    assert read(make(tmp_path, names)) == [names[i] for i in train]
    assert read(tmp_path, "eval") == [names[i] for i in evaluate]


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (GSM8K, {}, "subset=main or socratic"),
        (GSM8K, {"subset": "socratic"}, [GSM8K[2]]),
        (GSM8K, {"subset": "mian"}, "Did you mean 'main'"),
        (["gsm8k/train.jsonl", "math/train/1.jsonl"], {}, "subset=gsm8k or math"),
        (PREFS, {}, "split=test_prefs or test_sft or train_prefs or train_sft"),
        (PREFS, {"split": "train"}, "there is no split 'train'"),
        (["train_prefs.jsonl", "train_sft.jsonl"], {"split": "train_prefs"}, ["train_prefs.jsonl"]),
        (["train_easy.jsonl", "test_easy.jsonl"], {"split": "easy"}, "there is no split 'easy'"),
        (["test.jsonl", "eval.jsonl"], {"split": "test"}, ["test.jsonl"]),
        (["train.jsonl"], {"split": "train[:5]"}, "there is no split 'train[:5]'"),
        (["train.jsonl", "more_examples.jsonl"], {}, "more_examples.jsonl has rows like those of"),
        (["train.jsonl", "more_examples.jsonl"], {"split": "train"}, ["train.jsonl"]),
    ],
    ids=str,
)
def test_what_is_ambiguous_is_refused_until_it_is_named(tmp_path, names, source, expected):
    make(tmp_path, names)
    if isinstance(expected, list):
        assert read(tmp_path, **source) == expected
    else:
        with pytest.raises(BadInput, match=re.escape(expected)):
            read(tmp_path, **source)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_readmes_configs_give_the_subsets_and_splits(tmp_path, is_zipped):
    path = make(tmp_path / "set", CARDED, CARD)
    if is_zipped:
        with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
            for name in [*CARDED, "README.md"]:
                archive.write(tmp_path / "set" / name, f"set/{name}")
    assert read(path) == ["a/1.jsonl", "c.jsonl"]
    assert read(path, "eval") == read(path, split="aime") == ["b/x/3.jsonl"]
    assert read(path, subset="rest", split="validation") == ["rest/dev.jsonl"]
    with pytest.raises(BadInput, match="there is no subset 'absent'"):
        read(path, subset="absent")


def test_a_readme_that_no_longer_fits_the_files_is_passed_by(tmp_path):
    assert read(make(tmp_path, ["train.jsonl", "test.jsonl"], CARD)) == ["train.jsonl"]
    with pytest.raises(BadInput, match=r"README\.md: cannot read its `configs`"):
        read(make(tmp_path, [], "---\nconfigs: [{data_files: 3}]\n---"))


def test_a_saved_dataset_dict_has_splits_of_any_name(tmp_path):
    import datasets

    names = ["train", "train_prefs", "aime"]
    sets = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in names}
    datasets.DatasetDict(sets).save_to_disk(tmp_path)
    assert [read(tmp_path), read(tmp_path, split=names[1]), read(tmp_path, "eval")] == [
        [name] for name in names
    ]


def test_files_that_are_left_out_or_joined_are_named(tmp_path, model):
    names = ["train_a.jsonl", "train_b.jsonl", "aime.jsonl", "raw/all.jsonl", "_old.jsonl"]
    folder = make(tmp_path / "set", names)
    (folder / "statistics.json").write_text('{"rows": 2}')
    config = config_of([Source(str(folder))], [Source(str(folder / "aime.jsonl"))])
    assert prepare(config, model, tmp_path, RewardCheck)[1].rows == {"train": 2, "eval": 1}
    assert [each.replace(f"{folder}/", "") for each in Summary.read(tmp_path).warnings] == [
        "data.train does not read raw/all.jsonl, statistics.json, _old.jsonl",
        "data.train joins train_a.jsonl, train_b.jsonl",
    ]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_column_of_the_json_type_holds_its_values(tmp_path, form):
    from datasets import Dataset, Features, Json, List

    turn = {"role": "user", "content": "Which?"}
    rows = [
        {"prompt": [turn], "answer": answer, "info": {"any": answer}, "plain": '"a"'}
        for answer in ("Paris", "007", 42, ["a", {"b": None}], None)
    ]
    features = Dataset.from_list([{"plain": ""}]).features
    features |= {"prompt": List(Json()), "answer": Json(), "info": {"any": Json()}}
    table = Dataset.from_list(rows, Features(features))
    table.to_parquet(tmp_path / "a.parquet") if form == "parquet" else table.save_to_disk(tmp_path)
    (data_set,) = data_sets(Data([Source(str(tmp_path))]))
    assert [row.columns for _, row in data_set.rows()] == rows


def prompts(path):
    return (row["prompt"] for _, row in read_rows(Source(str(path)), "data", True, set()))


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "*/?.jsonl"])
def test_a_circle_of_links_is_not_followed_and_a_failed_listing_is_no_empty_folder(
    tmp_path, monkeypatch, pattern
):
    make(tmp_path, names := ["a/1.jsonl", "b/2.jsonl"])
    (tmp_path / "a/up").symlink_to("..")
    assert list(prompts(tmp_path / pattern)) == names

    def fail_in_b(folder, listdir=os.listdir):
        if Path(folder).name == "b":
            raise OSError(errno.ESTALE, "Stale file handle", str(folder))
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", fail_in_b)
    with pytest.raises(BadInput, match=r"cannot read .*/b: Stale file handle"):
        list(prompts(tmp_path / pattern))


@pytest.mark.parametrize(("slip", "says"), [(Path.unlink, "went away"), (Path.touch, "changed")])
def test_a_file_that_changes_while_the_set_is_read_is_named(tmp_path, slip, says):
    make(tmp_path, ["1.jsonl", "2.jsonl"])
    os.utime(tmp_path / "2.jsonl", (0, 0))
    next(rows := prompts(tmp_path))
    slip(tmp_path / "2.jsonl")
    with pytest.raises(BadInput, match=f"2.jsonl {says} while it was being read"):
        list(rows)

"""Which split a file's path names, by the rules of the `datasets` library, and which to read."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

from ...config.errors import BadInput, suggest

TRAIN = "train"
_KEYWORD = re.compile(
    r"(train|test|eval|validation|valid|val|dev|holdout|heldout)(?:ing|uation)?(?:set|data)?"
)
# `datasets` gives the files of each group one name.
_SYNONYMS = ({"validation", "valid", "val", "dev"}, {"test", "eval"})
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}")


def words(text: object) -> list[str]:
    """Split a path or a name into lowercase words and numbers."""
    return re.findall(r"[a-z]+|\d+", str(text).lower())


def keywords(text: object) -> list[str]:
    """Return the words that name a split, in their short form: `training_set` has `train`."""
    return [found[1] for found in map(_KEYWORD.fullmatch, words(text)) if found]


def splits_by_name(names: Collection[PurePath], saved: Collection[PurePath]) -> dict[PurePath, str]:
    """Return the split of each file that has one. `saved` lists the folders of `DatasetDict`s."""
    shards = {
        name: found[1]
        for name in names
        if (found := _SHARD.match(name.name)) and not keywords(name.parent)
    }
    if not any(keywords(split) or name.parent.name == "data" for name, split in shards.items()):
        shards = {}
    # In human_eval_train.csv and human_eval_test.csv, `eval` is part of the data set's name.
    shared = set.intersection(*(set(keywords(name)) for name in names))
    splits = {
        name: name.parent.name
        if name.parent.parent in saved
        else shards.get(name) or _split_in(name, shared)
        for name in names
    }
    splits = {name: split for name, split in splits.items() if split}
    only_one = len(set(splits.values())) == 1
    return {name: split for name, split in splits.items() if keywords(split) or not only_one}


def _split_in(name: PurePath, shared: set[str]) -> str:
    """Return the split that a path names, preferring words that not all files have `shared`.

    A file that is called just `val.csv` decides. Otherwise its folders come before its name.
    """
    stem = [word for word in words(name.name.partition(".")[0]) if not word.isdecimal()]
    parts = [keywords(part) for part in [*(stem if len(stem) == 1 else ()), *name.parts]]
    telling = [[word for word in part if word not in shared] for part in parts]
    return "_".join(dict.fromkeys(next(filter(None, [*telling, *parts]), [])))


def named_split(given: str, splits: Collection[str]) -> list[str]:
    """Return the splits that a name stands for: itself, or those that `datasets` calls so."""
    if given in splits:
        return [given]
    short = "_".join(keywords(given)) if len(words(given)) == 1 else given
    if short in splits:
        return [short]
    return [split for group in _SYNONYMS if short in group for split in splits if split in group]


def is_for_training(split: str) -> bool:
    return TRAIN in keywords(split)


def default_split(splits: Iterable[str], key: str, for_training: bool) -> str:
    """Choose a split where the user named none, and never the test set for training."""
    splits = sorted(splits)
    if for_training and TRAIN in splits:
        return TRAIN
    fitting = [split for split in splits if is_for_training(split) == for_training]
    if len(fitting) != 1:
        raise BadInput(f"{key}: say which split to read: {key}.split={' or '.join(splits)}")
    return fitting[0]


def no_such_split(given: str, splits: Iterable[str], key: str) -> BadInput:
    advice = suggest(given, listed) if (listed := sorted(splits)) else "The files name none."
    return BadInput(f"{key}.split: there is no split {given!r}. {advice}")

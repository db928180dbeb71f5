"""What a run has recorded: its metrics and its samples, and whether its files are whole."""

import math
from collections.abc import Iterator

from ..config.errors import BadInput, suggest
from ..config.references import all_reward_names
from ..data.store import Summary
from ..protocol.run.directory import Run
from ..tracking import history
from ..tracking.log import Record
from ..tracking.verify import find_problems

_SPLITS = ("eval", "train")


def metrics(run: Run) -> list[Record]:
    """Return a row for each step, without those that a restart rolled back."""
    return history.metrics(run)


def samples(
    run: Run,
    steps: tuple[float, float] = (0, math.inf),
    min_reward: float | None = None,
    max_reward: float | None = None,
    reward: str | None = None,
    data_set: str | None = None,
    flat: bool | None = None,
    truncated: bool | None = None,
    split: str = "train",
    row: int | None = None,
) -> Iterator[Record]:
    """Yield the samples that `tracking.samples` kept, within inclusive bounds.

    The bounds on the reward apply to the weighted sum, or to the function that `reward` names.
    `data_set` may also be a `data_source`. `flat` and `truncated` keep only such samples if True,
    and only the others if False. The split `eval` has those of the run's own evaluations.
    """
    check_split(split)
    if split == "eval" and not next(history.evaluation_samples(run), None):
        raise BadInput(
            "--split eval: no evaluation of this run has kept samples. Only images and videos are "
            "kept, and `dispatch_job eval` writes all samples of any model."
        )
    if reward is not None and reward not in (names := _reward_names(run, split)):
        raise BadInput(f"--reward: the run has no reward {reward!r}. {suggest(reward, names)}")
    if data_set is not None and data_set not in (names := _data_set_names(run, split)):
        advice = suggest(data_set, names)
        use = "trains" if split == "train" else "is evaluated"
        raise BadInput(f"--data-set: the run {use} on no data set {data_set!r}. {advice}")
    low = -math.inf if min_reward is None else min_reward
    high = math.inf if max_reward is None else max_reward

    def is_wanted(sample: Record) -> bool:
        if flat is not None and "flat" not in sample:
            raise BadInput(f"--flat: step {sample['step']} does not record which groups were flat")
        value = sample["rewards"].get(reward) if reward else sample["reward"]
        is_within = value is not None and low <= value <= high
        is_cut = sample.get("truncated", False)
        return is_within and flat in (None, sample.get("flat")) and truncated in (None, is_cut)

    found = history.samples(run, is_wanted, steps, split)
    return (s for s in found if data_set in (None, *_sources_of(s)) and row in (None, s["row"]))


def check_split(split: str) -> None:
    if split not in _SPLITS:
        raise BadInput(f"--split: there is no split {split!r}. {suggest(split, _SPLITS)}")


def _sources_of(sample: Record) -> tuple[str, str]:
    return sample["data_set"], str(sample.get("data_source") or sample["data_set"])


def _data_set_names(run: Run, split: str) -> set[str]:
    summaries = [Summary.read(run.root / name) for name in run.data_submissions()]
    sets = (each for summary in summaries for each in summary.data_sets)
    names = (each["name"] for each in sets if each["split"] == split or each["held_out"])
    return {*names, *(source for summary in summaries for source in summary.data_sources)}


def _reward_names(run: Run, split: str) -> set[str]:
    """This is slow for a run that has been resumed often, since it loads every config."""
    configs = (s.config.evaluation if split == "eval" else s.config for s in run.submissions())
    return {name for config in configs for name in all_reward_names(config)}


def verify(run: Run, quick: bool = False) -> list[str]:
    """Check every file that the run needs, and that each prompt was trained on once.

    Returns a line for each problem, which ends with what can still be done. With `quick`,
    large files are not hashed.
    """
    return list(find_problems(run, quick))

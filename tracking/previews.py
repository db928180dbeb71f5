"""Which of the images and videos that a policy makes are kept, so that a long run stays small.

The gaps double as the run grows, and so nothing that was kept has to be deleted.
"""

from ..config.schema import Config

_FIRST_STEPS = 50


def spacing(count: int) -> int:
    """How far apart those are that are kept around the `count`-th, which counts from 1."""
    return 1 << (max(0, count - 1) // _FIRST_STEPS).bit_length()


def keeps_step(config: Config, step: int) -> bool:
    return _keeps(config, step, step)


def evaluated_rows(config: Config, step: int, rows: int) -> range | set[int]:
    """The rows of which an evaluation keeps the first sample. They are spread evenly, since data
    is often sorted by its kind of task, and are the same in each evaluation that keeps any."""
    if not _keeps(config, step // config.eval.every_steps + 1, step):
        return range(0)
    if config.tracking.samples == "all":
        return range(rows)
    count = min(rows, int(config.tracking.samples))
    return {number * rows // count for number in range(count)}


def most_previews(config: Config, eval_rows: int) -> int:
    """A bound on how many a whole run keeps."""
    if config.algorithm.is_offline:
        return 0
    steps, kept = config.trainer.steps, config.tracking.samples
    evaluations = steps // config.eval.every_steps + 2
    if kept == "all":
        step = config.trainer.prompts_per_step * config.rollout.group_size
        return steps * step + evaluations * eval_rows
    return _most_kept(steps) * int(kept) + _most_kept(evaluations) * min(eval_rows, int(kept))


def _most_kept(count: int) -> int:
    doublings = spacing(count).bit_length() - 1
    return min(count, _FIRST_STEPS + doublings * _FIRST_STEPS // 2 + 1)


def _keeps(config: Config, count: int, step: int) -> bool:
    is_due = (count - 1) % spacing(count) == 0
    return is_due or step == config.trainer.steps or config.tracking.samples == "all"

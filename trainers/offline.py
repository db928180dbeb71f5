"""The same loop without rollouts: a step's tickets are rows of the data, as they are."""

import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..config.schema import Config
from ..data.group import Branch
from ..data.order import row_in_mixture
from ..data.store import Row, Rows
from ..runtime.process import Process
from ..tracking.trace import traced
from .algorithms.schedule import learning_rate
from .algorithms.updates import Annotate, Update, weigh
from .loop import Training
from .metrics.speed import compute_metrics
from .metrics.sums import merge
from .parallel.team import Team
from .text.batching import Completion, MicroBatch, Tree, deal

_EVAL_ROWS = 1024


class OfflineTraining(Training):
    def __init__(self, process: Process, team: Team) -> None:
        super().__init__(process, team)
        self.rows, self.held_out = (Rows(process.run.data, split) for split in ("train", "eval"))
        self._evaluation_seconds = 0.0
        self.evaluations.rows = 0  # no worker will answer them

    def publish_first(self) -> None:
        """The agents take a pointer to mean that there is something to save."""
        self.board.serve(self.step, "", 0, 1)
        self.evaluate()

    def train_step(self) -> None:
        config, learner, step = self.config, self.team.learner, self.step + 1
        self.process.report(step=step, is_loading=False)
        self.waiter.until("nothing", lambda: True)  # for a stop, or the time limit
        tickets = range(
            self.board.next_ticket, self.board.next_ticket + config.trainer.prompts_per_step
        )
        places = [row_in_mixture(each, self.rows.summary.mixture, config.seed) for each in tickets]
        lr = learning_rate(config.trainer, step)
        is_traced = step in config.tracking.profile_steps
        with traced(self.attempt, "trainer", step, is_traced), self.keeping_last_step():
            update = plan(map(self.rows.with_pictures, places), config, self.annotate)
            metrics, rank_sums = self.learn([update], lr)
        self.step, self.next_ticket = step, tickets.stop
        self.board.skip_to(tickets.stop)
        self.watch.lap("update")
        seconds = self.watch.take()
        speed = compute_metrics(seconds, rank_sums, learner.device)
        speed["tokens_per_second"] = sum(t.tokens for t in update.trees) / speed["step_seconds"]
        self.recorder.offline_step(step, tickets, {**metrics, "lr": lr, **speed})
        self.evaluate()
        self.waiter.expect(seconds["update"] + self._evaluation_seconds)
        if not self.saver.expected_seconds(0) and self.saver.is_idle():
            self.start_saving()  # nothing else tells how long before the time limit to begin one

    def export(self) -> None:
        self.publisher.start(self.step, time.monotonic(), lambda version: None)
        self.waiter.finish("the weights", self.publisher.is_idle)
        super().export()

    def evaluate(self) -> None:
        count = len(self.held_out)
        if not count or not self.evaluations.is_due(self.step):
            return
        results, divisor, started = [], 0, time.monotonic()
        for first in range(0, count, _EVAL_ROWS):
            places = range(first, min(count, first + _EVAL_ROWS))
            update = plan(map(self.held_out.with_pictures, places), self.config, self.annotate)
            dealt = deal(update.trees, *self.dealing)
            results += self.team.each(_measure, [(own,) for own in dealt])
            divisor += update.divisor
        metrics = merge([results])
        metrics["loss"] /= divisor
        self.recorder.offline_evaluation(self.step, metrics)
        self.evaluations.scores[self.step] = -metrics["loss"]
        self._evaluation_seconds = time.monotonic() - started
        self.watch.lap("checkpoint")


def plan(rows: Iterable[Row], config: Config, annotate: Annotate) -> Update:
    name, trees = config.algorithm.name, []
    for row in rows:
        parts = [[each] for each in row.sequences] if name == "sft" else [row.sequences]
        pictures = list(row.pictures.values())
        trees += [replace(to_tree(own, name == "reward_model"), pictures=pictures) for own in parts]
    if name == "sft":
        return weigh(trees, config)
    if name == "dpo":
        annotate(trees, ["reference"])
    return Update(trees, len(trees))


def to_tree(sequences: list[dict[str, list]], scores: bool = False) -> Tree:
    """What the sequences share, before the first token that counts, is computed once."""
    ids = [np.array(each["token_ids"]) for each in sequences]
    masks = [np.zeros(len(own) + scores, bool) for own in ids]
    for mask, sequence in zip(masks, sequences, strict=True):
        for start, end in [(len(mask) - 1, len(mask))] if scores else sequence["spans"]:
            mask[start:end] = True
    shared = min(int(mask.argmax()) for mask in masks)
    differs = np.flatnonzero(ids[0][:shared] != ids[-1][:shared])
    shared = int(differs[0]) if len(differs) else shared
    # A score stands in the place of one more token.
    rests = [np.append(own, [0] * scores).astype(int)[shared:] for own in ids]
    completions = []
    for own, rest, mask in zip(ids, rests, masks, strict=True):
        counted = np.flatnonzero(mask[shared:])
        strand = Branch(np.append(own[shared - 1], rest[:-1]), counted)
        completions.append(Completion(rest[counted], np.zeros(0), 1.0, branches=[strand]))
    return Tree(ids[0][:shared], completions, is_whole=len(completions) > 1)


def _measure(team: Team, batches: list[MicroBatch]) -> dict[str, float]:
    return team.learner.measure(batches)

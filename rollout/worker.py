"""The worker loop: claim tickets, hold the right weights, generate, score, deliver."""

import logging
import os
import time
from concurrent.futures import Future
from dataclasses import dataclass

from transformers import AutoTokenizer

from ..data.group import Group, Sample
from ..data.order import derive_seed, row_of
from ..data.store import Rows
from ..protocol import outcomes
from ..protocol.files import Damaged
from ..protocol.node import Process
from ..protocol.tickets import Block, Outcome, Pointer
from ..rewards.pool import RewardPool, Scores
from .engine import Completion, Engine, Request

log = logging.getLogger("slurmrl")
_IDLE_SECONDS = 0.02
_MAX_REWARD_PROCESSES = 8


class Superseded(Exception):
    """A new attempt has begun, and wants nothing from the old one."""


@dataclass(frozen=True)
class Generated:
    ticket: int
    row: int
    prompt_ids: list[int]
    version: int
    completions: list[Completion]
    texts: list[str]
    scores: Future[Scores]

    def outcome(self) -> Outcome:
        scores = self.scores.result()
        if scores.error:
            log.warning("row %d: %s", self.row, scores.error)
        samples = [
            Sample(
                **vars(completion),
                versions=[self.version] * len(completion.token_ids),
                text=self.texts[index],
                reward=scores.totals[index],
                rewards={name: values[index] for name, values in scores.parts.items()},
            )
            for index, completion in enumerate(self.completions)
        ]
        return Group(self.row, self.prompt_ids, samples, scores.error).to_outcome(self.ticket)


class Worker:
    def __init__(self, process: Process, engine: Engine, sleeps: bool) -> None:
        self.process = process
        self.config = process.config
        self.engine = engine
        self.sleeps = sleeps
        self.tokenizer = AutoTokenizer.from_pretrained(process.run.model)
        self.rows = {split: Rows(process.run.data, split) for split in process.run.facts.rows}
        cpus = int(os.environ["OMP_NUM_THREADS"])
        self.rewards = RewardPool(self.config, min(cpus, _MAX_REWARD_PROCESSES))
        self.claimer = outcomes.Claimer()
        self.weights: str | None = None
        self.generating: list[Block] = []
        self.scoring: dict[Block, list[Generated]] = {}
        self.next_tick = 0.0

    def run(self) -> None:
        while True:
            self.deliver()
            pointer = self.process.pointer()
            if self.sleeps and (pointer is None or pointer.turn == "trainer"):
                self.engine.sleep()
                self.weights = None
                self.process.report(asleep=pointer and pointer.weights)
            elif pointer and self.claim(pointer):
                try:
                    self.work(pointer)
                except Superseded:
                    log.info("attempt %d is over; its requests are abandoned", pointer.attempt)
                self.generating = []
                continue
            time.sleep(_IDLE_SECONDS)

    def claim(self, pointer: Pointer) -> bool:
        self.generating = self.claimer.claim(self.process.run.attempt(pointer.attempt), pointer)
        self.deliver()
        return bool(self.generating)

    def work(self, pointer: Pointer) -> None:
        blocks, rollout, started = self.generating, self.config.rollout, time.monotonic()
        try:
            version = self.hold_weights(blocks[0], pointer)
        except Damaged as error:
            for block in blocks:
                attempt = self.process.run.attempt(block.attempt)
                outcomes.publish_failure(attempt, block.name, str(error), damage=True)
            return

        training = blocks[0].kind == "train"
        data = self.rows["train" if training else "eval"]
        tickets = [(block, ticket) for block in blocks for ticket in block.tickets]
        indices = [row_of(t, len(data), self.config.seed) if training else t for _, t in tickets]
        rows = [data[index] for index in indices]
        samples = range(rollout.group_size if training else 1)
        requests = [
            Request(row.token_ids, [derive_seed(self.config.seed, ticket, i) for i in samples])
            for row, (_, ticket) in zip(rows, tickets, strict=True)
        ]
        groups = self.engine.generate(requests, rollout.temperature if training else 0, self.tick)

        for (block, ticket), index, row, group in zip(tickets, indices, rows, groups, strict=True):
            texts = self.decode(group)
            scores = self.rewards.submit(row.columns, texts, [each.token_ids for each in group])
            generated = Generated(ticket, index, row.token_ids, version, group, texts, scores)
            self.scoring.setdefault(block, []).append(generated)
        names, seconds = ", ".join(block.name for block in blocks), time.monotonic() - started
        log.info("generated %s with version %d in %.1f s", names, version, seconds)

    def hold_weights(self, block: Block, pointer: Pointer) -> int:
        """Load the version that should serve `block`, and return its number."""
        deadlines: dict[str, float] = {}
        while (wanted := block.pinned or pointer.weights) != self.weights:
            self.weights = None  # a load that fails halfway leaves a mixture
            self.process.report(is_loading=True)
            try:
                self.engine.load(self.process.run.weights / wanted)
                self.weights = wanted
            except OSError:  # not visible here yet, or deleted already: back to the pointer
                patience = self.config.cluster.node_timeout_seconds
                if time.monotonic() > deadlines.setdefault(wanted, time.monotonic() + patience):
                    raise
                time.sleep(self.process.assignment.poll_seconds)
                self.deliver()
                pointer = self.current_pointer()
        return block.version if block.pinned else pointer.version

    def decode(self, group: list[Completion]) -> list[str]:
        bodies = [each.token_ids if each.truncated else each.token_ids[:-1] for each in group]
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in bodies]

    def tick(self) -> None:
        """Called while generating, so that earlier blocks go out as soon as they are scored."""
        if time.monotonic() > self.next_tick:
            self.deliver()
            self.current_pointer()
            self.next_tick = time.monotonic() + _IDLE_SECONDS

    def current_pointer(self) -> Pointer:
        pointer = self.process.pointer()
        if pointer is None or pointer.attempt != self.generating[0].attempt:
            raise Superseded
        return pointer

    def deliver(self) -> None:
        delivered = self.process.status.delivered
        for block, generated in list(self.scoring.items()):
            if all(each.scores.done() for each in generated):
                attempt = self.process.run.attempt(block.attempt)
                outcomes.publish(attempt, block, [each.outcome() for each in generated])
                del self.scoring[block]
                delivered += 1
        holding = [block.name for block in (*self.generating, *self.scoring)]
        self.process.report(holding=holding, delivered=delivered, is_loading=False)

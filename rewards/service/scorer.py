"""The entry point of a scorer, which runs one reward on a reward node for all workers."""

import io
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...protocol.exchange.scoring import ScoringClaims, ScoringFile
from ...runtime.process import Process, serve
from ..batch import Batch
from ..builtin import builtins_of, time_limit
from ..process import RewardFailed, RewardProcess
from ..server import read_request
from .client import MOST_WAITING_BYTES

log = logging.getLogger("slurmrl")


class ServedReward:
    """One reward in a process of its own, which is started again when it dies."""

    def __init__(self, process: Process) -> None:
        self._process, self.key = process, process.assignment.reward
        list_key, _, index = self.key.rpartition(".")
        self._config, self._index = process.config.reward_lists[list_key], int(index)
        self._builtin = builtins_of(self._config)[self._index]
        self._child = RewardProcess(self._config)

    def load(self) -> None:
        """Load it unless it is loaded. A failure is the scorer's, and no sample's."""
        self._process.report(is_loading=True)
        try:
            self._child.load(self._index)
        except RewardFailed as failure:
            raise RuntimeError(f"{self.key} cannot be loaded:\n{failure}") from None
        self._process.report(is_loading=False)

    def replies(self, batches: list[Batch]) -> Iterator[dict[str, Any]]:
        """Yield a reply for each batch. If a call for all fails, each gets a call of its own, so
        that a failure costs only the prompt that caused it."""
        if len(batches) > 1:
            try:
                yield from self._call(batches)
                return
            except RewardFailed as failure:
                log.warning("%d prompts are scored one by one, since: %s", len(batches), failure)
        for batch in batches:
            try:
                yield from self._call([batch])
            except RewardFailed as failure:
                yield {"failure": [str(failure), failure.is_outage, failure.may_be_chance]}

    def _call(self, batches: list[Batch]) -> list[dict[str, Any]]:
        if not self._child.has_loaded(self._index):
            self.load()
        self._process.report()
        reward = self._config.rewards[self._index]
        limits = [time_limit(reward, self._builtin, batch) for batch in batches]
        # The sum must pass before the agent takes this process for hung.
        limit = max(*limits, min(sum(limits), self._config.cluster.hang_timeout_seconds / 2))
        return [vars(result) for result in self._child.call(self._index, batches, limit)]


def _alike(taken: dict[ScoringFile, bytes]) -> list[dict[ScoringFile, Batch]]:
    """Read the requests, and group those that can share a call: of one data set and one step."""
    groups = defaultdict[tuple[str, int], dict[ScoringFile, Batch]](dict)
    for claim in list(taken):
        (batch,) = read_request(io.BytesIO(taken.pop(claim)))["batches"]
        groups[batch.row.set_key, batch.step][claim] = batch
    return list(groups.values())


def main(process: Process) -> None:
    config, assignment, reward = process.config, process.assignment, ServedReward(process)
    claims = ScoringClaims(reward.key, assignment.name, config.cluster.node_timeout_seconds)
    reward.load()
    process.log_stage(f"loading {reward.key}")
    while True:
        process.report()
        taken = {}
        if pointer := process.pointer():
            folder = process.run.attempt(pointer.attempt).scoring
            taken = claims.take(folder, config.reward_service.batch_size, MOST_WAITING_BYTES)
        if not taken:
            time.sleep(assignment.poll_seconds)
        for group in _alike(taken):
            for claim, reply in zip(group, reward.replies(list(group.values())), strict=True):
                claims.answer(folder, claim, json.dumps(reply).encode())
                process.report(delivered=process.status.delivered + 1)


if __name__ == "__main__":
    serve(main)

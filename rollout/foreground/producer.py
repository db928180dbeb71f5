"""Sampling and scoring one row after another, with the user's code on the main thread."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol.exchange.tickets import Block
from ...rewards.pool import RewardPool
from ...rewards.process import RewardFailed
from ..producer import GroupProducer, ScoredGroup
from .main_thread import MainThread
from .stand_ins import ForegroundRewards

_IDLE_SECONDS = 0.01
Scored = TypeVar("Scored", bound=ScoredGroup)


@dataclass
class Foreground:
    """What each kind's producer works with in `try`."""

    main: MainThread
    cleanup: ExitStack
    """It is given what must be closed."""
    overdue: list[str] = field(default_factory=list)
    """What a run's time limits would have ended."""

    def start_rewards(self, config: Config) -> RewardPool:
        """Loads the user's code, or raises BadInput."""
        rewards = ForegroundRewards(config, self.main, self.overdue.append)
        for index, reward in enumerate(config.rewards):
            try:
                if not reward.python:  # or it needs a process after all
                    rewards.load(index)
            except RewardFailed as failure:
                raise BadInput(f"rewards.{index}.fn: cannot load {reward.fn}:\n{failure}") from None
        pool = RewardPool(config, 1, make_process=lambda _: rewards)
        self.cleanup.callback(pool.close)
        return pool

    def group_of(self, producer: GroupProducer[Scored], row: int) -> Scored:
        """Samples and scores a training row. It gives up once the main thread has."""
        producer.start(block := Block(0, "train", row, 1, 0))
        while not producer.is_scored(block):
            if self.main.is_closed:
                raise KeyboardInterrupt
            if producer.generating:
                producer.step()
            else:
                time.sleep(_IDLE_SECONDS)
        return producer.take_groups(block)[0]

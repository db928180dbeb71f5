"""What the producers of a text policy share: a ticket becomes a row, then a scored group."""

import logging
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..config.schema import Config
from ..data.group import FLAT, Group, GroupScores
from ..data.prompts import Decoder
from ..models.images import Picture
from ..protocol.exchange.tickets import Block, Outcome
from ..protocol.run.directory import Run
from ..rewards.pool import Scores
from .engines.base import Request, TokenGenerator
from .rows import Prompted
from .scoring import Answer, Answered, ScoringProducer

log = logging.getLogger("slurmrl")


@dataclass(frozen=True, eq=False)
class Problem(Prompted):
    """How to sample a row's group of completions or episodes."""

    pictures: list[Picture]
    temperature: float
    top: int
    """How many of the likeliest tokens to record at each position."""
    top_k: int = 0
    top_p: float = 1.0
    records_experts: bool = False

    def request(self, key: Any, prompt_ids: list[int], known: int = 0, **others: Any) -> Request:
        """A request that samples as this problem does. The routers' choices are `known` already
        for that many of the prompt's first tokens. `others` are more fields of `Request`."""
        return Request(
            key,
            prompt_ids,
            temperature=self.temperature,
            top=self.top,
            top_k=self.top_k,
            top_p=self.top_p,
            experts_from=known if self.records_experts else None,
            row=self.row,
            **others,
        )


class TextProducer(ScoringProducer[Problem, Answer]):
    """Each sample is a sequence of tokens.

    A subclass says how a problem is answered, and how its answers become a group."""

    _engine: TokenGenerator

    def __init__(
        self, config: Config, run: Run, data: Path, engine: TokenGenerator, evaluated: str
    ) -> None:
        super().__init__(config, data, engine, evaluated)
        self._stops = set(run.facts.stop_token_ids)
        self._tokenizer = AutoTokenizer.from_pretrained(run.model)
        self._decode = Decoder(self._tokenizer)

    @abstractmethod
    def _group(self, answered: Answered[Problem, Answer], scores: Scores) -> Group:
        """Joins the answers with their scores."""

    def take_groups(self, block: Block) -> list[Group]:
        groups = []
        for answered, scores in self._take_scored(block):
            group = self._group(answered, scores)
            groups.append(replace(group, set_key=answered.problem.row.set_key))
            if group.error:
                log.warning("%s", group.error)
        return groups

    def take_outcomes(self, block: Block) -> list[Outcome]:
        groups = zip(block.tickets, self.take_groups(block), strict=True)
        if block.kind != "train":
            return [GroupScores.outcome_of(group, ticket) for ticket, group in groups]
        outcomes = []
        for ticket, group in groups:
            outcomes.append(group.to_outcome(ticket))
            if self._replaces_flat(ticket) and group.is_flat:
                outcomes[-1].dropped = FLAT
        return outcomes

    def _problem(self, block: Block, ticket: int) -> Problem:
        config, prompted = self._config_for(block), self._prompted(block, ticket)
        rollout = config.rollout
        return Problem(
            **vars(prompted),
            pictures=self._rows_for(block).pictures(prompted.row),
            temperature=rollout.temperature,
            top=config.algorithm.score_centering,
            top_k=rollout.most_kept,
            top_p=rollout.top_p,
            records_experts=rollout.router_replay,
        )

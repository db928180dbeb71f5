"""The producer for which a sample is one completion of the row's prompt."""

from typing import Any

import numpy as np

from ..data.group import Group, Sample
from ..rewards.batch import Batch
from ..rewards.pool import Scores
from .engines.base import Completion
from .scoring import Answered
from .text import Problem, TextProducer


class CompletionProducer(TextProducer[Any]):
    """Asks the engine for a problem's whole group in one request."""

    def _add(self, problem: Problem) -> None:
        most = self._config_for(problem.block).for_set(problem.row.set_key).rollout.max_new_tokens
        ids, seeds, pictures = problem.row.token_ids, problem.seeds, problem.pictures
        request = problem.request(problem, ids, seeds=seeds, pictures=pictures, max_tokens=most)
        self._engine.add(request)

    def _generate(self) -> list[Answered[Problem, Completion]]:
        return [self._answered(*finished) for finished in self._engine.step()]

    def _answered(
        self, problem: Problem, completions: list[Completion]
    ) -> Answered[Problem, Completion]:
        token_ids = [completion.token_ids for completion in completions]
        truncated = [ids[-1] not in self._stops for ids in token_ids]
        said = [ids[:-1] if ids[-1] in self._stops else ids for ids in token_ids]
        row, texts = problem.row, [*map(self._decode, said)]
        calls = [self._decode.calls(ids, row) for ids in said]
        batch = Batch(
            row, texts, token_ids, problem.block.version, truncated=truncated, calls=calls
        )
        return Answered(problem, completions, batch)

    def _group(self, answered: Answered[Problem, Completion], scores: Scores) -> Group:
        samples = [
            Sample(
                np.array(completion.token_ids),
                np.array(completion.logprobs),
                np.array(completion.versions),
                text=answered.batch.texts[index],
                truncated=answered.batch.truncated[index],
                **scores.of(index),
                extras=completion.arrays(),
            )
            for index, completion in enumerate(answered.answers)
        ]
        problem = answered.problem
        return Group(
            problem.row_index,
            np.array(problem.row.token_ids),
            samples,
            scores.failures,
            problem.curves,
            problem.pictures,
            prompt_experts=answered.answers[0].prompt_experts,
        )
